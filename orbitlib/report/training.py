"""A series of checkpoints: how sensitivity, accuracy and the distance to a boundary move."""

from __future__ import annotations

from dataclasses import replace

import pyarrow as pa
import pyarrow.compute as pc

from orbitlib.report.class_curves import class_curves
from orbitlib.report.limits import Limits
from orbitlib.verdict.comparison import MEAN_MEASURE
from orbitlib.verdict.run_tables import Row, RunTables

_CURVES = {
    "growth": MEAN_MEASURE,
    "accuracy": "avg(correct::INT)",
    "boundary": "median(boundary_distance) FILTER (NOT isnan(boundary_distance))",
}


def describe_training(tables: RunTables, limits: Limits) -> Row | None:
    """None for fewer than two checkpoints. A curve is None where the run did not measure it."""
    series = tables.run.settings.get("checkpoints") or []
    if len(series) < 2:
        return None
    names = [checkpoint["name"] for checkpoint in series]
    values = ", ".join(f"{sql} AS {name}" for name, sql in _CURVES.items())
    every_checkpoint = tables.of(replace(tables.run, checkpoint=None))
    rows = every_checkpoint.use("lyapunov").table(
        f"""
        SELECT checkpoint, label, grouping(label) = 1 AS is_overall, count(*) AS count, {values}
        FROM lyapunov GROUP BY GROUPING SETS ((checkpoint, label), (checkpoint))
        """
    )
    overall = {row["checkpoint"]: row for row in rows.filter(pc.field("is_overall")).to_pylist()}
    classes = rows.filter(~pc.field("is_overall"))
    each = [classes.filter(pc.field("checkpoint") == name) for name in names]
    share = replace(limits, curve_values=limits.curve_values // 2 // len(_CURVES))

    def curve(name: str) -> Row | None:
        means = [
            pa.table([t["label"], t["count"], t[name]], ["label", "count", "mean"]) for t in each
        ]
        curves = class_curves(means, [], share)
        return curves and curves | {"overall": [overall.get(n, {}).get(name) for n in names]}

    return {
        "checkpoints": names,
        "steps": [checkpoint["step"] for checkpoint in series],
        "curves": {name: curve(name) for name in _CURVES},
    }
