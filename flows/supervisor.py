"""Run jobs in a driver process, so that a night ends in time and in words whatever befalls that.

Ray ends a driver whose head is lost, the kernel one that is short of memory, and nothing interrupts
a hang in C. The supervisor outlives all three, says what happened, and starts another driver for
the later jobs. Outside `supervising`, jobs run in the calling process.
"""

from __future__ import annotations

import contextlib
import logging
import math
import multiprocessing
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from datetime import UTC, datetime
from typing import Any, TypeVar

import psutil

from flows import console, messages, step
from flows import job as life
from flows.driver import STOPPING_SECONDS
from flows.watchdog import Watchdog
from orbitlib.errors import OrbitError, cause_of
from orbitlib.files.scratch import remove_abandoned_folders
from orbitlib.verdict.verdict import Verdict
from tasks.cluster import slurm
from tasks.job import Job
from tasks.runs import as_task

_R = TypeVar("_R")
# Ctrl-C reaches both processes, and the supervisor alone decides what follows.
_PROGRAM = (
    "import signal, sys; signal.signal(signal.SIGINT, signal.SIG_IGN); sys.path[:] = sys.argv[3:]; "
    "from flows.driver import serve; serve(int(sys.argv[1]), sys.argv[2] == 'True')"
)
_POLL_SECONDS = 0.5
_SLURM_SECONDS = 20
"""A night stops this long before Slurm's time limit."""
_SLURM_STOPPING_SECONDS = 15
"""Slurm kills a job 30 s after it has told it to stop."""
_current: ContextVar[_Supervisor | None] = ContextVar("supervisor", default=None)
_endings: ContextVar[dict[str, str | None] | None] = ContextVar("endings", default=None)
"""Of the night's jobs that have begun, each with the cause of its failure, if it failed."""
_log = logging.getLogger("orbitlib")


class DriverLost(OrbitError):
    """The driver died or was ended, so nothing has been recorded or told."""


@contextlib.contextmanager
def supervising(spent: float = 0) -> Iterator[None]:
    """Deadlines count from here, less the seconds already `spent`. The driver starts at once, while
    the caller imports Prefect."""
    if _current.get():
        yield
        return
    token = _current.set(supervisor := _Supervisor(spent))
    try:
        yield
    finally:
        _current.reset(token)
        supervisor.stop()


def call(function: Callable[..., _R], job: Job, *others: Any) -> _R:
    """`function(job, *others)`, within the job's time limits."""
    if supervisor := _current.get():
        return supervisor.call(function, (job, *others), job)
    return function(job, *others)


def passed_limit(job: Job) -> str | None:
    """Words for the time limit that the job is beyond, if there is one."""
    if not (supervisor := _current.get()):
        return None
    if supervisor.is_past(job.deadline):
        return f"the deadline of {job.deadline:g} s had passed"
    return "Slurm's time limit was near" if supervisor.is_allocation_ending() else None


@contextlib.contextmanager
def night(jobs: Sequence[Job]) -> Iterator[None]:
    """However the block ends, the jobs that it never began are recorded and told of, and then each
    report is written, once. Within another night's block, this does nothing."""
    if _endings.get() is not None:
        yield
        return
    jobs, endings = [job for job in jobs if not job.dry_run], dict[str, str | None]()
    token, has_failed = _endings.set(endings), False
    try:
        yield
    except BaseException as error:
        has_failed, cause = True, cause_of(error) or "skipped, because the night was stopped."
        fail([(job, cause) for job in jobs if job.name not in endings])
        raise
    finally:
        _endings.reset(token)
        failures = {name: cause for name, cause in endings.items() if cause is not None}
        try:
            if any(job.report for job in jobs):
                _call_in_any_case(life.write_reports, jobs, failures)
        except Exception as second:
            if not has_failed:
                raise
            _log.warning("The report was not written: %s", second)


def _note_ending(job: Job, cause: str | None) -> None:
    if (endings := _endings.get()) is not None:
        endings[job.name] = cause


def run_job(job: Job) -> Verdict:
    began = datetime.now(UTC)
    _note_ending(job, None)
    try:
        return call(life.run_job, job)
    except DriverLost as error:
        fail([(job, str(error))], began)
        raise
    except BrokenPipeError:  # the job is done, and only its output had no reader
        raise
    except BaseException as error:
        _note_ending(job, cause_of(error))
        if not isinstance(error, Exception):
            fail([(job, "")], began)
        raise


def fail(failures: Sequence[tuple[Job, str]], since: datetime | None = None) -> None:
    """Tell of jobs that could not do so themselves, each with its cause. The messages go first,
    since the store may be what hangs."""
    if not failures:
        return
    recipients = messages.recipients()
    for job, cause in failures:
        _note_ending(job, cause)
        messages.send(recipients, Verdict.of_failure(job.name, cause), job.out)
    try:
        _call_in_any_case(life.record_failures, failures, since)
    except (OrbitError, OSError) as error:
        _log.warning("The failure was not recorded: %s", error)


