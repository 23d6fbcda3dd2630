"""`latest/<table>/`: each job's current run and nothing else, for readers that only list files.

Such a reader must get a whole run or an error. Every path has its run's id, so one that listed the
old run cannot open the new. On a disk, one exchange of folders replaces a job's share of a table.
Where that takes several steps, the share meanwhile holds a file that is no Parquet, on which every
reader fails.
"""

from __future__ import annotations

import hashlib
import logging
import re
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor

from orbitlib.errors import DamagedFile
from orbitlib.files.locations import Location
from orbitlib.settings import fingerprint
from orbitlib.store.layout import Run, Snapshot, Store
from orbitlib.store.parts import list_parts, opened, read_part, write_part
from orbitlib.store.schemas import SCHEMAS, UNLISTED, conform
from orbitlib.store.upkeep import tables_of

# A long listing comes in pages. So the one sorts before the parts, and the other after them.
_ARRIVING, _LEAVING = "incomplete.parquet", "replaced.parquet"
_NO_PARQUET = b"This run is being replaced, or its job was stopped or is damaged. See README.md.\n"
_ENDING = f"-{fingerprint({table: s.names for table, s in SCHEMAS.items()})[:6]}.parquet"
"""Of every part's name, so that a release which adds a column renews them all."""
_SHOWN = re.compile(r"/([^/]+)/job=([^/]+)/run_id=[^/]+/[^/]+$")

_README = """\
# An orbitlib store

Read `latest/<table>/`. It holds each job's current run, and nothing else:

    pandas.read_parquet("latest/lyapunov")
    polars.read_parquet("latest/lyapunov")
    duckdb.sql("FROM 'latest/lyapunov/**/*.parquet'")

- The column `job` tells jobs apart. A series has rows for each `checkpoint`.
- A read can fail while a job publishes. Read again. If it keeps failing on `incomplete.parquet` or
  `replaced.parquet`, run the job that the path names.
- The tables' folders beside `latest/` hold every run, so there a row appears once for each.
- Change no file: on a disk, those in `latest/` are the same files as their run's.

`orbit runs .` lists the runs. orbitlib's docs/store.md describes the tables.
"""
_log = logging.getLogger("orbitlib")


def update_latest(store: Store, job: str, snapshot: Snapshot | None = None) -> None:
    """Make `latest/` show the job's current run. It writes nothing if it does so already.

    The caller holds the job's lock, and may give a `snapshot` of the job that it has taken since.
    """
    snapshot = snapshot or store.current(job)
    if snapshot.unreadable:  # which run is current is then unknown
        return
    present: dict[str, set[Location]] = defaultdict(set)
    for table, owner, file in _shown(store):
        if owner == job:
            present[table].add(file)
    run = snapshot.runs[-1] if snapshot.runs else None
    tables = {*present, *tables_of(snapshot.runs[-1:])} - {"models", "runs"}
    for table in [*sorted(tables), "runs"]:
        folder = store.root / "latest" / table / f"job={job}"
        wanted = _wanted(store, run, table, folder) if run else {}
        if wanted.keys() == present[table]:
            continue
        if not (readme := store.root / "README.md").exists():
            readme.write(_README.encode())
        try:
            if run and wanted:
                store.parts(table, run)  # raises if one is damaged
            if folder.is_local:
                _exchange(folder, wanted, store.work(job) / "latest")
            else:
                _replace(folder, present[table], wanted)
        except DamagedFile as error:
            _log.warning("%s cannot be read. %s", folder, error)
            (next(iter(wanted)).parent / _ARRIVING).write(_NO_PARQUET)


def jobs_behind(store: Store) -> list[str]:
    """Those that an earlier release ran last, and those whose replacement was cut off.
    A job's row of `runs` is the last of its files to be replaced."""
    shown = _shown(store)
    done = {job for table, job, file in shown if table == "runs" and file.name.endswith(_ENDING)}
    cut_off = {job for _, job, file in shown if file.name in (_ARRIVING, _LEAVING)}
    folders = (entry.base_name for entry in (store.root / "runs").entries())
    jobs = {name.removeprefix("job=") for name in folders if name.startswith("job=")}
    return sorted(jobs - done | cut_off)


def _shown(store: Store) -> list[tuple[str, str, Location]]:
    """The files in `latest/`, each with its table and its job."""
    return [
        (found[1], found[2], store.root.at(entry.path))
        for entry in (store.root / "latest").entries(recursive=True)
        if entry.is_file and (found := _SHOWN.search(entry.path))
    ]


def _wanted(store: Store, run: Run, table: str, folder: Location) -> dict[Location, Location]:
    """The files that `folder` should hold, each with its source. Equal names mean equal rows."""
    source = store.folder(table, run.job, run.run_id)
    if table in UNLISTED or run.manifest is None:
        parts = list_parts(source)
    else:
        parts = [source / part.name for part in run.manifest if part.table == table]
    wanted = {}
    for part in parts:
        name = part.name.removesuffix(".parquet")
        if table in UNLISTED and table != "runs":  # it can be written again
            name += f"-{hashlib.sha256(part.read()).hexdigest()[:8]}"
        wanted[folder / source.name / f"{name}{_ENDING}"] = part
    return wanted


def _exchange(folder: Location, wanted: dict[Location, Location], spare: Location) -> None:
    """On a disk, a run's folder comes and goes whole, since a listing there takes a while."""
    spare.remove()
    links = {spare / new.parent.name / new.name: part for new, part in wanted.items()}
    _link(folder.parent.name, links)
    if not spare.exchange(folder):
        (barrier := folder / "run_id=none" / _LEAVING).write(_NO_PARQUET)
        arriving = spare.entries()
        for old in {folder.at(entry.path) for entry in folder.entries()} - {barrier.parent}:
            old.move_to(spare / "old" / old.name)
        for new in arriving:
            spare.at(new.path).move_to(folder / new.base_name)
        barrier.parent.remove()
    spare.remove()


def _replace(folder: Location, present: set[Location], wanted: dict[Location, Location]) -> None:
    stale, arriving = present - wanted.keys(), {new.parent for new in wanted}
    barriers = [old / _LEAVING for old in {file.parent for file in stale}]
    barriers += [new / _ARRIVING for new in arriving]
    for barrier in barriers:
        barrier.write(_NO_PARQUET)
    # A copy that was cut off may be there in part, so all are made again.
    with ThreadPoolExecutor(16) as pool:
        list(pool.map(Location.remove, present.difference(barriers)))
    _link(folder.parent.name, wanted)
    for barrier in barriers:
        (barrier if barrier.parent in arriving else barrier.parent).remove()
    if not wanted:
        folder.remove()


def _link(table: str, sources: dict[Location, Location]) -> None:
    """A part of an earlier release is written anew, since readers want one set of columns."""

    def link(target: Location, part: Location) -> None:
        with opened(part) as parquet:
            names = parquet.schema_arrow.names
        if table not in SCHEMAS or names == SCHEMAS[table].names:
            part.link_to(target)
        else:
            write_part(target, conform(read_part(part, SCHEMAS[table].names), SCHEMAS[table]))

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(link, sources, sources.values()))
