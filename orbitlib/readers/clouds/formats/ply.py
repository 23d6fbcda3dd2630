"""PLY: the scalar properties of its vertices.

NumPy reads the vertices, because trimesh cannot stream them and refuses lists of varying length.
"""

from __future__ import annotations

import io
import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import IO, Any, NamedTuple

import numpy as np

from orbitlib.elevation import crs
from orbitlib.files.locations import Location
from orbitlib.readers.clouds.formats import records
from orbitlib.readers.clouds.table import (
    FormatError,
    RawChunk,
    Request,
    Table,
    block_rows,
    cut,
    truncated,
)

CRS_COMMENT = "comment crs "
_BYTE_ORDERS: dict[str, Any] = {"ascii": "=", "binary_little_endian": "<", "binary_big_endian": ">"}
_TYPES = {"char": "i1", "uchar": "u1", "int": "i4", "uint": "u4", "float": "f4"}
_AS_IN_NUMPY = re.compile(r"u?(int(8|16|32|64)|byte|short|long)|float(16|32|64)|half|double|bool")


class _Property(NamedTuple):
    """A scalar, or a list of `dtype`, whose length is stored in the type `length`."""

    name: str
    dtype: np.dtype[Any]
    length: np.dtype[Any] | None = None


@dataclass
class _Element:
    name: str
    count: int
    properties: list[_Property] = field(default_factory=list)

    @property
    def scalars(self) -> np.dtype[Any]:
        own = [p for p in self.properties if p.length is None]
        names = records.distinct(p.name for p in own)
        return np.dtype([(name, p.dtype) for name, p in zip(names, own, strict=True)])

    @property
    def has_lists(self) -> bool:
        return any(p.length is not None for p in self.properties)

    @property
    def least_bytes(self) -> int:
        lists = [p for p in self.properties if p.length is not None]
        corners = sum(3 * p.dtype.itemsize for p in lists if p.name.startswith("vertex_ind"))
        lengths = sum(p.length.itemsize for p in lists if p.length is not None)
        return self.count * (self.scalars.itemsize + lengths + corners * (self.name == "face"))

    def rows(self, file: IO[bytes]) -> Iterator[bytes]:
        """The bytes of each binary row's scalars."""
        for _ in range(self.count):
            row = b""
            for _, dtype, length in self.properties:
                if length is None:
                    row += _exactly(file, dtype.itemsize)
                else:
                    order: Any = "big" if length.byteorder == ">" else "little"
                    items = int.from_bytes(_exactly(file, length.itemsize), order)
                    _exactly(file, min(items * dtype.itemsize, 2**26), items * dtype.itemsize)
            yield row

    def without_lists(self, line: str) -> str:
        words, kept = iter(line.split()), []
        for each in self.properties:
            if (word := next(words, None)) is None:
                raise truncated("a vertex has fewer values than its header names")
            if each.length is None:
                kept.append(word)
            else:
                list(islice(words, min(int(word), len(line))))
        return " ".join(kept)


def _exactly(file: IO[bytes], size: int, wanted: int = 0) -> bytes:
    if len(content := file.read(size)) < max(size, wanted):
        raise truncated("it ends within a list, or before its last vertex")
    return content


@dataclass(frozen=True, kw_only=True)
class UnevenPly(Table):
    """Binary, with lists in or before its vertices, so that each row must be stepped through."""

    offset: int
    elements: list[_Element]

    def blocks(self, request: Request, span: range | None) -> Iterator[RawChunk]:
        *before, vertex = self.elements
        with io.BufferedReader(self.location.open(), 2**20) as file:
            file.seek(self.offset)
            for element in before:
                for _ in element.rows(file) if element.properties else ():
                    pass
            rows = vertex.rows(file)
            for some in cut(range(vertex.count), block_rows(8 * len(vertex.properties))):
                content = b"".join(islice(rows, len(some)))
                yield RawChunk.of(np.frombuffer(content, vertex.scalars), request)


def inspect(location: Location) -> Table:
    header, offset = records.header_lines(location, b"end_header")
    table = records.without_copied_axes(_vertices(location, *_parse(header), offset))
    systems = [line.removeprefix(CRS_COMMENT) for line in header if line.startswith(CRS_COMMENT)]
    return replace(table, crs=crs.normalised("".join(systems)), needs_axes=True)


def _vertices(location: Location, encoding: str, elements: list[_Element], offset: int) -> Table:
    at = next((n for n, e in enumerate(elements) if e.name == "vertex" and e.scalars.names), None)
    if at is None:
        raise FormatError("has no vertex element. Export the points as vertices.")
    before, vertex, after = elements[:at], elements[at], elements[at + 1 :]
    if encoding == "ascii":
        around = (sum(e.count for e in before), sum(e.count for e in after))
        edit = vertex.without_lists if vertex.has_lists else None
        return records.lines(location, vertex.scalars, offset, vertex.count, around, edit)
    needed, size = offset + sum(e.least_bytes for e in elements), location.info().size
    if size < needed:
        raise truncated(f"its header promises at least {needed} bytes, and it has {size}")
    if any(e.count and e.has_lists for e in (*before, vertex)):
        return UnevenPly(
            location=location,
            columns=records.columns_of(np.empty(0, vertex.scalars)),
            rows=vertex.count,
            offset=offset,
            elements=[*before, vertex],
        )
    offset += sum(element.least_bytes for element in before)
    return records.binary(location, vertex.scalars, offset, vertex.count)


def _parse(header: list[str]) -> tuple[str, list[_Element]]:
    encoding = ""
    elements: list[_Element] = []

    def dtype(name: str) -> np.dtype[Any]:
        if name not in _TYPES and not _AS_IN_NUMPY.fullmatch(name):
            raise FormatError(f'has the unknown type "{name[:40]}". Export it again.')
        return np.dtype(_TYPES.get(name, name)).newbyteorder(_BYTE_ORDERS[encoding])

    for line in header:
        match line.split():
            case ["format", name, _] if name in _BYTE_ORDERS:
                encoding = name
            case ["element", name, count] if encoding and count.isdecimal() and len(count) < 18:
                elements.append(_Element(name, int(count)))
            case ["property", "list", length, item, name] if elements:
                elements[-1].properties.append(_Property(name, dtype(item), dtype(length)))
            case ["property", kind, name] if elements:
                elements[-1].properties.append(_Property(name, dtype(kind)))
            case ["format" | "element" | "property", *_]:
                raise FormatError(
                    f'its header line "{line[:80]}" is not valid PLY. Export it again.'
                )
    return encoding, elements
