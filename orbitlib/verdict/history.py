"""A job's runs, each tested against the one before, and how the latest differs."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Literal, TypeVar

import pyarrow as pa

from orbitlib.errors import DamagedFile
from orbitlib.store.layout import Run
from orbitlib.store.query import naming_damage
from orbitlib.store.summaries import run_rows
from orbitlib.verdict.comparison import MEAN_MEASURE, MEASURE, SOLVER_TOLERANCE, pair_images
from orbitlib.verdict.files import (
    ChangedFiles,
    ChangedRejects,
    changed_clouds,
    changed_images,
    changed_rejects,
)
from orbitlib.verdict.regressions import error_shifts
from orbitlib.verdict.run_tables import RunTables
from orbitlib.verdict.settings import Differences, changed_settings
from orbitlib.verdict.shifts import Shift

TESTED_STEPS = 60
TESTED_ROWS = 10_000_000
FOLLOWED_ROWS = 50_000_000
STATES = ("vanished", "new", "changed")

Cause = Literal["same", "new", "error"]
"""The same images moved, new images are unlike the old, or the held-out error moved."""
Change = Literal[
    "classes", "moved", "incomparable", "files", "counts", "rejects", "same", "steady", "untested"
]
"""The most serious first. Classes vanished or shifted; the same images moved; the run before cannot
be read; files, class counts or rejects changed; nothing did; no class shifted; none was tested."""
_Found = TypeVar("_Found")


@dataclass(frozen=True)
class Step:
    """A run against the one before. `shifts` are the significant ones, and `moved` is the same
    images' mean difference, if that is beyond the solver's tolerance."""

    settings: Differences
    tested: bool = False
    identical: bool = False
    shifts: tuple[tuple[Cause, Shift], ...] = ()
    moved: float | None = None

    @property
    def shifted(self) -> list[str | None]:
        return list(dict.fromkeys(shift.label for _, shift in self.shifts))


@dataclass(frozen=True)
class ClassChange:
    """`state` is one of `STATES`, and `files` counts those of the class that changed."""

    label: str | None
    state: str
    shifted: bool
    files: int
    count_before: int
    count_after: int
    mean_before: float | None
    mean_after: float | None


@dataclass(frozen=True)
class History:
    """One of `steps` to each of `runs`. By a run's index, `means` has its classes' `label`, `count`
    and `mean`. `files`, `classes` and `rejects` are the latest run's changes. `damage` names what
    is lost."""

    runs: tuple[Run, ...]
    steps: tuple[Step, ...]
    means: dict[int, pa.Table]
    files: ChangedFiles | None = None
    classes: tuple[ClassChange, ...] = ()
    rejects: ChangedRejects = field(default_factory=ChangedRejects)
    damage: tuple[str, ...] = ()

    @property
    def vanished(self) -> list[str | None]:
        return [each.label for each in self.classes if each.state == "vanished"]

    @property
    def change(self) -> Change:
        """The most serious way in which the latest run differs from the one before."""
        last = self.steps[-1]
        if self.vanished or last.shifts:
            return "classes"
        if last.moved:
            return "moved"
        if not self.files:
            return "incomparable"
        if self.files.counts:
            return "files"
        if self.classes:
            return "counts"
        if self.rejects.new or self.rejects.gone:
            return "rejects"
        if self.files.counts is not None and not last.settings:
            return "same"
        return "steady" if last.tested else "untested"


def _image_step(tables: RunTables, before: Run) -> Step:
    images = pair_images(tables, before)
    moved = (images.overall and images.overall.difference) or 0
    step = _step(images.settings, {"same": images.classes, "new": images.new})
    return replace(step, moved=moved) if abs(moved) > SOLVER_TOLERANCE else step


def _fit_step(tables: RunTables, before: Run) -> Step:
    return _step(changed_settings(before, tables.run), {"error": error_shifts(tables, before)})


def _step(settings: Differences, tests: dict[Cause, tuple[Shift, ...]]) -> Step:
    shifts = tuple(
        (cause, shift)
        for cause, classes in tests.items()
        for shift in sorted((s for s in classes if s.shifted), key=lambda s: -abs(s.difference))
    )
    tested = any(shift.tested for classes in tests.values() for shift in classes)
    return Step(settings, tested, shifts=shifts)


@dataclass(frozen=True)
class Tracking:
    """How the runs of a kind are compared: on one `measure` of their `noun`s.

    Runs with equal `summary` tables are taken to be equal. `means` is a query of `table`.
    """

    measure: str
    noun: str
    summary: str
    table: str
    means: str
    step: Callable[[RunTables, Run], Step]
    files: Callable[[RunTables, Run, int], ChangedFiles]


TRACKING = {
    "lyapunov": Tracking(
        MEASURE,
        "image",
        "lyapunov_classes",
        "lyapunov",
        f"SELECT label, count(*) AS count, {MEAN_MEASURE} AS mean FROM lyapunov GROUP BY label",
        _image_step,
        changed_images,
    ),
    "fit": Tracking(
        "error",
        "point",
        "point_classes",
        "point_classes",
        "SELECT label, count, mean_error AS mean FROM point_classes",
        _fit_step,
        changed_clouds,
    ),
}


def find_history(tables: RunTables, runs: list[Run], most_files: int) -> History:
    """`runs` are oldest first, and end with that of `tables`. A damaged one leaves a gap."""
    steps = [Step({}), *map(Step, map(changed_settings, runs, runs[1:]))]
    tracking = TRACKING.get(tables.run.kind)
    if tracking is None or len(runs) < 2:
        return History(tuple(runs), tuple(steps), {})
    damage: list[str] = []

    def read(function: Callable[..., _Found], *arguments: object) -> _Found | None:
        try:
            with naming_damage(tables.store, tables.run.job):
                return function(*arguments)
        except DamagedFile as error:
            damage.append(str(error))
            return None

    def summary(run: Run) -> pa.Table:
        return run_rows(tables.store, tracking.summary, run).to_table().sort_by("label")

    def class_means(run: Run) -> pa.Table:
        return tables.of(run).use(tracking.table).table(f"{tracking.means} ORDER BY label")

    # The newest steps are tested first, until the tests have read their share of rows.
    summaries, tests, rows = [read(summary, run) for run in runs], 0, 0
    for index in range(len(runs) - 1, 0, -1):
        old, new = summaries[index - 1 : index + 1]
        if old and new and new.equals(old) and not steps[index].settings:
            steps[index] = Step({}, tested=True, identical=True)
        elif tests < TESTED_STEPS and rows < TESTED_ROWS:
            step = read(tracking.step, tables.of(runs[index]), runs[index - 1])
            steps[index] = step or steps[index]
            tests, rows = tests + 1, rows + _rows(runs[index - 1]) + _rows(runs[index])

    means: dict[int, pa.Table] = {}
    for index in _followed(runs, steps):
        found = means.get(index - 1) if steps[index].identical else None
        if (found := found or read(class_means, runs[index])) is not None:
            means[index] = found

    before, after = means.get(len(runs) - 2), means.get(len(runs) - 1)
    files = read(tracking.files, tables, runs[-2], most_files) if before and after else None
    classes = _changed_classes(before, after, files, set(steps[-1].shifted)) if files else ()
    rejects = read(changed_rejects, tables, runs[-2], most_files) or ChangedRejects()
    return History(tuple(runs), tuple(steps), means, files, classes, rejects, tuple(damage))


def _rows(run: Run) -> int:
    """The rows that a test of this run reads: of a series, only one checkpoint's."""
    return (run.rows or 0) // len(run.settings.get("checkpoints") or [None])


