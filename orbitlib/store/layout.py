"""Where things are in a store, and which of its runs are finished."""

from __future__ import annotations

import json
import os
import re
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from orbitlib.errors import InputError
from orbitlib.locations import Location
from orbitlib.store.parts import list_parts, parse_part
from orbitlib.store.schemas import FORMAT_VERSION, SCHEMAS, conform

JOB_NAME = r"[a-z][a-z0-9_-]*"
_RUN_PART = re.compile(rf"/job=({JOB_NAME})/run_id=([^/]+)/part-[^/]*\.parquet$")


@dataclass(frozen=True)
class Run:
    """A row of `runs`."""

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

    def parts(self, table: str, run: Run) -> list[Location]:
        return list_parts(self.folder(table, run.job, run.run_id))

    def runs(self, job: str | None = None) -> list[Run]:
        """The finished runs, oldest first."""
        folder = self.job_folder("runs", job) if job else self.root / "runs"
        found = []
        for entry in folder.entries(recursive=True):
            if not (names := _RUN_PART.search(entry.path)):
                continue
            if (content := folder.at(entry.path).snapshot()) is None:  # pruned since the listing
                continue
            (row,) = conform(parse_part(content), SCHEMAS["runs"]).to_pylist()
            if row["format_version"] > FORMAT_VERSION:
                raise InputError(
                    f"{self.root}: run {names[2]} has store format {row['format_version']}, and "
                    f"this release reads up to {FORMAT_VERSION}. Upgrade orbitlib."
                )
            row |= {"job": names[1], "run_id": names[2], "settings": json.loads(row["settings"])}
            found.append(Run(**{name: row[name] for name in Run.__dataclass_fields__}))
        return sorted(found, key=lambda run: (run.finished, run.run_id))

    def latest(self, job: str) -> Run | None:
        return next(reversed(self.runs(job)), None)

    def find(self, name: str) -> Run:
        """The run with this id, or the latest run of the job with this name."""
        runs = self.runs()
        for run in reversed(runs):
            if name in (run.run_id, run.job):
                return run
        jobs = ", ".join(sorted({run.job for run in runs})) or "none"
        raise InputError(f'{self.root}: no finished run or job "{name}". Its jobs: {jobs}.')
