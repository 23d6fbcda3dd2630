"""The cards of a Lyapunov run. Of a series, all but the training curves are of the last checkpoint.

Statistics are over finite, converged exponents.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

from orbitlib.report.cards import (
    BLUE,
    CLASS,
    GREEN,
    GREY,
    ORANGE,
    Limits,
    axis,
    both_ends,
    card,
    chart,
    class_intervals,
    class_lines,
    dots,
    key_figures,
    label_axis,
    line,
    mark_standouts,
    numbers_of,
    rule,
    table,
)
from orbitlib.report.galleries import gallery_cards
from orbitlib.report.spectra import spectrum_cards
from orbitlib.verdict.comparison import MEAN_MEASURE, MEASURE
from orbitlib.verdict.images import load_images
from orbitlib.verdict.run_tables import Row, RunTables
from orbitlib.verdict.verdict import Finding

_PROFILES = 5000
_TRAINING = {
    "Exponent": ("mean exponent", "avg(exponent) FILTER (converged AND isfinite(exponent))"),
    "Relative growth": (f"mean {MEASURE}", MEAN_MEASURE),
    "Accuracy": ("accuracy, %", "100 * avg(correct::INT)"),
    "Boundary distance": (
        "median boundary_distance",
        "median(boundary_distance) FILTER (NOT isnan(boundary_distance))",
    ),
    "Entropy": ("mean entropy, bits a layer", "avg(entropy)"),
    "Stable rank": ("mean stable_rank", "avg(stable_rank)"),
}
"""By a curve's title, that of its axis and its SQL."""
_DIRECTIONS = (
    ("Leading direction", "exponent", "exponent", BLUE),
    ("Random direction", "perturbation_exponent", "perturbation", GREY),
)
"""A title, the store's column, its name in `usable`, and a colour."""


def image_cards(tables: RunTables, findings: Sequence[Finding], limits: Limits) -> Iterator[Row]:
    load_images(tables)
    overall = tables.use("lyapunov_classes").row(
        """
        SELECT count(*) AS "Images", (SELECT count(*) FROM lyapunov_classes) AS "Classes",
               avg(exponent) AS "Mean exponent",
               avg(perturbation) FILTER (exponent IS NOT NULL) AS "Random direction",
               avg(growth) FILTER (exponent IS NOT NULL) AS "Relative log growth",
               100 * avg((exponent > 0)::INT) AS "Exponent above 0, %", max(depth) AS "Depth",
               count(*) - count(exponent) AS "Without an exponent"
        FROM images
        """
    )
    yield key_figures(overall)
    yield from _training(tables, limits)
    yield from _accuracy(tables.use("lyapunov"), numbers_of(findings, "weak_classes"), limits)
    if overall["Mean exponent"] is not None:
        yield from _classes(tables, numbers_of(findings, "sensitivity"), limits)
        yield from _histograms(tables)
        yield from _class_planes(tables, limits)
        yield from _growth(tables)
        yield from _against_boundary(tables, limits)
    yield from spectrum_cards(tables, limits)
    yield from gallery_cards(tables, limits)


def _training(tables: RunTables, limits: Limits) -> Iterator[Row]:
    series = tables.run.settings.get("checkpoints") or []
    if len(series) < 2:
        return
    names, steps = ([each[key] for each in series] for key in ("name", "step"))
    across = axis("step")
    if None in steps or len(set(steps)) < len(steps):
        steps, across = names, label_axis("checkpoint", names)
    values = ", ".join(f'{sql} AS "{title}"' for title, (_, sql) in _TRAINING.items())
    largest = "SELECT label FROM lyapunov_classes ORDER BY -count - excluded, label LIMIT $n"
    labels = tables.columns(largest, n=limits.lines)["label"]
    every_checkpoint = tables.of(replace(tables.run, checkpoint=None)).use("lyapunov")
    rows = every_checkpoint.rows(
        f"""
        SELECT checkpoint, label, grouping(label) = 1 AS is_overall, {values}
        FROM lyapunov GROUP BY GROUPING SETS ((checkpoint, label), (checkpoint))
        """
    )
    for title, (upward, _) in _TRAINING.items():
        overall = dict.fromkeys(names)
        means: dict[str, dict[str | None, float | None]] = {name: {} for name in names}
        for row in rows:
            if row["is_overall"]:
                overall[row["checkpoint"]] = row[title]
            else:
                means[row["checkpoint"]][row["label"]] = row[title]
        if any(value is not None for value in overall.values()):
            lines = class_lines(steps, list(means.values()), list(overall.values()), labels)
            yield card(f"{title} over training", "", chart(lines, across, upward))