def _followed(runs: list[Run], steps: list[Step]) -> list[int]:
    """Evenly spaced runs of about `FOLLOWED_ROWS` in all, with the first, the last two, and any
    with a shift."""
    rows = sum(_rows(run) for run, step in zip(runs, steps, strict=True) if not step.identical)
    spaced = range(len(runs) - 1, -1, -max(1, math.ceil(rows / FOLLOWED_ROWS)))
    return sorted({0, len(runs) - 2, *spaced, *(n for n, step in enumerate(steps) if step.shifts)})


def _changed_classes(
    before: pa.Table, after: pa.Table, files: ChangedFiles, shifted: set[str | None]
) -> tuple[ClassChange, ...]:
    """The classes that shifted, or whose files or count changed; the most serious first."""
    old, new = ({row["label"]: row for row in table.to_pylist()} for table in (before, after))
    classes = []
    for label in old | new:
        was, now = (side.get(label, {"count": 0, "mean": None}) for side in (old, new))
        state = "vanished" if label not in new else "new" if label not in old else "changed"
        touched, numbers = files.labels.get(label, 0), (was["count"], now["count"])
        if label in shifted or touched or was["count"] != now["count"]:
            means = was["mean"], now["mean"]
            classes.append(ClassChange(label, state, label in shifted, touched, *numbers, *means))
    return tuple(sorted(classes, key=_prominence))


def _prominence(change: ClassChange) -> tuple[int, bool, int, str]:
    size = max(change.files, abs(change.count_after - change.count_before))
    return STATES.index(change.state), not change.shifted, -size, change.label or ""
