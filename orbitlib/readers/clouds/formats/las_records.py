"""The metadata records of a LAS file, and what they say of its system and extra attributes.

laspy refuses a whole file for one record's odd name, and reads as many as the header claims.
"""

from __future__ import annotations

import io
import struct
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from typing import IO, Any

import numpy as np

from orbitlib.elevation import crs
from orbitlib.readers.clouds.table import FormatError, truncated

MOST_RECORDS = 65_535
PROJECTION = b"LASF_Projection"
_LONGEST = 2**20
_WKT, _KEYS, _NUMBERS, _NAMES = ((PROJECTION, n) for n in (2112, 34735, 34736, 34737))
_EXTRA_BYTES, LASZIP = (b"LASF_Spec", 4), (b"laszip encoded", 22204)
_TYPES = ("u1", "i1", "<u2", "<i2", "<u4", "<i4", "<u8", "<i8", "<f4", "<f8")
_DESCRIPTOR = struct.Struct("<2xBB32s76x3d3d32x")
_USER_DEFINED = 32767
_LOCAL = 'LOCAL_CS["Local grid",UNIT["metre",1],AXIS["Easting",EAST],AXIS["Northing",NORTH]]'

Records = Mapping[tuple[bytes, int], bytes]


def read_records(file: IO[bytes], start: int, end: int, count: int, extended: bool) -> Records:
    """The metadata records that the reader uses, by their user id and record id."""
    head, found = struct.Struct("<2x16sHQ32x" if extended else "<2x16sHH32x"), {}
    if count > MOST_RECORDS:
        raise FormatError(
            f"its header claims {count:,} records of metadata, and at most {MOST_RECORDS:,} are "
            "read. The header is probably damaged: copy or export the file again."
        )
    for number in range(count):
        if start + head.size > end:
            if extended:
                raise truncated(f"it promises {count} records of metadata and holds {number}")
            break  # some writers count one too many
        file.seek(start)
        user, kind, length = head.unpack(file.read(head.size))
        key = (user.partition(b"\0")[0], kind)
        if key in (_WKT, _KEYS, _NUMBERS, _NAMES, _EXTRA_BYTES, LASZIP):
            found[key] = file.read(min(length, _LONGEST))
        start += head.size + length
    return found


