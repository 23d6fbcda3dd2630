"""What the page shows of a fit run. Errors are mean distances, in the input's units."""

from __future__ import annotations

import math

import pyarrow as pa

from orbitlib.report.allowance import Allowance
from orbitlib.report.findings import manifold_findings
from orbitlib.report.history.files import changed_clouds
from orbitlib.report.scenes import build_scenes
from orbitlib.report.shifts import ERROR_TOLERANCE, error_shifts
from orbitlib.report.standouts import standouts
from orbitlib.report.tables import Row, RunTables, Section, Tracking

_WORST = 15
_CURVE_STEPS = 200
_RELATIVE = "if(radius > 0 AND isfinite(test_error), test_error / radius, NULL)"


def describe_manifolds(tables: RunTables, allowance: Allowance) -> Row:
    tables.use("fits", "points", "point_classes")
    worst = tables.rows(
        """
        SELECT source, row, id, label, split, error, pca_error, nearest_class, chart, signed_error
        FROM points WHERE isfinite(error) ORDER BY error DESC, source, row LIMIT $n
        """,
        n=_WORST + 1,
    )
    fits = tables.rows(
        f"""
        SELECT fit_id, label, status, points, dim, fields, {_RELATIVE} AS relative_error,
               train_error, test_error, pca_error, flow_error, charts, local_pca_error, p95_error
        FROM fits ORDER BY relative_error DESC NULLS LAST, label, fit_id LIMIT $n
        """,
        n=allowance.classes,
    )
    overall = _overall(tables)
    detailed = _detailed(tables, allowance.fits)
    # Points above the error of the first one left out are few, however many errors tie.
    outlying = worst[-1]["error"] if len(worst) > _WORST else math.inf
    return {
        "overall": overall,
        "standouts": _standouts(tables, overall["fits"] > 1),
        "fits": fits,
        "charts": _charts(tables, allowance.classes // 4) if overall["charts"] else [],
        "curves": [
            {"label": fit["label"], "history": _thinned(fit["history"])} for fit in detailed
        ],
        "scenes": build_scenes(tables, overall, detailed, outlying, allowance.points, worst),
        "classes": tables.rows(
            "SELECT * FROM point_classes ORDER BY mean_error DESC NULLS LAST, label LIMIT $n",
            n=allowance.classes,
        ),
        "worst": worst[:_WORST],
    }


def _standouts(tables: RunTables, is_per_class: bool) -> Row:
    """By held-out error. With a fit to each class, it is taken over that class's radius."""
    label, x = ("fits.label", "error / radius") if is_per_class else ("points.label", "error")
    values = f"""
        SELECT {label} AS label, (source, row) AS key, {x} AS x FROM points JOIN fits USING (fit_id)
        WHERE split IN ('test', 'applied') AND isfinite(x)
    """
    return standouts(tables, values, relative=ERROR_TOLERANCE)


def _charts(tables: RunTables, limit: int) -> list[Row]:
    """The worst first."""
    return tables.rows(
        """
        SELECT chart, fits.label, own.* EXCLUDE (fit_id, chart) FROM fits JOIN (
            SELECT fit_id, chart, count(*) AS count, avg(error) AS mean_error,
                   avg(error) FILTER (split IN ('test', 'applied')) AS test_error,
                   max(error) AS max_error
            FROM points WHERE chart IS NOT NULL AND isfinite(error) GROUP BY ALL) own USING (fit_id)
        ORDER BY mean_error DESC, fit_id, chart LIMIT $n
        """,
        n=limit,
    )


def _class_means(tables: RunTables) -> pa.Table:
    sql = "SELECT label, count, mean_error AS mean FROM point_classes"
    return tables.use("point_classes").table(sql)


def _overall(tables: RunTables) -> Row:
    """Means over the fits that have errors, weighted by their points."""
    means = ", ".join(
        f"sum(({value}) * points) FILTER (isfinite({value}))"
        f" / sum(points) FILTER (isfinite({value})) AS {name}"
        for name, value in {
            "relative_error": _RELATIVE,
            "train_error": "train_error",
            "test_error": "test_error",
            "pca_error": "pca_error",
            "local_pca_error": "local_pca_error",
        }.items()
    )
    return {"tolerance": tables.run.settings.get("tolerance")} | tables.row(
        f"""
        SELECT count(*) AS fits, coalesce(sum(points), 0)::BIGINT AS points, max(dim) AS dim,
               max(len(columns)) AS columns, {means},
               max(flow_error) FILTER (isfinite(flow_error)) AS flow_error,
               sum(charts)::BIGINT AS charts, sum(charts_reused)::BIGINT AS charts_reused,
               max(p95_error) FILTER (isfinite(p95_error)) AS p95_error,
               max(p99_error) FILTER (isfinite(p99_error)) AS p99_error,
               count(*) FILTER (status = 'pca_fallback') AS pca_fallback,
               count(*) FILTER (status = 'too_small') AS too_small,
               (SELECT count(*) FROM point_classes) AS classes
        FROM fits
        """
    )


def _detailed(tables: RunTables, limit: int) -> list[Row]:
    """The fits that get a view of their own, worst first: the worst ones and the best ones."""
    return tables.rows(
        f"""
        SELECT fit_id, label, points, dim, columns, history, model_path, charts,
               {_RELATIVE} AS relative
        FROM fits WHERE status IS DISTINCT FROM 'too_small'
        QUALIFY row_number() OVER (ORDER BY relative DESC NULLS LAST, fit_id) <= $worst
             OR row_number() OVER (ORDER BY relative NULLS FIRST, fit_id DESC) <= $best
        ORDER BY relative DESC NULLS LAST, fit_id
        """,
        worst=limit - limit // 4,
        best=limit // 4,
    )


def _thinned(history: list[Row] | None) -> list[Row]:
    steps = history or []
    return steps[:-1][:: 1 + len(steps) // _CURVE_STEPS] + steps[-1:]


SECTION = Section(
    "Orbit manifold",
    describe_manifolds,
    manifold_findings,
    Tracking("error", "point", _class_means, error_shifts, changed_clouds),
)
