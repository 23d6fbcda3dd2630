"""What surrounds every flow: its job's lock, its Ray, a watch for cancellation, and its ending."""

from __future__ import annotations

import contextlib
import contextvars
import logging
import os
import signal
import sys
import threading
from collections.abc import Iterator
from typing import Any

from prefect.client.orchestration import get_client
from prefect.context import FlowRunContext
from prefect.states import Cancelled

from flows.jobs.inspection import Inspected
from flows.jobs.settings import GuardedJob, Job
from orbitlib.locations import Location
from orbitlib.store.layout import Run, Store
from orbitlib.store.publishing import open_run
from orbitlib.store.summaries import class_table
from tasks.connection import ray_scope
from tasks.placement import Compute
from tasks.runs import ActiveRun, Guards, leave_artifact

_CANCEL_POLL_SECONDS = 3
_log = logging.getLogger("orbitlib")


def compute_of(job: Job) -> Compute:
    return Compute(job.ray_address, **job.model_dump(include=set(Compute.__dataclass_fields__)))


def guards_of(job: GuardedJob) -> Guards:
    return Guards(job.max_rejected, job.max_vanished)


def recorded(job: Job) -> dict[str, Any]:
    return job.model_dump(mode="json") | {"job": job.name}


@contextlib.contextmanager
def running(job: Job, inspected: Inspected | None) -> Iterator[tuple[ActiveRun, Any]]:
    """Hold the job, and give its inputs. The command looks at them before Prefect starts."""
    inspected = inspected or Inspected(job)
    store = Store(Location.of(job.out))
    with (
        contextlib.redirect_stdout(sys.stderr),  # Ray prints its news of lost nodes
        stopping_on_cancel(),
        ray_scope(),
        open_run(store, job.name, job.kind, job.keep, job.grace, job.recompute) as draft,
    ):
        # What was listed before another run's turn is older than what that run published.
        if draft.lock.has_waited or inspected.latest != next(reversed(draft.earlier), None):
            inspected = Inspected(job)
        yield ActiveRun(draft), inspected.inputs


def unchanged(active: ActiveRun, job: Job, fingerprint: str) -> Run | None:
    """The job's latest run, if it had this input and these settings."""
    earlier = active.draft.earlier
    if (
        job.recompute
        or active.draft.follows_damage
        or not earlier
        or earlier[-1].fingerprint != fingerprint
    ):
        return None
    _log.info("Nothing has changed since run %s, so nothing is published.", earlier[-1].run_id)
    return earlier[-1]


def finish(job: Job, run: Run) -> Run:
    store = Store(Location.of(job.out))
    leave_artifact(run, class_table(store, run))
    if job.report:
        from orbitlib.report import write_report

        write_report(store, Location.of(job.report))
        _log.info("Report: %s", job.report)
    return run


@contextlib.contextmanager
def stopping_on_cancel() -> Iterator[None]:
    """Prefect's cancel only marks a run. A worker or `orbit schedule` then signals its process,
    but nobody does so for a run that was started by hand, or for one job of a file."""
    context = FlowRunContext.get()
    if context is None or context.flow_run is None or context.flow_run.deployment_id:
        yield
        return
    flow_run, over = context.flow_run, threading.Event()
    cancelled = []

    def watch() -> None:
        while not over.wait(_CANCEL_POLL_SECONDS):
            with contextlib.suppress(Exception), get_client(sync_client=True) as client:
                state = client.read_flow_run(flow_run.id).state
                if state and (state.is_cancelling() or state.is_cancelled()) and not over.is_set():
                    cancelled.append(state)
                    os.kill(os.getpid(), signal.SIGTERM)
                    return

    threading.Thread(target=contextvars.copy_context().run, args=(watch,), daemon=True).start()
    try:
        yield
    finally:
        over.set()
        if cancelled:
            # Prefect takes the signal for a crash, unless its own copy of the run has ended.
            flow_run.state = Cancelled()
            context.client.set_flow_run_state(flow_run.id, flow_run.state, force=True)