def _call_in_any_case(function: Callable[..., None], *arguments: Any) -> None:
    """Past any deadline, and in a new driver if the last has ended."""
    if supervisor := _current.get():
        supervisor.call(function, arguments, None)
    else:
        function(*arguments)


class _Supervisor:
    def __init__(self, spent: float) -> None:
        self._began = time.monotonic() - spent
        self._job: Job | None = None
        self._timeout = self._end_of_allocation = 0.0
        self._is_allocation_ending = False
        self._start()

    def _start(self) -> None:
        self._connection, theirs = multiprocessing.Pipe()
        with theirs:
            words = (theirs.fileno(), console.is_logging(), *sys.path)
            command = [sys.executable, "-P", "-c", _PROGRAM, *map(str, words)]
            self._driver = subprocess.Popen(command, pass_fds=[theirs.fileno()])
        self._watchdog = Watchdog(psutil.Process(self._driver.pid))

    def is_past(self, deadline: float | None) -> bool:
        return time.monotonic() - self._began >= (deadline or math.inf)

    def is_allocation_ending(self) -> bool:
        """Slurm is asked first, and again when its answer falls due: the limit may have risen."""
        if not self._is_allocation_ending and time.time() > self._end_of_allocation:
            self._end_of_allocation = slurm.end_of_job() - _SLURM_SECONDS
            self._is_allocation_ending = time.time() > self._end_of_allocation
        return self._is_allocation_ending

    def call(self, function: Callable[..., _R], arguments: Any, job: Job | None) -> _R:
        """Within the time limits of the `job`, if there is one."""
        if self._driver.poll() is not None or self._watchdog.is_head_lost:
            self._kill()
            self._start()
        self._job, self._timeout = job, job.shard_timeout if job else 0
        self._watchdog.limit(None)
        sys.stdout.flush()
        try:
            with contextlib.suppress(OSError):  # if it has just died, `_follow` says so
                self._connection.send((function, arguments, self._timeout))
            has_returned, value = self._follow()
        except BaseException:  # Prefect must not hear of a signal before the work has stopped
            self.stop()
            raise
        if not has_returned:
            raise value
        return value

    def _follow(self) -> tuple[bool, Any]:
        """Whether the call, or the stage that the driver is in, has returned; and what it returned
        or raised."""
        while True:
            match self._receive():
                case ("returned" | "raised") as ending, value:
                    return ending == "returned", value
                case "stage", name:
                    self._follow_stage(name)
                case "log", (level, line):
                    self._watchdog.phase = line.removesuffix(".")
                    _log.log(level, "%s", line, extra=console.PRINTED)
                case "limit", what:
                    self._watchdog.limit(what)
                case "head", head:
                    self._watchdog.follow_head(head)
                    step.call_nodes(head[0] if head and head[1] else None)

    def _follow_stage(self, name: str) -> None:
        """Inside a Prefect flow, the wait is the stage's task."""

        def stage() -> None:
            has_returned, error = self._follow()
            if not has_returned:
                raise error

        stage.__name__ = name
        try:
            as_task.get()(stage)()
        except DriverLost:
            raise
        except OrbitError:
            pass  # the driver goes on, to record it

    def _receive(self) -> tuple[str, Any]:
        with contextlib.suppress(EOFError, OSError):
            while True:
                if cause := self._overdue() or self._watchdog.complaint(self._timeout):
                    self._kill()
                    raise DriverLost(cause)
                if self._connection.poll(_POLL_SECONDS):
                    return self._connection.recv()
                if self._driver.poll() is not None:
                    break
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._driver.wait(10)
        self._kill()
        raise DriverLost(self._watchdog.cause_of_death(self._driver.returncode))

    def _overdue(self) -> str | None:
        if self._job and self.is_past(self._job.deadline):
            limit, flag = f"The deadline of {self._job.deadline:g} s has passed", "--deadline"
        elif self._job and self.is_allocation_ending():
            limit, flag = "Slurm's time limit is near", "its --time"
        else:
            return None
        return (
            f"{limit}. The next run takes over the finished work; raise {flag} if one night must "
            "do it all."
        )

    def stop(self) -> None:
        """A second signal ends the wait."""
        self._connection.close()
        seconds = _SLURM_STOPPING_SECONDS if slurm.is_on_node() else STOPPING_SECONDS
        try:
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._driver.wait(0 if self._watchdog.is_head_lost else seconds)
        finally:
            self._kill()

    def _kill(self) -> None:
        """With a private Ray, if it has one. A store is whole whenever its writer is killed."""
        self._connection.close()
        family = self._watchdog.family()
        self._driver.kill()
        for process in family:
            with contextlib.suppress(psutil.Error):
                process.kill()
        step.call_nodes(None)
        self._driver.wait(STOPPING_SECONDS)
        remove_abandoned_folders()
