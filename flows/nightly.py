"""The Prefect flow of a jobs file, which schedules point at."""

from prefect import State, flow

from flows.jobs_file import JobsFile, read_jobs
from flows.prefect_runs import check_failed, run_in_flow, stopping_on_cancel
from orbitlib.errors import CheckFailed


@flow(name="orbit", persist_result=False)
def jobs_flow(jobs: JobsFile | str) -> State | None:
    """Run each job of a jobs file, or of its path."""
    try:
        with stopping_on_cancel():
            (read_jobs(jobs) if isinstance(jobs, str) else jobs).run(run_in_flow)
    except CheckFailed as error:
        return check_failed(error)
    return None
