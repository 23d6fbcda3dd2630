"""A schedule after its scheduler or its machine has died: orphans, dead runs and missed nights.

`orbit schedule` looks for dead runs when it starts. In a work pool nothing of ours outlives the
head, so there Prefect's server watches each run's heartbeats.
"""

from __future__ import annotations

import contextvars
import logging
import os
import signal
import threading
import time
from datetime import UTC, datetime, timedelta
from typing import Any
from uuid import UUID

import psutil
from prefect.client.orchestration import SyncPrefectClient, get_client
from prefect.client.schemas.filters import (
    DeploymentFilter,
    FlowFilter,
    FlowRunFilter,
    TaskRunFilter,
)
from prefect.client.schemas.objects import FlowRun, StateType
from prefect.client.schemas.sorting import FlowRunSort
from prefect.events import AutomationCore, ChangeFlowRunState, EventTrigger, Posture
from prefect.settings import get_current_settings
from prefect.states import Cancelled, Crashed, State

from flows import messages, supervisor
from flows.driver import STOPPING_SECONDS
from flows.jobs_file import JobsFile
from orbitlib.errors import first_line
from orbitlib.store.publishing import UnfinishedRun, unfinished_runs
from orbitlib.verdict.phrases import dated
from orbitlib.verdict.verdict import Verdict

SCHEDULER = "ORBIT_SCHEDULER"
"""The variable in which `orbit schedule` gives its process id to the runs that it starts."""

_ACTIVE: Any = {"type": {"any_": ["PENDING", "RUNNING", "CANCELLING"]}}
_UNFINISHED: Any = {"type": {"any_": ["SCHEDULED", "PENDING", "RUNNING"]}}
_DIED = "Its process died, as in a power cut. The next run takes over the finished work."
_SILENT = (
    "Its heartbeats stopped, as when Ray's head is lost. The next run takes over the finished work."
)
_MISSED_HEARTBEATS = 3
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


def watch_heartbeats(deployment: UUID) -> None:
    """Have the server mark a run of the deployment Crashed once it falls silent."""
    if not (seconds := get_current_settings().flows.heartbeat_frequency):
        return
    owner = f"prefect.deployment.{deployment}"
    trigger = EventTrigger(
        match={"prefect.resource.id": "prefect.flow-run.*"},
        match_related={"prefect.resource.id": owner},
        for_each={"prefect.resource.id"},
        after={"prefect.flow-run.heartbeat"},
        expect={"prefect.flow-run.*"},
        posture=Posture.Proactive,
        within=timedelta(seconds=_MISSED_HEARTBEATS * seconds),
    )
    crash = ChangeFlowRunState(
        name="Crashed", state=StateType.CRASHED, message=_SILENT, force=False
    )
    automation = AutomationCore(
        name=f"orbit: crash the silent runs of deployment {deployment}",
        trigger=trigger,
        actions=[crash],
        owner_resource=owner,
    )
    try:
        with get_client(sync_client=True) as client:
            known = next(iter(client.read_automations_by_name(automation.name)), None)
            if not known:
                client.create_automation(automation)
            elif getattr(known.trigger, "within", None) != trigger.within:
                # The user may have added actions, such as a notification.
                edited = known.model_dump(exclude={"owner_resource"}) | {"trigger": trigger}
                client.update_automation(known.id, AutomationCore.model_validate(edited))
    except Exception as error:  # such as a quota; it must not stop the night
        _log.warning("Prefect will not notice a lost head: %s", first_line(error))


def tell_of_silent_night(own: FlowRun, file: JobsFile) -> None:
    """If the server gave up the night before, send the message that it could not, and end its
    jobs' flow runs."""
    others: Any = {"not_any_": [own.id]}
    begun: Any = {"is_null_": False}
    not_missed: Any = {"name": {"not_any_": ["Missed"]}}
    earlier = FlowRunFilter(
        deployment_id=_any_of(own.deployment_id), id=others, start_time=begun, state=not_missed
    )
    with get_client(sync_client=True) as client:
        newest_first = FlowRunSort.START_TIME_DESC
        for run in client.read_flow_runs(flow_run_filter=earlier, sort=newest_first, limit=1):
            if run.start_time and run.state and run.state.message == _SILENT:
                cause = f"The night of {dated(run.start_time)} never ended. {_SILENT}"
                _log.warning("%s", cause)
                verdict = Verdict.of_failure(file.name, cause)
                messages.send(messages.recipients(), verdict, file.jobs[0].out)
                _crash_parts(client, run)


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
    runs = client.read_flow_runs(flow_run_filter=which)
    for run in runs:
        _crash_parts(client, run)
        client.set_flow_run_state(run.id, Crashed(message=_DIED), force=True)
    return runs


def _crash_parts(client: SyncPrefectClient, run: FlowRun) -> None:
    """Its jobs' flow runs, and its tasks."""
    _crash(client, FlowRunFilter(parent_flow_run_id=_any_of(run.id), state=_ACTIVE))
    own = TaskRunFilter(flow_run_id=_any_of(run.id), state=_ACTIVE)
    for task in client.read_task_runs(task_run_filter=own):
        client.set_task_run_state(task.id, Crashed(message=_DIED), force=True)
