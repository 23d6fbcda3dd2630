"""Run jobs from the command line: inspect first, and only then start Prefect and Ray."""

from __future__ import annotations

import contextlib

from flows import console
from flows.jobs.files import JobsFile
from flows.jobs.inspection import Inspected, describe, flow_of
from flows.jobs.settings import Job
from orbitlib.errors import OrbitError
from orbitlib.kinds import KINDS


def launch_job(job: Job) -> None:
    if job.dry_run:
        print(describe(job))
        return
    inspected = Inspected(job)

    from tasks.prefect_server import prefect_api

    def start_ray() -> None:
        """A first run is sure to need Ray; a later one may find nothing to do."""
        if job.recompute or not inspected.latest:
            with contextlib.suppress(OrbitError):  # the run tries again, and records a failure
                connect(job.ray_address)
                warm_up(KINDS[job.kind].needs_torch)

    from tasks.connection import connect, ray_scope, warm_up

    with ray_scope(), prefect_api(meanwhile=start_ray):
        console.print_run(job.out, flow_of(job)(job, inspected))


def launch_file(file: JobsFile) -> None:
    if all(job.dry_run for job in file.jobs):
        print("\n".join(map(describe, file.jobs)))
        return

    from flows.nightly import jobs_flow
    from tasks.prefect_server import prefect_api

    with prefect_api():
        jobs_flow(file)
