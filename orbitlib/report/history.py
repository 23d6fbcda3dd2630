"""A job over time: its runs, each class's course through them, and what was left out."""

from __future__ import annotations

import math

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from orbitlib.report.allowance import Allowance
from orbitlib.report.shifts import error_shifts, image_shifts
from orbitlib.report.tables import Row, RunTables
from orbitlib.store.comparison import changed_settings, run_rows
from orbitlib.store.layout import Run

MAX_RUNS = 400
TESTED_STEPS = 60
TESTED_ROWS = 10_000_000
_KINDS = {
    "lyapunov": ("lyapunov_classes", "mean", image_shifts),
    "fit": ("point_classes", "mean_error", error_shifts),
}


def describe_history(tables: RunTables, all_runs: list[Run], allowance: Allowance) -> Row:
    """`all_runs` are the job's, oldest first; only those of the latest one's kind count."""
    runs = [run for run in all_runs if run.kind == tables.run.kind]
    shown = runs[-min(MAX_RUNS, allowance.classes) :]
    steps: list[Row] = [
        {
            "run_id": run.run_id,
            "finished": run.finished,
            "seconds": (run.finished - run.started).total_seconds(),
            "rows": run.rows,
            "reused": run.reused,
            "rejected": run.rejected,
            "settings": changed_settings(shown[index - 1], run) if index else {},
            "tested": False,
            "shifts": [],
        }
        for index, run in enumerate(shown)
    ]
    courses = None
    if tables.run.kind in _KINDS and len(shown) > 1:
        table, value, _ = _KINDS[tables.run.kind]
        summaries = [
            run_rows(tables.store, table, run)
            .to_table(
                {name: pc.field(name) for name in ("label", "count")} | {"x": pc.field(value)}
            )
            .sort_by("label")
            for run in shown
        ]
        _test_steps(tables, shown, summaries, steps)
        courses = _courses(summaries, steps, allowance)
    room = allowance.classes // 4
    for step in reversed(steps):
        step["shifted"] = len({shift["label"] for shift in step["shifts"]})
        step["shifts"] = step["shifts"][:room]
        room -= len(step["shifts"])
    return {"total": len(runs), "runs": steps, "courses": courses, "rejects": _rejects(tables)}


def _test_steps(
    tables: RunTables, runs: list[Run], summaries: list[pa.Table], steps: list[Row]
) -> None:
    """Newest first, until the tests have read their share of rows. The last is always tested."""
    test = _KINDS[tables.run.kind][2]
    tests = rows = 0
    for index in range(len(runs) - 1, 0, -1):
        if len(summaries[index]) and summaries[index].equals(summaries[index - 1]):
            steps[index] |= {"tested": True, "identical": True}
        elif tests < TESTED_STEPS and rows < TESTED_ROWS:
            steps[index] |= test(tables.connection, tables.store, runs[index - 1], runs[index])
            tests += 1
            rows += (runs[index - 1].rows or 0) + (runs[index].rows or 0)


def _courses(summaries: list[pa.Table], steps: list[Row], allowance: Allowance) -> Row | None:
    """Each class's mean in each run, as whole `unit`s above its value in the run before.

    Most nights change little, so these differences are mostly single digits.
    """
    limit = min(allowance.classes, max(10, allowance.history_cells // len(summaries)))
    flagged = [shift["label"] for step in reversed(steps) for shift in step["shifts"]]
    largest = summaries[-1].sort_by([("count", "descending")])["label"][:limit].to_pylist()
    labels = list(dict.fromkeys([*flagged, *largest]))[:limit]
    names = pa.array(labels, pa.string())
    means, overall = np.full((len(labels), len(summaries)), np.nan), []
    for column, summary in enumerate(summaries):
        summary = summary.filter(pc.is_finite(summary["x"]))
        values, counts = summary["x"].to_numpy(), summary["count"].to_numpy()
        rows = pc.index_in(summary["label"], names).fill_null(-1).to_numpy()
        means[rows[rows >= 0], column] = values[rows >= 0]
        overall.append(float(np.average(values, weights=counts)) if counts.sum() else None)
    if np.isnan(means).all():
        return None
    unit = 10.0 ** (math.floor(math.log10(np.nanmax(np.abs(means)) or 1)) - 4)
    changes = []
    for course in means:
        known = ~np.isnan(course)
        row = np.full(len(course), None)
        row[known] = np.diff((course[known] / unit).round().astype(int), prepend=0).tolist()
        changes.append(row)
    return {
        "labels": labels,
        "classes": len(summaries[-1]),
        "unit": unit,
        "changes": changes,
        "overall": overall,
    }


def _rejects(tables: RunTables) -> list[Row]:
    return tables.use("rejects").rows(
        """
        SELECT left(split_part(coalesce(reason, 'unknown'), ': ', 1), 200) AS kind,
               count(*) AS count,
               min_by({'source': source, 'row': row, 'reason': left(reason, 300)},
                      (source, row), 3) AS examples
        FROM rejects GROUP BY kind ORDER BY count DESC, kind LIMIT 20
        """
    )
