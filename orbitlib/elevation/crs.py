"""Coordinate reference systems, each held as text: "EPSG:2994" if it has a code, or else WKT.

A definition that PROJ does not know stays as it was written, and equals only itself. Heights are in
the horizontal unit, or in metres beside degrees, unless the system says otherwise.
"""

from __future__ import annotations

import contextlib
import math
import re
from functools import cache, lru_cache
from typing import Any, Literal, NamedTuple

_SYMBOLS = {"m": 1.0, "ft": 0.3048, "US ft": 1200 / 3937, "mm": 0.001, "cm": 0.01, "km": 1000.0}
_UNKNOWN_HEIGHTS = 'VERT_CS["Height",VERT_DATUM["unknown",2005],UNIT["metre",1],AXIS["Up",UP]]'

ELLIPSOID = "ellipsoid"
"""Stands for the vertical part of a system whose heights are measured from its ellipsoid."""


class Unit(NamedTuple):
    name: str
    metres: float

    @property
    def symbol(self) -> str:
        return next((s for s, m in _SYMBOLS.items() if math.isclose(m, self.metres)), self.name)


METRE = Unit("metre", 1.0)
FOOT, US_FOOT = Unit("foot", _SYMBOLS["ft"]), Unit("US survey foot", _SYMBOLS["US ft"])


@lru_cache(maxsize=64)
def parsed(definition: str | None) -> Any:
    """pyproj's CRS, or None."""
    if definition is None:
        return None
    import pyproj

    with contextlib.suppress(pyproj.exceptions.CRSError, ValueError, RecursionError):
        return pyproj.CRS(definition)
    return None


@lru_cache(maxsize=64)
def normalised(definition: str) -> str | None:
    if not (text := definition.partition("\0")[0].strip()) or text in ("''", '""'):
        return None
    if (system := parsed(text)) is None:
        return text
    code = system.to_authority(min_confidence=100)
    return ":".join(code) if code else str(system.to_wkt())


def name_of(crs: str | None) -> str:
    if crs is None or (system := parsed(crs)) is None:
        return (crs or "no known system")[:100]
    return str(system.name) + (f" ({crs})" if "[" not in crs else "")


def wkt_of(crs: str | None) -> str | None:
    """In the first version where that can say it, which is what LAS and .prj files hold."""
    if crs is None or (system := parsed(crs)) is None:
        return None
    if system.is_compound and system.sub_crs_list[1].is_vertical:
        system = _compound(system.sub_crs_list[0], _with_codes(system.sub_crs_list[1]))
    with contextlib.suppress(RuntimeError):
        return str(system.to_wkt("WKT1_GDAL"))
    return str(system.to_wkt())


def _with_codes(vertical: Any) -> Any:
    """A vertical system with EPSG's code for itself, or else for its datum. GeoTIFF holds only
    codes, and GDAL takes heights without them for metres above an unknown datum."""
    if same := next((each for each in _vertical_systems() if each.equals(vertical)), None):
        return same
    described = vertical.to_json_dict()
    for datum in (each.datum for each in _vertical_systems() if each.datum):
        if datum.name == described.get("datum", {}).get("name"):
            described["datum"] = datum.to_json_dict()
    if vertical.axis_info[0].unit_conversion_factor == 1 and not vertical.is_bound:
        described["coordinate_system"]["axis"][0]["unit"] = "metre"
    return type(vertical).from_json_dict(described)


def for_raster(crs: str | None) -> str | None:
    """The same system with heights that GDAL converts rightly. They point up, and are in metres
    unless EPSG has a code for their datum in their own unit. On no datum, they are in the map's."""
    if (crs := upright(crs)) is None or axes_of(crs) < 3:
        return crs
    horizontal, vertical = parts_of(crs)
    if _datum_of(crs) is None:
        return joined(horizontal, None, None, None)
    if vertical is not ELLIPSOID and any(each.equals(vertical) for each in _vertical_systems()):
        return crs
    return joined(horizontal, vertical, None, METRE)


