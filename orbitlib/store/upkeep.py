"""Check a store's runs, set damaged ones aside, and delete those that are no longer wanted."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Iterable, Iterator
from dataclasses import replace
from datetime import datetime
from pathlib import Path

from orbitlib.errors import DamagedFile
from orbitlib.files.locations import Location
from orbitlib.store.layout import Run, Store, damaged, split_pruned
from orbitlib.store.missing import unexpired
from orbitlib.store.parts import opened
from orbitlib.store.schemas import SCHEMAS

GRACE_SECONDS = 3600.0
"""How long the files of a pruned run stay, for readers who began before it was pruned."""

_log = logging.getLogger("orbitlib")


def tables_of(runs: Iterable[Run]) -> list[str]:
    """The declared tables with `runs` first, "models", and any others that these runs have."""
    own = (part.table for run in runs for part in run.manifest or ())
    return list(dict.fromkeys([*SCHEMAS, "models", *own]))


def faults(store: Store, run: Run, thorough: bool = False) -> Iterator[DamagedFile]:
    """What is wrong with a run's files. A `thorough` check reads every page of every part."""
    rows = {}
    tables = tables_of([]) if run.manifest is None else {part.table for part in run.manifest}
    for table in sorted(tables):
        for file, fault in store.check(table, run):
            if fault:
                yield damaged(file, run.job, fault)
            elif thorough and file.suffix == ".parquet":
                try:
                    with opened(file) as parquet:
                        rows[file] = sum(map(len, parquet.iter_batches(4096, use_threads=False)))
                except DamagedFile as error:
                    yield error
    if thorough and run.manifest is None and run.kind == "lyapunov":
        folder = store.folder("lyapunov", run.job, run.run_id)
        if sum(count for file, count in rows.items() if file.parent == folder) != run.rows:
            yield damaged(folder, run.job, "lacks rows")


def verify(store: Store, job: str | None = None) -> tuple[int, list[DamagedFile]]:
    """How many runs there are, and every fault in them."""
    snapshot = store.snapshot(job)
    found = [damaged(file, owner) for (owner, _), file in snapshot.unreadable.items()]
    found += [fault for run in snapshot.runs for fault in faults(store, run, thorough=True)]
    return len(snapshot.runs) + len(snapshot.unreadable), found


def set_damaged_aside(store: Store, job: str, thorough: bool) -> None:
    """Once a whole run has followed them, so that they no longer stop a query of the history."""
    snapshot = store.snapshot(job)
    earlier = (run for run in snapshot.runs[:-1] if any(faults(store, run, thorough)))
    for run_id in [*(run_id for _, run_id in snapshot.unreadable), *(r.run_id for r in earlier)]:
        aside = store.root / "_damaged" / job / run_id
        for table in tables_of(snapshot.runs):
            if (folder := store.folder(table, job, run_id)).exists():
                folder.move_to(aside / table)
        _log.warning("Run %s was damaged, and is now in %s.", run_id, aside)


def prune(store: Store, job: str, keep: int | None, grace: float, now: datetime) -> None:
    """Delete the runs that were hidden over `grace` seconds ago. A `runs` row goes first, so that
    no run is ever listed without its tables."""
    snapshot = store.snapshot(job)
    pruned = snapshot.pruned
    if snapshot.runs:  # tonight's `keep` counts even if tonight published nothing
        *earlier, last = snapshot.runs
        tonight = replace(last, keep=keep, missing=unexpired(last.missing, now))
        pruned += split_pruned([*earlier, tonight])[1]
    # A time far ahead is that of a wrong clock, and must not be waited for.
    expired = [run for run, hidden in pruned if abs(now.timestamp() - hidden) >= grace]
    for run in expired:
        store.folder("runs", job, run.run_id).remove()
    if expired:
        remove_unpublished(store, job, expired)


def remove_unpublished(store: Store, job: str, like: Iterable[Run]) -> None:
    """Delete the folders that no `runs` row owns, in the tables that runs `like` those have."""
    rows = store.job_folder("runs", job).entries(recursive=True)
    owned = {_run_id(store.root.at(row.path).parent) for row in rows if row.extension == "parquet"}
    for table in tables_of(like):
        for entry in store.job_folder(table, job).entries():
            folder = store.root.at(entry.path)
            if (
                not entry.is_file
                and _run_id(folder).startswith("r2")
                and _run_id(folder) not in owned
            ):
                folder.remove()


def clear_work(store: Store, job: str) -> None:
    """Delete the job's unfinished work, but not its lock."""
    for entry in store.work(job).entries():
        if entry.base_name != "lock":
            store.root.at(entry.path).remove()


def remove_if_empty(folders: list[Location]) -> None:
    for folder in folders:
        if folder.is_local:
            with contextlib.suppress(OSError):
                Path(folder.path).rmdir()


def _run_id(folder: Location) -> str:
    return folder.name.removeprefix("run_id=")
