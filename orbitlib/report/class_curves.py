"""Each class's mean along a sequence of runs or checkpoints, encoded compactly."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from orbitlib.report.limits import Limits
from orbitlib.verdict.run_tables import Row


def class_curves(
    means: Sequence[pa.Table], first: Iterable[str | None], limits: Limits
) -> Row | None:
    """From each step's `label`, `count` and `mean`. A curve is stored as its `changes` from step to
    step, in whole multiples of `unit`.

    Most nights change little, so these differences are mostly single digits. Of too many classes,
    those that are `first` are kept, then those that have gone, and then the largest.
    """
    limit = min(limits.classes, max(10, limits.curve_values // len(means)))
    last = means[-1].sort_by([("count", "descending"), ("label", "ascending")])["label"].to_pylist()
    every = pc.unique(pa.concat_tables(means[::-1])["label"]).to_pylist()
    present = set(last)
    gone = [label for label in every if label not in present]
    labels = list(dict.fromkeys([*first, *gone[: limit // 2], *last, *gone]))[:limit]
    names = pa.array(labels, pa.string())
    curves, overall = np.full((len(labels), len(means)), np.nan), []
    for column, table in enumerate(means):
        table = table.filter(pc.is_finite(table["mean"]))
        values, counts = table["mean"].to_numpy(), table["count"].to_numpy()
        rows = pc.index_in(table["label"], names).fill_null(-1).to_numpy()
        curves[rows[rows >= 0], column] = values[rows >= 0]
        overall.append(float(np.average(values, weights=counts)) if counts.sum() else None)
    if np.isnan(curves).all():
        return None
    unit = 10.0 ** (math.floor(math.log10(np.nanmax(np.abs(curves)) or 1)) - 4)
    changes = []
    for curve in curves:
        known = ~np.isnan(curve)
        row = np.full(len(curve), None)
        row[known] = np.diff((curve[known] / unit).round().astype(int), prepend=0).tolist()
        changes.append(row)
    return {
        "labels": labels,
        "gone": [label for label in labels if label not in present],
        "classes": len(every),
        "unit": unit,
        "changes": changes,
        "overall": overall,
    }
