"""Notes under `_checked/`, of all that happens to a job without a new run.

<job>.json      when a night last found nothing changed, and where the inputs lay then
<job>.sent      the current run's bad news that has been sent
<job>.accepted  the current run's bad news that has been acknowledged
*.due           when a scheduled jobs file's next night is due, so that a page can tell it is old

A job's notes name their run, and say nothing of any other.
"""

from __future__ import annotations

import contextlib
import json
from collections.abc import Iterable
from dataclasses import replace
from datetime import UTC, datetime
from typing import Any, Literal, NamedTuple

from orbitlib.files.locations import Location
from orbitlib.settings import fingerprint
from orbitlib.store.layout import Run, Store

Mark = Literal["sent", "accepted"]
STAMPED = ("settings", "fingerprint", "settings_stamp", "input_stamp")
"""What a run records of its inputs' places and dates, which can change while its results do not."""


def note_unchanged(store: Store, seen: Run) -> None:
    """`seen` is the job's current run, with tonight's `STAMPED` fields."""
    stamps = {name: getattr(seen, name) for name in STAMPED}
    _write(store, seen, "json", checked=datetime.now(UTC).isoformat(), stamps=stamps)


def is_old_news(store: Store, run: Run) -> bool:
    """Whether a night has passed since this run, and found nothing changed."""
    return "checked" in _read(store, run, "json")


def as_last_seen(store: Store, run: Run) -> Run:
    """With its inputs' places and dates as the last unchanged night found them."""
    return replace(run, **_read(store, run, "json").get("stamps", {}))


def mark(store: Store, run: Run, what: Mark, keys: Iterable[str]) -> None:
    """Note that the findings with these keys have been sent, or accepted."""
    known = marked(store, run, what)
    if new := set(keys) - known:
        _write(store, run, what, keys=sorted(known | new))


def marked(store: Store, run: Run, what: Mark) -> set[str]:
    return set(_read(store, run, what).get("keys", ()))


def _read(store: Store, run: Run, extension: str) -> dict[str, Any]:
    with contextlib.suppress(ValueError, LookupError, TypeError):
        note = json.loads(_note(store, run, extension).read_if_present() or b"{}")
        if note["run_id"] == run.run_id:
            return note
    return {}


def _write(store: Store, run: Run, extension: str, **note: object) -> None:
    _note(store, run, extension).write(json.dumps({"run_id": run.run_id} | note).encode())


def _note(store: Store, run: Run, extension: str) -> Location:
    return store.root / "_checked" / f"{run.job}.{extension}"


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


def forget_notes(store: Store, job: str) -> None:
    """Delete the job's notes, and expect no further night of it."""
    for file in (store.root.at(entry.path) for entry in (store.root / "_checked").entries()):
        if file.suffix == ".due":
            with contextlib.suppress(ValueError, TypeError):
                jobs, *times = json.loads(file.read_if_present() or b"")
                if jobs == [job]:
                    file.remove()
                elif job in jobs:
                    file.write(
                        json.dumps([[each for each in jobs if each != job], *times]).encode()
                    )
        elif file.name.partition(".")[0] == job:
            file.remove()
