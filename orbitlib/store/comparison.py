"""Two Lyapunov runs, paired by image: which classes moved, and which settings differ."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any

import duckdb
import numpy as np
import pyarrow as pa
from scipy.special import stdtr, stdtrit
from scipy.stats import false_discovery_control

from orbitlib.errors import InputError
from orbitlib.store.layout import Run, Store
from orbitlib.store.query import database
from orbitlib.store.summaries import run_rows

MEASURE = "relative_log_growth"
"""What models, runs and checkpoints are compared on, here and in the report. `exponent` is divided
by a model's depth and follows the scale of its hidden state, so it ranks only within one model."""
SOLVER_TOLERANCE = 5e-3
"""How far ln σ₁ of one image may differ between seeds, batches and devices."""
FALSE_DISCOVERY_RATE = 0.05
_OPERATIONAL = {
    *("out", "job", "device", "workers", "ray_address", "node_wait", "shard_timeout", "backend"),
    *("batch_size", "readers", "decoders", "keep", "grace", "recompute", "report", "dry_run"),
    *("max_rejected", "max_vanished", "model_folder", "features", "boundary", "classes"),
}
"""Settings that say where and how a job runs, or what else it stores, and change no number."""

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
class Comparison:
    """Differences are second minus first, in `relative_log_growth`.

    An image is its content: a renamed file stays paired, and copies of one file count once.
    """

    classes: pa.Table
    """label, pairs, difference, ci_low, ci_high, p_value, adjusted_p, shifted."""
    settings: dict[str, tuple[Any, Any]]
    paired: int
    only_first: int
    only_second: int
    overall: pa.Table | None = None
    """As `classes`, in one row over all paired images."""
    moved: pa.Table | None = None
    """path, label, before, after, difference: of the images that moved most."""
    flipped: pa.Table | None = None
    """path, label, and the prediction and `correct` before and after, where the first differs."""
    other_settings: dict[str, tuple[Any, Any]] = field(default_factory=dict)
    """Those that differ, unlike `settings`, without changing a number."""


def compare_runs(store: Store, first: Run, second: Run) -> Comparison:
    """A paired t-test for each class, over the images that are finite and converged in both runs.

    Classes are those of the second run.
    """
    for run in (first, second):
        if run.kind != "lyapunov":
            raise InputError(
                f'Run {run.run_id} of job "{run.job}" is of kind {run.kind}. '
                "Only runs of `orbit lyapunov` can be compared."
            )
    with database() as connection:
        comparison = pair_images(connection, store, first, second)
        moved, flipped = (
            connection.sql(sql).to_arrow_table() for sql in (_MOVED_SQL, _FLIPPED_SQL)
        )
    if not comparison.paired:
        raise InputError(
            f'Runs {first.run_id} of "{first.job}" and {second.run_id} of "{second.job}" share '
            "no image. Compare two runs over the same images."
        )
    old, new = first.settings, second.settings
    shared = sorted(_OPERATIONAL & old.keys() & new.keys() - {"job"})
    others = {name: (old[name], new[name]) for name in shared if old[name] != new[name]}
    return replace(comparison, moved=moved, flipped=flipped, other_settings=others)


