"""The Prefect flow of a jobs file, which schedules point at."""

from prefect import flow

from flows.jobs_file import JobsFile, read_jobs
from flows.prefect_runs import run_in_flow, stopping_on_cancel


@flow(name="orbit", persist_result=False)
def jobs_flow(jobs: JobsFile | str) -> None:
    """Run each job of a jobs file, or of its path."""
    with stopping_on_cancel():
        (read_jobs(jobs) if isinstance(jobs, str) else jobs).run(run_in_flow)
