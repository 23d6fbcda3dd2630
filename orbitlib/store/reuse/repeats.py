"""Whether a night's work has only repeated the last run's results, as after a `touch`."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence

from orbitlib.errors import DamagedFile
from orbitlib.files.locations import Location
from orbitlib.store.layout import Run
from orbitlib.store.publishing import Draft
from orbitlib.store.query import dataset, naming_damage, select

_NO_RESULTS = ("stamp", "model_path", "charts_reused")
"""The columns that say where and when a row came from."""
_COMPARISONS = {"volumes", "regions"}
"""The tables that hold a run against the one before."""


def repeats(draft: Draft, run: Run) -> bool:
    """False too if that run turns out to be damaged, so that the draft replaces it."""
    with contextlib.suppress(DamagedFile), naming_damage(draft.store, run.job):
        return _has_same_results(draft, run)
    return False


def _has_same_results(draft: Draft, run: Run) -> bool:
    """The smallest table is read first, and no part that the draft has linked from that run."""
    if run.manifest is None:
        return False
    sizes = dict.fromkeys((entry.base_name for entry in draft.pending("").entries()), 0)
    for part in run.manifest:
        sizes[part.table] = sizes.get(part.table, 0) + part.bytes
    for table in sorted(sizes.keys() - _COMPARISONS - {"models"}, key=sizes.__getitem__):
        old, new = set(draft.store.parts(table, run)), set(draft.parts(table))
        if _digest(table, [*old - new]) != _digest(table, [*new - old]):
            return False
    models = draft.store.parts("models", run)
    return all(
        old.read() == (draft.pending("models") / old.name).read_if_present() for old in models
    )


def _digest(table: str, parts: Sequence[Location]) -> int | None:
    """Of the rows, in any order. None if there are none."""
    results = f"SELECT COLUMNS(lambda name: name NOT IN {_NO_RESULTS}) FROM rows"
    sql = f"SELECT sum(hash(result)) FROM ({results}) result"
    return select(sql, {"rows": dataset(table, parts)}, "1GB")[0][0].as_py() if parts else None
