"""Two Lyapunov runs, paired by image: whose growth moved, and which settings differ."""

from __future__ import annotations

from dataclasses import dataclass

from orbitlib.findings.run_tables import RunTables
from orbitlib.findings.settings import Differences, changed_settings
from orbitlib.findings.shifts import Shift, paired_t_test, welch_test
from orbitlib.store.layout import Run

MEASURE = "relative_log_growth"
"""What models, runs and checkpoints are compared on, here and in the report. `exponent` is divided
by a model's depth and follows the scale of its hidden state, so it ranks only within one model."""
SOLVER_TOLERANCE = 5e-3
"""How far ln σ₁ of one image may differ between seeds, batches and devices."""
MEAN_MEASURE = f"avg({MEASURE}) FILTER (converged AND isfinite({MEASURE}))"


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


def pair_images(tables: RunTables, first: Run) -> PairedImages:
    """Compare the run of `tables` with `first`.

    This leaves `pairs`, with a row for each image and class of the second run; `distinct_pairs`,
    with one for each image of both runs; and `cohorts`, in which the new images are `later`.
    """
    images = f"""
        SELECT coalesce(sha256, path) AS image, label, min(path) AS path, {MEAN_MEASURE} AS growth,
               min(predicted) AS predicted, min(predicted_label) AS name, min(correct) AS correct,
               min(boundary_distance) FILTER (isfinite(boundary_distance)) AS distance,
               min(weights_sha256) AS weights_sha256, min(method_version) AS method_version
        FROM lyapunov GROUP BY image, label
    """
    tables.of(first).use("lyapunov").create("earlier", images)
    tables.use("lyapunov").create("later", images)
    # An image that is filed under several labels is right if the prediction is any of them.
    by_image = """(
        SELECT image, avg(growth) AS growth, bool_or(correct) AS correct, min(distance) AS distance
        FROM {} GROUP BY image)""".format
    # New images are held against the others in the same run, so that new weights do not count
    # twice. Under the same weights, those that they have replaced are evidence too.
    is_same_method = bool(first.fingerprint) and _method(first) == _method(tables.run)
    tables.connection.execute(
        f"""
        CREATE OR REPLACE TEMP TABLE pairs AS
        SELECT path, label, image, old.image IS NOT NULL AS known,
               old.growth AS before, later.growth AS after,
               old.correct AS was_right, new.correct AS is_right,
               old.distance AS distance_before, new.distance AS distance_after
        FROM later JOIN {by_image("later")} new USING (image)
        LEFT JOIN {by_image("earlier")} old USING (image);
        CREATE OR REPLACE TEMP VIEW distinct_pairs AS
        SELECT DISTINCT ON (image) * REPLACE (NULL AS label) FROM pairs WHERE known;
        CREATE OR REPLACE TEMP VIEW cohorts AS
        SELECT label, image NOT IN (SELECT image FROM earlier) AS later, growth, correct FROM later
        UNION ALL
        SELECT label, false, growth, correct FROM earlier ANTI JOIN later USING (image)
        WHERE {is_same_method}
        """
    )
    classes = paired_t_test(tables, "FROM pairs WHERE known", SOLVER_TOLERANCE)
    overall = next(iter(paired_t_test(tables, "FROM distinct_pairs", SOLVER_TOLERANCE)), None)
    arrivals = welch_test(tables, "SELECT *, growth AS x FROM cohorts", SOLVER_TOLERANCE)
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
    return PairedImages(classes, overall, arrivals, settings, **counts)


def _method(run: Run) -> object:
    """Equal for runs whose networks give an image the same numbers."""
    series = run.settings.get("checkpoints") or ()
    own = (each.get("fingerprint") for each in series if each["name"] == run.checkpoint)
    return next(own, run.fingerprint)
