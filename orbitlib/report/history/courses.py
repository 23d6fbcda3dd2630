"""Each class's mean along a sequence of runs or checkpoints, in little room."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from orbitlib.report.allowance import Allowance
from orbitlib.report.tables import Row


def class_courses(
    means: Sequence[pa.Table], first: Iterable[str | None], allowance: Allowance
) -> Row | None:
    """From each step's `label`, `count` and `mean`: whole `unit`s above the value the step before.

    Most nights change little, so these differences are mostly single digits. Of too many classes,
    those that are `first` are kept, then those that have gone, and then the largest.
    """
    limit = min(allowance.classes, max(10, allowance.history_cells // len(means)))
    last = means[-1].sort_by([("count", "descending"), ("label", "ascending")])["label"].to_pylist()
    every = pc.unique(pa.concat_tables(means[::-1])["label"]).to_pylist()
    present = set(last)
    gone = [label for label in every if label not in present]
    labels = list(dict.fromkeys([*first, *gone[: limit // 2], *last, *gone]))[:limit]
    names = pa.array(labels, pa.string())
    courses, overall = np.full((len(labels), len(means)), np.nan), []
    for column, table in enumerate(means):
        table = table.filter(pc.is_finite(table["mean"]))
        values, counts = table["mean"].to_numpy(), table["count"].to_numpy()
        rows = pc.index_in(table["label"], names).fill_null(-1).to_numpy()
        courses[rows[rows >= 0], column] = values[rows >= 0]
        overall.append(float(np.average(values, weights=counts)) if counts.sum() else None)
    if np.isnan(courses).all():
        return None
    unit = 10.0 ** (math.floor(math.log10(np.nanmax(np.abs(courses)) or 1)) - 4)
    changes = []
    for course in courses:
        known = ~np.isnan(course)
        row = np.full(len(course), None)
        row[known] = np.diff((course[known] / unit).round().astype(int), prepend=0).tolist()
        changes.append(row)
    return {
        "labels": labels,
        "gone": [label for label in labels if label not in present],
        "classes": len(every),
        "unit": unit,
        "changes": changes,
        "overall": overall,
    }


def thinned(rows: Sequence[int], budget: int) -> list[int]:
    """Evenly spaced steps that hold about `budget` of the `rows`, with the first and last two."""
    stride = max(1, math.ceil(sum(rows) / budget))
    return sorted({0, max(len(rows) - 2, 0), *range(len(rows) - 1, -1, -stride)})
