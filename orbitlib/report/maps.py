"""Terrain seen from above: a shaded relief, and over it what changed since the run before."""

from __future__ import annotations

import base64
import io

import numpy as np
from PIL import Image

from orbitlib.elevation.ground import Ground
from orbitlib.errors import InputError
from orbitlib.store.fits import models_of
from orbitlib.verdict.run_tables import Row, RunTables

_SIDE = 560
_REGIONS = 30
_FILL, _CUT = np.array([33, 102, 172]), np.array([202, 60, 30])


def describe_terrain(tables: RunTables, shows_change: bool) -> Row | None:
    """None unless the run is a blended surface that is terrain, or has a change to show."""
    from orbitlib.manifold import load_manifold

    tables.use("fits", "volumes", "regions")
    kinds = tables.row(
        "SELECT bool_and(fields = 'spline') AS blended, count(vertical_rmse) AS level FROM fits"
    )
    volumes = next(iter(tables.rows("FROM volumes") if shows_change else ()), None)
    if not kinds["blended"] or not (kinds["level"] or volumes):
        return None
    try:
        ground = Ground.of(list(map(load_manifold, models_of(tables.store, tables.run))), "It")
    except (InputError, OSError):  # the 3-D view says why
        return None
    bounds = np.reshape(volumes["bounds"], (2, 2)) if volumes else ground.bounds
    relief, sides = _relief(ground, bounds), bounds[1] - bounds[0]
    described = {"relief": _uri(relief), "width": sides[0], "height": sides[1], "change": None}
    if volumes:
        heights = np.array(volumes.pop("map"), float)
        top = float(np.abs(np.nan_to_num(heights)).max())
        regions = tables.rows("FROM regions ORDER BY -abs(volume) LIMIT $n", n=_REGIONS)
        # The page's numbers have six digits, which is too few for a place.
        regions = [r | {"place": f"{r['x']:.8g}, {r['y']:.8g}"} for r in regions]
        described["change"] = volumes | {
            "map": _uri(_over(relief, heights, top)),
            "top": top,
            "listed": regions,
        }
    return described


def _relief(ground: Ground, bounds: np.ndarray) -> Image.Image:
    """Lit from the north-west. Slopes are scaled so that level farmland shows its ditches too."""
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
    shades = 165 + 85 * np.tanh(np.nan_to_num(facing - np.median(known)) / spread)
    return Image.fromarray(np.dstack([shades, 255 * np.isfinite(heights)]).astype(np.uint8))


def _over(relief: Image.Image, heights: np.ndarray, top: float) -> Image.Image:
    """The change in colour, over a paler relief. What only one scan covers is left out."""
    heights = np.array(
        Image.fromarray(heights.astype(np.float32)).resize(relief.size, Image.Resampling.NEAREST)
    )
    pale = 150 + 0.4 * np.array(relief)[..., :1]
    shares = np.nan_to_num(np.where(heights != 0, 0.3 + 0.7 * np.abs(heights) / (top or 1), 0))[
        ..., None
    ]
    colours = (1 - shares) * pale + shares * np.where(heights[..., None] > 0, _FILL, _CUT)
    return Image.fromarray(np.dstack([colours, 255 * np.isfinite(heights)]).astype(np.uint8))


def _uri(image: Image.Image) -> str:
    image.save(content := io.BytesIO(), "webp", quality=80)
    return "data:image/webp;base64," + base64.b64encode(content.getvalue()).decode()
