"""What the page shows of a Lyapunov run. Statistics are over finite, converged exponents."""

from __future__ import annotations

import math

from orbitlib.report.limits import Limits
from orbitlib.report.thumbnails import thumbnails
from orbitlib.report.training import describe_training
from orbitlib.verdict.run_tables import Row, RunTables
from orbitlib.verdict.sensitivity import Correlation, Sensitivity

_PROFILES = 5000
_IMAGE = """
    SELECT path, label, sha256, exponent, margin, boundary_distance, predicted_label, correct,
           confidence, label_probability"""


def describe_lyapunov(tables: RunTables, found: Sensitivity, limits: Limits) -> Row:
    """This reads the tables that `find_sensitivity` leaves. Of a series, all but `training` is of
    the last checkpoint."""
    training = describe_training(tables, limits)
    tables.use("lyapunov", "lyapunov_classes")
    overall = tables.row(
        """
        SELECT count(*) AS count, (SELECT count(*) FROM images) - count(*) AS excluded,
               (SELECT count(*) FROM lyapunov_classes) AS classes,
               max(depth) AS depth, avg(exponent) AS mean, var_samp(exponent) AS variance,
               avg(growth) AS growth,
               avg((exponent > 0)::INT) AS positive, avg(perturbation) AS perturbation_mean
        FROM usable
        """
    )

    def first(table: str, column: str, way: str, count: int) -> list[Row]:
        rows = f"FROM {table} WHERE {column} IS NOT NULL ORDER BY {column} {way}, path"
        return tables.rows(f"{_IMAGE} {rows} LIMIT $n", n=count)

    most, least = (first("usable", "exponent", way, limits.thumbnails) for way in ("DESC", "ASC"))
    variable = _variable_classes(tables, limits.thumbnails // 2)
    nearest = first("distinct_images", "boundary_distance", "ASC", 2 * limits.thumbnails)
    mistaken = "(FROM distinct_images WHERE NOT correct)"
    doubted = first(mistaken, "label_probability", "ASC", 2 * limits.thumbnails)
    shown = [*most, *least, *nearest, *doubted, *(i for group in variable for i in group["images"])]
    accuracy = found.accuracy and vars(found.accuracy) | {
        "judged": len(found.accuracy.classes),
        "classes": found.accuracy.classes[: limits.classes],
    }
    predictions = {
        "overall": overall,
        "fragile": nearest,
        "doubted": doubted,
        "accuracy": accuracy,
        "thumbnails": thumbnails(tables.run.settings.get("images"), shown),
        "training": training,
    }
    if not overall["count"]:
        return predictions | {"skipped": tables.run.settings.get("top_k") == 0}
    return predictions | {
        "standouts": found.standouts,
        "histograms": {name: _histogram(tables, name) for name in ("exponent", "perturbation")},
        "classes": _classes(tables, limits.classes),
        "variance": found.variance,
        "most": most,
        "least": least,
        "variable": variable,
        "growth": _growth(tables, overall["count"], most[0]["path"], least[0]["path"]),
        "boundary": _scatter(tables, "boundary_distance", found.boundary, limits.scatter),
        "margin": _scatter(tables, "margin", found.margin, limits.scatter),
    }


def _histogram(tables: RunTables, column: str) -> Row | None:
    span = tables.row(
        f"SELECT count({column}) AS n, min({column}) AS low, max({column}) AS high FROM usable"
    )
    if not span["n"]:
        return None
    bins = min(60, math.ceil(2 * math.sqrt(span["n"])))
    low, step = span["low"], (span["high"] - span["low"]) / bins or 1e-3
    sql = f"""
        SELECT histogram(least(floor(({column} - $low) / $step)::INT, $last)) AS counts
        FROM usable WHERE {column} IS NOT NULL
    """
    counts = dict(tables.row(sql, low=low, step=step, last=bins - 1)["counts"])
    return {"low": low, "step": step, "counts": [counts.get(index, 0) for index in range(bins)]}


def _classes(tables: RunTables, limit: int) -> list[Row]:
    """The class table, most sensitive first. Of too many classes, both ends are kept."""
    return tables.rows(
        """
        SELECT label, count, excluded, mean, variance, ci_low, ci_high, max, perturbation_mean,
               median_boundary_distance, growth
        FROM lyapunov_classes
        LEFT JOIN (SELECT label AS own, avg(growth) AS growth FROM usable GROUP BY own)
        ON label IS NOT DISTINCT FROM own
        QUALIFY row_number() OVER (ORDER BY mean DESC NULLS LAST, label) <= $half
             OR row_number() OVER (ORDER BY mean NULLS FIRST, label DESC) <= $half
        ORDER BY mean DESC NULLS LAST, label
        """,
        half=limit // 2,
    )


def _scatter(tables: RunTables, column: str, found: Correlation | None, limit: int) -> Row | None:
    """The exponent against a column: a `sample` of the images, and the running median."""
    if found is None:
        return None
    rows = f"distinct_images WHERE exponent IS NOT NULL AND {column} IS NOT NULL"
    sample = f"SELECT path, {column} AS x, exponent FROM {rows} ORDER BY hash(path) LIMIT $n"
    trend = f"""
        SELECT median(x) AS x, median(exponent) AS exponent
        FROM (SELECT {column} AS x, exponent, ntile($n) OVER (ORDER BY x, hash(path)) AS slice
              FROM {rows})
        GROUP BY slice ORDER BY slice
    """
    return vars(found) | {
        "sample": tables.columns(f"FROM ({sample}) ORDER BY x, path", n=limit),
        "trend": tables.columns(trend, n=min(12, max(2, found.count // 40))),
    }


def _variable_classes(tables: RunTables, limit: int) -> list[Row]:
    groups = tables.rows(
        """
        SELECT label, count, variance FROM lyapunov_classes WHERE variance > 0
        ORDER BY variance DESC, label LIMIT $n
        """,
        n=limit,
    )
    for group in groups:
        group["images"] = tables.rows(
            f"""
            {_IMAGE} FROM usable WHERE label IS NOT DISTINCT FROM $label
            QUALIFY row_number() OVER (ORDER BY exponent, path) IN (1, 2, $n - 1, $n)
            ORDER BY exponent
            """,
            label=group["label"],
            n=group["count"],
        )
    return groups


def _growth(tables: RunTables, count: int, most: str, least: str) -> Row:
    """Quantiles, block by block, of the leading direction's ln norm, over a sample of images."""
    return tables.columns(
        """
        WITH chosen AS (
            SELECT path, layer_growth, hash(path) % $every = 0 AS drawn FROM lyapunov
            WHERE converged AND isfinite(exponent) AND (drawn OR path IN ($most, $least))),
        steps AS (
            SELECT path, drawn, unnest(layer_growth) AS x,
                   generate_subscripts(layer_growth, 1) AS block
            FROM chosen)
        SELECT block, quantile_cont(x, 0.05) FILTER (drawn) AS low,
               median(x) FILTER (drawn) AS median, quantile_cont(x, 0.95) FILTER (drawn) AS high,
               max(x) FILTER (path = $most) AS most, max(x) FILTER (path = $least) AS least
        FROM steps WHERE isfinite(x) GROUP BY block ORDER BY block
        """,
        every=math.ceil(count / _PROFILES),
        most=most,
        least=least,
    )
