"""Notes under `_checked/`, of nights that publish no run: when a job last found nothing changed,
and when the next night of a scheduled jobs file is due, so that a page can tell that it is old."""

from __future__ import annotations

import contextlib
import json
from datetime import UTC, datetime
from typing import NamedTuple

from orbitlib.files.locations import Location
from orbitlib.settings import fingerprint
from orbitlib.store.layout import Run, Store


def note_unchanged(store: Store, run: Run) -> None:
    note = {"run_id": run.run_id, "checked": datetime.now(UTC).isoformat()}
    _note(store, run).write(json.dumps(note).encode())


def last_unchanged(store: Store, run: Run) -> datetime | None:
    """When the job last found that it had the input and the settings of this run."""
    with contextlib.suppress(ValueError, LookupError, TypeError):
        note = json.loads(_note(store, run).read_if_present() or b"{}")
        if note["run_id"] == run.run_id:
            return datetime.fromisoformat(note["checked"])
    return None


def _note(store: Store, run: Run) -> Location:
    return store.root / "_checked" / f"{run.job}.json"


class Due(NamedTuple):
    """The `jobs`' next night `starts` at one time, and should have ended `by` another."""

    jobs: list[str]
    starts: datetime
    by: datetime


def note_due(store: Store, name: str, due: Due | None) -> None:
    """`name` is that of the jobs file. Without a schedule, nothing is due."""
    note = store.root / "_checked" / f"{fingerprint(name)}.due"
    if due:
        note.write(json.dumps([due.jobs, due.starts.isoformat(), due.by.isoformat()]).encode())
    elif note.exists():
        note.remove()


def read_due(store: Store) -> list[Due]:
    found = []
    for entry in (store.root / "_checked").entries():
        with contextlib.suppress(ValueError, TypeError):
            if entry.extension == "due":
                jobs, *times = json.loads(store.root.at(entry.path).read_if_present() or b"")
                found.append(Due(jobs, *map(datetime.fromisoformat, times)))
    return found
