"""`--slurm FLAGS`: have `srun` get an allocation, run a night there, and wait for it.

The settings go to task 0 on its standard input, which then stays open: its end tells the night that
nobody waits for it any more. The night records and tells of its jobs itself, and reports which it
has dealt with in marked lines of its log. This side does so for the rest.
"""

from __future__ import annotations

import contextlib
import contextvars
import json
import logging
import math
import os
import shlex
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any, cast

from flows import console, messages, supervisor
from flows.job import require_checks_passed
from flows.jobs_file import JobsFile
from orbitlib.errors import CheckFailed, InputError, OrbitError, cause_of
from orbitlib.verdict.verdict import Verdict
from tasks.job import Job

_MARK = "\x1eorbit "
"""No label or path can forge it, since the log escapes control characters."""
_FINDING_SLURM = {"SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_JWT"}
_NO_SRUN = "--slurm needs Slurm's srun, which is not on the PATH. Run this on a login node."
_ERRORS = {kind.__name__: kind for kind in (InputError, CheckFailed)}
_log = logging.getLogger("orbitlib")


def _srun(file: JobsFile, *last_flags: str) -> list[str]:
    """The user's flags override those before them. With `--no-kill`, a job outlives a node."""
    flags = [f"--job-name=orbit-{file.name}", "--no-kill", "--export=ALL"]
    flags += [*shlex.split(file.slurm or ""), "--input=0", "--output=all", "--error=all"]
    return ["srun", *flags, *last_flags, sys.executable, "-P", "-m", "flows", "allocated"]


def _environment() -> dict[str, str]:
    """Within a job, such as one that keeps a schedule, srun would make a step of that job."""
    inherited = ("SLURM", "SRUN_") if "SLURM_JOB_ID" in os.environ else ()
    names = (n for n in os.environ if n in _FINDING_SLURM or not n.startswith(inherited))
    return {name: os.environ[name] for name in names}


def describe(file: JobsFile) -> str:
    """When and where Slurm would start the night. Raises `InputError` if it never would."""
    try:
        answer = subprocess.run(
            _srun(file, "--test-only"), env=_environment(), capture_output=True, errors="replace"
        )
    except FileNotFoundError:
        raise InputError(_NO_SRUN) from None
    if answer.returncode:
        raise _refusal(file, answer.stderr.splitlines())
    return console.printable(" ".join(answer.stderr.split()))


def _refusal(file: JobsFile, lines: list[str]) -> InputError:
    said = " ".join(line.removeprefix("srun: ").removeprefix("error: ") for line in lines)
    return InputError(f'Slurm did not start the night ({said}). Check its flags, "{file.slurm}".')


def run(file: JobsFile, folder: Path | None = None) -> None:
    """End as the night does. Its tasks start in `folder`, or else in the working directory."""
    messages.recipients()
    night = _Night()
    try:
        status = night.wait(file, folder)
        if not night.is_over:
            raise night.error_of_silence(file, status)
    except BaseException:
        untold = [job for job in file.jobs if job.name not in night.told and not night.is_over]
        with supervisor.night(untold):  # which records and tells of them
            raise
    if night.error:
        raise night.error


class _Night:
    """As its log shows it: Slurm's `number` for it, the jobs that it has `told` of, and the `error`
    that it ended with. srun's own status may be that of another task, such as a lost one."""

    def __init__(self) -> None:
        self.number: str | None = None
        self.told: set[str] = set()
        self.is_over = False
        self.error: OrbitError | None = None
        self._last_lines: list[str] = []

    def wait(self, file: JobsFile, folder: Path | None) -> int:
        deadline = max(job.deadline or math.inf for job in file.jobs)
        flags = [f"--immediate={math.ceil(deadline)}"] if deadline < math.inf else []
        pipes: dict[str, Any] = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        pipes |= {"encoding": "utf-8", "errors": "replace"}
        try:
            # A signal makes srun kill its tasks at once, so Ctrl-C must not reach it.
            srun = subprocess.Popen(
                _srun(file, *flags), cwd=folder, env=_environment(), start_new_session=True, **pipes
            )
        except FileNotFoundError:
            raise InputError(_NO_SRUN) from None
        order = json.dumps([file.model_dump(mode="json"), time.time()])
        _in_background(_write, srun.stdin, order)
        results = _in_background(_show_results, srun.stdout)
        log = _in_background(self._follow, srun.stderr)
        try:
            return srun.wait()
        except BaseException:
            if self.number:  # its tasks get SIGTERM, and time to record that
                subprocess.run(["scancel", self.number], env=_environment())
            else:
                srun.terminate()
            srun.wait()
            raise
        finally:
            results.join(5)
            log.join(5)

    def _follow(self, log: IO[str]) -> None:
        for line in log:
            line, is_news, news = line.rstrip("\n").partition(_MARK)
            match json.loads(news) if is_news else None:
                case "number", number:
                    self.number, self._last_lines = number, []
                case "told", name:
                    self.told.add(name)
                case "done", _:
                    self.is_over = True
                case kind, cause:
                    self.is_over, self.error = True, _ERRORS.get(kind, OrbitError)(cause)
                case _ if not self.is_over:  # the rest repeats the error
                    _log.info("%s", line)
                    self._last_lines = [*self._last_lines[-2:], line]

    def error_of_silence(self, file: JobsFile, status: int) -> OrbitError:
        if self.number is None:
            return _refusal(file, self._last_lines)
        return OrbitError(
            f"Slurm's job {self.number} ended with status {status} before its night did "
            f"({' '.join(self._last_lines)}). Run again to resume."
        )


def _in_background(function: Callable[..., None], *arguments: Any) -> threading.Thread:
    """With the caller's context, by which Prefect knows whose log a line belongs to."""
    context = contextvars.copy_context()
    thread = threading.Thread(target=context.run, args=(function, *arguments), daemon=True)
    thread.start()
    return thread


def _write(stream: IO[str], line: str) -> None:
    with contextlib.suppress(OSError):  # srun has ended, and says why
        print(line, file=stream, flush=True)


def _show_results(results: IO[str]) -> None:
    for line in results:
        with contextlib.suppress(OSError):  # a reader that has gone must not end the night
            print(line, end="", flush=True)
        if line.strip():
            _log.info("%s", line.rstrip(), extra=console.PRINTED)


def serve() -> None:
    """The other side, in task 0. It leaves Prefect to the side that waits."""
    _report("number", os.environ["SLURM_JOB_ID"])
    settings, began = json.loads(sys.stdin.readline())
    file = JobsFile.model_validate(settings)
    _in_background(_stop_when_abandoned, sys.stdin.fileno())

    def run_job(job: Job) -> Verdict:
        try:
            return supervisor.run_job(job)
        finally:
            _report("told", job.name)

    try:
        with supervisor.supervising(max(0, time.time() - began)), supervisor.night(file.jobs):
            if file.jobs[0].jobs_file:
                file.run(run_job)
            else:  # from `orbit lyapunov` or its like, whose errors keep their own status
                require_checks_passed([run_job(file.jobs[0])])
    except BaseException as error:
        cause = cause_of(error) or "Slurm stopped the night. Run it again to resume."
        _report(type(error).__name__, cause)
        raise
    _report("done", "")


def _report(topic: str, news: str) -> None:
    with contextlib.suppress(OSError):
        os.write(sys.stderr.fileno(), f"{_MARK}{json.dumps([topic, news])}\n".encode())


def _stop_when_abandoned(descriptor: int) -> None:
    os.read(descriptor, 1)
    signal.pthread_kill(cast(int, threading.main_thread().ident), signal.SIGTERM)
