"""A schedule after its scheduler or its machine has died: orphans, dead runs and missed nights."""

from __future__ import annotations

import contextvars
import logging
import os
import signal
import threading
import time
from datetime import UTC, datetime
from typing import Any

import psutil
from prefect.client.orchestration import SyncPrefectClient, get_client
from prefect.client.schemas.filters import (
    DeploymentFilter,
    FlowFilter,
    FlowRunFilter,
    TaskRunFilter,
)
from prefect.client.schemas.objects import FlowRun
from prefect.states import Cancelled, Crashed, State

from flows import supervisor
from flows.driver import STOPPING_SECONDS
from flows.jobs_file import JobsFile
from orbitlib.errors import first_line
from orbitlib.store.publishing import UnfinishedRun, unfinished_runs

SCHEDULER = "ORBIT_SCHEDULER"
"""The variable in which `orbit schedule` gives its process id to the runs that it starts."""

_ACTIVE: Any = {"type": {"any_": ["PENDING", "RUNNING", "CANCELLING"]}}
_UNFINISHED: Any = {"type": {"any_": ["SCHEDULED", "PENDING", "RUNNING"]}}
_DIED = "Its process died, as in a power cut. The next run takes over the finished work."
_log = logging.getLogger("orbitlib")


def _any_of(*values: object) -> Any:
    """A criterion of Prefect's filters, each of which has a class of its own."""
    return {"any_": list(values)}


def end_with_scheduler(pid: int) -> None:
    """Stop this process as SIGTERM would, once that one is no longer above it."""

    def watch() -> None:
        while pid in (parent.pid for parent in psutil.Process().parents()):
            time.sleep(0.5)
        os.kill(os.getpid(), signal.SIGTERM)
        limit = time.monotonic() + STOPPING_SECONDS
        while psutil.Process().children() and time.monotonic() < limit:
            time.sleep(0.5)
        time.sleep(5)  # Prefect would try for minutes to reach a server that died with it
        os._exit(128 + signal.SIGTERM)

    threading.Thread(target=watch, daemon=True).start()


def merge_missed_nights(own: FlowRun) -> bool:
    """Cancel the deployment's other overdue runs. False if a later one has started, as it does in
    a work pool, which then stands for this one too. Runs that were asked for by hand all stay."""
    if not (own.auto_scheduled and own.expected_start_time):
        return True
    with get_client(sync_client=True) as client:
        overdue: Any = {"before_": datetime.now(UTC)}
        which = FlowRunFilter(
            deployment_id=_any_of(own.deployment_id),
            state=_UNFINISHED,
            expected_start_time=overdue,
        )
        runs = client.read_flow_runs(flow_run_filter=which)
        others = [run for run in runs if run.auto_scheduled and run.id != own.id]
        missed = [run for run in others if run.state and run.state.is_scheduled()]
        for run in missed:
            state: State = Cancelled(name="Missed", message=f"Run {own.name} stands for it.")
            client.set_flow_run_state(run.id, state, force=True)
    if missed:
        _log.info("This night also stands for %d that were missed.", len(missed))
    started = (run.expected_start_time for run in others if run not in missed)
    return not any(time and time > own.expected_start_time for time in started)


def crash_dead_runs(file: JobsFile, flow_name: str) -> None:
    """Before a scheduler starts: mark the runs that an earlier one left Running.

    That is done in the background, since a lock from before a reboot takes a minute to expire.
    """
    with get_client(sync_client=True) as client:
        left = client.read_flow_runs(
            flow_filter=FlowFilter(name=_any_of(flow_name)),
            deployment_filter=DeploymentFilter(name=_any_of(file.name)),
            flow_run_filter=FlowRunFilter(state=_ACTIVE),
        )
    if left:
        arguments = (_crash_when_idle, file, left, datetime.now(UTC))
        threading.Thread(target=contextvars.copy_context().run, args=arguments, daemon=True).start()


def _crash_when_idle(file: JobsFile, left: list[FlowRun], now: datetime) -> None:
    """A run that still holds one of its jobs is alive, under another scheduler."""
    since = min(run.start_time or now for run in left)

    def attempts(state: str) -> list[UnfinishedRun]:
        return [
            run
            for job in file.jobs
            for run in unfinished_runs(job.store)
            if (run.job, run.state) == (job.name, state) and run.started >= since
        ]

    try:
        while any(run.started < now for run in attempts("running")):
            time.sleep(5)
        with get_client(sync_client=True) as client:
            dead = _crash(
                client, FlowRunFilter(id=_any_of(*(run.id for run in left)), state=_ACTIVE)
            )
        for run in dead:
            _log.warning("Run %s never ended, and is now Crashed.", run.name)
        cut = {run.job for run in attempts("interrupted") if dead}
        with supervisor.night(jobs := [job for job in file.jobs if job.name in cut]):
            supervisor.fail([(job, _DIED) for job in jobs], since)
    except Exception as error:  # it must not stop tonight's run
        _log.warning("Dead runs were not marked: %s", first_line(error))


def _crash(client: SyncPrefectClient, which: FlowRunFilter) -> list[FlowRun]:
    """Those flow runs, with their jobs' flow runs and their tasks."""
    runs = client.read_flow_runs(flow_run_filter=which)
    for run in runs:
        _crash(client, FlowRunFilter(parent_flow_run_id=_any_of(run.id), state=_ACTIVE))
        own = TaskRunFilter(flow_run_id=_any_of(run.id), state=_ACTIVE)
        for task in client.read_task_runs(task_run_filter=own):
            client.set_task_run_state(task.id, Crashed(message=_DIED), force=True)
        client.set_flow_run_state(run.id, Crashed(message=_DIED), force=True)
    return runs
