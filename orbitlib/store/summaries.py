"""Statistics by class. Null labels form one class, which sorts last."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.dataset as ds
from scipy.special import stdtrit

from orbitlib.files.locations import Location
from orbitlib.store.layout import Run, Store
from orbitlib.store.query import dataset, select
from orbitlib.store.schemas import SCHEMAS, Origin, conform, names_of

EXACT_QUANTILES_UP_TO = 50_000_000
_DOUBLE_QUANTILES_UP_TO = 20_000_000


def _aggregate(table: str, parts: Sequence[Location], sql: str) -> pa.Table:
    return select(sql, {table: dataset(table, parts)})


def summarise_images(parts: Sequence[Location]) -> pa.Table:
    """`lyapunov_classes`: statistics of the finite, converged exponents, with 95% t intervals."""
    classes = _aggregate(
        "lyapunov",
        parts,
        """
        WITH usable AS (
            SELECT checkpoint, step, label, correct, entropy, expanding, stable_rank,
                   if(isnan(boundary_distance), NULL, boundary_distance) AS distance,
                   if(converged AND isfinite(exponent), exponent, NULL) AS x,
                   if(x IS NOT NULL AND isfinite(perturbation_exponent),
                      perturbation_exponent, NULL) AS p
            FROM lyapunov)
        SELECT label, count(x) AS count, count(*) - count(x) AS excluded,
               avg(x) AS mean, var_samp(x) AS variance,
               min(x) AS min, median(x) AS median, max(x) AS max,
               avg(p) AS perturbation_mean, var_samp(p) AS perturbation_variance,
               avg(correct::INT) AS accuracy, median(distance) AS median_boundary_distance,
               avg(entropy) AS mean_entropy, avg(expanding) AS mean_expanding,
               avg(stable_rank) AS mean_stable_rank, checkpoint, step
        FROM usable GROUP BY ALL ORDER BY step NULLS LAST, checkpoint, label NULLS LAST
        """,
    )
    return conform(with_intervals(classes), SCHEMAS["lyapunov_classes"])


def with_intervals(classes: pa.Table) -> pa.Table:
    """With `ci_low` and `ci_high`, the 95% t interval of each `count`, `mean` and `variance`."""
    count, mean, variance = (classes[name].to_numpy() for name in ("count", "mean", "variance"))
    half = stdtrit(count - 1, 0.975) * np.sqrt(variance / np.maximum(count, 1))
    for name, bound in (("ci_low", mean - half), ("ci_high", mean + half)):
        classes = classes.append_column(name, pa.array(bound, mask=count < 2))
    return classes


def _quantiles(count: int, levels: list[float]) -> str:
    """Exact quantiles hold every error in memory: in float32 for large clouds, and huge ones get
    a digest."""
    if count > EXACT_QUANTILES_UP_TO:
        return f"approx_quantile(error, {levels})"
    kind = "FLOAT" if count > _DOUBLE_QUANTILES_UP_TO else "DOUBLE"
    return f"quantile_cont(TRY_CAST(error AS {kind}), {levels})"


def summarise_points(parts: Sequence[Location], count: int) -> pa.Table:
    """`point_classes`, of `count` points in all."""
    classes = _aggregate(
        "points",
        parts,
        f"""
        SELECT * EXCLUDE (q), q[1] AS median_error, q[2] AS p95_error FROM (
            SELECT label, count(*) AS count, avg(error) AS mean_error, max(error) AS max_error,
                   {_quantiles(count, [0.5, 0.95])} AS q,
                   avg(error) FILTER (split IN ('test', 'applied')) AS test_error,
                   avg(pca_error) FILTER (split IN ('test', 'applied')) AS pca_error,
                   ({_quantiles(count, [0.95])} FILTER (split IN ('test', 'applied')))[1]
                       AS test_p95_error,
                   sum((NOT covered)::INT)::BIGINT AS uncovered
            FROM points GROUP BY label)
        ORDER BY label NULLS LAST
        """,
    )
    return conform(classes, SCHEMAS["point_classes"])


def summarise_fits(parts: Sequence[Location], count: int = 0) -> dict[str, dict[str, Any]]:
    """Each fit's count of points, and its errors over whole splits, by `fit_id`."""
    fits = _aggregate(
        "points",
        parts,
        f"""
        SELECT * EXCLUDE (q), q[1] AS p95_error, q[2] AS p99_error FROM (
        SELECT fit_id, count(*) AS points,
               count(error) FILTER (split IN ('test', 'applied')) AS test_points,
               {_quantiles(count, [0.95, 0.99])} FILTER (split IN ('test', 'applied')) AS q,
               avg(error) FILTER (split = 'train') AS train_error,
               avg(error) FILTER (split = 'validation') AS validation_error,
               avg(error) FILTER (split IN ('test', 'applied')) AS test_error,
               avg(pca_error) FILTER (split IN ('test', 'applied')) AS pca_error,
               sqrt(avg(dz * dz) FILTER (split IN ('test', 'applied'))) AS vertical_rmse,
               avg(covered::INT) FILTER (split IN ('test', 'applied')) AS covered
        FROM points GROUP BY fit_id)
        """,
    )
    return {row["fit_id"]: row for row in fits.to_pylist()}


def summarise_rejects(parts: Sequence[Location]) -> list[dict[str, Any]]:
    """The `count` of each `kind` of reason, with an `example`. Those that are images come first."""
    sql = """
        SELECT is_image, split_part(reason, ':', 1) AS kind, count(*) AS count,
               min(source || ': ' || reason) AS example
        FROM (SELECT DISTINCT source, row, reason, is_image FROM rejects)
        GROUP BY ALL ORDER BY is_image DESC, count DESC, kind
        """
    return list(_aggregate("rejects", parts, sql).to_pylist())


def summary_table(store: Store, name: str, run: Run) -> pa.Table:
    """The table that closes a run, without its lists and its unused optional columns."""
    rows = run_rows(store, name, run)
    columns = [field.name for field in rows.schema if not pa.types.is_list(field.type)]
    table = rows.to_table(columns)
    optional = (column for column in names_of(name, Origin.OPTIONAL) if column in columns)
    return table.drop_columns([c for c in optional if table[c].null_count == len(table)])


def run_rows(store: Store, table: str, run: Run) -> ds.Dataset:
    """One run's share of a table, for DuckDB to scan. Of a series, the rows of one checkpoint."""
    rows = dataset(table, store.parts(table, run))
    if run.checkpoint is None or "checkpoint" not in rows.schema.names:
        return rows
    return rows.filter(
        ds.field("checkpoint").is_null() | (ds.field("checkpoint") == run.checkpoint)
    )
