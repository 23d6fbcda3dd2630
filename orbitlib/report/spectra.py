"""The cards of a Lyapunov run under `--entropy`: the whole spectrum, and its sums by class.

Statistics are over the images that have an entropy, which needs no exponent.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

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
from orbitlib.store.summaries import with_intervals
from orbitlib.verdict.run_tables import Row, RunTables

_INTERVALS = 40
"""Fewer than an image has bins, or those would show as ripples."""
_RESOLVED = 3
"""An estimated density is drawn above zero, and at least this far below the largest ln σ."""
_EARLIER = (GREY, GREEN, "#e0b91f", ORANGE)
"""The colours of the checkpoints that are drawn before the last."""
_ENTROPY = "Entropy, bits a layer"


def spectrum_cards(tables: RunTables, limits: Limits) -> Iterator[Row]:
    overall = tables.use("lyapunov").row(
        f"""
        SELECT avg(entropy) AS "{_ENTROPY}", avg(expanding) AS "Expanding directions",
               avg(stable_rank) AS "Stable rank",
               100 * sum(entropy_error) / nullif(sum(entropy), 0) AS "Entropy's error, %",
               count(*) - count(entropy) AS "Without an entropy"
        FROM lyapunov
        """
    )
    if (mean := overall[_ENTROPY]) is not None:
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
        sql = f"SELECT min(ln_sigma), max(ln_sigma), bool_and(count % 1 = 0) FROM {pairs}"
        low, high, is_exact = own.row(sql).values()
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
        # Further down, a quadrature has a few heavy nodes, which would look like peaks and gaps.
        start = -math.inf if is_exact else min(0, high - _RESOLVED) / step
        grid = [place for place in range(min(heights), max(heights) + 1) if place >= start]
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
            "exponents add up to the entropy. The smallest values are left out.",
            chart(traces, "ln σ", upward, shapes=[rule(x=0)], height=340),
            wide=True,
        )


def _classes(tables: RunTables, mean: float, limits: Limits) -> Row:
    found = tables.table(
        f"""
        SELECT {CLASS}, count(*) AS count, avg(entropy) AS mean, var_samp(entropy) AS variance,
               avg(expanding) AS expanding, avg(stable_rank) AS stable_rank
        FROM lyapunov WHERE entropy IS NOT NULL GROUP BY label ORDER BY mean DESC, label
        """
    )
    titles = {"Class": "Class", "count": "Images", "mean": _ENTROPY}
    titles |= {"ci_low": "95% from", "ci_high": "95% to"}
    titles |= {"expanding": "Expanding directions", "stable_rank": "Stable rank"}
    shown = with_intervals(found).select(list(titles)).rename_columns(titles)
    rows = both_ends(shown.to_pylist(), limits.rows)
    return card(
        "Entropy by class",
        "The sum of an image's positive exponents. It follows the scale of the hidden state, and "
        "the stable rank does not. The dashes mark all images.",
        class_intervals(rows, _ENTROPY, mean),
        table(rows, len(found)),
        wide=True,
    )
