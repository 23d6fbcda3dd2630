"""Bring coordinates from one reference system into another, and choose one to measure in."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np

from orbitlib.elevation import crs
from orbitlib.errors import InputError

_MOST_DISTORTION = 0.05
"""A map that enlarges the site's area by more than this share, as Web Mercator does, is left."""
_DEGREES_BEYOND = 5
"""How far outside its area a system is still used, as one UTM zone is for a whole country."""
METRES_A_DEGREE = 111_000
_COARSEST_SHIFT = 1.0
"""In metres, however sparse the points."""


def linear(system: str, place: np.ndarray) -> str:
    """The system itself if lengths can be measured in it round this point. Otherwise the same with
    heights that point up and are in the horizontal unit, or the UTM zone on its datum."""
    if not crs.axes_of(system):
        return system
    system = str(crs.upright(system))
    horizontal, vertical = crs.parts_of(system)
    if crs.is_on_earth(system) and (zone := _zone(horizontal, _in_degrees(place[None], system)[0])):
        return crs.joined(zone, vertical, None, crs.METRE)
    if crs.mixes_units(system):
        return crs.joined(horizontal, vertical, None, crs.units_of(system)[0])
    return system


def _in_degrees(points: np.ndarray, system: str) -> np.ndarray:
    """Longitudes and latitudes on the system's own datum, infinite where PROJ cannot tell."""
    import pyproj

    horizontal = crs.parts_of(system)[0]
    source, axes = (crs.parsed(system), 3) if crs.is_earth_centred(system) else (horizontal, 2)
    try:
        transformer = _offline().from_crs(source, horizontal.geodetic_crs, always_xy=True)
    except pyproj.exceptions.ProjError:  # a projection that PROJ can name, but not compute
        return np.full((len(points), 2), np.inf)
    # Some datums count in grads, and from Paris.
    datum = horizontal.geodetic_crs
    radians = np.transpose(transformer.transform(*points.T[:axes])[:2])
    radians *= datum.axis_info[0].unit_conversion_factor
    radians[:, 0] += datum.prime_meridian.longitude * datum.prime_meridian.unit_conversion_factor
    return np.asarray(np.degrees(radians))


def is_transposed(system: str, place: np.ndarray) -> bool:
    """Whether a point is far from the area that its system is for, and within it once its first
    two coordinates have changed places."""
    if not crs.is_on_earth(system) or crs.is_earth_centred(system):
        return False
    if (area := crs.parts_of(system)[0].area_of_use) is None:
        return False
    half = np.array([(area.east - area.west) % 360 or 360, area.north - area.south]) / 2
    with np.errstate(invalid="ignore"):
        away = _in_degrees(np.array([place[:2], place[1::-1]]), system) - area.bounds[:2] - half
        given, swapped = (np.abs((away + 180) % 360 - 180) - half).max(axis=1)
    return bool(not given <= _DEGREES_BEYOND and swapped <= _DEGREES_BEYOND / 5)


