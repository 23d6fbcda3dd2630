"""How far the driver has come: a meter for the user, and news for the process that watches it."""

from __future__ import annotations

import contextlib
import logging
import time
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

_LINE_EVERY_SECONDS = 30
_log = logging.getLogger("orbitlib")

supervisor: ContextVar[Callable[[str, object], None]] = ContextVar(
    "supervisor", default=lambda topic, news: None
)
"""Sends a topic and its news to the supervisor, if there is one."""


@contextlib.contextmanager
def time_limited(what: str) -> Iterator[None]:
    """For a user's code, which can be busy for ever. The block has `shard_timeout` to end."""
    supervisor.get()("limit", what)
    try:
        yield
    finally:
        supervisor.get()("limit", None)


class Meter:
    """A progress bar on standard error, or a line now and then where that is a log file."""

    def __init__(self, title: str, total: int, unit: str) -> None:
        self._title, self._total, self._unit, self._done = title, total, unit, 0
        self._started = self._logged = time.monotonic()
        console = Console(stderr=True)
        self._bar = Progress(
            BarColumn(),
            TextColumn("{task.description}", markup=False),
            console=console,
            transient=True,
            disable=not console.is_terminal,
            redirect_stdout=False,
        )
        self._task = self._bar.add_task(self._text(), total=total)

    def __enter__(self) -> Meter:
        _log.info("%s: %s %s.", self._title, f"{self._total:,}", self._unit)
        if not self._bar.disable:
            self._bar.start()
        return self

    def __exit__(self, *error: object) -> None:
        if not self._bar.disable:
            self._bar.stop()
        _log.info("%s", self._text())

    def show(self, done: int) -> None:
        self._done = done
        self._bar.update(self._task, completed=self._done, description=self._text())
        if self._bar.disable and time.monotonic() - self._logged > _LINE_EVERY_SECONDS:
            self._logged = time.monotonic()
            _log.info("%s", self._text())

    def _text(self) -> str:
        text = f"{self._title}: {self._done:,}/{self._total:,} {self._unit}"
        if not self._done:
            return text
        rate = self._done / max(time.monotonic() - self._started, 1e-9)
        left = timedelta(seconds=round((self._total - self._done) / rate))
        return f"{text}, {rate:,.2f}/s, {left} left"