def _accuracy(tables: RunTables, weak: Row, limits: Limits) -> Iterator[Row]:
    """With Wilson's intervals."""
    rows = tables.rows(
        f"""
        WITH counts AS (
            SELECT label, count(*) AS n, count(*) FILTER (correct) AS k, 1.959964 AS z,
                   (k + z * z / 2) / (n + z * z) AS centre,
                   z * sqrt(k * (n - k) / n + z * z / 4) / (n + z * z) AS half,
                   mode(predicted_label ORDER BY predicted_label) FILTER (NOT correct) AS mistake
            FROM images WHERE correct IS NOT NULL GROUP BY label)
        SELECT {CLASS}, n AS "Images", k AS "Right", 100 * k / n AS "Accuracy, %",
               round(100 * (centre - half), 4) AS "95% from",
               round(100 * (centre + half), 4) AS "95% to", mistake AS "Most often taken for"
        FROM counts ORDER BY k / n, label
        """
    )
    if rows:
        overall = 100 * sum(row["Right"] for row in rows) / sum(row["Images"] for row in rows)
        yield card(
            "Accuracy by class",
            "The least accurate come first. The dashes mark all images.",
            class_intervals(rows, "Accuracy, %", overall),
            table(mark_standouts(rows[: limits.rows], weak), len(rows)),
            wide=True,
        )


def _classes(tables: RunTables, standouts: Row, limits: Limits) -> Iterator[Row]:
    rows = tables.rows(
        f"""
        SELECT {CLASS}, count AS "Images", nullif(excluded, 0) AS "Excluded",
               mean AS "Mean exponent", ci_low AS "95% from", ci_high AS "95% to",
               variance AS "Variance", max AS "Largest", perturbation_mean AS "Random direction",
               growth AS "Relative log growth",
               median_boundary_distance AS "Median boundary distance"
        FROM lyapunov_classes
        LEFT JOIN (SELECT label AS own, avg(growth) AS growth FROM usable GROUP BY own)
        ON label IS NOT DISTINCT FROM own ORDER BY mean DESC NULLS LAST, label
        """
    )
    mean = tables.row("SELECT avg(exponent) AS mean FROM usable")["mean"]
    total, rows = len(rows), both_ends(rows, limits.rows)
    yield card(
        "Sensitivity by class",
        "The exponent ranks one model's images; compare models on relative log growth. The dashes "
        "mark all images. Of many classes, both ends are shown.",
        class_intervals(rows, "Mean exponent", mean),
        table(mark_standouts(rows, standouts), total),
        wide=True,
    )


def _class_planes(tables: RunTables, limits: Limits) -> Iterator[Row]:
    for title, column, held_as, colour in _DIRECTIONS:
        moments = f"avg({held_as}) AS mean, var_samp({held_as}) AS variance"
        rows = tables.rows(
            f"SELECT {CLASS}, {moments} FROM usable GROUP BY label "
            "HAVING variance IS NOT NULL ORDER BY mean DESC, label"
        )
        if not (rows := both_ends(rows, limits.rows)):
            continue
        x, y, labels = ([row[key] for row in rows] for key in ("mean", "variance", "Class"))
        mean, variance = tables.row(f"SELECT {moments} FROM usable").values()
        classes, overall = (
            dots("class", x, y, colour, text=labels),
            [rule(x=mean), rule(y=variance)],
        )
        paper = "" if column == "exponent" else "As in the paper's Fig. 9. "
        yield card(
            f"{title}: classes by mean and variance",
            f"{paper}The dashes mark all images.",
            chart([classes], f"mean {column}", "variance", shapes=overall),
        )


def _histograms(tables: RunTables) -> Iterator[Row]:
    for title, column, held_as, colour in _DIRECTIONS:
        values = f"(SELECT {held_as} AS x FROM usable WHERE x IS NOT NULL)"
        sql = f"SELECT count(x), min(x), max(x), avg(x) FROM {values}"
        count, low, high, mean = tables.row(sql).values()
        if not count:
            continue
        bins = min(60, math.ceil(2 * math.sqrt(count)))
        step = (high - low) / bins or 1e-3
        counts = tables.columns(
            f"""
            SELECT $low + $step * (least(floor((x - $low) / $step), $last) + 0.5) AS middle,
                   count(*) AS images
            FROM {values} GROUP BY middle ORDER BY middle
            """,
            low=low,
            step=step,
            last=bins - 1,
        )
        bars: Row = {"type": "bar", "name": "images", "x": counts["middle"], "y": counts["images"]}
        bars |= {"width": 0.92 * step, "marker": {"color": colour}}
        histogram = chart([bars], column, "images", shapes=[rule(ORANGE, x=mean)])
        caption = "Growth of the perturbation that grows most."
        if column != "exponent":
            caption = "Growth of noise, as in the paper's Fig. 7."
        yield card(title, f"{caption} The dashes mark the mean.", histogram)


