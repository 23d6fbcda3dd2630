"""A run, from taking its job to the one write that commits it.

_work/<job>/lock/                  claims (see `locks`)
_work/<job>/attempts/<run>.json    each run that has not finished, with any error
_work/<job>/<fingerprint>/         finished shards and rounds of fits, which a rerun takes over
_work/<job>/pending/<run>/<table>/ parts in their final form, waiting to be moved
_work/<job>/latest/                a folder on its way into or out of `latest/`
"""

from __future__ import annotations

import contextlib
import json
import logging
import secrets
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Any

import pyarrow as pa

from orbitlib.errors import InputError, OrbitError, cause_of
from orbitlib.files.locations import Location
from orbitlib.store.jobs import claim
from orbitlib.store.latest import jobs_behind, update_latest
from orbitlib.store.layout import Part, Run, Store, damaged
from orbitlib.store.locks import JobLock, read_claims
from orbitlib.store.missing import MissingInputs, missing_to_json, unexpired
from orbitlib.store.parts import count_rows, list_parts, write_part
from orbitlib.store.schemas import FORMAT_VERSION, SCHEMAS, conform, table_of
from orbitlib.store.upkeep import (
    GRACE_SECONDS,
    clear_work,
    faults,
    prune,
    remove_if_empty,
    remove_unpublished,
    set_damaged_aside,
)

_log = logging.getLogger(__name__)


class Draft:
    """A run that holds its job. Nothing that it writes is seen until `publish` returns."""

    def __init__(self, store: Store, job: str, kind: str, keep: int | None = None) -> None:
        self.store, self.job, self.kind, self.keep = store, job, kind, keep
        self.started = datetime.now(UTC)
        self.run_id = f"r{self.started:%Y%m%dT%H%M%S%f}Z-{secrets.token_hex(3)}"
        self.work = store.work(job)
        self.attempt = self.work / "attempts" / f"{self.run_id}.json"
        self.lock = JobLock(self.work / "lock", self.run_id)
        self.earlier: list[Run] = []
        self.reusable: Run | None = None
        """The latest run, unless it is damaged or everything is to be computed again."""
        self.missing: tuple[MissingInputs, ...] = ()
        """What the last run handed on, until tonight's inputs have been counted."""
        self._rows: dict[tuple[str, str], int] = {}
        self._linked: list[tuple[Location, Part]] = []
        self._counted: dict[str, int] = {}

    def pending(self, table: str) -> Location:
        return self.work / "pending" / self.run_id / table

    def write(self, table: str, rows: pa.Table, name: str | None = None) -> None:
        """A table that `SCHEMAS` lacks is a kind's own, and keeps the schema that it is given."""
        part = self.pending(table) / f"{name or f'part-{len(self._rows):05d}'}.parquet"
        self._rows[table, part.name] = len(rows)
        write_part(part, conform(rows, SCHEMAS.get(table, rows.schema)))

    def adopt(self, table: str, file: Location) -> None:
        """Take a file that a worker wrote in its final form. It stays, in case this run dies."""
        self.link(file, Part(table, file.name, file.info().size, count_rows(file)))

    def link(self, file: Location, part: Part) -> None:
        """Take a part of an earlier run as it is."""
        self._linked.append((file, part))

    def expect(self, table: str, rows: int) -> None:
        """Publishing fails unless the table has as many rows as the run has counted."""
        self._counted[table] = rows

    def parts(self, table: str) -> list[Location]:
        """The run's rows so far."""
        linked = [file for file, part in self._linked if part.table == table]
        return [*list_parts(self.pending(table)), *linked]

    def publish(self, **columns: Any) -> Run:
        """Put each table into place, and then write the `runs` row, which alone commits."""
        self.lock.confirm()
        parts = [part for _, part in self._linked]
        for table in (entry.base_name for entry in self.pending("").entries()):
            for file in self.pending(table).entries():
                rows = self._rows.get((table, file.base_name))
                parts.append(Part(table, file.base_name, file.size, rows))
            move(self.pending(table), self._folder(table))
        with ThreadPoolExecutor(16) as pool:
            list(
                pool.map(lambda f: f[0].link_to(self._folder(f[1].table) / f[1].name), self._linked)
            )
        self._require_whole(parts)
        # A machine whose clock is behind must still produce the job's latest run.
        tick = timedelta(microseconds=1)
        finished = max([datetime.now(UTC), *(run.finished + tick for run in self.earlier)])
        columns |= {"kind": self.kind, "started": self.started, "finished": finished}
        columns |= {"keep": self.keep, "parts": [part._asdict() for part in sorted(parts)]}
        columns |= {"losses": missing_to_json(self.missing)}
        row = table_of("runs", [columns | {"format_version": FORMAT_VERSION}])
        write_part(self.pending("runs") / "part-00000.parquet", row)
        self.lock.confirm()
        move(self.pending("runs"), self._folder("runs"))
        update_latest(self.store, self.job, published := self.store.current(self.job))
        return published.runs[-1]

    def _require_whole(self, parts: list[Part]) -> None:
        """By the storage's own listing, which is what a reader will go by."""
        given = [*self._rows.items(), *(((p.table, p.name), p.rows) for _, p in self._linked)]
        for table in {table for (table, _), _ in given} | self._counted.keys():
            sizes = {entry.base_name: entry.size for entry in self._folder(table).entries()}
            own = (part for part in parts if part.table == table)
            stored = sum(part.rows or 0 for part in own if sizes.get(part.name) == part.bytes)
            written = sum(rows or 0 for (each, _), rows in given if each == table)
            if stored < (counted := max(written, self._counted.get(table, 0))):
                raise OrbitError(
                    f"The run counted {counted:,} rows of {table}, but {self.store.root} shows "
                    f"{stored:,}, so nothing was published. Check the storage, and run it again."
                )

    def _folder(self, table: str) -> Location:
        return self.store.folder(table, self.job, self.run_id)

    def record(self, error: str | None) -> None:
        attempt = {"kind": self.kind, "started": self.started.isoformat(), "error": error}
        self.attempt.write(json.dumps(attempt).encode())


