"""E57, through pye57: all of a file's scans, each moved by its pose."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from orbitlib.elevation import crs
from orbitlib.files.locations import Location
from orbitlib.readers.clouds.table import (
    Column,
    FormatError,
    RawChunk,
    Request,
    Table,
    block_rows,
    damaged,
)

_CARTESIAN = ("cartesianX", "cartesianY", "cartesianZ", "cartesianInvalidState")
_SPHERICAL = ("sphericalRange", "sphericalAzimuth", "sphericalElevation", "sphericalInvalidState")
_NAMES = {"colorRed": "red", "colorGreen": "green", "colorBlue": "blue"}


@dataclass(frozen=True, kw_only=True)
class E57Table(Table):
    def blocks(self, request: Request, span: range | None) -> Iterator[RawChunk]:
        with _opened(self.location) as file:
            for scan in range(file.scan_count):
                for values in _batches(file, scan, request):
                    blank = np.full(len(values["x"]), np.nan)
                    block = RawChunk.of({n: values.get(n, blank) for n in request.names}, request)
                    yield block.without(values["invalid"], "the scanner marked it as invalid")


def _batches(file: Any, scan: int, request: Request) -> Iterator[dict[str, np.ndarray]]:
    from pye57 import libe57

    header = file.get_header(scan)
    place = _CARTESIAN if _CARTESIAN[0] in header.point_fields else _SPHERICAL
    wanted = [f for f in header.point_fields if f in place or _NAMES.get(f, f) in request.names]
    if not set(place[:3]) <= set(wanted):
        raise FormatError(f"its scan {scan} has no coordinates. Export it again.")
    if not header.point_count:
        return
    size, buffers = block_rows(8 * len(wanted)), libe57.VectorSourceDestBuffer()
    arrays = {field: np.empty(size) for field in wanted}
    for field, array in arrays.items():
        buffers.append(libe57.SourceDestBuffer(file.image_file, field, array, size, True, True))
    with contextlib.closing(header.points.reader(buffers)) as reader:
        while count := reader.read():
            values: dict[str, Any] = {
                _NAMES.get(f, f): array[:count].copy() for f, array in arrays.items()
            }
            a, b, c = (values[field] for field in place[:3])
            if place is _SPHERICAL:
                a, b, c = a * np.cos(c) * np.cos(b), a * np.cos(c) * np.sin(b), a * np.sin(c)
            points = np.column_stack([a, b, c]) @ header.rotation_matrix.T + header.translation
            values |= dict(zip("xyz", points.T, strict=True))
            values["invalid"] = np.flatnonzero(values.get(place[3], 0))
            yield values | {"scan": np.full(count, scan, np.int32)}


@contextlib.contextmanager
def _opened(location: Location) -> Iterator[Any]:
    try:
        import pye57
    except ImportError:
        raise FormatError("E57 needs an extra package: pip install 'orbitlib[e57]'.") from None
    try:
        with location.on_disk() as path, pye57.E57(str(path)) as file:
            yield file
    except pye57.libe57.E57Exception as error:
        raise damaged(ValueError(str(error).strip().partition("\n")[0])) from None


def inspect(location: Location) -> Table:
    with _opened(location) as file:
        headers = [file.get_header(scan) for scan in range(file.scan_count)]
        fields = dict.fromkeys(field for header in headers for field in header.point_fields)
        rows = sum(header.point_count for header in headers)
        has_system = file.root.isDefined("coordinateMetadata")
        system = file.root["coordinateMetadata"].value() if has_system else ""
    others = [_NAMES.get(f, f) for f in fields if f not in _CARTESIAN + _SPHERICAL]
    columns = tuple(Column(name, "number") for name in ("x", "y", "z", "scan", *others))
    return E57Table(location=location, columns=columns, rows=rows, crs=crs.normalised(system))
