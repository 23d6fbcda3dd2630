"""What the page shows of a job over time: its runs, what changed last, and each class's mean."""

from __future__ import annotations

from orbitlib.report.class_curves import class_curves
from orbitlib.report.commands import literal, query_command, run_table
from orbitlib.report.limits import Limits
from orbitlib.report.rejects import describe_rejects
from orbitlib.store.layout import Run
from orbitlib.verdict.history import STATES, TRACKING, History
from orbitlib.verdict.run_tables import Row, RunTables


def describe_history(tables: RunTables, history: History, total: int, limits: Limits) -> Row:
    """`total` counts the job's runs, of which `history` may hold only the latest."""
    runs, room = list[Row](), limits.classes // 4
    for run, step in zip(history.runs[::-1], history.steps[::-1], strict=True):
        shifts = [vars(shift) | {"cause": cause} for cause, shift in step.shifts[:room]]
        room -= len(shifts)
        runs.append(
            {
                "run_id": run.run_id,
                "finished": run.finished,
                "seconds": (run.finished - run.started).total_seconds(),
                "rows": run.rows,
                "reused": run.reused,
                "rejected": run.rejected,
                "settings": step.settings,
                "tested": step.tested,
                "shifted": len(step.shifted),
                "shifts": shifts,
            }
        )
    classes, changes = history.classes[: limits.classes], None
    flagged = [label for step in reversed(history.steps) for label in step.shifted]
    flagged += [change.label for change in classes]
    curves = history.means and class_curves(list(history.means.values()), flagged, limits)
    if history.files:
        changes = {
            "classes": classes,
            "states": {state: sum(c.state == state for c in history.classes) for state in STATES},
            "counts": history.files.counts,
            "files": history.files.files,
            "query": query_command(tables.store, _changed_files_sql(*history.runs[-2:])),
            "rejects": history.rejects,
            "rejects_query": query_command(tables.store, _new_rejects_sql(*history.runs[-2:])),
        }
    tracking = TRACKING.get(tables.run.kind)
    return {
        "total": total,
        "runs": runs[::-1],
        "measure": tracking and tracking.measure,
        "noun": tracking and tracking.noun,
        "curves": curves | {"steps": list(history.means)} if curves else None,
        "changes": changes,
        "rejects": describe_rejects(tables),
    }


def _new_rejects_sql(before: Run, after: Run) -> str:
    rejects = (
        f"SELECT source, row, reason FROM {run_table('rejects', r)}" for r in (after, before)
    )
    return f"{' EXCEPT '.join(rejects)} ORDER BY ALL"


def _changed_files_sql(before: Run, after: Run) -> str:
    if after.kind == "fit":
        counts = ", ".join(
            f"count(*) FILTER (run_id = {literal(run.run_id)}) AS {name}"
            for name, run in (("before", before), ("after", after))
        )
        return (
            f"SELECT source, {counts} FROM points_history WHERE job = '{after.job}' GROUP BY source"
        )
    old, new = (
        f"SELECT path, label, sha256 FROM {run_table('lyapunov', r)}" for r in (before, after)
    )
    return (
        f"SELECT 'before' AS run, * FROM ({old} EXCEPT {new}) UNION ALL "
        f"SELECT 'after', * FROM ({new} EXCEPT {old}) ORDER BY path"
    )
