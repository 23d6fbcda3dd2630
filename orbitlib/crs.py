"""Coordinate reference systems, each held as text: "EPSG:2994" if it has a code, or else WKT.

A definition that PROJ does not know stays as it was written, and equals only itself.
"""

from __future__ import annotations

import contextlib
from functools import lru_cache
from typing import Any


@lru_cache(maxsize=64)
def _parsed(definition: str) -> Any:
    import pyproj

    with contextlib.suppress(pyproj.exceptions.CRSError, ValueError, RecursionError):
        return pyproj.CRS(definition)
    return None


@lru_cache(maxsize=64)
def normalised(definition: str) -> str | None:
    if not (text := definition.partition("\0")[0].strip()) or text in ("''", '""'):
        return None
    if (system := _parsed(text)) is None:
        return text
    code = system.to_authority(min_confidence=100)
    return ":".join(code) if code else str(system.to_wkt())


def name_of(crs: str | None) -> str:
    if crs is None or (system := _parsed(crs)) is None:
        return (crs or "no known system")[:100]
    return str(system.name) + (f" ({crs})" if "[" not in crs else "")


def wkt_of(crs: str | None) -> str | None:
    """In the first version where that can say it, which is what LAS and .prj files hold."""
    if crs is None or (system := _parsed(crs)) is None:
        return None
    with contextlib.suppress(RuntimeError):
        return str(system.to_wkt("WKT1_GDAL"))
    return str(system.to_wkt())


def axes_of(crs: str) -> int:
    return len(system.axis_info) if (system := _parsed(crs)) else 0


def is_in_degrees(crs: str | None) -> bool:
    return bool(crs and (system := _parsed(crs)) and system.is_geographic)


@lru_cache(maxsize=64)
def differ(first: str | None, second: str | None) -> bool:
    """Only what both state is compared: not an unknown system, nor heights that one leaves open."""
    if first is None or second is None or first == second:
        return False
    if _parsed(first) is None or _parsed(second) is None:
        return True
    return not all(map(_is_same, _parts(first), _parts(second)))


def _parts(crs: str) -> list[Any]:
    """The horizontal system, and any vertical one."""
    parts = _parsed(crs).sub_crs_list or [_parsed(crs)]
    return [part.source_crs if part.is_bound else part for part in parts]


def _is_same(first: Any, second: Any) -> bool:
    """Files give easting first whatever their system says, and spell its names in many ways."""
    if first.equals(second, ignore_axis_order=True):
        return True
    return bool(code := first.to_authority()) and code == second.to_authority()
