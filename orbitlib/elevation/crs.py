"""Coordinate reference systems, each held as text: "EPSG:2994" if it has a code, or else WKT.

A definition that PROJ does not know stays as it was written, and equals only itself. Heights are in
the horizontal unit, or in metres beside degrees, unless the system says otherwise.
"""

from __future__ import annotations

import contextlib
import math
from functools import lru_cache
from typing import Any, NamedTuple

_SYMBOLS = {"m": 1.0, "ft": 0.3048, "US ft": 1200 / 3937, "mm": 0.001, "cm": 0.01, "km": 1000.0}
_UNKNOWN_HEIGHTS = 'VERT_CS["Height",VERT_DATUM["unknown",2005],UNIT["metre",1],AXIS["Up",UP]]'


class Unit(NamedTuple):
    name: str
    metres: float

    @property
    def symbol(self) -> str:
        return next((s for s, m in _SYMBOLS.items() if math.isclose(m, self.metres)), self.name)


METRE = Unit("metre", 1.0)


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
    if (system := parsed(crs)) is None:
        return None
    with contextlib.suppress(RuntimeError):
        return str(system.to_wkt("WKT1_GDAL"))
    return str(system.to_wkt())


def axes_of(crs: str) -> int:
    return len(system.axis_info) if (system := parsed(crs)) else 0


def is_in_degrees(crs: str | None) -> bool:
    return bool((system := parsed(crs)) and system.is_geographic)


def is_on_earth(crs: str | None) -> bool:
    """Whether it is a map's or in degrees, so that PROJ can convert from it."""
    return bool((system := parsed(crs)) and (system.is_geographic or system.is_projected))


def parts_of(crs: str) -> tuple[Any, Any]:
    """The horizontal system, and the vertical one or None."""
    parts = [p.source_crs if p.is_bound else p for p in parsed(crs).sub_crs_list or [parsed(crs)]]
    return parts[0].to_2d() if is_on_earth(crs) else parts[0], parts[1] if parts[1:] else None


@lru_cache(maxsize=64)
def units_of(crs: str) -> tuple[Unit, Unit]:
    """That of the eastings, or the metre in place of degrees, and that of the heights."""
    axes = parsed(crs).axis_info if parsed(crs) else []
    units = [Unit(axis.unit_name, axis.unit_conversion_factor) for axis in axes]
    across = METRE if is_in_degrees(crs) or not units else units[0]
    return across, units[2] if units[2:] else across


def unit_of(crs: str | None) -> str | None:
    """The symbol of the one linear unit that all its axes have, if there is such."""
    if crs is None or not axes_of(crs) or is_in_degrees(crs) or mixes_units(crs):
        return None
    return units_of(crs)[0].symbol


def mixes_units(crs: str) -> bool:
    """The two kinds of foot count as one, since they differ by two parts in a million."""
    return not math.isclose(*(unit.metres for unit in units_of(crs)), rel_tol=1e-5)


def joined(horizontal: Any, vertical: Any, across: Unit | None, up: Unit | None) -> str:
    """One system of two of pyproj's, in any other units given. `vertical` may be None."""
    import pyproj

    if across and not horizontal.is_geographic:
        horizontal = _in_unit(horizontal, across)
    plain = units_of(horizontal.to_wkt())[1]
    if vertical is None and up and not math.isclose(up.metres, plain.metres):
        vertical = parsed(_UNKNOWN_HEIGHTS)
    if vertical is not None and len(horizontal.axis_info) == 2:
        both = [horizontal, _in_unit(vertical, up) if up else vertical]
        horizontal = pyproj.crs.CompoundCRS(" + ".join(part.name for part in both), both)
    return str(normalised(horizontal.to_wkt()))


def _in_unit(system: Any, unit: Unit) -> Any:
    if math.isclose(system.axis_info[0].unit_conversion_factor, unit.metres):
        return system
    described = system.to_json_dict()
    described = {key: value for key, value in described.items() if key not in ("id", "ids")}
    described["name"] = f"{system.name.partition(' (')[0]} ({unit.symbol})"
    for axis in described["coordinate_system"]["axis"]:
        axis["unit"] = {"type": "LinearUnit", "name": unit.name, "conversion_factor": unit.metres}
    changed = type(system).from_json_dict(described)
    known = parsed(":".join(code)) if (code := changed.to_authority()) else None
    return known if known and known.equals(changed) else changed


@lru_cache(maxsize=64)
def differ(first: str | None, second: str | None) -> bool:
    """Only what both state is compared: not an unknown system, nor heights that one leaves open."""
    if first is None or second is None or first == second:
        return False
    if not (axes_of(first) and axes_of(second)) or not is_same(
        *(parts_of(s)[0] for s in (first, second))
    ):
        return True
    ups = [units_of(system)[1].metres for system in (first, second) if axes_of(system) > 2]
    return (len(ups) == 2 and not math.isclose(*ups, rel_tol=1e-5)) or datums_differ(first, second)


def datums_differ(first: str, second: str) -> bool:
    """Whether both say where their heights are measured from, and disagree."""
    one, other = _datum_of(first), _datum_of(second)
    if one is None or other is None:
        return False
    if isinstance(one, str) or isinstance(other, str):
        return type(one) is not type(other)
    return not is_same(one, other)


def _datum_of(crs: str) -> Any:
    if axes_of(crs) < 3 or not is_on_earth(crs):
        return None
    if (vertical := parts_of(crs)[1]) is None:
        return "ellipsoid"
    is_known = vertical.is_vertical and getattr(vertical.datum, "name", "").lower() != "unknown"
    return _in_unit(vertical, METRE) if is_known else None


def is_same(first: Any, second: Any) -> bool:
    """Files give easting first whatever their system says, and spell its names in many ways."""
    if not math.isclose(*(each.axis_info[0].unit_conversion_factor for each in (first, second))):
        return False
    if first.equals(second, ignore_axis_order=True):
        return True
    return bool(code := first.to_authority()) and code == second.to_authority()