def pair_images(
    connection: duckdb.DuckDBPyConnection, store: Store, first: Run, second: Run
) -> Comparison:
    """Compare, leaving the table `pairs` of the second run's images."""
    for name, run in (("earlier", first), ("later", second)):
        connection.register("part", run_rows(store, "lyapunov", run))
        connection.execute(
            f"""
            CREATE OR REPLACE TEMP TABLE {name} AS
            SELECT coalesce(sha256, path) AS image, label, min(path) AS path,
                   min(predicted) AS predicted, min(predicted_label) AS name,
                   min(correct) AS correct,
                   avg({MEASURE}) FILTER (converged AND isfinite({MEASURE})) AS growth,
                   min(weights_sha256) AS weights_sha256, min(method_version) AS method_version
            FROM part GROUP BY image, label
            """
        )
    connection.execute(
        """
        CREATE OR REPLACE TEMP TABLE pairs AS
        SELECT path, label, later.image, old.image IS NOT NULL AS known,
               old.growth AS before, later.growth AS after
        FROM later LEFT JOIN (SELECT image, avg(growth) AS growth FROM earlier GROUP BY image) old
        ON later.image = old.image
        """
    )
    classes = _paired_test(connection, "label,", "pairs WHERE known GROUP BY label ORDER BY label")
    overall = _paired_test(connection, "", "(SELECT DISTINCT ON (image) * FROM pairs)")
    ((paired, only_first, only_second),) = connection.sql(
        """
        SELECT count(*) FILTER (a AND b), count(*) FILTER (NOT b), count(*) FILTER (NOT a)
        FROM (SELECT bool_or(side = 1) AS a, bool_or(side = 2) AS b
              FROM (SELECT image, 1 AS side FROM earlier UNION ALL SELECT image, 2 FROM later)
              GROUP BY image)
        """
    ).fetchall()
    settings = changed_settings(first, second)
    settings.pop("weights_sha256", None)  # of a series, the setting is the last checkpoint's
    for name in ("weights_sha256", "method_version"):
        ((old, new),) = connection.sql(
            f"SELECT (SELECT min({name}) FROM earlier), (SELECT min({name}) FROM later)"
        ).fetchall()
        if None not in (old, new) and old != new:
            settings[name] = (old, new)
    return Comparison(classes, settings, paired, only_first, only_second, overall)


def _paired_test(connection: duckdb.DuckDBPyConnection, keys: str, rows: str) -> pa.Table:
    table = connection.sql(
        f"""
        SELECT {keys} count(after - before) AS pairs, avg(after - before) AS difference,
               stddev_samp(after - before) / sqrt(count(after - before)) AS error
        FROM {rows}
        """
    ).to_arrow_table()
    pairs, difference, error = (table[name].to_numpy() for name in ("pairs", "difference", "error"))
    for name, column in shift_test(difference, error, pairs - 1, SOLVER_TOLERANCE).items():
        table = table.append_column(name, column)
    return table.drop_columns("error")


def shift_test(
    difference: np.ndarray, error: np.ndarray, freedom: np.ndarray, tolerance: float | np.ndarray
) -> dict[str, pa.Array]:
    """Student-t tests that each |difference| exceeds `tolerance`, adjusted by Benjamini–Hochberg.

    A test against zero would flag a difference of 1e-6 that all images of a class share. An entry
    without a standard `error` is not tested, and does not count among the tests.
    """
    untested = ~(np.isfinite(error) & (freedom > 0))
    excess = np.abs(difference) - tolerance
    with np.errstate(divide="ignore", invalid="ignore"):
        p_value = np.where(excess > 0, 2 * stdtr(freedom, -excess / error), 1.0)
        half = stdtrit(freedom, 0.975) * error
    adjusted = np.ones(len(p_value))
    adjusted[~untested] = false_discovery_control(p_value[~untested])
    columns = {
        "ci_low": difference - half,
        "ci_high": difference + half,
        "p_value": p_value,
        "adjusted_p": adjusted,
    }
    return {name: pa.array(values, mask=untested) for name, values in columns.items()} | {
        "shifted": pa.array(adjusted <= FALSE_DISCOVERY_RATE)
    }


def numerical_settings(run: Run) -> dict[str, Any]:
    """The run's settings, without those that only say where and how it ran."""
    left_out = {*_OPERATIONAL, "checkpoints"}
    settings = {name: value for name, value in run.settings.items() if name not in left_out}
    return settings | ({"checkpoint": run.checkpoint} if run.checkpoint else {})


def changed_settings(first: Run, second: Run) -> dict[str, tuple[Any, Any]]:
    old, new = numerical_settings(first), numerical_settings(second)
    pairs = {name: (old.get(name), new.get(name)) for name in sorted({*old, *new})}
    return {name: pair for name, pair in pairs.items() if pair[0] != pair[1]}
