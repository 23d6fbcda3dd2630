"""The cards of a job over time: what changed last, each class's mean, its runs and its rejects.

What a past night found is read from its stored findings, and nothing is tested again.
"""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, TypeVar

from orbitlib.errors import DamagedFile
from orbitlib.report.cards import (
    ORANGE,
    Limits,
    axis,
    card,
    chart,
    class_lines,
    command,
    dots,
    literal,
    run_table,
    table,
)
from orbitlib.store.layout import Run
from orbitlib.store.query import naming_damage
from orbitlib.verdict.comparison import MEAN_MEASURE, MEASURE
from orbitlib.verdict.files import ChangedFiles, changed_clouds, changed_images, changed_rejects
from orbitlib.verdict.night import stored_findings
from orbitlib.verdict.phrases import dated, name
from orbitlib.verdict.run_tables import Row, RunTables, changed_settings, numerical_settings
from orbitlib.verdict.verdict import Finding, Level

MOST_RUNS = 400
READ_ROWS = 50_000_000
_REASONS = 50
_LONGEST_REASON = 200
_LONGEST_SETTING = 300
_SHIFTS = ("growth", "new_growth", "error")
"""The topics whose `labels` are classes with a shifted mean."""
_MEANS = {
    "lyapunov": (
        MEASURE,
        "lyapunov",
        f"SELECT label, count(*) AS count, {MEAN_MEASURE} AS mean FROM lyapunov GROUP BY label",
    ),
    "fit": ("error", "point_classes", "SELECT label, count, mean_error AS mean FROM point_classes"),
}
"""By kind of job: what its classes are followed on, the table that has it, and the query."""
_Classes = dict[str | None, Row]
_Read = TypeVar("_Read")


@dataclass
class History:
    """`runs` are the job's, oldest first, and end with that of `tables`. A damaged one leaves a
    gap, and is named in `damage`."""

    tables: RunTables
    runs: list[Run]
    limits: Limits
    damage: list[str] = field(default_factory=list)

    def changes(self) -> Iterator[Row]:
        """How the latest run differs from the one before, however long ago that was."""
        tables, run, most = self.tables, self.tables.run, self.limits.rows // 2
        if not self.runs[1:] or run.kind not in _MEANS:
            return
        before, when = self.runs[-2], f"On {dated(run.finished)}"
        old, new = self._read(self._classes, before), self._classes(run)
        compare = changed_clouds if run.kind == "fit" else changed_images
        if not (old and (files := self._read(compare, tables, before, most))):
            return
        if classes := _changed_classes(old, new, files):
            caption = f"{when}, against the run before. Means are of {_MEANS[run.kind][0]}."
            yield card(
                "Classes that changed", caption, table(classes[:most], len(classes)), wide=True
            )
        if files.counts:
            yield _changed_files(tables, before, files, files.counts)
        if (rejects := self._read(changed_rejects, tables, before, most)) and rejects.new:
            rows = [
                {"File": row["source"], "Row": row["row"], "Reason": row["reason"]}
                for row in rejects.listed
            ]
            sql = f"{_rejects_sql(run)} EXCEPT {_rejects_sql(before)} ORDER BY ALL"
            listing = command(tables.store, sql) if len(rows) < rejects.new else None
            caption = f"{when}, these were left out. In the run before they were not."
            yield card("New rejects", caption, table(rows, rejects.new), listing, wide=True)

    def past(self) -> Iterator[Row]:
        runs, store = self.runs[-min(MOST_RUNS, self.limits.rows) :], self.tables.store
        if len(runs) > 1:
            findings = [self._read(stored_findings, store, run) or [] for run in runs]
            if self.tables.run.kind in _MEANS:
                yield from self._curves(runs, findings)
            rows = list(map(_run_row, runs, [None, *runs], findings))
            yield card("Runs", "", table(rows[::-1], len(self.runs)), wide=True)
        yield from _rejects(self.tables)
        settings = numerical_settings(self.tables.run).items()
        listed = " · ".join(
            f"{key} = {_brief(value)}" for key, value in settings if value is not None
        )
        yield card("Settings that decide the numbers", listed, wide=True)

    def _read(self, function: Callable[..., _Read], *arguments: object) -> _Read | None:
        try:
            with naming_damage(self.tables.store, self.tables.run.job):
                return function(*arguments)
        except DamagedFile as error:
            self.damage.append(str(error))
            return None

    def _classes(self, run: Run) -> _Classes:
        _, source, sql = _MEANS[run.kind]
        rows = self.tables.of(run).use(source).rows(f"{sql} ORDER BY count DESC, label")
        return {row["label"]: row for row in rows}

    def _curves(self, runs: list[Run], findings: list[list[Finding]]) -> Iterator[Row]:
        """Of too many classes, those that shifted come first, and then those that have gone."""
        shifted = [
            {label for f in own if f.topic in _SHIFTS for label in f.numbers.get("labels", ())}
            for own in findings
        ]
        rows = sum(run.rows or 0 for run in runs) if runs[0].kind == "lyapunov" else 0
        read = {n: self._read(self._classes, runs[n]) for n in runs_to_read(len(runs), rows)}
        means = {n: {c: row["mean"] for c, row in own.items()} for n, own in read.items() if own}
        overall = [_weighted_mean(own) for own in read.values() if own]
        if all(mean is None for mean in overall):
            return
        latest = means[max(means)]
        gone = [label for own in means.values() for label in own if label not in latest]
        ranked = dict.fromkeys([*(c for own in shifted[::-1] for c in own), *gone, *latest])
        labels = list(ranked)[: self.limits.lines]
        times = {n: f"{runs[n].finished:%Y-%m-%d %H:%M:%S}" for n in means}
        traces = class_lines(list(times.values()), list(means.values()), overall, labels)
        rings = [
            (times[n], means[n].get(c), name(c)) for n in means for c in labels if c in shifted[n]
        ]
        if rings:
            x, y, text = zip(*rings, strict=True)
            ring = {"color": ORANGE, "size": 11, "symbol": "circle-open"}
            traces.append(dots("shifted beyond chance", x, y, text=text, marker=ring))
        upward = f"mean {_MEANS[runs[0].kind][0]}"
        figure = chart(traces, axis("run, UTC", type="date"), upward)
        caption = f"It holds {len(labels):,} of {len(ranked):,} classes, and {len(means):,} runs."
        yield card("Classes across runs", caption, figure, wide=True)


