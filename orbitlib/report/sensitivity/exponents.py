"""What the page shows of a Lyapunov run. Statistics are over finite, converged exponents."""

from __future__ import annotations

import math

from scipy.special import fdtrc

from orbitlib.report.allowance import Allowance
from orbitlib.report.sensitivity.predictions import IMAGE, accuracy, fragile, link
from orbitlib.report.sensitivity.training import describe_training
from orbitlib.report.standouts import standouts
from orbitlib.report.tables import Row, RunTables
from orbitlib.report.thumbnails import thumbnails
from orbitlib.store.comparison import MEASURE, SOLVER_TOLERANCE

_PROFILES = 5000
_IMAGE = f"SELECT {IMAGE} FROM usable"


def describe_sensitivity(tables: RunTables, allowance: Allowance) -> Row:
    """Of a series, all but `training` is of the last checkpoint."""
    training = describe_training(tables, allowance)
    finite = ", ".join(
        f"if(isfinite({column}), {column}, NULL) AS {name}"
        for name, column in {
            "perturbation": "perturbation_exponent",
            "margin": "margin",
            "boundary_distance": "boundary_distance",
            "growth": MEASURE,
        }.items()
    )
    # A copy of an image is no further evidence, so tests read `distinct_images`.
    tables.use("lyapunov", "lyapunov_classes").connection.execute(
        f"""
        CREATE OR REPLACE TEMP TABLE images AS
        SELECT path, label, sha256, model, depth, predicted_label, correct, {finite},
               if(converged AND isfinite(exponent), exponent, NULL) AS exponent,
               row_number() OVER (PARTITION BY coalesce(sha256, path), label ORDER BY path) AS copy
        FROM lyapunov;
        CREATE OR REPLACE TEMP VIEW usable AS FROM images WHERE exponent IS NOT NULL;
        CREATE OR REPLACE TEMP VIEW distinct_images AS FROM images WHERE copy = 1;
        """
    )
    overall = tables.row(
        """
        SELECT count(*) AS count, (SELECT count(*) FROM images) - count(*) AS excluded,
               (SELECT count(*) FROM lyapunov_classes) AS classes,
               min(model) AS model, max(depth) AS depth, avg(exponent) AS mean,
               median(exponent) AS median, var_samp(exponent) AS variance, avg(growth) AS growth,
               avg((exponent > 0)::INT) AS positive, avg(perturbation) AS perturbation_mean
        FROM usable
        """
    )
    if not overall["count"]:
        return {"overall": overall, "training": training}
    most, least = (
        tables.rows(f"{_IMAGE} ORDER BY exponent {way}, path LIMIT $n", n=allowance.thumbnails)
        for way in ("DESC", "ASC")
    )
    variable = _variable_classes(tables, allowance.thumbnails // 2)
    nearest = fragile(tables, 2 * allowance.thumbnails)
    shown = [*most, *least, *nearest, *(image for group in variable for image in group["images"])]
    values = "SELECT label, path AS key, exponent AS x FROM distinct_images WHERE x IS NOT NULL"
    return {
        "overall": overall,
        "standouts": standouts(tables, values, SOLVER_TOLERANCE / (overall["depth"] or 1)),
        "histograms": {name: _histogram(tables, name) for name in ("exponent", "perturbation")},
        "classes": _classes(tables, allowance.classes),
        "variance": _variance(tables, overall),
        "most": most,
        "least": least,
        "variable": variable,
        "fragile": nearest,
        "accuracy": accuracy(tables, allowance.classes),
        "thumbnails": thumbnails(tables.run.settings.get("images"), shown),
        "growth": _growth(tables, overall["count"], most[0]["path"], least[0]["path"]),
        "boundary": link(tables, "boundary_distance", allowance.scatter),
        "margin": link(tables, "margin", allowance.scatter),
        "training": training,
    }


def _histogram(tables: RunTables, column: str) -> Row | None:
    span = tables.row(
        f"SELECT count({column}) AS n, min({column}) AS low, max({column}) AS high FROM usable"
    )
    if not span["n"]:
        return None
    bins = min(60, math.ceil(2 * math.sqrt(span["n"])))
    low, step = span["low"], (span["high"] - span["low"]) / bins or 1e-3
    counts = [0] * bins
    for row in tables.rows(
        f"""
        SELECT least(floor(({column} - $low) / $step)::INT, $last) AS bin, count(*) AS n
        FROM usable WHERE {column} IS NOT NULL GROUP BY bin
        """,
        low=low,
        step=step,
        last=bins - 1,
    ):
        counts[row["bin"]] = row["n"]
    return {"low": low, "step": step, "counts": counts}


def _classes(tables: RunTables, limit: int) -> list[Row]:
    """Most sensitive first. Of too many classes, both ends are kept."""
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


def _variance(tables: RunTables, overall: Row) -> Row | None:
    """One-way analysis of variance. `explained` is ε², which many small classes do not inflate."""
    pooled = tables.row(
        """
        SELECT count(*) AS groups, sum((n - 1) * variance) AS squares
        FROM (SELECT count(*) AS n, var_samp(exponent) AS variance FROM usable GROUP BY label)
        """
    )
    count, groups, total = overall["count"], pooled["groups"], overall["variance"]
    if not (1 < groups < count and total):
        return None
    within = pooled["squares"] / (count - groups)
    between = max(0.0, total * (count - 1) - pooled["squares"]) / (groups - 1)
    return {
        "within": within,
        "overall": total,
        "explained": max(0.0, 1 - within / total),
        "p_value": float(fdtrc(groups - 1, count - groups, between / within)) if within else 0.0,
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
            {_IMAGE} WHERE label IS NOT DISTINCT FROM $label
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
