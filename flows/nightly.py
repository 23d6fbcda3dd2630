"""The Prefect flow of a jobs file, which schedules point at."""

import contextlib
import logging
import os
from pathlib import Path

from prefect import State, flow
from prefect.context import FlowRunContext
from prefect.states import Cancelled

from flows import allocation, console, recovery
from flows.jobs_file import JobsFile, read_for_a_night
from flows.prefect_runs import check_failed, logging_to_server, run_in_flow, stopping_on_cancel
from flows.supervisor import night, supervising
from orbitlib.errors import CheckFailed, OrbitError

_log = logging.getLogger("orbitlib")


@flow(name="orbit", persist_result=False)
@logging_to_server()
def jobs_flow(jobs: JobsFile | str) -> State | None:
    """Run each job of a jobs file, or of its path."""
    context = FlowRunContext.get()
    deployed = context.flow_run if context and context.flow_run else None
    deployed = deployed if deployed and deployed.deployment_id else None
    if scheduler := os.environ.get(recovery.SCHEDULER):
        console.log_to_stderr()
        recovery.end_with_scheduler(int(scheduler))
    if deployed and not recovery.merge_missed_nights(deployed):
        return Cancelled(name="Missed", message="A later run stands for it.")
    try:
        file = read_for_a_night(jobs) if isinstance(jobs, str) else jobs
        if deployed and deployed.deployment_id and not scheduler:  # in a work pool
            recovery.watch_heartbeats(deployed.deployment_id)
            recovery.tell_of_silent_night(deployed, file)
        if file.slurm:
            folder = Path.home() if deployed else None  # the nodes lack a scheduler's own
            with stopping_on_cancel():
                allocation.run(file, folder)
            return None
        is_watched = deployed or any(job.deadline for job in file.jobs)
        watch = supervising() if is_watched else contextlib.nullcontext()
        with stopping_on_cancel(), watch, night(file.jobs):
            file.run(run_in_flow)
    except CheckFailed as error:
        return check_failed(error)
    except OrbitError as error:
        if scheduler:
            _log.error("The night failed. %s", error)
        raise
    return None
