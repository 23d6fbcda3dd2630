"""Bring coordinates from one reference system into another, and choose one to measure in."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from orbitlib.elevation import crs
from orbitlib.errors import InputError

_MOST_DISTORTION = 0.05
"""A map that enlarges the site's area by more than this share, as Web Mercator does, is left."""


def linear(system: str, place: np.ndarray) -> str:
    """The system itself if lengths can be measured in it round this (x, y). Otherwise the same with
    heights in the horizontal unit, or the UTM zone on its datum."""
    if not crs.axes_of(system):
        return system
    horizontal, vertical = crs.parts_of(system)
    if crs.is_on_earth(system) and (zone := _zone(horizontal, place)):
        return crs.joined(zone, vertical, None, crs.METRE)
    if crs.mixes_units(system):
        return crs.joined(horizontal, vertical, None, crs.units_of(system)[0])
    return system


def _zone(horizontal: Any, place: np.ndarray) -> Any:
    """The UTM zone to use in place of a map or of degrees, or None."""
    import pyproj

    datum = horizontal.geodetic_crs
    try:
        to_degrees = pyproj.Transformer.from_crs(horizontal, datum, always_xy=True)
        longitude, latitude = to_degrees.transform(*place[:2])
        if horizontal.is_projected:
            scale = pyproj.Proj(horizontal).get_factors(longitude, latitude).areal_scale
            if not _MOST_DISTORTION < abs(scale - 1) < np.inf:
                return None
    except pyproj.exceptions.ProjError:  # a projection that PROJ can name, but not compute
        return None
    if abs(longitude) > 360 or abs(latitude) > 90:
        raise InputError(
            f"The cloud is said to be in degrees, but lies at ({place[0]:g}, {place[1]:g}). "
            "Give the longitude first, or mend the file's reference system."
        )
    number, side = int((longitude + 180) % 360 // 6) + 1, "N" if latitude >= 0 else "S"
    conversion = pyproj.crs.coordinate_operation.UTMConversion(str(number), side)
    name = f"{datum.name.removesuffix(' (CRS84)')} / UTM zone {number}{side}"
    zone = pyproj.crs.ProjectedCRS(conversion, name, geodetic_crs=datum)
    code = zone.to_authority()
    return pyproj.CRS(":".join(code) if code else zone.to_wkt())


def check(source: str, target: str) -> None:
    """Raise `InputError` unless `convert` can do this."""
    _transformer(source, target)


def shifts_datum(source: str, target: str) -> bool:
    """Whether converting goes from one datum to another, which can be metres off."""
    if not (crs.is_on_earth(source) and crs.is_on_earth(target)):
        return False
    return not crs.is_same(*(crs.parts_of(each)[0].geodetic_crs for each in (source, target)))


def convert(
    points: np.ndarray, source: str | None, target: str | None, axes: Sequence[int] | None = None
) -> np.ndarray:
    """Rows that have x, y and perhaps z, first or else at `axes`. Those that lie off the target's
    map become infinite."""
    axes = list(range(points.shape[1]) if axes is None else axes)
    if source is None or target is None or source == target or not axes:
        return points
    transformer, converted = _transformer(source, target), np.array(points, float)
    if transformer:
        converted[:, axes[:2]] = np.transpose(transformer.transform(*converted.T[axes[:2]]))
    converted[:, axes[2:]] *= crs.units_of(source)[1].metres / crs.units_of(target)[1].metres
    return converted


@lru_cache(maxsize=64)
def _transformer(source: str, target: str) -> Any:
    """None where only the heights can differ."""
    import pyproj

    if source == target:
        return None
    refusal = f"{crs.name_of(source)} cannot be converted to {crs.name_of(target)}"
    if crs.axes_of(source) and crs.axes_of(target):
        if crs.datums_differ(source, target):
            raise InputError(
                f"{refusal}, since their heights have different datums. Convert the heights "
                "first, for example with PDAL."
            )
        first, second = crs.parts_of(source)[0], crs.parts_of(target)[0]
        if crs.is_same(first, second):
            return None
        if crs.is_on_earth(source) and crs.is_on_earth(target):
            try:
                return pyproj.Transformer.from_crs(first, second, True, allow_ballpark=False)
            except pyproj.exceptions.ProjError:
                pass
    raise InputError(f"{refusal}. Reproject the files first, for example with PDAL.")
