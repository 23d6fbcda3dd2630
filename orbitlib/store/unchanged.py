"""When a job last found its input and settings unchanged, and so published no run."""

from __future__ import annotations

import contextlib
import json
from datetime import UTC, datetime

from orbitlib.files.locations import Location
from orbitlib.store.layout import Run, Store


def note_unchanged(store: Store, run: Run) -> None:
    note = {"run_id": run.run_id, "checked": datetime.now(UTC).isoformat()}
    _note(store, run).write(json.dumps(note).encode())


def last_unchanged(store: Store, run: Run) -> datetime | None:
    """When the job last found that it had the input and the settings of this run."""
    with contextlib.suppress(ValueError, LookupError, TypeError):
        note = json.loads(_note(store, run).snapshot() or b"{}")
        if note["run_id"] == run.run_id:
            return datetime.fromisoformat(note["checked"])
    return None


def _note(store: Store, run: Run) -> Location:
    return store.root / "_checked" / f"{run.job}.json"