def _growth(tables: RunTables) -> Iterator[Row]:
    sql = "SELECT count(*), arg_max(path, exponent), arg_min(path, exponent) FROM usable"
    count, most, least = tables.row(sql).values()
    every = math.ceil(count / _PROFILES)
    leading, noise = (
        _profile(tables, column, every, most, least)
        for column in ("layer_growth", "layer_noise_growth")
    )
    if len(leading["block"]) < 2:
        return
    names = _block_labels(tables.run.blocks or [], max(leading["block"]))
    lines = []
    for title, found, colour in (("leading", leading, BLUE), ("random", noise, GREY)):
        if len(found["block"]) > 1:  # earlier releases stored no random direction
            x = [names[block] for block in found["block"]]
            band: Row = {"showlegend": False, "fillcolor": f"{colour}33", "legendgroup": title}
            lines += [
                line(f"{title}, 5% of images", x, found["low"], colour, 0, **band),
                line(
                    f"{title}, 95% of images", x, found["high"], colour, 0, fill="tonexty", **band
                ),
                line(f"{title} direction", x, found["median"], colour, 3, legendgroup=title),
            ]
    x = [names[block] for block in leading["block"]]
    lines += [
        line("most sensitive image", x, leading["most"], ORANGE, 1),
        line("least sensitive image", x, leading["least"], GREEN, 1),
    ]
    across = axis("after block", type="category", categoryarray=names)
    yield card(
        "Growth along depth",
        "Medians, with bands that hold 90% of the images. The leading direction is the one that "
        "has grown most at the end. A block's own exponent may be higher, and --at gives it.",
        chart(lines, across, "ln growth", height=380),
        wide=True,
    )


def _profile(tables: RunTables, column: str, every: int, most: str, least: str) -> Row:
    """Block by block, quantiles over a sample of the images, and the values of two."""
    return tables.columns(
        f"""
        WITH chosen AS (
            SELECT path, list_prepend(0, {column}) AS growth, hash(path) % $every = 0 AS drawn
            FROM lyapunov
            WHERE converged AND isfinite(exponent) AND (drawn OR path IN ($most, $least))),
        steps AS (
            SELECT path, drawn, unnest(growth) AS x, generate_subscripts(growth, 1) - 1 AS block
            FROM chosen)
        SELECT block, quantile_cont(x, 0.05) FILTER (drawn) AS low,
               median(x) FILTER (drawn) AS median, quantile_cont(x, 0.95) FILTER (drawn) AS high,
               max(x) FILTER (path = $most) AS most, max(x) FILTER (path = $least) AS least
        FROM steps WHERE isfinite(x) GROUP BY block ORDER BY block
        """,
        every=every,
        most=most,
        least=least,
    )


def _block_labels(names: list[str], count: int) -> list[str]:
    """The input's and each block's. A block that runs again needs a place of its own on the axis,
    and the blocks of a run that stored no names are numbered."""
    labels, calls = [], Counter[str]()
    for name in ["input", *names, *map(str, range(len(names) + 1, count + 1))]:
        calls[name] += 1
        labels.append(name if calls[name] == 1 else f"{name} ({calls[name]})")
    return labels


def _against_boundary(tables: RunTables, limits: Limits) -> Iterator[Row]:
    """A sample of the images, and the running median of all. Without --boundary, the logit margin
    stands in for the distance."""
    has_distance = tables.row("SELECT count(boundary_distance) AS n FROM usable")["n"]
    column = "boundary_distance" if has_distance else "margin"
    rows = f"""(
        SELECT path, {column} AS x, exponent AS y FROM distinct_images
        WHERE x IS NOT NULL AND y IS NOT NULL)"""
    if not (count := tables.row(f"SELECT count(*) AS n FROM {rows}")["n"]):
        return
    sample = tables.columns(f"FROM {rows} ORDER BY hash(path) LIMIT $n", n=limits.dots)
    trend = tables.columns(
        f"""
        SELECT median(x) AS x, median(y) AS y
        FROM (SELECT *, ntile($n) OVER (ORDER BY x, hash(path)) AS slice FROM {rows})
        GROUP BY slice ORDER BY slice
        """,
        n=min(12, max(2, count // 40)),
    )
    shown = f"{len(sample['x']):,} of {count:,} images"
    traces = [
        dots(shown, sample["x"], sample["y"], size=4, text=sample["path"]),
        line("running median", trend["x"], trend["y"], ORANGE),
    ]
    title = f"Exponent against {column.replace('_', ' ')}"
    caption = "A small value means that another class is near."
    yield card(title, caption, chart(traces, column, "exponent"))
