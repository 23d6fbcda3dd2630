"""What the page shows of a Lyapunov run. Statistics are over finite, converged exponents."""

from __future__ import annotations

import math

from scipy.special import fdtrc, ndtri

from orbitlib.report.allowance import Allowance
from orbitlib.report.tables import Row, RunTables
from orbitlib.report.thumbnails import thumbnails

_PROFILES = 5000
_IMAGE = "SELECT path, label, sha256, exponent, margin FROM usable"


def describe_sensitivity(tables: RunTables, allowance: Allowance) -> Row:
    tables.use("lyapunov", "lyapunov_classes").connection.execute(
        """
        CREATE OR REPLACE TEMP TABLE usable AS
        SELECT path, label, sha256, model, depth, exponent,
               if(isfinite(perturbation_exponent), perturbation_exponent, NULL) AS perturbation,
               if(isfinite(margin), margin, NULL) AS margin
        FROM lyapunov WHERE converged AND isfinite(exponent)
        """
    )
    overall = tables.row(
        """
        SELECT count(*) AS count, (SELECT count(*) FROM lyapunov) - count(*) AS excluded,
               (SELECT count(*) FROM lyapunov_classes) AS classes,
               min(model) AS model, max(depth) AS depth, avg(exponent) AS mean,
               median(exponent) AS median, var_samp(exponent) AS variance,
               avg((exponent > 0)::INT) AS positive, avg(perturbation) AS perturbation_mean
        FROM usable
        """
    )
    if not overall["count"]:
        return {"overall": overall}
    most, least = (
        tables.rows(f"{_IMAGE} ORDER BY exponent {way}, path LIMIT $n", n=allowance.thumbnails)
        for way in ("DESC", "ASC")
    )
    variable = _variable_classes(tables, allowance.thumbnails // 2)
    shown = [*most, *least, *(image for group in variable for image in group["images"])]
    return {
        "overall": overall,
        "histograms": {name: _histogram(tables, name) for name in ("exponent", "perturbation")},
        "classes": _classes(tables, allowance.classes),
        "variance": _variance(tables, overall),
        "most": most,
        "least": least,
        "variable": variable,
        "thumbnails": thumbnails(tables.run.settings.get("images"), shown),
        "growth": _growth(tables, overall["count"], most[0]["path"], least[0]["path"]),
        "margin": _margin(tables, allowance.scatter),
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
        SELECT label, count, excluded, mean, variance, ci_low, ci_high, max, perturbation_mean
        FROM lyapunov_classes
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


def _margin(tables: RunTables, limit: int) -> Row | None:
    """Spearman's ρ over all images, with Bonett and Wright's 95% interval."""
    ranks = ", ".join(
        f"rank() OVER (ORDER BY {name}) + (count(*) OVER (PARTITION BY {name}) - 1) / 2 AS {short}"
        for name, short in (("exponent", "a"), ("margin", "b"))
    )
    found = tables.row(
        f"""
        SELECT count(*) AS count, corr(a, b) AS rho
        FROM (SELECT {ranks} FROM usable WHERE margin IS NOT NULL)
        """
    )
    count, rho = found["count"], found["rho"]
    if count < 4 or rho is None or math.isnan(rho):
        return None
    centre = math.atanh(max(-1 + 1e-12, min(1 - 1e-12, rho)))
    half = ndtri(0.975) * math.sqrt((1 + rho**2 / 2) / (count - 3))
    return found | {
        "ci_low": math.tanh(centre - half),
        "ci_high": math.tanh(centre + half),
        "sample": tables.columns(
            """
            SELECT margin, exponent FROM usable WHERE margin IS NOT NULL
            ORDER BY hash(path) LIMIT $n
            """,
            n=limit,
        ),
        "trend": tables.columns(
            """
            SELECT median(margin) AS margin, median(exponent) AS exponent
            FROM (SELECT margin, exponent, ntile($n) OVER (ORDER BY margin) AS slice
                  FROM usable WHERE margin IS NOT NULL)
            GROUP BY slice ORDER BY slice
            """,
            n=min(12, max(2, count // 40)),
        ),
    }
