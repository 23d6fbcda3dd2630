"""The flow that runs a jobs file, and that schedules point at."""

import logging

from prefect import flow

from flows import console, kinds
from flows.dry_run import describe
from flows.jobs_file import JobsFile, read_jobs
from flows.lifecycle import stopping_on_cancel
from flows.settings import FitJob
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
            if isinstance(job, FitJob) and job.features_from in failures:
                failures[job.name] = f"skipped, because {job.features_from} failed."
                continue
            try:
                if job.dry_run:
                    print(describe(job))
                else:
                    console.print_run(job.out, kinds.flow_of(job)(job))
            except Exception as error:
                is_known = isinstance(error, OrbitError | OSError)
                _log.error("Job %s failed: %s", job.name, error, exc_info=not is_known)
                failures[job.name] = str(error)
    if failures:
        reasons = " ".join(f"{name}: {reason}" for name, reason in failures.items())
        raise OrbitError(f"{len(failures)} of {len(file.jobs)} jobs did not finish. {reasons}")
