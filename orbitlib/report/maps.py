"""Terrain seen from above: a shaded relief, and over it what changed since the run before."""

from __future__ import annotations

import base64
import io
from collections.abc import Iterator

import numpy as np
from PIL import Image

from orbitlib.elevation import reprojection
from orbitlib.elevation.ground import Ground
from orbitlib.errors import InputError
from orbitlib.report.cards import axis, card, chart, table
from orbitlib.store.fits import models_of
from orbitlib.verdict.phrases import dated
from orbitlib.verdict.run_tables import Row, RunTables

_SIDE = 700
_REGIONS = 30
_CUT_TO_FILL = [[0, "#b2280f"], [0.49, "#f6c3ae"], [0.51, "#b5d3ee"], [1, "#174f96"]]


def terrain_cards(tables: RunTables) -> Iterator[Row]:
    """Nothing unless the run is a blended surface that is terrain, or has a change to show."""
    from orbitlib.manifold import load_manifold

    is_blended, is_terrain, unit = (
        tables.use("volumes", "regions")
        .row("SELECT bool_and(fields = 'spline'), count(vertical_rmse), max(unit) FROM fits")
        .values()
    )
    changes = tables.rows("FROM volumes WHERE unmeasured IS NULL")
    if not is_blended or not (is_terrain or changes):
        return
    try:
        ground = Ground.of(list(map(load_manifold, models_of(tables.store, tables.run))), "It")
    except (InputError, OSError):  # the 3-D view says why
        return
    if changes:
        yield _change(tables, ground, changes[0], unit)
    else:
        yield card("Shaded relief", "", _map(ground, ground.bounds, unit, []), wide=True)


def _change(tables: RunTables, ground: Ground, volumes: Row, unit: str | None) -> Row:
    bounds = np.reshape(volumes["bounds"], (2, 2))
    heights = np.array(volumes["map"], float)[::-1]
    pixel = (bounds[1, 0] - bounds[0, 0]) / heights.shape[1]
    x, y = (
        start + pixel * (np.arange(n) + 0.5)
        for start, n in zip(bounds[0], heights.T.shape, strict=True)
    )
    in_unit = {power: f", {unit}{power}" if unit else "" for power in ("", "²", "³")}
    colours = {"type": "heatmap", "name": f"change in height{in_unit['']}", "x": x, "y": y}
    colours |= {"z": np.where(heights != 0, heights, np.nan), "hoverongaps": False}
    colours |= {"colorscale": _CUT_TO_FILL, "zmid": 0}
    colours["colorbar"] = {
        "title": {"text": unit or ""},
        "thickness": 10,
        "len": 0.6,
        "outlinewidth": 0,
    }
    regions = tables.rows("FROM regions ORDER BY -abs(volume) LIMIT $n", n=_REGIONS)
    # A region's centre is stored in the input's system, and the map is in the fit's.
    centres = np.reshape([(region["x"], region["y"]) for region in regions], (-1, 2))
    numbers = [
        {"text": str(number), "x": east, "y": north, "ax": 24, "ay": -24}
        for number, (east, north) in enumerate(
            reprojection.convert(centres, ground.input_crs, ground.crs), 1
        )
    ]
    rows = [
        {
            "Region": number,
            "Centre": f"{region['x']:.8g}, {region['y']:.8g}",
            f"Area{in_unit['²']}": region["area"],
            f"Volume{in_unit['³']}": region["volume"],
            "±": region["volume_uncertainty"],
            f"Peak{in_unit['']}": region["peak"],
            f"Unseen{in_unit['²']}": region["unseen_area"],
        }
        for number, region in enumerate(regions, 1)
    ]
    when = f"In the scan that was fitted on {dated(tables.run.finished)}"
    if not regions:
        caption = f"{when}, no place changed beyond its level of detection."
        return card("What moved", caption, _map(ground, bounds, unit, []), wide=True)
    figure = _map(ground, bounds, unit, [colours], annotations=numbers)
    caption = f"{when}, these regions changed beyond doubt. Blue is fill, and red cut."
    return card("What moved", caption, figure, table(rows, volumes["regions"]), wide=True)


def _map(
    ground: Ground, bounds: np.ndarray, unit: str | None, traces: list[Row], **layout: object
) -> Row:
    plain: Row = {"showgrid": False, "zeroline": False, "constrain": "domain"}
    plain |= {"tickformat": ",~f", "nticks": 4}
    in_unit = f", {unit}" if unit else ""
    across = axis(f"east{in_unit}", range=bounds[:, 0], tickangle=0, **plain)
    upward = axis(f"north{in_unit}", range=bounds[:, 1], scaleanchor="x", tickangle=-90, **plain)
    return chart(traces, across, upward, images=[_relief(ground, bounds)], height=540, **layout)


def _relief(ground: Ground, bounds: np.ndarray) -> Row:
    """A picture for a chart's `images`, lit from the north-west.

    Slopes are scaled so that level farmland shows its ditches too.
    """
    (west, south), (east, north) = bounds
    pixel = max(east - west, north - south) / _SIDE
    x, y = np.meshgrid(
        west + pixel * (np.arange(max(2, round((east - west) / pixel))) + 0.5),
        north - pixel * (np.arange(max(2, round((north - south) / pixel))) + 0.5),
    )
    heights = ground.at(np.column_stack([x.ravel(), y.ravel()])).z.reshape(x.shape)
    facing = np.add(*np.gradient(heights))
    known = facing[np.isfinite(facing)] if np.isfinite(facing).any() else np.zeros(1)
    spread = np.quantile(np.abs(known - np.median(known)), 0.95) or 1
    shades = 175 + 75 * np.tanh(np.nan_to_num(facing - np.median(known)) / spread)
    picture = Image.fromarray(np.dstack([shades, 255 * np.isfinite(heights)]).astype(np.uint8))
    picture.save(content := io.BytesIO(), "png", optimize=True)
    source = "data:image/png;base64," + base64.b64encode(content.getvalue()).decode()
    corner = {"xref": "x", "yref": "y", "x": west, "y": north}
    size = {"sizex": east - west, "sizey": north - south, "sizing": "stretch"}
    return {"source": source, "layer": "below", **corner, **size}
