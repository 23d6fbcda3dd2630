"""The cards of a Lyapunov run under `--entropy`: the whole spectrum, and its sums by class.

Statistics are over the images that have an entropy, which needs no exponent.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from scipy.special import stdtrit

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
    key_figures,
    line,
    rule,
    table,
)
from orbitlib.verdict.run_tables import Row, RunTables

_INTERVALS = 40
"""Fewer than an image has bins, or those would show as ripples."""
_EARLIER = (GREY, GREEN, "#e0b91f", ORANGE)
"""The colours of the checkpoints that are drawn before the last."""
_SUMS = """
    avg(entropy) AS "Entropy, bits a layer", avg(expanding) AS "Expanding directions",
    avg(stable_rank) AS "Stable rank"
"""


def spectrum_cards(tables: RunTables, limits: Limits) -> Iterator[Row]:
    overall = tables.use("lyapunov").row(
        f"""
        SELECT {_SUMS}, 100 * sum(entropy_error) / nullif(sum(entropy), 0) AS "Entropy's error, %",
               count(*) - count(entropy) AS "Without an entropy"
        FROM lyapunov
        """
    )
    if (mean := overall["Entropy, bits a layer"]) is not None:
        yield key_figures(overall) | {"title": "The whole spectrum: means over the images"}
        yield from _density(tables)
        yield _classes(tables.use("lyapunov"), mean, limits)


def _density(tables: RunTables) -> Iterator[Row]:
    """Images have bins of their own, so each count is shared between the two nearest places of
    one grid. Of a series, a few checkpoints are drawn, with the first and the last."""
    series = [each["name"] for each in tables.run.settings.get("checkpoints") or ()] or [None]
    places = np.linspace(0, len(series) - 1, len(_EARLIER) + 1).round().astype(int)
    names = [series[place] for place in np.unique(places)]
    pairs = """(
        FROM (SELECT unnest(density, recursive := true) FROM lyapunov WHERE entropy IS NOT NULL)
        WHERE count > 0 AND isfinite(ln_sigma))"""
    traces = []
    for name, colour in zip(names, [*_EARLIER[: len(names) - 1], BLUE], strict=True):
        own = tables.of(replace(tables.run, checkpoint=name)).use("lyapunov")
        low, high = own.row(f"SELECT min(ln_sigma), max(ln_sigma) FROM {pairs}").values()
        if low is None:
            continue
        step = max(high - low, 5) / _INTERVALS
        found = own.columns(
            f"""
            WITH shares AS (
                SELECT count, ln_sigma::DOUBLE / $step AS x, floor(x)::INT + side AS place
                FROM {pairs}, (VALUES (0), (1)) sides(side))
            SELECT place, sum(count * (1 - abs(x - place))) / $step
                          / (SELECT count(entropy) FROM lyapunov) AS height
            FROM shares GROUP BY place HAVING height > 0
            """,
            step=step,
        )
        heights = dict(zip(found["place"], found["height"], strict=True))
        grid = range(min(heights), max(heights) + 1)
        x, y = [step * place for place in grid], [heights.get(place) for place in grid]
        traces.append(
            line(name or "images", x, y, colour, mode="lines+markers", marker={"size": 3})
        )
    if traces:
        upward = axis(
            "singular values per unit of ln σ", type="log", dtick=1, exponentformat="none"
        )
        yield card(
            "Density of the spectrum",
            "The mean over images. Right of the dashes are the directions that expand, whose "
            "exponents add up to the entropy. Far to the left it is coarse, and then ends.",
            chart(traces, "ln σ", upward, shapes=[rule(x=0)], height=340),
            wide=True,
        )


def _classes(tables: RunTables, mean: float, limits: Limits) -> Row:
    """With Student's intervals."""
    found = tables.rows(
        f"""
        SELECT {CLASS}, count(*) AS "Images", {_SUMS},
               stddev_samp(entropy) / sqrt(count(*)) AS error
        FROM lyapunov WHERE entropy IS NOT NULL GROUP BY label ORDER BY avg(entropy) DESC, label
        """
    )
    rows, measure = [], "Entropy, bits a layer"
    for row in both_ends(found, limits.rows):
        own = {key: row.pop(key) for key in ("Class", "Images", measure)}
        own |= {"95% from": None, "95% to": None}
        if (error := row.pop("error")) is not None:
            half = float(stdtrit(own["Images"] - 1, 0.975)) * error
            own |= {"95% from": own[measure] - half, "95% to": own[measure] + half}
        rows.append(own | row)
    return card(
        "Entropy by class",
        "The sum of an image's positive exponents. It follows the scale of the hidden state, and "
        "the stable rank does not. The dashes mark all images.",
        class_intervals(rows, measure, mean),
        table(rows, len(found)),
        wide=True,
    )
