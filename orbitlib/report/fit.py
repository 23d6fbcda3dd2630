"""What the page shows of a fit run. Errors are mean distances, in the input's units."""

from __future__ import annotations

import math

from orbitlib.report.limits import Limits
from orbitlib.report.maps import describe_terrain
from orbitlib.report.scenes import build_scenes
from orbitlib.store.notes import last_unchanged
from orbitlib.verdict.fit_quality import RELATIVE_ERROR, FitQuality
from orbitlib.verdict.run_tables import Row, RunTables

_WORST = 15
_CURVE_STEPS = 200


def describe_fit(tables: RunTables, found: FitQuality, limits: Limits) -> Row:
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
        SELECT fit_id, label, status, points, dim, fields, {RELATIVE_ERROR} AS relative_error,
               train_error, test_error, pca_error, flow_error, charts, local_pca_error, p95_error
        FROM fits ORDER BY relative_error DESC NULLS LAST, label, fit_id LIMIT $n
        """,
        n=limits.classes,
    )
    overall = vars(found) | _totals(tables)
    detailed = _detailed(tables, limits.fits)
    # Points above the error of the first one left out are few, however many errors tie.
    outlying = worst[-1]["error"] if len(worst) > _WORST else math.inf
    return {
        "overall": overall,
        "standouts": overall.pop("standouts"),
        "fits": fits,
        "terrain": describe_terrain(tables, not last_unchanged(tables.store, tables.run)),
        "charts": _charts(tables, limits.classes // 4) if overall["charts"] else [],
        "curves": [
            {"label": fit["label"], "history": _thinned(fit["history"])} for fit in detailed
        ],
        "scenes": build_scenes(tables, overall, detailed, outlying, limits.points, worst),
        "classes": tables.rows(
            "SELECT * FROM point_classes ORDER BY mean_error DESC NULLS LAST, label LIMIT $n",
            n=limits.classes,
        ),
        "worst": worst[:_WORST],
    }


def _charts(tables: RunTables, limit: int) -> list[Row]:
    """Each chart's errors, the worst first."""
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


def _totals(tables: RunTables) -> Row:
    return tables.row(
        """
        SELECT coalesce(sum(points), 0)::BIGINT AS points, max(dim) AS dim,
               max(len(columns)) AS columns,
               max(flow_error) FILTER (isfinite(flow_error)) AS flow_error,
               sum(charts)::BIGINT AS charts, sum(charts_reused)::BIGINT AS charts_reused,
               max(p99_error) FILTER (isfinite(p99_error)) AS p99_error,
               max(vertical_rmse) AS vertical_rmse, min(covered) AS covered,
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
               {RELATIVE_ERROR} AS relative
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
