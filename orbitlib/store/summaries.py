"""Statistics by class. Null labels form one class, which sorts last."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.dataset as ds
from scipy.special import stdtrit

from orbitlib.locations import Location
from orbitlib.store.layout import Run, Store
from orbitlib.store.parts import read_part
from orbitlib.store.query import database
from orbitlib.store.schemas import SCHEMAS, conform

EXACT_QUANTILES_UP_TO = 50_000_000


def _aggregate(table: str, parts: Sequence[Location], sql: str) -> pa.Table:
    filesystem = parts[0].filesystem if parts else None
    rows = ds.dataset([part.path for part in parts], SCHEMAS[table], filesystem=filesystem)
    with database() as connection:
        connection.register(table, rows)
        return connection.sql(sql).to_arrow_table()


def summarise_images(parts: Sequence[Location]) -> pa.Table:
    """`lyapunov_classes`: statistics of the finite, converged exponents, with 95% t intervals."""
    classes = _aggregate(
        "lyapunov",
        parts,
        """
        WITH usable AS (
            SELECT label,
                   if(converged AND isfinite(exponent), exponent, NULL) AS x,
                   if(x IS NOT NULL AND isfinite(perturbation_exponent),
                      perturbation_exponent, NULL) AS p
            FROM lyapunov)
        SELECT label, count(x) AS count, count(*) - count(x) AS excluded,
               avg(x) AS mean, var_samp(x) AS variance,
               min(x) AS min, median(x) AS median, max(x) AS max,
               avg(p) AS perturbation_mean, var_samp(p) AS perturbation_variance
        FROM usable GROUP BY label ORDER BY label NULLS LAST
        """,
    )
    count, mean, variance = (classes[name].to_numpy() for name in ("count", "mean", "variance"))
    half = stdtrit(count - 1, 0.975) * np.sqrt(variance / np.maximum(count, 1))
    for name, bound in (("ci_low", mean - half), ("ci_high", mean + half)):
        classes = classes.append_column(name, pa.array(bound, mask=count < 2))
    return conform(classes, SCHEMAS["lyapunov_classes"])


def summarise_points(parts: Sequence[Location], count: int) -> pa.Table:
    """`point_classes`. Exact quantiles hold every error in memory, so huge clouds get a digest."""
    quantile = "quantile_cont" if count <= EXACT_QUANTILES_UP_TO else "approx_quantile"
    classes = _aggregate(
        "points",
        parts,
        f"""
        SELECT * EXCLUDE (q), q[1] AS median_error, q[2] AS p95_error FROM (
            SELECT label, count(*) AS count, avg(error) AS mean_error, max(error) AS max_error,
                   {quantile}(error, [0.5, 0.95]) AS q,
                   avg(error) FILTER (split IN ('test', 'applied')) AS test_error,
                   avg(pca_error) FILTER (split IN ('test', 'applied')) AS pca_error
            FROM points GROUP BY label)
        ORDER BY label NULLS LAST
        """,
    )
    return conform(classes, SCHEMAS["point_classes"])


def summarise_fits(parts: Sequence[Location]) -> dict[str, dict[str, Any]]:
    """Each fit's count of points, and its mean errors over whole splits, by `fit_id`."""
    fits = _aggregate(
        "points",
        parts,
        """
        SELECT fit_id, count(*) AS points,
               avg(error) FILTER (split = 'train') AS train_error,
               avg(error) FILTER (split = 'validation') AS validation_error,
               avg(error) FILTER (split IN ('test', 'applied')) AS test_error,
               avg(pca_error) FILTER (split IN ('test', 'applied')) AS pca_error
        FROM points GROUP BY fit_id
        """,
    )
    return {row["fit_id"]: row for row in fits.to_pylist()}


def class_table(store: Store, run: Run) -> pa.Table:
    """The summary that closes a run of any kind."""
    name = {"lyapunov": "lyapunov_classes", "fit": "point_classes"}.get(run.kind, run.kind)
    columns = [column for column in SCHEMAS[name].names if column != "spectrum"]
    return pa.concat_tables(read_part(part, columns) for part in store.parts(name, run))