def move(source: Location, target: Location) -> None:
    source.move_to(target)


@contextlib.contextmanager
def open_run(
    store: Store,
    job: str,
    kind: str,
    keep: int | None = None,
    grace: float = GRACE_SECONDS,
    recheck: bool = False,
    is_named: bool = False,
    jobs_file: str | None = None,
) -> Iterator[Draft]:
    """Hold the job. Any failure keeps finished work for the rerun.

    Afterwards, earlier runs are checked for damage if the last had any. `recheck` reads them whole.
    A job that `is_named` has that name from its user, and not from its input.
    """
    draft = Draft(store, job, kind, keep)
    was_there = store.root.exists()
    try:
        with draft.lock:
            if jobs_file:
                claim(store, job, jobs_file)
            snapshot = store.snapshot(job)
            draft.earlier = snapshot.runs
            handed_on = (each for run in snapshot.runs[-1:] for each in run.missing)
            draft.missing = unexpired(handed_on, draft.lock.now())
            last_faults = [fault for run in snapshot.runs[-1:] for fault in faults(store, run)]
            is_unsound = bool(snapshot.unreadable or last_faults or recheck)
            draft.reusable = None if is_unsound else next(reversed(snapshot.runs), None)
            for file in [*snapshot.unreadable.values(), *(f.file for f in last_faults)][:3]:
                _log.warning("Recomputing what was lost: %s", file)
            remove_unpublished(store, job, snapshot.runs[-1:])
            (draft.work / "pending").remove()
            draft.record(None)
            try:
                update_latest(store, job, snapshot)
                _update_others(draft)
                yield draft
                draft.lock.confirm()
                update_latest(store, job)  # with the findings, which follow the run
            except BaseException as error:
                with contextlib.suppress(OSError):
                    (draft.work / "pending").remove()
                    draft.record(cause_of(error))
                    if not is_named:
                        _forget_if_never_begun(draft, error)
                raise
            try:
                clear_work(store, job)
                if is_unsound:
                    set_damaged_aside(store, job, recheck)
                    update_latest(store, job)  # a damaged row of `runs` has held it back
                prune(store, job, keep, grace, draft.lock.now())
                store.note_superseded(job)
            except OSError as error:
                _log.warning("The run is finished, but tidying up after it failed: %s", error)
    finally:
        folders = [draft.work / "attempts", draft.work / "lock", draft.work, draft.work.parent]
        remove_if_empty(folders if was_there else [*folders, store.root])


def _update_others(draft: Draft) -> None:
    """`latest/` must also show the jobs that no longer run. One that is running sees to itself."""
    for job in jobs_behind(draft.store):
        lock = draft.store.work(job) / "lock"
        try:
            if job != draft.job:
                with JobLock(lock, draft.run_id, waits=False):
                    update_latest(draft.store, job)
                remove_if_empty([lock, lock.parent])
        except BlockingIOError:
            pass
        except (OSError, InputError) as error:
            _log.warning('latest/ does not show job "%s" yet: %s', job, error)


def _forget_if_never_begun(draft: Draft, error: BaseException) -> None:
    """A new job whose input was refused before any work was done leaves no trace. Its name came
    from that input, such as a mistyped path, so no later run would ever clear it."""
    names = {entry.base_name for entry in draft.work.entries()}
    if isinstance(error, InputError) and not draft.earlier and names <= {"lock", "attempts"}:
        draft.attempt.remove()


@dataclass(frozen=True)
class UnfinishedRun:
    job: str
    run_id: str
    kind: str
    started: datetime
    state: str
    error: str


def record_failure(store: Store, job: str, kind: str, cause: str, since: datetime | None) -> None:
    """Give its cause to a run that began `since` then and was cut off, or else to a new one."""
    draft = Draft(store, job, kind)
    for run in unfinished_runs(store) if since else ():
        if (run.job, run.state) == (job, "interrupted") and since and run.started >= since:
            draft.started, draft.attempt = run.started, draft.attempt.parent / f"{run.run_id}.json"
    draft.record(cause)


def _started(run_id: str) -> datetime:
    return datetime.strptime(run_id[1:16], "%Y%m%dT%H%M%S").replace(tzinfo=UTC)


def unfinished_runs(store: Store) -> list[UnfinishedRun]:
    """Runs that are running, failed or were interrupted since their job last finished, and
    those whose row of `runs` is damaged."""
    snapshot = store.snapshot()
    finished = {run.run_id for run in (*snapshot.runs, *(run for run, _ in snapshot.pruned))}
    found = [
        UnfinishedRun(job, run_id, "", _started(run_id), "damaged", str(damaged(file, job)))
        for (job, run_id), file in snapshot.unreadable.items()
    ]
    for job in (entry.base_name for entry in (store.root / "_work").entries() if not entry.is_file):
        work = store.work(job)
        alive = {c.run_id for c in read_claims(work / "lock") if c.is_alive(time.time())}
        for entry in (work / "attempts").entries():
            run_id = entry.base_name.removesuffix(".json")
            if entry.extension != "json" or run_id in finished:
                continue
            if (content := work.at(entry.path).read_if_present()) is not None:
                attempt = json.loads(content)
                started, error = datetime.fromisoformat(attempt["started"]), attempt["error"] or ""
                ending = "failed" if error else "interrupted"
                state = "running" if run_id in alive else ending
                found.append(UnfinishedRun(job, run_id, attempt["kind"], started, state, error))
    return found
