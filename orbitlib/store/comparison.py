"""Two Lyapunov runs, paired by image: which classes moved, and which settings differ."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.dataset as ds
from scipy.special import stdtr, stdtrit

from orbitlib.errors import InputError
from orbitlib.store.layout import Run, Store
from orbitlib.store.query import database
from orbitlib.store.schemas import SCHEMAS

SOLVER_TOLERANCE = 5e-3
"""How far ln σ₁ of one image may differ between seeds, batches and devices."""
FALSE_DISCOVERY_RATE = 0.05
_OPERATIONAL = {"out", "job", "workers", "ray_address", "keep", "recompute", "report", "dry_run"}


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
    if not comparison.paired:
        raise InputError(
            f'Runs {first.run_id} of "{first.job}" and {second.run_id} of "{second.job}" share '
            "no image. Compare two runs over the same images."
        )
    return comparison


def pair_images(
    connection: duckdb.DuckDBPyConnection, store: Store, first: Run, second: Run
) -> Comparison:
    """Compare, leaving the table `pairs` (label, known, before, after) of the second's images."""
    for name, run in (("earlier", first), ("later", second)):
        connection.register("part", run_rows(store, "lyapunov", run))
        connection.execute(
            f"""
            CREATE OR REPLACE TEMP TABLE {name} AS
            SELECT coalesce(sha256, path) AS image, label,
                   avg(relative_log_growth)
                       FILTER (converged AND isfinite(relative_log_growth)) AS growth,
                   min(weights_sha256) AS weights_sha256, min(method_version) AS method_version
            FROM part GROUP BY image, label
            """
        )
    connection.execute(
        """
        CREATE OR REPLACE TEMP TABLE pairs AS
        SELECT label, old.image IS NOT NULL AS known, old.growth AS before, later.growth AS after
        FROM later LEFT JOIN (SELECT image, avg(growth) AS growth FROM earlier GROUP BY image) old
        ON later.image = old.image
        """
    )
    classes = connection.sql(
        """
        SELECT label, count(after - before) AS pairs, avg(after - before) AS difference,
               stddev_samp(after - before) / sqrt(count(after - before)) AS error
        FROM pairs WHERE known GROUP BY label ORDER BY label NULLS LAST
        """
    ).to_arrow_table()
    pairs, difference, error = (classes[n].to_numpy() for n in ("pairs", "difference", "error"))
    for name, column in shift_test(difference, error, pairs - 1, SOLVER_TOLERANCE).items():
        classes = classes.append_column(name, column)

    ((paired, only_first, only_second),) = connection.sql(
        """
        SELECT count(*) FILTER (a AND b), count(*) FILTER (NOT b), count(*) FILTER (NOT a)
        FROM (SELECT bool_or(side = 1) AS a, bool_or(side = 2) AS b
              FROM (SELECT image, 1 AS side FROM earlier UNION ALL SELECT image, 2 FROM later)
              GROUP BY image)
        """
    ).fetchall()
    settings = changed_settings(first, second)
    # A checkpoint that was overwritten in place changes no setting.
    for name in ("weights_sha256", "method_version"):
        ((old, new),) = connection.sql(
            f"SELECT (SELECT min({name}) FROM earlier), (SELECT min({name}) FROM later)"
        ).fetchall()
        if None not in (old, new) and old != new:
            settings[name] = (old, new)
    return Comparison(classes.drop_columns("error"), settings, paired, only_first, only_second)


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
    adjusted[~untested] = _benjamini_hochberg(p_value[~untested])
    columns = {
        "ci_low": difference - half,
        "ci_high": difference + half,
        "p_value": p_value,
        "adjusted_p": adjusted,
    }
    return {name: pa.array(values, mask=untested) for name, values in columns.items()} | {
        "shifted": pa.array(adjusted <= FALSE_DISCOVERY_RATE)
    }


def _benjamini_hochberg(p_values: np.ndarray) -> np.ndarray:
    order, count = np.argsort(-p_values), len(p_values)
    adjusted = np.empty(count)
    adjusted[order] = np.minimum.accumulate(p_values[order] * count / np.arange(count, 0, -1))
    return adjusted


def numerical_settings(run: Run) -> dict[str, Any]:
    """The run's settings, without those that only say where and how it ran."""
    return {name: value for name, value in run.settings.items() if name not in _OPERATIONAL}


def changed_settings(first: Run, second: Run) -> dict[str, tuple[Any, Any]]:
    old, new = numerical_settings(first), numerical_settings(second)
    pairs = {name: (old.get(name), new.get(name)) for name in sorted({*old, *new})}
    return {name: pair for name, pair in pairs.items() if pair[0] != pair[1]}


def run_rows(store: Store, table: str, run: Run) -> ds.Dataset:
    """One run's share of a table, for DuckDB to scan."""
    paths = [part.path for part in store.parts(table, run)]
    return ds.dataset(paths, SCHEMAS[table], "parquet", store.root.filesystem)
