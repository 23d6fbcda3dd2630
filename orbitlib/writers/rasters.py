"""Elevation models and change maps as tiled GeoTIFF, a tile at a time."""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from orbitlib.elevation import crs, reprojection
from orbitlib.elevation.change import difference, in_one_system
from orbitlib.elevation.ground import Ground
from orbitlib.errors import InputError
from orbitlib.files.locations import Location
from orbitlib.manifold.charts.spline.boxes import blocks_under

SUFFIXES = (".tif", ".tiff")
NO_DATA = float(np.finfo(np.float32).min)
MOST_CELLS = 2**30
_TILE = 256
_log = logging.getLogger("orbitlib")


@dataclass(frozen=True)
class Raster:
    """From the north-west `corner`, in cells of the size `cell` (x, y) in the `system`'s units.
    `resolution` is that size in the fit's `unit`."""

    system: str | None
    corner: np.ndarray
    cell: np.ndarray
    shape: tuple[int, int]
    resolution: float
    unit: str | None

    def __str__(self) -> str:
        return (
            "{:,} × {:,} cells of ".format(*self.shape)
            + f"{self.resolution:g} {self.unit or ''}".strip()
        )


def plan_raster(grounds: Sequence[Ground], output: Location, resolution: float | None) -> Raster:
    """Over the area that all cover, in the system of the first's input. Its edges are multiples of
    the cell, so that the rasters of different nights line up."""
    if output.suffix not in SUFFIXES or output.is_folder():
        raise InputError(f"{output}: for a raster, give a file that ends in .tif.")
    first = grounds[0]
    system = crs.for_raster(first.input_crs or first.crs)
    spacing = max(ground.spacing for ground in grounds)
    size = float(f"{spacing:.1g}") if resolution is None else resolution
    if not 0 < size < np.inf:
        raise InputError(f"--resolution {size:g}: give the side of a cell, above 0.")
    cell, unit = _cell(first, system, size), crs.unit_of(first.crs)
    lows, highs = np.transpose(
        [replace(ground, crs=system).bounds for ground in grounds], (1, 0, 2)
    )
    with np.errstate(over="ignore", invalid="ignore"):
        low, high = np.floor(lows.max(axis=0) / cell), np.ceil(highs.min(axis=0) / cell)
        columns, rows = sides = np.nan_to_num(high - low, nan=np.inf).clip(1, 1e100)
    if sides.prod() > MOST_CELLS:
        raise InputError(
            f"--resolution {size:g} asks for {columns:,.6g} × {rows:,.6g} cells, and the most is "
            f"{MOST_CELLS:,}. Give about {spacing:.2g}, the spacing of the points."
        )
    return Raster(
        system, np.array([low[0], high[1]]) * cell, cell, (int(columns), int(rows)), size, unit
    )


def _cell(ground: Ground, system: str | None, size: float) -> np.ndarray:
    if ground.crs is None or system is None or system == ground.crs:
        return np.array([size, size])
    if not crs.is_in_degrees(system):
        return np.full(
            2, size * crs.units_of(ground.crs)[0].metres / crs.units_of(system)[0].metres
        )
    places = ground.bounds.mean(axis=0) + np.array([[0, 0], [1, 0], [0, 1]])
    middle, *others = reprojection.convert(places, ground.crs, system)
    return np.array([float(f"{size * np.hypot(*(other - middle)):.3g}") for other in others])


def write_elevations(output: Location, ground: Ground, resolution: float | None) -> Raster:
    """The height at each cell's centre, in the unit that the raster's system declares."""
    raster = plan_raster([ground], output, resolution)
    ground = replace(ground, crs=raster.system)
    unit = crs.units_of(ground.crs)[1] if ground.crs and raster.unit else None
    _write(output, raster, [ground], lambda places: [ground.at(places).z], ["elevation"], unit)
    return raster