def heights_above(datum: int) -> Any:
    """The vertical system in metres on the datum with this EPSG code, or None."""
    for system in _vertical_systems():
        if system.datum and system.datum.to_json_dict().get("id", {}).get("code") == datum:
            return _turned(_in_unit(system, METRE), "up")
    return None


@cache
def _vertical_systems() -> list[Any]:
    import pyproj

    codes = pyproj.get_codes("EPSG", "VERTICAL_CRS")
    return [pyproj.CRS.from_epsg(code) for code in sorted(codes, key=int)]


def axes_of(crs: str) -> int:
    return len(system.axis_info) if (system := parsed(crs)) else 0


def is_in_degrees(crs: str | None) -> bool:
    return bool((system := parsed(crs)) and system.is_geographic)


def is_earth_centred(crs: str | None) -> bool:
    return bool((system := parsed(crs)) and system.is_geocentric)


def is_on_earth(crs: str | None) -> bool:
    """Whether it is a map's, in degrees or earth-centred, so that PROJ can convert from it."""
    is_map = bool((system := parsed(crs)) and system.is_projected)
    return is_map or is_in_degrees(crs) or is_earth_centred(crs)


def earth_centred(crs: str) -> str:
    """The earth-centred system on the datum of one in degrees."""
    if not is_in_degrees(crs):
        return crs
    return str(normalised(_with_axes_of(parsed(crs), "EPSG:4978").to_wkt()))


def has_depths(crs: str | None) -> bool:
    """Whether its third axis points down."""
    axes = parsed(crs).axis_info if parsed(crs) else []
    return any(axis.direction == "down" for axis in axes[2:])


@lru_cache(maxsize=64)
def parts_of(crs: str) -> tuple[Any, Any]:
    """The horizontal system, and the vertical one, `ELLIPSOID` or None. An earth-centred system
    gives the degrees on its datum."""
    parts = [p.source_crs if p.is_bound else p for p in parsed(crs).sub_crs_list or [parsed(crs)]]
    if is_earth_centred(crs):
        return _with_axes_of(parts[0], "EPSG:4326"), ELLIPSOID
    if is_on_earth(crs) and len(parts[0].axis_info) > 2:
        return _identified(parts[0].to_2d()), ELLIPSOID
    return parts[0], parts[1] if parts[1:] else None


@lru_cache(maxsize=64)
def units_of(crs: str) -> tuple[Unit, Unit]:
    """That of the eastings, or the metre in place of degrees, and that of the heights."""
    axes = parsed(crs).axis_info if parsed(crs) else []
    units = [Unit(axis.unit_name, axis.unit_conversion_factor) for axis in axes]
    across = METRE if is_in_degrees(crs) or not units else units[0]
    return across, units[2] if units[2:] else across


def rise_of(crs: str) -> float:
    """The metres that a point rises when its third coordinate grows by one."""
    return units_of(crs)[1].metres * (-1 if has_depths(crs) else 1)


def unit_of(crs: str | None) -> str | None:
    """The symbol of the one linear unit that all its axes have, if there is such."""
    if crs is None or not axes_of(crs) or is_in_degrees(crs) or mixes_units(crs):
        return None
    return units_of(crs)[0].symbol


def mixes_units(crs: str) -> bool:
    """The two kinds of foot count as one, since they differ by two parts in a million."""
    return not math.isclose(*(unit.metres for unit in units_of(crs)), rel_tol=1e-5)


def joined(horizontal: Any, vertical: Any, across: Unit | None, up: Unit | None) -> str:
    """One system of two parts, such as `parts_of` gives, in any other units given."""
    if across and not horizontal.is_geographic:
        horizontal = _in_unit(horizontal, across)
    plain = units_of(horizontal.to_wkt())[1]
    if vertical is None and up and not math.isclose(up.metres, plain.metres):
        vertical = parsed(_UNKNOWN_HEIGHTS)
    if vertical is ELLIPSOID:
        horizontal = _in_unit(horizontal.to_3d(), up or plain, first_axis=2)
    elif vertical is not None and len(horizontal.axis_info) == 2:
        horizontal = _compound(horizontal, _in_unit(vertical, up) if up else vertical)
    return str(normalised(horizontal.to_wkt()))


