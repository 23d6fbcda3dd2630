"""The Point Cloud Library's PCD, of any version."""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from orbitlib.files.locations import Location
from orbitlib.readers.clouds.formats import records
from orbitlib.readers.clouds.table import (
    MOST_COLUMNS,
    FormatError,
    RawChunk,
    Request,
    Table,
    block_rows,
    damaged,
    require_at_most,
    truncated,
)

SIZE_LIMIT = 256 * 2**20
_TYPES = {f"{kind}{size}" for kind in "iu" for size in (1, 2, 4, 8)} | {"f2", "f4", "f8"}
_PAGE = 4096


@dataclass(frozen=True, kw_only=True)
class CompressedPcd(Table):
    """One LZF block holds all the points, a field at a time, so it is read whole."""

    rows: int
    offset: int
    packed: int
    fields: tuple[tuple[str, str, int], ...]

    def blocks(self, request: Request, span: range | None) -> Iterator[RawChunk]:
        import lzf

        size = self.rows * _record(self.fields).itemsize
        with self.location.open() as file:
            content = lzf.decompress(file.read_at(self.packed, self.offset), size)
        if len(content or b"") != size:
            raise damaged(ValueError("its compressed block is not of the size that it states"))
        columns, start = dict[str, np.ndarray](), 0
        for field in self.fields:
            columns |= dict.fromkeys(
                _names(field), values := np.frombuffer(content, _record([field]), self.rows, start)
            )
            start += values.nbytes
        for first in range(0, self.rows, step := block_rows(8 * request.dimension)):
            yield RawChunk.of(
                {n: columns[n][n][first : first + step] for n in request.names}, request
            )


def inspect(location: Location) -> Table:
    lines, offset = records.header_lines(location, b"DATA")
    words = (line.partition("#")[0].split() for line in lines)
    header = {key.upper(): values for key, *values in filter(None, words)}
    try:
        fields, rows = _fields(header), _rows(header)
        (encoding,) = {header["DATA"][0].lower()} & {"ascii", "binary", "binary_compressed"}
    except (ValueError, LookupError):
        raise FormatError(
            "its header's FIELDS, SIZE, TYPE, COUNT, POINTS or DATA is missing or unusable. "
            "Export it again."
        ) from None
    if (count := sum(count for _, _, count in fields)) > MOST_COLUMNS:
        raise FormatError(
            f"its COUNT adds up to {count:,} numbers a point, and at most {MOST_COLUMNS:,} are "
            "read. Correct the header, or export fewer fields."
        )
    if not all(count for _, _, count in fields):
        fields = _with_counts_resolved(location, fields, encoding, offset, rows)
    if encoding == "ascii":
        table = records.lines(location, _record(fields), offset, rows)
    elif encoding == "binary" or not rows:
        start = _start(location, offset, rows * _record(fields).itemsize)
        table = records.binary(location, _record(fields), start, rows)
    else:
        table = _compressed(location, fields, offset, rows)
    columns = tuple(c for c in table.columns if not c.name.startswith("#"))
    # A file of one descriptor, such as FPFH, has no positions and leaves nothing to choose.
    needs_axes = sum(not name.startswith("#") for name, _, _ in fields) > 1
    return records.without_copied_axes(replace(table, columns=columns, needs_axes=needs_axes))


def _fields(header: dict[str, list[str]]) -> list[tuple[str, str, int]]:
    """Each one's name, type and count. Padding gets a name that no field can have."""
    names = header.get("FIELDS") or header["COLUMNS"]
    sizes, kinds, counts = (
        header.get(key) or [default] * len(names)
        for key, default in (("SIZE", "4"), ("TYPE", "F"), ("COUNT", "1"))
    )
    types = [f"{kind.lower()}{size}" for kind, size in zip(kinds, sizes, strict=True)]
    if not set(types) <= _TYPES or not all(count.isdecimal() for count in counts):
        raise ValueError
    named = records.distinct(f"#{at}" if name == "_" else name for at, name in enumerate(names))
    return [(n, f"<{t}", int(c)) for n, t, c in zip(named, types, counts, strict=True)]


def _with_counts_resolved(
    location: Location, fields: list[tuple[str, str, int]], encoding: str, offset: int, rows: int
) -> list[tuple[str, str, int]]:
    """The fields, with each COUNT 0 as the size of the data shows it to be meant.

    PCL's oldest writers gave that count to a single number; others give it to an absent field.
    """
    tests: list[Callable[[str], bool]] = [
        lambda name: name in ("x", "y", "z"),
        lambda name: not name.startswith("#"),
        lambda name: True,
    ]
    readings = [[(n, t, c or 1) for n, t, c in fields if c or is_there(n)] for is_there in tests]
    with location.open() as file:
        size, head = file.size(), file.read_at(2**20, offset)

    def fits(reading: list[tuple[str, str, int]]) -> bool:
        if encoding == "ascii":
            return len(head.strip().splitlines()[0].split()) == sum(count for *_, count in reading)
        if encoding == "binary":
            return rows * _record(reading).itemsize in (size - offset, size - _PAGE)
        unpadded = [field for field in reading if not field[0].startswith("#")]
        sizes = (rows * _record(each).itemsize for each in (reading, unpadded))
        return struct.unpack_from("<I", head, 4)[0] in sizes

    if not (rows and head.strip()):
        return readings[-1]
    found = [reading for reading in readings if reading and fits(reading)]
    if not found and encoding == "binary":  # something follows the points, such as a line end
        found = [
            each for each in readings if 0 <= size - offset - rows * _record(each).itemsize < rows
        ]
    if not found:
        raise FormatError(
            "its data fits no reading of COUNT 0, so it may be truncated. Correct the COUNT line, "
            "or export it again."
        )
    return found[0]


def _rows(header: dict[str, list[str]]) -> int:
    if "POINTS" in header:
        rows = int(header["POINTS"][0])
    else:
        rows = int(header["WIDTH"][0]) * int(header.get("HEIGHT", ["1"])[0])
    if not 0 <= rows < 2**63:
        raise ValueError
    return rows


def _names(field: tuple[str, str, int]) -> list[str]:
    name, _, count = field
    return [name] if count == 1 else [f"{name}__{i:04d}" for i in range(count)]


def _record(fields: Any) -> np.dtype[Any]:
    return np.dtype([(name, field[1]) for field in fields for name in _names(field)])


def _start(location: Location, offset: int, size: int) -> int:
    """Where the points begin. PCL pads a file by a page: after them, or in old files before."""
    with location.open() as file:
        if offset < _PAGE and file.size() == _PAGE + size:
            before, after = (file.read_at(_PAGE - offset, at) for at in (offset, offset + size))
            return _PAGE if any(after) and not any(before) else offset
    return offset


def _compressed(
    location: Location, fields: list[tuple[str, str, int]], offset: int, rows: int
) -> Table:
    require_at_most(rows * _record(fields).itemsize, SIZE_LIMIT, "a compressed PCD file")
    with location.open() as file:
        packed, unpacked = struct.unpack("<II", file.read_at(8, offset))
        if file.size() < offset + 8 + packed:
            raise truncated(f"it promises {offset + 8 + packed} bytes and has {file.size()}")
    if unpacked != rows * _record(fields).itemsize:  # PCL leaves padding out of the block
        fields = [field for field in fields if not field[0].startswith("#")]
    return CompressedPcd(
        location=location,
        columns=records.columns_of(np.empty(0, _record(fields))),
        rows=rows,
        offset=offset + 8,
        packed=packed,
        fields=tuple(fields),
    )
