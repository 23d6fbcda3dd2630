"""The flow that runs a jobs file, and that schedules point at."""

import logging

from prefect import flow

from flows import console
from flows.jobs.files import JobsFile, read_jobs
from flows.jobs.inspection import describe, flow_of
from flows.lifecycle import stopping_on_cancel
from orbitlib.errors import OrbitError
from tasks.connection import ray_scope

_log = logging.getLogger("orbitlib")


@flow(name="orbit", persist_result=False)
def jobs_flow(jobs: JobsFile | str) -> None:
    """Run each job of a jobs file, or of its path. A failure stops only what depends on it."""
    file = read_jobs(jobs) if isinstance(jobs, str) else jobs
    failures: dict[str, str] = {}
    with stopping_on_cancel(), ray_scope():
        for job in file.jobs:
            if job.depends_on in failures:
                failures[job.name] = f"skipped, because {job.depends_on} failed."
                continue
            try:
                if job.dry_run:
                    print(describe(job))
                else:
                    console.print_run(job.out, flow_of(job)(job))
            except Exception as error:
                is_known = isinstance(error, OrbitError | OSError)
                _log.error("Job %s failed: %s", job.name, error, exc_info=not is_known)
                failures[job.name] = str(error)
    if failures:
        reasons = " ".join(f"{name}: {reason}" for name, reason in failures.items())
        raise OrbitError(f"{len(failures)} of {len(file.jobs)} jobs did not finish. {reasons}")
