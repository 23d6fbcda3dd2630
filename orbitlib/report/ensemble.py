"""The cards of a sweep over random networks."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

import numpy as np

from orbitlib.report.cards import (
    GREEN,
    GREY,
    Limits,
    axis,
    card,
    chart,
    dots,
    line,
    numbers_of,
    rule,
)
from orbitlib.verdict.run_tables import Row, RunTables
from orbitlib.verdict.verdict import Finding

_CURVES = 6
_LOG = {"type": "log", "dtick": "D2", "tickformat": "~g"}
_VARIANCE = "weight variance σ²"


def ensemble_cards(tables: RunTables, findings: Sequence[Finding], limits: Limits) -> Iterator[Row]:
    if cells := tables.use("ensemble").rows("FROM ensemble ORDER BY width, variance"):
        yield _phase_diagram(cells, numbers_of(findings, "chaos"))
        yield _against_mean_field(cells)


def _borders(values: list[float]) -> np.ndarray:
    """Half-way between values on a logarithmic axis, and as far again beyond the ends."""
    logs = np.log(values)
    first, last = np.diff(logs)[[0, -1]] if len(logs) > 1 else (0.7, 0.7)
    padded = np.array([logs[0] - first, *logs, logs[-1] + last])
    return np.exp((padded[:-1] + padded[1:]) / 2)


def _phase_diagram(cells: list[Row], chaos: Row) -> Row:
    widths, variances = (sorted({cell[key] for cell in cells}) for key in ("width", "variance"))
    known = {(cell["width"], cell["variance"]): cell["exponent"] for cell in cells}
    exponents = np.array([[known.get((w, v)) for v in variances] for w in widths], float)
    # Each sign has its own scale: saturated networks contract far faster than any expands.
    finite = exponents[np.isfinite(exponents)]
    low, high = finite.min(initial=-1e-3), finite.max(initial=1e-3)
    scale = [[0, "#1c4296"], [low / (low - high), "#f1f1f4"], [1, "#be3e0e"]]
    colours = {"type": "heatmap", "name": "exponent", "z": exponents, "hoverongaps": False}
    across, upward = _borders(variances), _borders(widths)
    colours |= {"x": across, "y": upward}
    colours |= {"colorscale": scale, "zmin": low, "zmax": high}
    colours["colorbar"] = {"thickness": 10, "outlinewidth": 0}
    traces = [colours] if len(finite) else []
    dead = [place for place, exponent in known.items() if exponent == -math.inf]
    for title, places, marker in (
        ("chaotic beyond chance", chaos.get("chaotic"), {"color": "#171c28", "size": 5}),
        ("a network dies: −∞", dead, {"color": GREY, "symbol": "x"}),
    ):
        if places:
            y, x = zip(*places, strict=True)
            traces.append(dots(title, x, y, marker=marker, showlegend=True))
    shapes = []
    if (critical := chaos.get("critical")) and variances[0] <= critical <= variances[-1]:
        shapes.append(rule(GREEN, x=critical) | {"name": "mean-field edge", "showlegend": True})
    axes = (
        axis(_VARIANCE, **_LOG, range=np.log10(across[[0, -1]])),
        axis("width", type="log", range=np.log10(upward[[0, -1]]), tickvals=widths),
    )
    figure = chart(traces, *axes, shapes=shapes, height=380)
    return card(
        "Phase diagram", f"The largest exponent of {cells[0]['activation']} networks.", figure
    )


def _against_mean_field(cells: list[Row]) -> Row:
    widths = sorted({cell["width"] for cell in cells})
    theory = dict(sorted({cell["variance"]: cell["mean_field"] for cell in cells}.items()))
    lines = [line("mean field", list(theory), list(theory.values()), GREY, 4)]
    for width in widths[:: -math.ceil(len(widths) / _CURVES)]:
        own = [cell for cell in cells if cell["width"] == width]
        x, y = ([cell[key] for cell in own] for key in ("variance", "exponent"))
        lines.append(line(f"width {width}", x, y, None, mode="lines+markers", marker={"size": 4}))
    figure = chart(
        lines, axis(_VARIANCE, **_LOG), "largest exponent", shapes=[rule(y=0)], height=380
    )
    return card(
        "Against mean field", "Wider networks follow the infinite-width theory further.", figure
    )
