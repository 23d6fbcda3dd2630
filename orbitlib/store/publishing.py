"""A run, from taking its job to the one write that commits it.

_work/<job>/lock/                  claims (see `locks`)
_work/<job>/attempts/<run>.json    a note of each run that has not finished
_work/<job>/<fingerprint>/         finished shards and checkpoints, which a rerun takes over
_work/<job>/staged/<run>/<table>/  parts in their final form, waiting to be moved
"""

from __future__ import annotations

import contextlib
import json
import logging
import os
import secrets
import time
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any

import pyarrow as pa

from orbitlib.errors import InputError
from orbitlib.locations import Location
from orbitlib.store.layout import Run, Store
from orbitlib.store.locks import JobLock, read_claims
from orbitlib.store.parts import write_part
from orbitlib.store.schemas import FORMAT_VERSION, SCHEMAS, conform, table_of

_log = logging.getLogger(__name__)


class Draft:
    """A run that holds its job. Nothing that it writes is seen until `publish` returns."""

    def __init__(self, store: Store, job: str, kind: str) -> None:
        self.store, self.job, self.kind = store, job, kind
        self.started = datetime.now(UTC)
        self.run_id = f"r{self.started:%Y%m%dT%H%M%S%f}Z-{secrets.token_hex(3)}"
        self.work = store.work(job)
        self.note = self.work / "attempts" / f"{self.run_id}.json"
        self.lock = JobLock(self.work / "lock", self.run_id)
        self.earlier: list[Run] = []
        self._parts = 0

    def staged(self, table: str) -> Location:
        return self.work / "staged" / self.run_id / table

    def write(self, table: str, rows: pa.Table) -> None:
        part = self.staged(table) / f"part-{self._parts:05d}.parquet"
        self._parts += 1
        write_part(part, conform(rows, SCHEMAS[table]))

    def adopt(self, table: str, file: Location) -> None:
        """Take a file that a worker wrote in its final form."""
        move(file, self.staged(table) / file.name)

    def publish(self, **columns: Any) -> Run:
        """Move each table into place, and then write the `runs` row, which alone commits."""
        self.lock.confirm()
        for entry in self.staged("").entries():
            table = entry.base_name
            move(self.staged(table), self.store.folder(table, self.job, self.run_id))
        # A machine whose clock is behind must still produce the job's latest run.
        tick = timedelta(microseconds=1)
        finished = max([datetime.now(UTC), *(run.finished + tick for run in self.earlier)])
        columns |= {"kind": self.kind, "started": self.started, "finished": finished}
        row = table_of("runs", [columns | {"format_version": FORMAT_VERSION}])
        write_part(self.staged("runs") / "part-00000.parquet", row)
        self.lock.confirm()
        move(self.staged("runs"), self.store.folder("runs", self.job, self.run_id))
        return self.store.runs(self.job)[-1]

    def record(self, error: str | None) -> None:
        note = {"kind": self.kind, "started": self.started.isoformat(), "error": error}
        self.note.write(json.dumps(note).encode())


def move(source: Location, target: Location) -> None:
    """One rename where the storage has it; object by object where it does not."""
    if source.is_local:
        Path(target.parent.path).mkdir(parents=True, exist_ok=True)
        Path(source.path).rename(target.path)
        _flush(target.parent)
    elif source.is_folder():
        for entry in source.entries():
            move(source.at(entry.path), target / entry.base_name)
    else:
        source.filesystem.move(source.path, target.path)


def _flush(folder: Location) -> None:
    """After a power cut, a commit must not be found without the renames that came before it."""
    with contextlib.suppress(OSError):
        descriptor = os.open(folder.path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


@contextlib.contextmanager
def open_run(store: Store, job: str, kind: str, keep: int | None = None) -> Iterator[Draft]:
    """Hold the job. A failure keeps finished work for the rerun; unusable input leaves no trace."""
    draft = Draft(store, job, kind)
    was_there = store.root.exists()
    try:
        with draft.lock:
            inherited = {entry.base_name for entry in draft.work.entries()}
            draft.earlier = store.runs(job)
            _remove_unpublished(store, job, draft.earlier)
            (draft.work / "staged").remove()
            draft.record(None)
            try:
                yield draft
            except InputError:
                draft.note.remove()
                _clear(draft, sparing=inherited)
                raise
            except BaseException as error:
                with contextlib.suppress(OSError):
                    draft.staged("").remove()
                    draft.record(str(error) if isinstance(error, Exception) else "")
                raise
            try:
                draft.lock.confirm()
                _clear(draft, sparing={"lock"})
                _prune(store, job, keep)
            except OSError as error:
                _log.warning("The run is finished, but tidying up after it failed: %s", error)
    finally:
        folders = [draft.work / "lock", draft.work, draft.work.parent]
        _remove_if_empty(folders if was_there else [*folders, store.root])


def _clear(draft: Draft, sparing: set[str]) -> None:
    for entry in draft.work.entries():
        if entry.base_name not in sparing:
            draft.work.at(entry.path).remove()


def _remove_if_empty(folders: list[Location]) -> None:
    for folder in folders:
        if folder.is_local:
            with contextlib.suppress(OSError):
                Path(folder.path).rmdir()


def _remove_unpublished(store: Store, job: str, runs: list[Run]) -> None:
    finished = {run.run_id for run in runs}
    for table in (*SCHEMAS, "models"):
        folder = store.job_folder(table, job)
        for entry in folder.entries():
            run_id = entry.base_name.removeprefix("run_id=")
            if not entry.is_file and run_id.startswith("r2") and run_id not in finished:
                folder.at(entry.path).remove()


def _prune(store: Store, job: str, keep: int | None) -> None:
    """The `runs` rows go first, so that no run is ever listed without its tables."""
    if keep is None:
        return
    runs = store.runs(job)
    for run in runs[:-keep]:
        store.folder("runs", job, run.run_id).remove()
    _remove_unpublished(store, job, runs[-keep:])


@dataclass(frozen=True)
class UnfinishedRun:
    job: str
    run_id: str
    kind: str
    started: datetime
    state: str
    error: str


def unfinished_runs(store: Store) -> list[UnfinishedRun]:
    """Runs that are running, failed or were interrupted since their job last finished."""
    finished = {run.run_id for run in store.runs()}
    found = []
    for job in (entry.base_name for entry in (store.root / "_work").entries() if not entry.is_file):
        work = store.work(job)
        alive = {c.run_id for c in read_claims(work / "lock") if c.is_alive(time.time())}
        for entry in (work / "attempts").entries():
            run_id = entry.base_name.removesuffix(".json")
            if entry.extension != "json" or run_id in finished:
                continue
            if (content := work.at(entry.path).snapshot()) is not None:
                note = json.loads(content)
                state = (
                    "running" if run_id in alive else "failed" if note["error"] else "interrupted"
                )
                started = datetime.fromisoformat(note["started"])
                error = note["error"] or ""
                found.append(UnfinishedRun(job, run_id, note["kind"], started, state, error))
    return found
