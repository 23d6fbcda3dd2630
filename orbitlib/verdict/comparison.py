"""Two Lyapunov runs, paired by image: whose growth moved, and which settings differ."""

from __future__ import annotations

import itertools
from dataclasses import dataclass

from orbitlib.store.layout import Run
from orbitlib.verdict.run_tables import Differences, RunTables, changed_settings
from orbitlib.verdict.shifts import Shift, paired_t_test, welch_test

MEASURE = "relative_log_growth"
"""What models, runs and checkpoints are compared on, here and in the report. `exponent` is divided
by a model's depth and follows the scale of its hidden state, so it ranks only within one model."""
SOLVER_TOLERANCE = 5e-3
"""How far ln σ₁ of one image may differ between seeds, batches and devices."""
MEAN_MEASURE = f"avg({MEASURE}) FILTER (converged AND isfinite({MEASURE}))"
IMAGE = "hash(coalesce(sha256, path))"
"""Eight bytes stand for an image's content, so that millions are paired in little memory."""


@dataclass(frozen=True)
class PairedImages:
    """The second run less the first, in `MEASURE`, over the images that converged in both.

    An image is its content: a renamed file stays paired, and copies of one file count once. Classes
    are those of the second run. `new` holds each class's new images against its old ones.
    `settings` are the differences that change the numbers.
    """

    classes: tuple[Shift, ...]
    overall: Shift | None
    new: tuple[Shift, ...]
    settings: Differences
    paired: int
    only_first: int
    only_second: int
    relabelled: int


def pair_images(tables: RunTables, first: Run) -> PairedImages:
    """Compare the run of `tables` with `first`.

    This leaves `pairs`, with a row for each shared image and its class; `pooled`, in which they are
    all of one class; and `cohorts`, in which the new images are `later`.
    """
    images = f"""
        SELECT {IMAGE} AS image, label, {MEAN_MEASURE} AS growth, bool_or(correct) AS correct,
               min(boundary_distance) FILTER (isfinite(boundary_distance)) AS distance
        FROM lyapunov GROUP BY image, label
    """
    recorded = []
    for name, run in (("earlier", first), ("later", tables.run)):
        tables.of(run).use("lyapunov").create(name, images)
        recorded += tables.rows("SELECT weights_sha256, method_version FROM lyapunov LIMIT 1")
    # An image that is filed under several labels is right if the prediction is any of them.
    # A wrong prediction is on the far side of its boundary already, so it has no distance left.
    by_image = """(
        SELECT image, avg(growth) AS growth, bool_or(correct) AS correct,
               min(distance) * coalesce(bool_or(correct), true)::INT AS distance
        FROM {} GROUP BY image)""".format
    # New images are held against the others in the same run, so that new weights do not count
    # twice. Under the same weights, those that they have replaced are evidence too.
    is_same_method = bool(first.fingerprint) and _method(first) == _method(tables.run)
    tables.connection.execute(
        f"""
        CREATE OR REPLACE TEMP TABLE distinct_pairs AS
        SELECT image, old.growth AS before, new.growth AS after,
               old.correct AS was_right, new.correct AS is_right,
               old.distance AS distance_before, new.distance AS distance_after
        FROM {by_image("later")} new JOIN {by_image("earlier")} old USING (image);
        CREATE OR REPLACE TEMP VIEW pairs AS
        SELECT label, distinct_pairs.* FROM later JOIN distinct_pairs USING (image);
        CREATE OR REPLACE TEMP VIEW pooled AS SELECT NULL AS label, * FROM distinct_pairs;
        CREATE OR REPLACE TEMP VIEW cohorts AS
        SELECT label, shared.image IS NULL AS later, growth, correct
        FROM later LEFT JOIN distinct_pairs shared ON later.image = shared.image
        UNION ALL
        SELECT label, false, growth, correct FROM earlier ANTI JOIN distinct_pairs USING (image)
        WHERE {is_same_method}
        """
    )
    classes = paired_t_test(tables, "FROM pairs", SOLVER_TOLERANCE)
    overall = next(iter(paired_t_test(tables, "FROM pooled", SOLVER_TOLERANCE)), None)
    arrivals = welch_test(tables, "SELECT *, growth AS x FROM cohorts", SOLVER_TOLERANCE)
    paired, old_count, new_count, relabelled = tables.row(
        """
        SELECT (SELECT count(*) FROM distinct_pairs), (SELECT count(DISTINCT image) FROM earlier),
               (SELECT count(DISTINCT image) FROM later),
               (SELECT count(DISTINCT image) FROM (
                    SELECT image, label FROM pairs EXCEPT SELECT image, label FROM earlier))
        """
    ).values()
    settings = changed_settings(first, tables.run)
    settings.pop("weights_sha256", None)  # of a series, the setting is the last checkpoint's
    for old, new in itertools.pairwise(recorded):
        settings |= {
            name: (old[name], new[name])
            for name in old
            if None not in (old[name], new[name]) and old[name] != new[name]
        }
    counts = paired, old_count - paired, new_count - paired, relabelled
    return PairedImages(classes, overall, arrivals, settings, *counts)


def _method(run: Run) -> object:
    """Equal for runs whose networks give an image the same numbers."""
    series = run.settings.get("checkpoints") or ()
    own = (each.get("fingerprint") for each in series if each["name"] == run.checkpoint)
    return next(own, run.fingerprint)
