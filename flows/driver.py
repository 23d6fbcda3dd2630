"""The process that does a night's work. It holds Ray and torch, and never imports Prefect.

It runs the functions that its supervisor sends, and reports their stages, logs and results. It
stops when the connection closes, so it cannot outlive its supervisor.
"""

from __future__ import annotations

import contextlib
import gc
import io
import logging
import os
import queue
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any, cast

from flows import console, messages
from flows.job import run_job, shared_by_jobs, write_reports
from orbitlib.errors import OrbitError, described, first_line
from orbitlib.verdict.verdict import Verdict
from tasks.cluster.progress import supervisor
from tasks.job import Job
from tasks.runs import as_task

STOPPING_SECONDS = 60
"""In which a driver that is told to stop must record that, tell of it and end Ray."""

_log = logging.getLogger("orbitlib")


def serve(descriptor: int, prints_log: bool) -> None:
    gc.set_threshold(100_000)  # as in `flows.cli.run`
    cast(io.TextIOWrapper, sys.stdout).reconfigure(encoding="utf-8")
    os.set_inheritable(descriptor, False)
    link, parent = _Link(Connection(descriptor)), os.getppid()
    if prints_log:
        console.log_to_stderr()
    _log.setLevel(logging.INFO)
    _log.addHandler(link)
    supervisor.set(link.send)
    as_task.set(link.stage)
    signal.signal(signal.SIGTERM, _interrupt_once)
    with contextlib.suppress(KeyboardInterrupt), shared_by_jobs():
        link.answer_calls()
        signal.signal(signal.SIGTERM, lambda *_: None)
    if link.was_interrupted:  # a killed process closes its socket before it stops being a parent
        time.sleep(1)
    if os.getppid() != parent:  # the supervisor was killed, so nobody else will
        with contextlib.suppress(OrbitError, OSError):
            for job in link.jobs[-1:] if link.was_interrupted else ():
                messages.send(messages.recipients(), Verdict.of_failure(job.name, ""), job.out)
            write_reports(link.jobs, {})
    try:
        sys.stdout.flush()
    except OSError:  # the reader has gone, and Python would complain of it at the exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    gc.freeze()


def _interrupt_once(number: int, frame: object) -> None:
    signal.signal(signal.SIGTERM, lambda *_: None)
    raise KeyboardInterrupt


class _Link(logging.Handler):
    def __init__(self, connection: Connection) -> None:
        super().__init__()
        self._connection, self._sending = connection, threading.Lock()
        self._calls: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._is_busy, self._timeout = False, 0.0
        self.jobs: list[Job] = []
        self.was_interrupted = False

    def send(self, topic: str, news: object) -> None:
        if topic == "limit":
            # The supervisor ends it sooner. This is for code that holds Python's lock, and so
            # keeps this process from noticing that its supervisor has died.
            signal.alarm(int(self._timeout + STOPPING_SECONDS) if news else 0)
        with self._sending, contextlib.suppress(OSError):
            self._connection.send((topic, news))

    def emit(self, record: logging.LogRecord) -> None:
        self.send("log", (record.levelno, record.getMessage()))

    def stage(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def reported(*arguments: Any) -> Any:
            self.send("stage", function.__name__)
            try:
                result = function(*arguments)
            except BaseException as error:
                self.send("raised", OrbitError(first_line(error)))
                raise
            self.send("returned", None)
            return result

        return reported

    def answer_calls(self) -> None:
        threading.Thread(target=self._listen, daemon=True).start()
        while call := self._calls.get():
            function, arguments, self._timeout = call
            self.jobs += arguments if function is run_job else ()
            try:
                reply = "returned", function(*arguments)
                sys.stdout.flush()
            except (OrbitError, OSError, KeyboardInterrupt) as error:
                reply = "raised", error
                self.was_interrupted = function is run_job and isinstance(error, KeyboardInterrupt)
            except Exception as error:  # a fault of this program, which may not even pickle
                traceback.print_exc()
                reply = "raised", OrbitError(described(error)[:1000])
            self._is_busy = False
            self.send(*reply)

    def _listen(self) -> None:
        with contextlib.suppress(EOFError, OSError):
            while call := self._connection.recv():
                self._is_busy = True
                self._calls.put(call)
        self._calls.put(None)
        if self._is_busy:
            signal.pthread_kill(cast(int, threading.main_thread().ident), signal.SIGTERM)
        time.sleep(STOPPING_SECONDS)
        os._exit(1)
