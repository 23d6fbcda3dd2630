"""Why a driver must be ended, or why it has ended, as seen from outside it."""

from __future__ import annotations

import contextlib
import signal
import socket
import time
from urllib.parse import urlsplit

import psutil

SHORTEST_SECONDS = {"model": 10.0, "stall": 60.0}
"""However low `shard_timeout` is. A storage's retries alone can pause for most of a minute."""

_PROBE_SECONDS = 2
_BUSY_SHARE = 0.02
_BUSY_BYTES = 2**20


class Watchdog:
    """`phase` is the driver's last line of log."""

    def __init__(self, process: psutil.Process) -> None:
        self._process, self.phase = process, ""
        self._limited: str | None = None
        self._since, self._activity = time.monotonic(), (0, 0.0, 0)
        self._head: tuple[str, bool] | None = None
        self._probed, self.is_head_lost = 0.0, False
        self._family: set[psutil.Process] = set()

    def limit(self, what: str | None) -> None:
        """A user's code begins, or with None has ended. A new call begins in the same way."""
        self._limited, self._since = what, time.monotonic()

    def follow_head(self, head: tuple[str, bool] | None) -> None:
        """Its address, and whether it is the driver's private one."""
        self._head, self.is_head_lost = head if head and _answers(head[0]) else None, False

    def family(self) -> set[psutil.Process]:
        """All that the driver has started. They are remembered, since its death orphans them."""
        with contextlib.suppress(psutil.Error):
            self._family.update(self._process.children(recursive=True))
        self._family = {process for process in self._family if process.is_running()}
        return self._family

    def complaint(self, timeout: float) -> str | None:
        now = time.monotonic()
        if self._head and now - self._probed > _PROBE_SECONDS:
            self._probed, self.is_head_lost = now, not _answers(self._head[0])
            self.family()
        allowed = max(timeout, SHORTEST_SECONDS["model" if self._limited else "stall"])
        if not self._limited and self._has_moved(allowed):
            self._since = now
        if now - self._since <= allowed:
            return None
        if self._limited:
            return (
                f"{self._limited} did not end in {allowed:.0f} s. Check its code, or raise "
                "--shard-timeout."
            )
        return (
            f'Nothing happened for {allowed:.0f} s after "{self.phase}". Check that the storage '
            "answers, or raise --shard-timeout."
        )

    def _has_moved(self, seconds: float) -> bool:
        """Whether its main thread has woken, or its other threads have done more than idle.

        So no listing, query or download need count its own progress, and none can forget to.
        """
        with contextlib.suppress(psutil.Error):
            process, (wakings, busy, moved) = self._process, self._activity
            files = process.io_counters() if hasattr(process, "io_counters") else None
            now = (
                sum(process.num_ctx_switches()),
                sum(process.cpu_times()[:2]),
                getattr(files, "read_chars", 0) + getattr(files, "write_chars", 0),
            )
            is_busy = now[1] - busy > _BUSY_SHARE * seconds or now[2] - moved > _BUSY_BYTES
            if now[0] != wakings or is_busy:
                self._activity = now
                return True
        return False

    def cause_of_death(self, status: int) -> str:
        """Ray ends a driver without a word when it has lost its head. A private head dies with
        its driver, so only what was seen before counts."""
        address, is_private = self._head or ("", True)
        if self.is_head_lost or not (is_private or _answers(address)):
            return f"Ray's head at {address} was lost. Check its machine, and run again to resume."
        how = f"by {signal.Signals(-status).name}" if status < 0 else f"with status {status}"
        advice = "Check this machine's memory, and run" if status == -signal.SIGKILL else "Run"
        return f'The driver was ended {how} after "{self.phase}". {advice} again to resume.'


def _answers(address: str) -> bool:
    target = urlsplit(f"//{address}")
    with contextlib.suppress(OSError, ValueError):
        socket.create_connection((target.hostname, target.port or 0), timeout=2).close()
        return True
    return False
