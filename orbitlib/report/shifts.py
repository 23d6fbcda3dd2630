"""What really changed from one run of a job to the next."""

from __future__ import annotations

import duckdb
import numpy as np
import pyarrow as pa

from orbitlib.report.tables import Row
from orbitlib.store.comparison import SOLVER_TOLERANCE, pair_images, run_rows, shift_test
from orbitlib.store.layout import Run, Store

ERROR_TOLERANCE = 0.1
"""The share by which a class's error must move; fitting again moves it a little in any case."""


def image_shifts(
    connection: duckdb.DuckDBPyConnection, store: Store, first: Run, second: Run
) -> Row:
    """Classes whose own images moved ("same"), or whose new images are unlike them ("new")."""
    comparison = pair_images(connection, store, first, second)
    # New images are held against the others in the same run, so new weights do not count twice.
    arrivals = _welch(
        connection, "SELECT label, NOT known AS later, after AS x FROM pairs", SOLVER_TOLERANCE, 0
    )
    same = comparison.classes.rename_columns({"pairs": "count"})
    ((moved,),) = connection.sql("SELECT avg(after - before) FROM pairs").fetchall()
    return {
        "tested": any(table["p_value"].null_count < len(table) for table in (same, arrivals)),
        "shifts": _flagged(same, "same") + _flagged(arrivals, "new"),
        "settings": comparison.settings,
        "added": comparison.only_second,
        "removed": comparison.only_first,
        "moved": moved if moved and abs(moved) > SOLVER_TOLERANCE else None,
    }


def error_shifts(
    connection: duckdb.DuckDBPyConnection, store: Store, first: Run, second: Run
) -> Row:
    """Classes whose held-out error moved."""
    connection.register("first_points", run_rows(store, "points", first))
    connection.register("second_points", run_rows(store, "points", second))
    held_out = " UNION ALL ".join(
        f"""SELECT label, {later} AS later, error AS x FROM {name}
            WHERE split IN ('test', 'applied') AND isfinite(error)"""
        for name, later in (("first_points", "false"), ("second_points", "true"))
    )
    classes = _welch(connection, held_out, 0, ERROR_TOLERANCE)
    tested = classes["p_value"].null_count < len(classes)
    return {"tested": tested, "shifts": _flagged(classes, "error")}


def _welch(
    connection: duckdb.DuckDBPyConnection, values: str, absolute: float, relative: float
) -> pa.Table:
    """Welch's test, class by class, between the `x` of rows that are `later` and the others."""
    classes = connection.sql(
        f"""
        WITH moments AS (
            SELECT label, count(x) FILTER (later) AS count, count(x) FILTER (NOT later) AS others,
                   avg(x) FILTER (NOT later) AS base, avg(x) FILTER (later) - base AS difference,
                   var_samp(x) FILTER (later) AS new, var_samp(x) FILTER (NOT later) AS old
            FROM ({values}) GROUP BY label),
        squares AS (SELECT *, new / count AS a, old / others AS b FROM moments)
        SELECT label, count, base, difference, sqrt(a + b) AS error,
               if(a + b > 0, (a + b) ** 2 / (a * a / (count - 1) + b * b / (others - 1)), 1) AS df
        FROM squares
        """
    ).to_arrow_table()
    base, difference, error, freedom = (
        classes[name].to_numpy() for name in ("base", "difference", "error", "df")
    )
    tests = shift_test(difference, error, freedom, absolute + relative * np.abs(base))
    for name, column in tests.items():
        classes = classes.append_column(name, column)
    return classes


def _flagged(classes: pa.Table, cause: str) -> list[Row]:
    columns = ["label", "count", "difference", "ci_low", "ci_high", "adjusted_p"]
    rows = classes.filter(classes["shifted"]).select(columns).to_pylist()
    return [row | {"cause": cause} for row in sorted(rows, key=lambda row: -abs(row["difference"]))]
