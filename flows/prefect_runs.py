"""A job as a Prefect flow run: its tasks, its log, its artifact, and a watch for cancellation."""

from __future__ import annotations

import contextlib
import contextvars
import functools
import logging
import os
import re
import signal
import threading
from collections.abc import Callable, Iterator
from typing import Any

import prefect
import pyarrow as pa
from prefect.artifacts import create_markdown_artifact
from prefect.cache_policies import NO_CACHE
from prefect.client.orchestration import get_client
from prefect.context import FlowRunContext
from prefect.logging.handlers import APILogHandler
from prefect.states import Cancelled, Failed, State

from flows.console import printable
from flows.job import require_checks_passed
from flows.supervisor import run_job
from orbitlib.errors import CheckFailed
from orbitlib.report.verdicts import lines, title
from orbitlib.store.layout import Run
from orbitlib.store.summaries import summary_table
from orbitlib.verdict.verdict import Verdict
from tasks.job import Job
from tasks.runs import as_task

_CANCEL_POLL_SECONDS = 3
_ARTIFACT_ROWS = 1000
_log = logging.getLogger("orbitlib")


def run_in_flow(job: Job) -> Verdict:
    verdicts: list[Verdict] = []

    @prefect.flow(name=f"orbit-{job.kind}", flow_run_name=job.name, persist_result=False)
    def flow(settings: dict[str, Any]) -> State | None:
        before = as_task.set(_task)
        try:
            with logging_to_server(), stopping_on_cancel():
                verdicts.append(run_job(job))
        finally:
            as_task.reset(before)
        _log_verdict(verdicts[0])
        if run := job.store.latest(job.name):
            _leave_artifact(run, summary_table(job.store, job.summary, run))
        try:
            require_checks_passed(verdicts)
        except CheckFailed as error:
            return check_failed(error)
        return None

    with contextlib.suppress(CheckFailed):  # the verdict says so
        flow(job.model_dump(mode="json"))
    if FlowRunContext.get():  # that of the jobs file, which is the one that people open
        _log_verdict(verdicts[0])
    return verdicts[0]


def check_failed(error: CheckFailed) -> State:
    """The state of a flow whose work was done. The flow's caller gets the error.

    Prefect names an event after the state's name, so under another name no automation on
    `prefect.flow-run.Failed` would fire.
    """
    return Failed(message=str(error), data=error)


class _ToServer(APILogHandler):
    def format(self, record: logging.LogRecord) -> str:
        return super().format(record) if record.exc_info else printable(record.getMessage())

    def emit(self, record: logging.LogRecord) -> None:
        if FlowRunContext.get():  # a thread of ours belongs to no run
            super().emit(record)


@contextlib.contextmanager
def logging_to_server() -> Iterator[None]:
    """Each line goes to the flow run or task that it comes from."""
    # An outer flow has added a handler, or Prefect has, for PREFECT_LOGGING_EXTRA_LOGGERS.
    if any(isinstance(handler, APILogHandler) for handler in _log.handlers):
        yield
        return
    _log.setLevel(logging.INFO)
    _log.addHandler(handler := _ToServer())
    try:
        yield
    finally:
        _log.removeHandler(handler)


def _log_verdict(verdict: Verdict) -> None:
    """The driver prints it to standard output, which no server sees."""
    text = "\n- ".join(map(printable, [title(verdict), *lines(verdict.findings)]))
    level = logging.WARNING if verdict.level.is_bad else logging.INFO
    prefect.get_run_logger().log(level, "%s", text)


def _task(function: Callable[..., Any]) -> Callable[..., Any]:
    """The store decides what is reused, so Prefect neither caches nor persists."""

    @prefect.task(
        name=function.__name__.replace("_", " "), cache_policy=NO_CACHE, persist_result=False
    )
    @functools.wraps(function)
    def task(*args: Any) -> Any:
        try:
            return function(*args)
        except SystemError as error:
            # Prefect turns SIGTERM into an exception. If that is raised inside Ray's C code, it
            # comes out wrapped in a SystemError, which Prefect would take for a failure.
            if isinstance(error.__cause__, prefect.exceptions.TerminationSignal):
                raise error.__cause__ from None
            raise

    # Prefect would otherwise search every element of a million-image listing for futures.
    return lambda *args: task(*map(prefect.utilities.annotations.quote, args))


def _leave_artifact(run: Run, table: pa.Table) -> None:
    """Show a run's class table in Prefect's UI."""

    def cell(value: object) -> str:
        if isinstance(value, str):  # as entities, a label's marks are neither Markdown nor HTML
            return re.sub(r"[^\w ]|(?<!\w)_|_(?!\w)", lambda mark: f"&#{ord(mark[0])};", value)
        return "" if value is None else f"{value:.6g}" if isinstance(value, float) else str(value)

    rows = [table.column_names, ["---"] * table.num_columns]
    rows += [[cell(v) for v in row.values()] for row in table[:_ARTIFACT_ROWS].to_pylist()]
    shown = (
        f" (the first {_ARTIFACT_ROWS:,} of {len(table):,})" if len(table) > _ARTIFACT_ROWS else ""
    )
    create_markdown_artifact(
        "\n".join(f"| {' | '.join(row)} |" for row in rows),
        key=f"{run.job.replace('_', '-')}-classes",
        description=f"Run {run.run_id}{shown}",
    )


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
