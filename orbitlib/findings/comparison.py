"""Two Lyapunov runs, paired by image: which classes moved, and which settings differ."""

from __future__ import annotations

from dataclasses import dataclass

import pyarrow as pa

from orbitlib.errors import InputError
from orbitlib.findings.run_tables import RunTables
from orbitlib.findings.settings import Differences, changed_settings, changes_numbers
from orbitlib.findings.shifts import Shift, paired_t_test
from orbitlib.store.layout import Run, Store
from orbitlib.store.query import database

MEASURE = "relative_log_growth"
"""What models, runs and checkpoints are compared on, here and in the report. `exponent` is divided
by a model's depth and follows the scale of its hidden state, so it ranks only within one model."""
SOLVER_TOLERANCE = 5e-3
"""How far ln σ₁ of one image may differ between seeds, batches and devices."""
MEAN_MEASURE = f"avg({MEASURE}) FILTER (converged AND isfinite({MEASURE}))"

_MOVED_SQL = """
    SELECT path, label, before, after, after - before AS difference FROM pairs
    WHERE difference IS NOT NULL ORDER BY abs(difference) DESC, path LIMIT 10
"""
_FLIPPED_SQL = """
    SELECT later.path, later.label,
           coalesce(old.name, old.predicted::TEXT) AS before,
           coalesce(later.name, later.predicted::TEXT) AS after,
           old.correct AS correct_before, later.correct AS correct_after
    FROM later JOIN (SELECT DISTINCT ON (image) * FROM earlier ORDER BY path) old USING (image)
    WHERE old.predicted != later.predicted ORDER BY later.path
"""


@dataclass(frozen=True)
class PairedImages:
    """The second run less the first, in `MEASURE`, over the images that converged in both.

    An image is its content: a renamed file stays paired, and copies of one file count once. Classes
    are those of the second run. `settings` are the differences that change the numbers.
    """

    classes: tuple[Shift, ...]
    overall: Shift | None
    settings: Differences
    paired: int
    only_first: int
    only_second: int


@dataclass(frozen=True)
class Comparison(PairedImages):
    """Two paired runs, with the images that `moved` most, the predictions that `flipped`, and the
    settings that differ without changing a number."""

    moved: pa.Table
    flipped: pa.Table
    other_settings: Differences


def compare_runs(store: Store, first: Run, second: Run) -> Comparison:
    """What `orbit compare` shows."""
    for run in (first, second):
        if run.kind != "lyapunov":
            raise InputError(
                f'Run {run.run_id} of job "{run.job}" is of kind {run.kind}. '
                "Only runs of `orbit lyapunov` can be compared."
            )
    with database() as connection:
        tables = RunTables(connection, store, second)
        images = pair_images(tables, first)
        moved, flipped = tables.table(_MOVED_SQL), tables.table(_FLIPPED_SQL)
    if not images.paired:
        raise InputError(
            f'Runs {first.run_id} of "{first.job}" and {second.run_id} of "{second.job}" share '
            "no image. Compare two runs over the same images."
        )
    old, new = first.settings, second.settings
    others = {
        name: (old[name], new[name])
        for name in sorted(old.keys() & new.keys() - {"job"})
        if old[name] != new[name] and not changes_numbers(second, name)
    }
    return Comparison(**vars(images), moved=moved, flipped=flipped, other_settings=others)


def pair_images(tables: RunTables, first: Run) -> PairedImages:
    """Compare the run of `tables` with `first`, leaving the table `pairs` of its images."""
    images = f"""
        SELECT coalesce(sha256, path) AS image, label, min(path) AS path, {MEAN_MEASURE} AS growth,
               min(predicted) AS predicted, min(predicted_label) AS name, min(correct) AS correct,
               min(weights_sha256) AS weights_sha256, min(method_version) AS method_version
        FROM lyapunov GROUP BY image, label
    """
    tables.of(first).use("lyapunov").create("earlier", images)
    tables.use("lyapunov").create("later", images)
    pairs = """
        SELECT path, label, later.image, old.image IS NOT NULL AS known,
               old.growth AS before, later.growth AS after
        FROM later LEFT JOIN (SELECT image, avg(growth) AS growth FROM earlier GROUP BY image) old
        ON later.image = old.image
    """
    tables.create("pairs", pairs)
    classes = paired_t_test(tables, "FROM pairs WHERE known", SOLVER_TOLERANCE)
    pooled = "SELECT DISTINCT ON (image) NULL AS label, before, after FROM pairs WHERE known"
    overall = next(iter(paired_t_test(tables, pooled, SOLVER_TOLERANCE)), None)
    counts = tables.row(
        """
        SELECT count(*) FILTER (a AND b) AS paired, count(*) FILTER (NOT b) AS only_first,
               count(*) FILTER (NOT a) AS only_second
        FROM (SELECT bool_or(side = 1) AS a, bool_or(side = 2) AS b
              FROM (SELECT image, 1 AS side FROM earlier UNION ALL SELECT image, 2 FROM later)
              GROUP BY image)
        """
    )
    settings = changed_settings(first, tables.run)
    settings.pop("weights_sha256", None)  # of a series, the setting is the last checkpoint's
    recorded = "SELECT min(weights_sha256) AS weights_sha256, min(method_version) AS method_version"
    old, new = tables.row(f"{recorded} FROM earlier"), tables.row(f"{recorded} FROM later")
    for name in old:
        if None not in (old[name], new[name]) and old[name] != new[name]:
            settings[name] = (old[name], new[name])
    return PairedImages(classes, overall, settings, **counts)
