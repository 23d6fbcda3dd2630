"""When the next night of each scheduled jobs file is due, so that a page can tell it is old."""

from __future__ import annotations

import contextlib
import json
from datetime import datetime
from typing import NamedTuple

from orbitlib.settings import fingerprint
from orbitlib.store.layout import Store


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
                jobs, *times = json.loads(store.root.at(entry.path).snapshot() or b"")
                found.append(Due(jobs, *map(datetime.fromisoformat, times)))
    return found
