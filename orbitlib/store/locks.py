"""One run of a job at a time, across machines, with nothing but the store to agree through.

A run writes a claim and then lists the claims. It holds the job if no other is alive. Of two runs
that claim at once, at least one sees the other and withdraws, so this needs only a storage that
lists what was written, and no atomic create. A claim dies with its process if that is on this
machine, and otherwise when its heartbeat is a lease old by the storage's own clock.
"""

from __future__ import annotations

import contextlib
import json
import logging
import os
import random
import socket
import threading
import time
from dataclasses import dataclass
from datetime import UTC, datetime

import psutil

from orbitlib.errors import OrbitError
from orbitlib.files.locations import Location

LEASE_SECONDS = 60.0
_log = logging.getLogger(__name__)


def _machine() -> str:
    """A name for this space of process ids. Containers on one host each have their own."""
    first = psutil.Process(psutil.pids()[0])
    return f"{socket.gethostname()} {first.create_time():.1f}"


def _is_running(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@dataclass(frozen=True)
class Claim:
    run_id: str
    machine: str
    pid: int
    last_beat: float

    def is_alive(self, now: float, lease: float = LEASE_SECONDS) -> bool:
        if self.machine == _machine() and not _is_running(self.pid):
            return False
        return now - self.last_beat < lease


def read_claims(folder: Location) -> list[Claim]:
    times = {entry.base_name: entry.mtime_ns / 1e9 for entry in folder.entries() if entry.is_file}
    claims = []
    for name in times:
        run_id, _, kind = name.rpartition(".")
        if kind == "claim" and (content := (folder / name).read_if_present()) is not None:
            owner = json.loads(content)
            beat = max(times[name], times.get(f"{run_id}.beat", 0))
            claims.append(Claim(run_id, owner["machine"], owner["pid"], beat))
    return claims


class JobLock:
    """A job's lock, as a context manager. Entering it waits until no other run holds the job.
    One that never `waits` raises `BlockingIOError` instead."""

    def __init__(
        self, folder: Location, run_id: str, lease: float = LEASE_SECONDS, waits: bool = True
    ) -> None:
        self._folder, self._run_id, self._lease, self._waits = folder, run_id, lease, waits
        self._clock_offset = 0.0
        self._released = threading.Event()
        self._heart = threading.Thread(target=self._beat, daemon=True)

    def __enter__(self) -> JobLock:
        has_waited = False
        try:
            while rival := self._try():
                if not self._waits:
                    raise BlockingIOError(f"Run {rival.run_id} holds the job.")
                if not has_waited:
                    host = rival.machine.split()[0]
                    _log.warning("Waiting for run %s of this job, on %s.", rival.run_id, host)
                has_waited = True
                self._withdraw(self._run_id)
                time.sleep(random.uniform(0.2, min(2.0, self._lease)))
        except BaseException:
            with contextlib.suppress(OSError):
                self._withdraw(self._run_id)
            raise
        self._heart.start()
        return self

    def __exit__(self, *error: object) -> None:
        self._released.set()
        self._heart.join()
        with contextlib.suppress(OSError):  # a claim that stays behind dies by itself
            self._withdraw(self._run_id)

    def now(self) -> datetime:
        """The time by the storage's clock, which all machines share."""
        return datetime.fromtimestamp(time.time() + self._clock_offset, UTC)

    def confirm(self) -> None:
        """Fail if a later run took the job while this one was suspended or cut off."""
        (self._folder / f"{self._run_id}.beat").write(b"")
        if not (self._folder / f"{self._run_id}.claim").exists():
            raise OrbitError(
                f"Run {self._run_id} was out of touch with the store for over {self._lease:.0f} s, "
                "and another run took over its job. It published nothing."
            )

    def _try(self) -> Claim | None:
        """Claim the job, and return a living rival if there is one."""
        owner = json.dumps({"machine": _machine(), "pid": os.getpid()})
        claims: dict[str, Claim] = {}
        while self._run_id not in claims:
            with contextlib.suppress(FileNotFoundError):  # the last holder removed the folder
                (self._folder / f"{self._run_id}.claim").write(owner.encode())
                claims = {claim.run_id: claim for claim in read_claims(self._folder)}
        now = claims.pop(self._run_id).last_beat
        self._clock_offset = now - time.time()
        for claim in claims.values():
            if claim.is_alive(now, self._lease):
                return claim
            self._withdraw(claim.run_id)
        for entry in self._folder.entries():
            if entry.extension == "draft":  # half written by a killed run; a living one tries again
                self._folder.at(entry.path).remove()
        return None

    def _withdraw(self, run_id: str) -> None:
        for kind in ("beat", "claim"):  # nothing would find a beat without its claim
            (self._folder / f"{run_id}.{kind}").remove()

    def _beat(self) -> None:
        # A file of its own, so that a late beat cannot bring back a claim that was taken away.
        while not self._released.wait(self._lease / 6):
            with contextlib.suppress(OSError):
                (self._folder / f"{self._run_id}.beat").write(b"")
