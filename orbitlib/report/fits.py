"""The cards of a fit run. Errors are mean distances, in the input's units."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from orbitlib.report.cards import (
    BLUE,
    CLASS,
    GREY,
    Limits,
    axis,
    card,
    chart,
    key_figures,
    label_axis,
    line,
    mark_standouts,
    numbers_of,
    table,
    views,
)
from orbitlib.report.clouds import cloud_cards
from orbitlib.report.maps import terrain_cards
from orbitlib.verdict.fits import RELATIVE_ERROR
from orbitlib.verdict.phrases import name
from orbitlib.verdict.run_tables import Row, RunTables
from orbitlib.verdict.verdict import Finding

_CURVE_STEPS = 200
_CHARTED_CLASSES = 12


def fit_cards(tables: RunTables, findings: Sequence[Finding], limits: Limits) -> Iterator[Row]:
    tables.use("fits", "points", "point_classes")
    count, unit = tables.row("SELECT count(*), max(unit) FROM fits").values()
    in_unit, detailed = f", {unit}" if unit else "", _detailed(tables, limits.fits)
    standouts = numbers_of(findings, "class_error")
    yield key_figures(_totals(tables, in_unit))
    yield from terrain_cards(tables)
    yield from cloud_cards(tables, detailed, limits)
    if curves := [(name(fit["label"]), [_learning(fit)]) for fit in detailed if fit["history"]]:
        caption = "Mean distance to the manifold during the fit."
        yield card("Learning curve", caption, views("Class", curves))
    yield from _classes(tables, in_unit, standouts if count == 1 else {}, limits)
    yield from _charts(tables, limits)
    if count > 1:
        yield _fits(tables, count, standouts, limits)


def _totals(tables: RunTables, in_unit: str) -> Row:
    totals = tables.row(
        """
        SELECT sum(points)::BIGINT AS "Points", sum(test_points)::BIGINT AS "Test points",
               max(dim) AS "Dimension", median(intrinsic_dimension) AS "Intrinsic dimension",
               sum(charts)::BIGINT AS "Charts", 100 * min(covered) AS "Over the scan, %"
        FROM fits
        """
    )
    lengths = tables.row(
        """
        SELECT max(p95_error) AS "95% lie within", max(p99_error) AS "99% lie within",
               max(vertical_rmse) AS "Vertical RMSE", max(flow_error) AS "Integration error"
        FROM fits
        """
    )
    return totals | {title + in_unit: value for title, value in lengths.items()}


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


def _learning(fit: Row) -> Row:
    history = fit["history"]
    history = history[:-1][:: 1 + len(history) // _CURVE_STEPS] + history[-1:]
    steps, train, validation = ([row[key] for row in history] for key in history[0])
    lines = [
        line("training", steps, train, GREY, mode="lines+markers", marker={"size": 3}),
        line("validation", steps, validation, BLUE, mode="lines+markers", marker={"size": 3}),
    ]
    return chart(lines, "step", axis("error", type="log", tickformat=".3~g", nticks=5))


def _classes(tables: RunTables, in_unit: str, standouts: Row, limits: Limits) -> Iterator[Row]:
    rows = tables.rows(
        f"""
        SELECT {CLASS}, count AS "Points", test_error AS "Held out", pca_error AS "PCA, held out",
               mean_error AS "Mean", median_error AS "Median", p95_error AS "95th percentile",
               max_error AS "Largest", intrinsic_dimension AS "Intrinsic dimension"
        FROM point_classes ORDER BY test_error DESC NULLS LAST, label
        """
    )
    worst = rows[:_CHARTED_CLASSES]
    labels = [row["Class"] for row in worst]
    bars = [
        {"type": "bar", "orientation": "h", "name": key, "marker": {"color": colour}}
        | {"x": [row[key] for row in worst], "y": labels}
        for key, colour in (("Held out", BLUE), ("95th percentile", GREY))
    ]
    upward = label_axis("", labels, autorange="reversed")
    figure = chart(bars, f"error{in_unit}", upward, height=140 + 30 * len(worst))
    if rows:
        listed = table(mark_standouts(rows[: limits.rows], standouts), len(rows))
        yield card(
            "Error by class",
            "By mean held-out error, the worst first.",
            figure if rows[1:] else None,
            listed,
            wide=True,
        )


def _charts(tables: RunTables, limits: Limits) -> Iterator[Row]:
    rows = tables.rows(
        """
        SELECT chart AS "Chart", fits.label AS "Class", count(*) AS "Points", avg(error) AS "Mean",
               avg(error) FILTER (split IN ('test', 'applied')) AS "Held out",
               max(error) AS "Largest"
        FROM points JOIN fits USING (fit_id) WHERE chart IS NOT NULL AND isfinite(error)
        GROUP BY fit_id, fits.label, chart ORDER BY "Mean" DESC, fit_id, chart LIMIT $n
        """,
        n=limits.rows // 4,
    )
    if rows:
        total = tables.row("SELECT sum(charts)::BIGINT AS n FROM fits")["n"]
        yield card("Error by chart", "The worst come first.", table(rows, total), wide=True)


def _fits(tables: RunTables, count: int, standouts: Row, limits: Limits) -> Row:
    rows = tables.rows(
        f"""
        SELECT {CLASS}, status AS "Status", points AS "Points", dim AS "Dimension",
               charts AS "Charts", 100 * {RELATIVE_ERROR} AS "Relative error, %",
               train_error AS "Training", test_error AS "Held out", test_points AS "Test points",
               local_pca_error AS "Local PCA", pca_error AS "PCA",
               CASE beats_pca WHEN true THEN 'yes' WHEN false THEN 'not shown' END AS "Beats PCA",
               flow_error AS "Integration"
        FROM fits ORDER BY "Relative error, %" DESC NULLS LAST, label, fit_id LIMIT $n
        """,
        n=limits.rows,
    )
    caption = "Relative error is the held-out error over the radius of the class."
    return card("Fits", caption, table(mark_standouts(rows, standouts), count), wide=True)
