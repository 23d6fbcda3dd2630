"""A job's runs, each held against the one before."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

import pyarrow as pa

from orbitlib.errors import DamagedFile
from orbitlib.kinds import KINDS
from orbitlib.report.allowance import Allowance
from orbitlib.report.history.checks import last_unchanged
from orbitlib.report.history.courses import class_courses, thinned
from orbitlib.report.history.rejects import describe_rejects
from orbitlib.report.tables import Row, RunTables, Tracking, section_of
from orbitlib.store.comparison import changed_settings, run_rows
from orbitlib.store.layout import Run
from orbitlib.store.query import naming_damage

MAX_RUNS = 400
TESTED_STEPS = 60
TESTED_ROWS = 10_000_000
FOLLOWED_ROWS = 50_000_000

_Found = TypeVar("_Found")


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
    history = {
        "total": len(runs),
        "runs": steps,
        "courses": None,
        "changes": None,
        "damage": [],
        "keep": tables.run.keep,
        "unchanged": last_unchanged(tables.store, tables.run),
        "rejects": describe_rejects(tables),
    }
    if tracking := section_of(tables.run).tracking:
        history |= {"measure": tracking.measure, "noun": tracking.noun}
        if len(shown) > 1:
            history |= _Past(tables, tracking, shown, steps).describe(allowance)
    room = allowance.classes // 4
    for step in reversed(steps):
        step["shifted"] = len({shift["label"] for shift in step["shifts"]})
        step["shifts"] = step["shifts"][:room]
        room -= len(step["shifts"])
    return history


class _Past:
    """Reads earlier runs. One that is damaged is named, and leaves a gap."""

    def __init__(
        self, tables: RunTables, tracking: Tracking, runs: list[Run], steps: list[Row]
    ) -> None:
        self.tables, self.tracking, self.runs, self.steps = tables, tracking, runs, steps
        self.damage: dict[str, None] = {}

    def describe(self, allowance: Allowance) -> Row:
        self._test_steps()
        means = self._means()
        changes = None
        if (before := means.get(len(self.runs) - 2)) and (after := means.get(len(self.runs) - 1)):
            changes = self._last_changes(before, after, allowance)
        flagged = [shift["label"] for step in reversed(self.steps) for shift in step["shifts"]]
        flagged += [row["label"] for row in changes["classes"]] if changes else []
        courses = class_courses(list(means.values()), flagged, allowance) if means else None
        return {
            "courses": courses and courses | {"steps": list(means)},
            "changes": changes,
            "damage": list(self.damage),
        }

    def _read(self, read: Callable[..., _Found], *arguments: object) -> _Found | None:
        try:
            with naming_damage(self.tables.store, self.tables.run.job):
                return read(*arguments)
        except DamagedFile as error:
            self.damage[str(error)] = None
            return None

    def _summary(self, run: Run) -> pa.Table:
        rows = run_rows(self.tables.store, KINDS[run.kind].summary, run)
        return rows.to_table().sort_by("label")

    def _test_steps(self) -> None:
        """Newest first, until the tests have read their share of rows. The last is always done."""
        summaries = [self._read(self._summary, run) for run in self.runs]
        tests = rows = 0
        for index in range(len(self.runs) - 1, 0, -1):
            (old, new), pair = summaries[index - 1 : index + 1], self.runs[index - 1 : index + 1]
            if old and new and new.equals(old) and not self.steps[index]["settings"]:
                self.steps[index] |= {"tested": True, "identical": True}
            elif tests < TESTED_STEPS and rows < TESTED_ROWS:
                where = self.tables.connection, self.tables.store
                self.steps[index] |= self._read(self.tracking.shifts, *where, *pair) or {}
                tests += 1
                rows += sum(map(_rows, pair))

    def _means(self) -> dict[int, pa.Table]:
        """By step. A run with the results of the one before is not read again."""
        is_same = [bool(step.get("identical")) for step in self.steps]
        costs = [0 if same else _rows(run) for run, same in zip(self.runs, is_same, strict=True)]
        shifted = (index for index, step in enumerate(self.steps) if step["shifts"])
        means: dict[int, pa.Table] = {}
        for index in sorted({*thinned(costs, FOLLOWED_ROWS), *shifted}):
            found = means.get(index - 1) if is_same[index] else None
            found = found or self._read(self.tracking.means, self.tables.of(self.runs[index]))
            if found is not None:
                means[index] = found
        return means

    def _last_changes(self, before: pa.Table, after: pa.Table, allowance: Allowance) -> Row | None:
        """The files that changed, and the classes that they touch or that moved."""
        files = self._read(self.tracking.files, self.tables, self.runs[-2], allowance.classes // 2)
        if files is None:
            return None
        touched = {row["label"]: row["files"] for row in files.pop("labels")}
        shifted = {shift["label"] for shift in self.steps[-1]["shifts"]}
        old, new = ({row["label"]: row for row in table.to_pylist()} for table in (before, after))
        classes = []
        for label in old | new:
            was, now = (side.get(label, {"count": 0, "mean": None}) for side in (old, new))
            state = "vanished" if label not in new else "new" if label not in old else "changed"
            if label in shifted or label in touched or was["count"] != now["count"]:
                classes.append(
                    {"label": label, "state": state, "files": touched.get(label, 0)}
                    | {"count_before": was["count"], "count_after": now["count"]}
                    | {"mean_before": was["mean"], "mean_after": now["mean"]}
                    | {"shifted": label in shifted}
                )
        classes.sort(key=_prominence)
        states = [row["state"] for row in classes]
        totals = {state: states.count(state) for state in ("vanished", "new", "changed")}
        return files | {"classes": classes[: allowance.classes], "states": totals}


def _prominence(row: Row) -> tuple[object, ...]:
    moved = max(row["files"], abs(row["count_after"] - row["count_before"]))
    state = ("vanished", "new", "changed").index(row["state"])
    return state, not row["shifted"], -moved, row["label"] or ""


def _rows(run: Run) -> int:
    """Of a series, only one checkpoint is read."""
    return (run.rows or 0) // len(run.settings.get("checkpoints") or [None])
