"""LAS 1.4 and LAZ. Points from LAS files keep their grid, their format and their projection."""

from __future__ import annotations

import itertools
from pathlib import Path
from typing import Any

import numpy as np

import orbitlib
from orbitlib.elevation import crs
from orbitlib.errors import InputError
from orbitlib.readers.clouds.formats.las import LasTable
from orbitlib.readers.clouds.formats.las_records import PROJECTION
from orbitlib.writers.points import Points, numbers_of, numeric_types

_MOST_EXTRAS = 341
"""The most extra attributes that LAS's Extra Bytes record can describe."""
_COLOURS = ("red", "green", "blue")


def write(path: Path, points: Points, compressed: bool = False) -> None:
    import laspy

    tables = [piece.table for piece in points.plan.pieces] if points.plan else []
    sources = [table for table in tables if isinstance(table, LasTable)]
    types = {n: kind for n, kind in numeric_types(points).items() if n not in points.axes}
    header = laspy.LasHeader(version="1.4", point_format=_point_format(sources, set(types)))
    header.generating_software = f"orbitlib {orbitlib.__version__}"
    is_exact = len(sources) == len(tables) and points.axes == ["x", "y", "z"]
    header.scales, header.offsets = _grid(points, sources if is_exact else [])
    names = _declare(header, points, types)
    _add_system(header, points, sources)
    statistics = points.statistics
    # LAS has 16 bits to a colour, and viewers show 8-bit levels as black.
    is_8_bit = not sources and all(statistics.ranges.get(c, (0, 256))[1] < 256 for c in _COLOURS)
    with laspy.open(path, "w", header=header, do_compress=compressed) as writer:
        for table in points:
            record = laspy.ScaleAwarePointRecord.zeros(len(table), header=header)
            for axis, name, scale, offset in zip(
                "XYZ", points.axes, header.scales, header.offsets, strict=False
            ):
                record[axis] = np.round((numbers_of(table, name) - offset) / scale)
            for name, stored in names.items():
                values = numbers_of(table, name).astype(record[stored].dtype)
                record[stored] = values * 257 if is_8_bit and stored in _COLOURS else values
            writer.write_points(record)


def _point_format(sources: list[LasTable], names: set[str]) -> int:
    if len(formats := {source.point_format for source in sources}) == 1:
        return formats.pop()
    return 8 if "nir" in names else 7 if set(_COLOURS) <= names else 6


def _grid(points: Points, sources: list[LasTable]) -> tuple[np.ndarray, np.ndarray]:
    """Scales and offsets: the sources' own if one grid holds them all, or else the finest."""
    ranges = [points.statistics.ranges[axis] for axis in points.axes] + [(0, 0)]
    low, high = np.array(ranges[:3], float).T
    if sources:
        scales = np.abs([source.scales for source in sources]).min(axis=0)
        first = np.array(sources[0].offsets)
        steps = np.array([(*(s.scales / scales), *((s.offsets - first) / scales)) for s in sources])
        for offsets in (first, first + np.round(((low + high) / 2 - first) / scales) * scales):
            is_within = (np.maximum(high - offsets, offsets - low) / scales < 2**31 - 1).all()
            if is_within and np.abs(steps - steps.round()).max() < 1e-4:
                return scales, offsets
    reach = np.maximum(high - low, 1e-6 * np.maximum(np.abs(high), 1e-6)) / 2
    scales = 10.0 ** np.ceil(np.log10(reach / (2**31 - 2**20)))
    return scales, np.round((low + high) / 2 / (1e6 * scales)) * 1e6 * scales


def _declare(header: Any, points: Points, types: dict[str, np.dtype]) -> dict[str, str]:
    """Each column's attribute: the standard one of its name if that can hold it, or an extra."""
    import laspy

    standard = {each.name: each for each in header.point_format.dimensions}
    taken, names, extras = {*standard, *header.point_format.dtype().names, *"xyz"}, {}, []
    for name, kind in types.items():
        if (own := standard.get(name)) and name not in ("X", "Y", "Z"):
            low, high = points.statistics.ranges[name]
            is_whole = name not in points.statistics.fractional
            if name == "gps_time" or (is_whole and own.min <= low and high <= own.max):
                names[name] = name
                continue
        short, shorter = (name.encode()[:size].decode(errors="ignore") for size in (32, 28))
        numbered = (f"{shorter}_{number}" for number in itertools.count(1))
        names[name] = next(n for n in itertools.chain([short], numbered) if n not in taken)
        taken.add(names[name])
        extras.append(laspy.ExtraBytesParams(names[name], kind))
    if len(extras) > _MOST_EXTRAS:
        raise InputError(f"LAS holds {_MOST_EXTRAS} attributes, not {len(extras)}. Export to CSV.")
    header.add_extra_dims(extras)
    return names


def _add_system(header: Any, points: Points, sources: list[LasTable]) -> None:
    import laspy

    header.global_encoding.value = sources[0].global_encoding & 1 if sources else 0  # of GPS time
    same = (s for s in sources if s.crs == points.crs and s.point_format == header.point_format.id)
    records = next((source.records for source in same), {})
    kept = {number: data for (user, number), data in records.items() if user == PROJECTION}
    if not (points.crs and kept) and (wkt := crs.wkt_of(points.crs)):
        kept = {2112: wkt.encode() + b"\0"}
    header.global_encoding.wkt = 2112 in kept or header.point_format.id >= 6
    header.vlrs.extend(laspy.VLR(PROJECTION.decode(), n, "", data) for n, data in kept.items())