def system_of(records: Records) -> str | None:
    """The reference system, from WKT or else from GeoTIFF keys, which may also change its units."""
    content = records.get(_KEYS, b"")[8:]
    entries = [e for e in struct.iter_unpack("<4H", content[: len(content) // 8 * 8]) if e[0]]
    keys = {key: value for key, place, _, value in entries if not place}
    across, up = (_units().get(keys.get(key, 0)) if keys else None for key in (3076, 4099))
    vertical = _vertical_of(keys)
    if system := crs.normalised(records.get(_WKT, b"").decode(errors="replace")):
        has_heights = crs.axes_of(system) != 2 or not (up or vertical)
        return system if has_heights else _joined(system, vertical, None, up)
    code = keys.get(3072 if keys.get(1024) == 1 or keys.get(3072) else 2048, 0)
    if keys.get(1024) == 3 and code:
        return crs.earth_centred(f"EPSG:{code}")
    if code not in (0, _USER_DEFINED):
        system = f"EPSG:{code}"
    elif code or 3075 in keys or across:
        system = _user_defined(entries, records) or (_LOCAL if across else None)
    if system is None or crs.axes_of(system) != 2:
        return system and crs.normalised(system)
    return _joined(system, vertical, across, up)


def _joined(system: str, vertical: Any, across: crs.Unit | None, up: crs.Unit | None) -> str:
    is_off_earth = vertical is crs.ELLIPSOID and not crs.is_on_earth(system)
    return crs.joined(crs.parts_of(system)[0], None if is_off_earth else vertical, across, up)


def _vertical_of(keys: dict[int, int]) -> Any:
    """What the heights are measured from, by the key for their system or that for their datum."""
    code, datum = keys.get(4096, 0), keys.get(4098, 0)
    # GeoTIFF 1.0 had codes of its own for ellipsoids, and numbered other heights by their datum.
    if 5001 <= code <= 5033 or 6000 <= datum < 7000 or (code and crs.is_in_degrees(f"EPSG:{code}")):
        return crs.ELLIPSOID
    if 5101 <= code <= 5106:
        code, datum = 0, code
    if code and (vertical := crs.parsed(f"EPSG:{code}")) and vertical.is_vertical:
        return vertical
    return crs.heights_above(datum) if datum else None


@cache
def _units() -> dict[int, crs.Unit]:
    import pyproj

    units = pyproj.get_units_map("EPSG", "linear").values()
    return {int(unit.code): crs.Unit(unit.name, unit.conv_factor) for unit in units}


def _user_defined(entries: list[tuple[int, ...]], records: Records) -> str | None:
    """A map that the keys spell out. GDAL reads them, from a TIFF file of one pixel."""
    import rasterio
    from PIL import Image, TiffImagePlugin

    numbers, tags = records.get(_NUMBERS, b""), TiffImagePlugin.ImageFileDirectory_v2()
    tags.tagtype |= {34735: 3, 34736: 12, 34737: 2}
    tags[34735] = (1, 1, 0, len(entries), *(number for entry in entries for number in entry))
    tags[34736] = (*np.frombuffer(numbers, "<f8", len(numbers) // 8).tolist(), 0.0)
    tags[34737] = records.get(_NAMES, b"").decode("ascii", "replace").replace("\0", "|")
    Image.new("L", (1, 1)).save(file := io.BytesIO(), "TIFF", tiffinfo=tags)
    with (
        warnings.catch_warnings(action="ignore"),
        rasterio.open(io.BytesIO(file.getvalue())) as tiff,
    ):
        system = tiff.crs.to_wkt() if tiff.crs else None
    return system if crs.is_on_earth(system) else None


@dataclass(frozen=True)
class Extra:
    """An attribute of `width` numbers, at byte `start` of each point."""

    name: str
    start: int
    dtype: str
    width: int
    scaling: tuple[tuple[float, ...], tuple[float, ...]] | None = None

    def of(self, points: np.ndarray) -> np.ndarray:
        """The attribute's values, from the points' bytes of shape (n, size)."""
        end = self.start + np.dtype(self.dtype).itemsize * self.width
        values: Any = np.ascontiguousarray(points[:, self.start : end]).view(self.dtype)
        values = values * self.scaling[0] + self.scaling[1] if self.scaling else values
        return values[:, 0] if self.width == 1 else values


def extras_of(records: Records, start: int, end: int, taken: set[str]) -> Iterator[Extra]:
    """The extra attributes within those bytes of a point. An empty or taken name is numbered."""
    content = records.get(_EXTRA_BYTES, b"")
    descriptors = _DESCRIPTOR.iter_unpack(content[: len(content) // 192 * 192])
    for number, (kind, options, raw_name, *numbers) in enumerate(descriptors, 1):
        dtype, width = (_TYPES[(kind - 1) % 10], 1 + (kind - 1) // 10) if kind else ("u1", options)
        if kind > 30 or start + (size := np.dtype(dtype).itemsize * width) > end:
            break
        name = raw_name.partition(b"\0")[0].decode(errors="replace")
        while not name or name in taken or name.strip().casefold() in ("x", "y", "z"):
            name = f"{name or 'extra'}_{number}"
        taken.add(name)
        scales = numbers[:width] if options & 8 else [1.0] * width
        offsets = numbers[3 : 3 + width] if options & 16 else [0.0] * width
        scaling = (tuple(scales), tuple(offsets)) if kind and options & 24 else None
        if width:
            yield Extra(name, start, dtype, width, scaling)
        start += size
    if start < end and "ExtraBytes" not in taken:
        yield Extra("ExtraBytes", start, "u1", end - start)