def write_change(output: Location, before: Ground, after: Ground, raster: Raster) -> None:
    """The second height less the first, and the level of detection, both in the fits' unit."""
    grounds = in_one_system(before, after)

    def bands(places: np.ndarray) -> Sequence[np.ndarray]:
        places = reprojection.convert(places, raster.system, grounds[0].crs)
        return difference(*(ground.at(places) for ground in grounds))

    if raster.system and crs.axes_of(raster.system) > 2:  # a difference has no vertical datum
        raster = replace(
            raster, system=crs.joined(crs.parts_of(raster.system)[0], None, None, None)
        )
    placed = [replace(ground, crs=raster.system) for ground in grounds]
    unit = crs.units_of(grounds[0].crs)[1] if grounds[0].crs and raster.unit else None
    _write(output, raster, placed, bands, ["change", "level of detection"], unit)


def _for_geotiff(system: str | None) -> str | None:
    """GDAL writes no system at all for a map with ellipsoidal heights. It does read one, if the key
    for the vertical system has the code of the datum's three-dimensional degrees."""
    if system is None or not crs.is_on_earth(system):
        return crs.wkt_of(system)
    horizontal, vertical = crs.parts_of(system)
    if vertical is not crs.ELLIPSOID:
        return crs.wkt_of(system)
    plan = crs.wkt_of(horizontal.to_wkt())
    if (code := horizontal.geodetic_crs.to_3d().to_epsg()) is None:
        _log.warning("GeoTIFF has no code for heights above this datum's ellipsoid, and omits it.")
        return plan
    return (
        f'COMPD_CS["Ellipsoidal heights",{plan},VERT_CS["Height",VERT_DATUM["unknown",2005],'
        f'UNIT["metre",1,AUTHORITY["EPSG","9001"]],AXIS["Up",UP],AUTHORITY["EPSG","{code}"]]]'
    )


def _for_gdal(unit: crs.Unit | None) -> str:
    """As gdalwarp spells it. It takes heights in a unit that it does not know for metres."""
    return "" if unit is None else unit.symbol.replace("US ft", "US survey foot")


def _write(
    output: Location,
    raster: Raster,
    grounds: Sequence[Ground],
    bands: Callable[[np.ndarray], Sequence[np.ndarray]],
    names: Sequence[str],
    unit: crs.Unit | None,
) -> None:
    import rasterio
    from rasterio.windows import Window

    step, (width, height), has_ground = raster.cell * [1, -1], raster.shape, False
    touched = []
    for ground in grounds:
        ends = np.sort([(each - raster.corner) / step for each in ground.boxes], axis=0)
        low, high = ends.clip(0, np.subtract(raster.shape, 1))
        touched.append(blocks_under(low, high, _TILE))
    profile = {
        "crs": _for_geotiff(raster.system),
        "transform": rasterio.Affine(step[0], 0, raster.corner[0], 0, step[1], raster.corner[1]),
        "nodata": NO_DATA,
        "tiled": True,
        "blockxsize": _TILE,
        "blockysize": _TILE,
        "compress": "deflate",
        "predictor": 3,
        "bigtiff": "if_safer",
    }
    with (
        output.drafting() as path,
        rasterio.Env(GDAL_CACHEMAX=64, GDAL_PAM_ENABLED=False),
        rasterio.open(
            path, "w", "GTiff", width, height, len(names), dtype="float32", **profile
        ) as file,
    ):
        file.descriptions, file.units = names, [_for_gdal(unit)] * len(names)
        for left, top in (
            np.array(sorted(set.intersection(*touched), key=lambda tile: tile[::-1])) * _TILE
        ):
            window = Window(left, top, min(_TILE, width - left), min(_TILE, height - top))
            rows, columns = np.indices((window.height, window.width)).reshape(2, -1) + 0.5
            values = np.array(
                bands(raster.corner + step * np.column_stack([left + columns, top + rows]))
            )
            has_ground |= bool(np.isfinite(values).any())
            values = np.nan_to_num(values, nan=NO_DATA).astype(np.float32)
            file.write(values.reshape(-1, window.height, window.width), window=window)
        if not has_ground:
            raise InputError(
                f"None of the {raster} has its centre on the ground. Lower --resolution."
            )
        if any(ground.has_layers for ground in grounds):
            file.update_tags(LAYER="highest")
            _log.warning("The surface has overhangs or several layers. The raster has the highest.")