def upright(crs: str | None) -> str | None:
    """The same system, with heights in place of any depths."""
    return pointing(crs, "up") if crs and has_depths(crs) else crs


def pointing(crs: str, direction: Literal["up", "down"]) -> str:
    """The same system with heights or with depths, from the same datum and in the same unit."""
    horizontal, vertical = parts_of(crs)
    vertical = parsed(_UNKNOWN_HEIGHTS) if vertical is None or vertical is ELLIPSOID else vertical
    return joined(horizontal, _turned(vertical, direction), None, units_of(crs)[1])


def _turned(vertical: Any, direction: str) -> Any:
    if vertical.axis_info[0].direction == direction:
        return vertical
    described, word = _unnamed(vertical), "height" if direction == "up" else "depth"
    described["name"] = re.sub("(?i)height|depth", word, vertical.name)
    axis = {"name": word, "abbreviation": word[0].upper(), "direction": direction}
    described["coordinate_system"]["axis"][0] |= axis
    return _identified(type(vertical).from_json_dict(described))


def _in_unit(system: Any, unit: Unit, first_axis: int = 0) -> Any:
    if math.isclose(system.axis_info[first_axis].unit_conversion_factor, unit.metres):
        return system
    described = _unnamed(system)
    if not first_axis:
        described["name"] = f"{system.name.partition(' (')[0]} ({unit.symbol})"
    for axis in described["coordinate_system"]["axis"][first_axis:]:
        axis["unit"] = {"type": "LinearUnit", "name": unit.name, "conversion_factor": unit.metres}
    return _identified(type(system).from_json_dict(described))


def _with_axes_of(system: Any, model: str) -> Any:
    axes = {key: parsed(model).to_json_dict()[key] for key in ("type", "coordinate_system")}
    return _identified(type(system).from_json_dict(_unnamed(system) | axes))


def _compound(horizontal: Any, vertical: Any) -> Any:
    import pyproj

    return pyproj.crs.CompoundCRS(f"{horizontal.name} + {vertical.name}", [horizontal, vertical])


def _unnamed(system: Any) -> dict[str, Any]:
    """Its PROJJSON without its codes, which a changed system must not keep."""
    return {key: value for key, value in system.to_json_dict().items() if key not in ("id", "ids")}


def _identified(system: Any) -> Any:
    known = parsed(":".join(code)) if (code := system.to_authority()) else None
    return known if known and known.equals(system) else system


@lru_cache(maxsize=64)
def differ(first: str | None, second: str | None) -> bool:
    """Only what both state is compared: not an unknown system, nor heights that one leaves open."""
    if first is None or second is None or first == second:
        return False
    if not (axes_of(first) and axes_of(second)) or not is_same(
        *(parts_of(s)[0] for s in (first, second))
    ):
        return True
    if is_earth_centred(first) != is_earth_centred(second):
        return True
    ups = [rise_of(system) for system in (first, second) if axes_of(system) > 2]
    return (len(ups) == 2 and not math.isclose(*ups, rel_tol=1e-5)) or datums_differ(first, second)


def datums_differ(first: str, second: str) -> bool:
    """Whether both say where their heights are measured from, and disagree."""
    one, other = _datum_of(first), _datum_of(second)
    if one is None or other is None:
        return False
    if one is ELLIPSOID or other is ELLIPSOID:
        return one is not other
    return not is_same(one, other)


def _datum_of(crs: str) -> Any:
    if axes_of(crs) < 3 or not is_on_earth(crs):
        return None
    if (vertical := parts_of(crs)[1]) is ELLIPSOID:
        return ELLIPSOID
    is_known = vertical.is_vertical and getattr(vertical.datum, "name", "").lower() != "unknown"
    return _turned(_in_unit(vertical, METRE), "up") if is_known else None


def is_same(first: Any, second: Any) -> bool:
    """Files give easting first whatever their system says, and spell its names in many ways."""
    if not math.isclose(*(each.axis_info[0].unit_conversion_factor for each in (first, second))):
        return False
    if first.equals(second, ignore_axis_order=True):
        return True
    return bool(code := first.to_authority()) and code == second.to_authority()
