"""Run jobs from the command line: inspect first, and only then start Prefect and Ray."""

from __future__ import annotations

from flows import console, kinds
from flows.dry_run import describe
from flows.jobs_file import JobsFile
from flows.settings import AnyJob
from orbitlib.locations import Location
from orbitlib.store.layout import Store


def launch_job(job: AnyJob) -> None:
    if job.dry_run:
        print(describe(job))
        return
    inputs = kinds.inspect(job)

    from tasks.prefect_server import prefect_api

    def start_ray() -> None:
        """A first run is sure to need Ray; a later one may find nothing to do."""
        if job.recompute or not Store(Location.of(job.out)).latest(job.name):
            connect(job.ray_address)
            if job.kind != "ensemble":
                warm_up()

    from flows import lifecycle
    from tasks.connection import connect, ray_scope, warm_up

    lifecycle.inspected[job] = inputs
    with ray_scope(), prefect_api(meanwhile=start_ray):
        console.print_run(job.out, kinds.flow_of(job)(job))


def launch_file(file: JobsFile) -> None:
    if all(job.dry_run for job in file.jobs):
        print("\n".join(map(describe, file.jobs)))
        return

    from flows.nightly import jobs_flow
    from tasks.prefect_server import prefect_api

    with prefect_api():
        jobs_flow(file)