def _zone(horizontal: Any, degrees: np.ndarray) -> Any:
    """The UTM zone to use in place of a map or of degrees, or None."""
    import pyproj

    datum, (longitude, latitude) = horizontal.geodetic_crs, degrees
    if horizontal.is_projected:
        try:
            scale = pyproj.Proj(horizontal).get_factors(longitude, latitude).areal_scale
        except pyproj.exceptions.ProjError:
            return None
        if not _MOST_DISTORTION < abs(scale - 1) < np.inf:
            return None
    if abs(longitude) > 360 or abs(latitude) > 90:
        raise InputError(
            f"The cloud is said to be in degrees, but lies at ({longitude:g}, {latitude:g}). "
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


@lru_cache(maxsize=64)
def shifts_datum(source: str, target: str) -> bool:
    """Whether converting goes from one datum to another, which can be metres off."""
    if not (crs.is_on_earth(source) and crs.is_on_earth(target)):
        return False
    return not crs.is_same(*(crs.parts_of(each)[0].geodetic_crs for each in (source, target)))


@dataclass(frozen=True)
class DatumShift:
    """A change of datum at one `place`, and the metres by which it may be off."""

    source: str
    target: str
    place: tuple[float, ...]
    tolerance: float

    @classmethod
    def of(cls, points: np.ndarray, source: str, target: str) -> DatumShift:
        """For these points, which allow it half their spacing."""
        low, high = np.quantile(_in_degrees(points, source), [0.1, 0.9], axis=0)
        sides = (high - low) / 0.8 * METRES_A_DEGREE * [np.cos(np.radians(low[1])), 1]
        spacing = max(np.sqrt(sides.prod() / len(points)), sides.max() / len(points))
        tolerance = float(np.fmin(spacing / 2, _COARSEST_SHIFT))
        return cls(source, target, tuple(np.median(points, axis=0).tolist()), tolerance)

    def check(self) -> None:
        """Raise `InputError` unless PROJ, with the grids on this machine, rates it that well."""
        import pyproj

        transformer = _transformer(self.source, self.target)
        transformer.transform(*self.place)
        with contextlib.suppress(pyproj.exceptions.ProjError):  # where it had no choice of ways
            transformer = transformer.get_last_used_operation()
        if 0 <= (accuracy := transformer.accuracy) <= self.tolerance:
            return
        rating = f"{accuracy:g} m" if accuracy > 0 else "an unknown accuracy"
        (degrees,) = _in_degrees(np.array([self.place]), self.source)
        area = pyproj.aoi.AreaOfInterest(*degrees, *degrees) if np.isfinite(degrees).all() else None
        raise InputError(
            f"{crs.name_of(self.source)} and {crs.name_of(self.target)} have different datums, and "
            f"PROJ can shift them only to {rating}, where these points need {self.tolerance:.2g} "
            f"m. The error would pass for movement. {_remedy(self.source, self.target, area)}"
        )


def _remedy(source: str, target: str, area: Any = None) -> str:
    """Names the grids of the best shift that PROJ knows and cannot make."""
    import pyproj

    first, second = (crs.parts_of(system)[0] for system in (source, target))
    with warnings.catch_warnings(action="ignore"):
        group = pyproj.transformer.TransformerGroup(
            first, second, area_of_interest=area, allow_ballpark=False
        )
    usable = [each.accuracy for each in group.transformers if each.accuracy >= 0]
    best = min(usable, default=np.inf)
    better = [each for each in group.unavailable_operations if 0 <= each.accuracy < best]
    if not better:
        return "Stay on the files' own datum, or reproject them first, for example with PDAL."
    operation = min(better, key=lambda each: each.accuracy)
    grids = ", ".join(grid.short_name for grid in operation.grids if not grid.available)
    return (
        f"For a shift that is good to {operation.accuracy:g} m, put {grids} from PROJ's grids in "
        f"{pyproj.datadir.get_user_data_dir()} on every node. Or stay on the files' own datum."
    )


def moves_heights(source: str | None, target: str | None) -> bool:
    """Whether a height in one depends on the place too: between ellipsoids, or earth-centred."""
    if source is None or target is None or source == target:
        return False
    if crs.is_earth_centred(source) or crs.is_earth_centred(target):
        return True
    return shifts_datum(source, target) and _are_ellipsoidal(source, target)


def _are_ellipsoidal(*systems: str) -> bool:
    return all(crs.axes_of(each) and crs.parts_of(each)[1] is crs.ELLIPSOID for each in systems)


def convert(
    points: np.ndarray, source: str | None, target: str | None, axes: Sequence[int] | None = None
) -> np.ndarray:
    """Rows that have x, y and perhaps z, first or else at `axes`. Those that lie off the target's
    map become infinite."""
    axes = list(range(points.shape[1]) if axes is None else axes)
    if source is None or target is None or source == target or not axes:
        return points
    if len(axes) < 3 and (crs.is_earth_centred(source) or crs.is_earth_centred(target)):
        raise InputError("Earth-centred coordinates cannot be put on a map without x, y and z.")
    transformer, converted = _transformer(source, target), np.array(points, float)
    if moves_heights(source, target):
        converted[:, axes] = np.transpose(transformer.transform(*converted.T[axes]))
        return converted
    if transformer:
        converted[:, axes[:2]] = np.transpose(transformer.transform(*converted.T[axes[:2]]))
    converted[:, axes[2:]] *= crs.rise_of(source) / crs.rise_of(target)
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
        if moves_heights(source, target):
            first, second = crs.parsed(source), crs.parsed(target)
        elif crs.is_same(first, second):
            return None
        if crs.is_on_earth(source) and crs.is_on_earth(target):
            try:
                return _offline().from_crs(first, second, always_xy=True, allow_ballpark=False)
            except pyproj.exceptions.ProjError:
                raise InputError(f"{refusal}. {_remedy(source, target)}") from None
    raise InputError(f"{refusal}. Reproject the files first, for example with PDAL.")


def _offline() -> Any:
    """pyproj's Transformer, kept from fetching grids, which conda's settings would have it do."""
    import pyproj

    pyproj.network.set_network_enabled(False)
    return pyproj.Transformer
