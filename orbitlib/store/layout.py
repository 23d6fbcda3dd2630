"""Where things are in a store, and which of its runs are finished and whole."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from datetime import datetime
from functools import cached_property
from typing import Any, NamedTuple

import pyarrow as pa

from orbitlib.errors import DamagedFile, InputError
from orbitlib.files.locations import Location
from orbitlib.store.missing import MissingInputs, missing_from_json
from orbitlib.store.parts import count_rows, parse_part
from orbitlib.store.schemas import FORMAT_VERSION, UNLISTED

JOB_NAME = r"[a-z][a-z0-9_-]*"
_RUN_PART = re.compile(rf"/job=({JOB_NAME})/run_id=([^/]+)/part-[^/]*\.parquet$")


class Part(NamedTuple):
    """A file as its run recorded it. A saved model has no `rows`."""

    table: str
    name: str
    bytes: int
    rows: int | None


@dataclass(frozen=True)
class Run:
    """A row of `runs`. Of a series of checkpoints, `checkpoint` is the one meant: the last.

    `written` is when the row was, by the storage's clock. `finished` only ever rises, so after one
    run on a fast clock it tells the order of runs but not their age.
    """

    job: str
    run_id: str
    kind: str
    started: datetime
    finished: datetime
    settings: dict[str, Any]
    device: str
    rows: int
    computed: int
    reused: int
    rejected: int
    fingerprint: str
    keep: int | None = None
    left_out: int | None = None
    settings_stamp: str | None = None
    input_stamp: str | None = None
    tiles: int | None = None
    blocks: list[str] | None = None
    lost_nodes: list[str] | None = None
    release: str | None = None
    checkpoint: str | None = None
    effects: dict[str, str] | None = None
    missing: tuple[MissingInputs, ...] = ()
    written: float = field(default=0.0, compare=False)
    listed: Any = field(default=None, repr=False, compare=False)

    @cached_property
    def manifest(self) -> list[Part] | None:
        """None for a run that recorded no parts."""
        listed = None if self.listed is None else self.listed.as_py()
        return None if listed is None else [Part(**part) for part in listed]


@dataclass(frozen=True)
class Snapshot:
    """The runs at one moment, oldest first, and the `runs` files that could not be read.

    A run that `keep` has pruned is hidden at once, but its files stay for a while, so that a
    reader who began before can finish. `pruned` has those runs, each with the time it was hidden.
    """

    runs: list[Run]
    pruned: list[tuple[Run, float]]
    unreadable: dict[tuple[str, str], Location]

    def require_readable(self, job: str) -> None:
        for (owner, _), file in self.unreadable.items():
            if owner == job:
                raise damaged(file, job)


def damaged(file: Location, job: str, fault: str = "is damaged") -> DamagedFile:
    remedy = f'Run job "{job}" again, which recomputes what was lost.'
    return DamagedFile(f"{file} {fault}. {remedy}", file)


@dataclass(frozen=True)
class Store:
    root: Location

    @classmethod
    def existing(cls, where: str | os.PathLike[str] | Location) -> Store:
        root = Location.of(where)
        if not ((root / "runs").exists() or (root / "_work").exists()):
            raise InputError(f"{root}: no store here. Give the folder that was passed to --out.")
        return cls(root)

    def job_folder(self, table: str, job: str) -> Location:
        return self.root / (f"models/{job}" if table == "models" else f"{table}/job={job}")

    def folder(self, table: str, job: str, run_id: str) -> Location:
        """A run's share of a table, or of "models"."""
        return self.job_folder(table, job) / (run_id if table == "models" else f"run_id={run_id}")

    def work(self, job: str) -> Location:
        return self.root / "_work" / job

    def about(self, job: str) -> Location:
        """The folder for what holds of a job as a whole."""
        return self.root / "_jobs" / job

    def parts(self, table: str, run: Run) -> list[Location]:
        """Raises `DamagedFile` unless all are there as the run recorded them."""
        found = dict(self.check(table, run))
        for file, fault in found.items():
            if fault:
                raise damaged(file, run.job, fault)
        return list(found)

    def check(self, table: str, run: Run) -> Iterator[tuple[Location, str | None]]:
        """Each of the run's files in a table, and what is wrong with it, by a look at its size."""
        folder = self.folder(table, run.job, run.run_id)
        sizes = {entry.base_name: entry.size for entry in folder.entries() if entry.is_file}
        recorded = None if table in UNLISTED else run.manifest
        if recorded is None:
            names = (name for name in sizes if name.endswith(".parquet"))
            recorded = [Part(table, name, -1, None) for name in names]
        for part in (part for part in recorded if part.table == table):
            file, fault = folder / part.name, None
            if part.name not in sizes:
                fault = "is missing"
            elif sizes[part.name] != part.bytes:
                # A part may have been compressed anew, or be of a run that recorded no size.
                rows = count_rows(file) if file.suffix == ".parquet" else None
                fault = "is damaged" if rows is None or part.rows not in (None, rows) else None
            yield file, fault

    def snapshot(self, job: str | None = None) -> Snapshot:
        return self._read(job, self._rows(job))

    def current(self, job: str | None = None) -> Snapshot:
        """Only each job's latest run. The rows that are noted as superseded are not read."""
        rows = self._rows(job)
        with ThreadPoolExecutor(16) as pool:
            jobs = sorted({owner for owner, _ in rows})
            superseded = dict(zip(jobs, pool.map(self._superseded, jobs), strict=True))
        found = self._read(job, {k: row for k, row in rows.items() if k[1] not in superseded[k[0]]})
        if {run.job for run in found.runs} != set(jobs):  # a latest run is damaged, or was deleted
            found = self._read(job, rows)
        return Snapshot(list({run.job: run for run in found.runs}.values()), [], found.unreadable)

    def note_superseded(self, job: str) -> None:
        """Spare `current` the job's history. The caller holds the job."""
        run_ids = {run_id for _, run_id in self._rows(job)}
        if len(run_ids - self._superseded(job)) > 1 and not (found := self.current(job)).unreadable:
            earlier = sorted(run_ids - {run.run_id for run in found.runs})
            (self.about(job) / "superseded").write("\n".join(earlier).encode())

    def _superseded(self, job: str) -> set[str]:
        note = (self.about(job) / "superseded").read_if_present() or b""
        return set(note.decode(errors="replace").split())

    def _rows(self, job: str | None) -> dict[tuple[str, str], pa.fs.FileInfo]:
        """The files of `runs`, by job and run."""
        folder = self.job_folder("runs", job) if job else self.root / "runs"
        return {
            (found[1], found[2]): entry
            for entry in folder.entries(recursive=True)
            if (found := _RUN_PART.search(entry.path))
        }

    def _read(self, job: str | None, entries: dict[tuple[str, str], pa.fs.FileInfo]) -> Snapshot:
        files = {names: self.root.at(entry.path) for names, entry in entries.items()}
        with ThreadPoolExecutor(16) as pool:
            contents = list(
                (map if self.root.is_local else pool.map)(Location.read_if_present, files.values())
            )
        runs, unreadable = [], {}
        for (names, file), content in zip(files.items(), contents, strict=True):
            if content is None:  # pruned since the listing, so the listing may lack its successor
                return self.snapshot(job)
            try:
                written = (entries[names].mtime_ns or 0) / 1e9
                runs.append(self._run(*names, written, parse_part(content)))
            except InputError:
                raise
            except (pa.ArrowException, OSError, ValueError, LookupError, TypeError):
                unreadable[names] = file
        runs.sort(key=lambda run: (run.finished, run.run_id))
        return Snapshot(*split_pruned(runs), unreadable)

    def _run(self, job: str, run_id: str, written: float, table: pa.Table) -> Run:
        (row,) = table.select([name for name in table.column_names if name != "parts"]).to_pylist()
        if row["format_version"] > FORMAT_VERSION:
            raise InputError(
                f"{self.root}: run {run_id} has store format {row['format_version']}, and "
                f"this release reads up to {FORMAT_VERSION}. Upgrade orbitlib."
            )
        settings = json.loads(row["settings"])
        row |= {"job": job, "run_id": run_id, "settings": settings, "written": written}
        row["missing"] = missing_from_json(row.get("losses"))
        row["effects"] = json.loads(row.get("effects") or "null")
        row["release"] = json.loads(row.get("versions") or "{}").get("orbitlib")
        row["checkpoint"] = (settings.get("checkpoints") or [{}])[-1].get("name")
        row["listed"] = table["parts"][0] if "parts" in table.column_names else None
        return Run(**{name: row.get(name) for name in Run.__dataclass_fields__})

    def runs(self, job: str | None = None) -> list[Run]:
        """The finished runs that can be read, oldest first."""
        return self.snapshot(job).runs

    def latest(self, job: str) -> Run | None:
        return next(iter(self.current(job).runs), None)

    def find(self, name: str) -> Run:
        """The run with this id, or the latest of the job with this name. `NAME@previous` is the
        run before it. After either, `@STEP` or `@FILE` chooses a checkpoint of a series."""
        name, _, wanted = name.partition("@")
        snapshot = self.snapshot()
        snapshot.require_readable(name)
        run = next((run for run in snapshot.runs[::-1] if name in (run.run_id, run.job)), None)
        if run is None:
            jobs = ", ".join(sorted({run.job for run in snapshot.runs})) or "none"
            raise InputError(f'{self.root}: no finished run or job "{name}". Its jobs: {jobs}.')
        if wanted.partition("@")[0] == "previous":
            own = [each for each in snapshot.runs if each.job == run.job]
            if not (place := own.index(run)):
                why = "--keep has left" if run.keep else "There is"
                raise InputError(f'{why} no run before {run.run_id} of job "{run.job}".')
            run, wanted = own[place - 1], wanted.partition("@")[2]
        if not wanted:
            return run
        series = run.settings.get("checkpoints") or []
        for checkpoint in series:
            if wanted in (checkpoint["name"], str(checkpoint["step"])):
                return replace(run, checkpoint=checkpoint["name"])
        names = ", ".join(checkpoint["name"] for checkpoint in series)[:200] or "none"
        raise InputError(f'"{name}" has no checkpoint "{wanted}". Its checkpoints: {names}.')


def split_pruned(runs: list[Run]) -> tuple[list[Run], list[tuple[Run, float]]]:
    """Each run with a `keep` hides all but that many of its job's runs up to itself, but none
    that it keeps for their missing inputs."""
    kept: dict[str, list[Run]] = {}
    pruned = []
    for run in runs:
        (own := kept.setdefault(run.job, [])).append(run)
        fuller = {each.run_id for each in run.missing if each.keeps_run}
        for old in own[: -run.keep] if run.keep else ():
            if old.run_id not in fuller:
                own.remove(old)
                pruned.append((old, run.written))
    hidden = {run.run_id for run, _ in pruned}
    return [run for run in runs if run.run_id not in hidden], pruned