def runs_to_read(count: int, rows: float) -> list[int]:
    """Evenly spaced runs of about `READ_ROWS` rows in all, with the first and the last two."""
    spaced = range(count - 1, -1, -max(1, math.ceil(rows / READ_ROWS)))
    return sorted({0, count - 2, *spaced})


def _weighted_mean(classes: _Classes) -> float | None:
    known = [row for row in classes.values() if row["mean"] is not None]
    count = sum(row["count"] for row in known)
    return sum(row["count"] * row["mean"] for row in known) / count if count else None


def _run_row(run: Run, before: Run | None, findings: list[Finding]) -> Row:
    news = [each.headline for each in findings if each.level is not Level.OK]
    settings = changed_settings(before, run) if before else {}
    changes = [
        f"{key}: " + " → ".join(_brief(value, 8 if "sha256" in key else 60) for value in pair)
        for key, pair in settings.items()
    ]
    return {
        "Finished": f"{run.finished:%Y-%m-%d %H:%M}",
        "Level": findings[0].level.words if findings else None,
        "Findings": "\n".join(news) or None,
        "Seconds": round((run.finished - run.started).total_seconds()),
        "Rows": run.rows,
        "Reused": run.reused,
        "Rejected": run.rejected,
        "Changed settings": "\n".join(changes) or None,
    }


def _brief(setting: Any, longest: int = _LONGEST_SETTING) -> str:
    """As text, cut short: a setting may list thousands of files."""
    text = setting if isinstance(setting, str) else json.dumps(setting, ensure_ascii=False)
    return text if len(text) <= longest else text[:longest] + "…"


def _changed_classes(old: _Classes, new: _Classes, files: ChangedFiles) -> list[Row]:
    """Those whose files or count changed: first the vanished, then the new, then by how many."""
    ranked = []
    for label in old | new:
        was, now = (side.get(label, {"count": 0, "mean": None}) for side in (old, new))
        place = 0 if label not in new else 1 if label not in old else 2
        if size := max(files.labels.get(label, 0), abs(now["count"] - was["count"])):
            row = {"Class": name(label), "State": ("vanished", "new", "changed")[place]}
            row |= {"Count before": was["count"], "Count after": now["count"]}
            row |= {"Mean before": was["mean"], "Mean after": now["mean"]}
            ranked.append(((place, -size, name(label)), row))
    return [row for _, row in sorted(ranked, key=lambda pair: pair[0])]


def _changed_files(
    tables: RunTables, before: Run, files: ChangedFiles, counts: dict[str, int]
) -> Row:
    rows = [
        {
            "File": file.path,
            "Change": file.change,
            "Class": file.label,
            "Former path": file.old_path if file.old_path != file.path else None,
            "Former class": name(file.old_label) if file.old_label != file.label else None,
        }
        for file in files.files
    ]
    total = sum(counts.values())
    listing = (
        command(tables.store, changed_files_sql(before, tables.run)) if len(rows) < total else None
    )
    changes = ", ".join(f"{count:,} {change}" for change, count in counts.items())
    caption = f"On {dated(tables.run.finished)}: {changes}."
    return card("Files that changed", caption, table(rows, total), listing, wide=True)


def changed_files_sql(before: Run, after: Run) -> str:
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


def _rejects_sql(run: Run) -> str:
    return f"SELECT DISTINCT source, row, reason FROM {run_table('rejects', run)}"


def _rejects(tables: RunTables) -> Iterator[Row]:
    """The commonest kinds of reason, each with three examples."""
    rows = tables.use("rejects").rows(
        f"""
        SELECT left(split_part(coalesce(reason, 'unknown'), ': ', 1), {_LONGEST_REASON}) AS "Kind",
               count(*) AS "Inputs", count(*) OVER () AS total,
               array_to_string(min_by(
                   concat(source, ', row ' || row, ': ' || left(reason, 300)), (source, row), 3
               ), chr(10)) AS "Examples"
        FROM (SELECT DISTINCT source, row, reason FROM rejects)
        GROUP BY "Kind" ORDER BY "Inputs" DESC, "Kind" LIMIT {_REASONS}
        """
    )
    if totals := [row.pop("total") for row in rows]:
        listing = command(tables.store, f"{_rejects_sql(tables.run)} ORDER BY reason, source, row")
        caption = "Inputs that the latest run left out."
        yield card("Rejects", caption, table(rows, totals[0]), listing, wide=True)
