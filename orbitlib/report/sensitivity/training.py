"""A series of checkpoints: how sensitivity, accuracy and the distance to a boundary move."""

from __future__ import annotations

from dataclasses import replace

import pyarrow as pa
import pyarrow.compute as pc

from orbitlib.report.allowance import Allowance
from orbitlib.report.history.courses import class_courses
from orbitlib.report.sensitivity.models import difference
from orbitlib.report.tables import Row, RunTables
from orbitlib.store.comparison import MEASURE

_CURVES = {
    "growth": f"avg({MEASURE}) FILTER (converged AND isfinite({MEASURE}))",
    "accuracy": "avg(correct::INT)",
    "boundary": "median(boundary_distance) FILTER (NOT isnan(boundary_distance))",
}


def describe_training(tables: RunTables, allowance: Allowance) -> Row | None:
    """None for fewer than two checkpoints. A curve is None where the run did not measure it."""
    series = tables.run.settings.get("checkpoints") or []
    if len(series) < 2:
        return None
    names = [checkpoint["name"] for checkpoint in series]
    values = ", ".join(f"{sql} AS {name}" for name, sql in _CURVES.items())
    rows = (
        tables.of(replace(tables.run, checkpoint=None))
        .use("lyapunov")
        .table(
            f"""
            SELECT checkpoint, label, grouping(label) = 1 AS is_overall, count(*) AS count, {values}
            FROM lyapunov GROUP BY GROUPING SETS ((checkpoint, label), (checkpoint))
            """
        )
    )
    overall = {row["checkpoint"]: row for row in rows.filter(pc.field("is_overall")).to_pylist()}
    classes = rows.filter(~pc.field("is_overall"))
    each = [classes.filter(pc.field("checkpoint") == name) for name in names]
    share = replace(allowance, history_cells=allowance.history_cells // 2 // len(_CURVES))

    def curve(name: str) -> Row | None:
        means = [
            pa.table([t["label"], t["count"], t[name]], ["label", "count", "mean"]) for t in each
        ]
        courses = class_courses(means, [], share)
        return courses and courses | {"overall": [overall.get(n, {}).get(name) for n in names]}

    return {
        "checkpoints": names,
        "steps": [checkpoint["step"] for checkpoint in series],
        "curves": {name: curve(name) for name in _CURVES},
        "difference": difference(tables, replace(tables.run, checkpoint=names[0])),
    }
