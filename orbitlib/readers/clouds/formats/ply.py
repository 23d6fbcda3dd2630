"""PLY: the properties of its vertices.

NumPy reads the vertices, because trimesh cannot stream them and refuses a binary file whose faces
mix triangles and quadrilaterals.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from orbitlib.locations import Location
from orbitlib.readers.clouds.formats import records
from orbitlib.readers.clouds.table import FormatError, Table, truncated

_BYTE_ORDERS: dict[str, Any] = {"ascii": "=", "binary_little_endian": "<", "binary_big_endian": ">"}
# The other type names mean the same in NumPy.
_TYPES = {"char": "i1", "uchar": "u1", "int": "i4", "uint": "u4", "float": "f4"}


@dataclass
class _Element:
    name: str
    count: int
    scalars: list[tuple[str, np.dtype[Any]]] = field(default_factory=list)
    least_list_bytes: int = 0

    @property
    def least_bytes(self) -> int:
        return self.count * (np.dtype(self.scalars).itemsize + self.least_list_bytes)


def inspect(location: Location) -> Table:
    header, offset = records.header_lines(location, b"end_header")
    encoding, elements = _parse(header)
    names = [element.name for element in elements]
    if "vertex" not in names:
        raise FormatError("has no vertex element. Export the points as vertices.")
    at = names.index("vertex")
    before, vertex, after = elements[:at], elements[at], elements[at + 1 :]
    unplaced = encoding != "ascii" and any(e.count and e.least_list_bytes for e in before)
    if vertex.least_list_bytes or not vertex.scalars or unplaced:
        raise FormatError(
            "has list properties in or before its vertices. Export the vertices alone."
        )
    dtype = np.dtype(vertex.scalars)
    if encoding == "ascii":
        skipped, rest = sum(e.count for e in before), sum(e.count for e in after)
        return records.lines(location, dtype, offset, vertex.count, before=skipped, after=rest)
    needed, size = offset + sum(e.least_bytes for e in elements), location.info().size
    if size < needed:
        raise truncated(f"its header promises at least {needed} bytes, and it has {size}")
    offset += sum(element.least_bytes for element in before)
    return records.binary(location, dtype, offset, vertex.count)


def _parse(header: list[str]) -> tuple[str, list[_Element]]:
    encoding = ""
    elements: list[_Element] = []

    def dtype(name: str) -> np.dtype[Any]:
        try:
            return np.dtype(_TYPES.get(name, name)).newbyteorder(_BYTE_ORDERS[encoding])
        except TypeError:
            raise FormatError(f'has the unknown type "{name}". Export it again.') from None

    for line in header:
        match line.split():
            case ["format", name, _] if name in _BYTE_ORDERS:
                encoding = name
            case ["element", name, count] if encoding and count.isdecimal():
                elements.append(_Element(name, int(count)))
            case ["property", "list", length, item, name] if elements:
                corners = 3 if elements[-1].name == "face" and name.startswith("vertex_ind") else 0
                least = dtype(length).itemsize + corners * dtype(item).itemsize
                elements[-1].least_list_bytes += least
            case ["property", kind, name] if elements:
                elements[-1].scalars.append((name, dtype(kind)))
            case ["format" | "element" | "property", *_]:
                raise FormatError(f'its header line "{line}" is not valid PLY. Export it again.')
    return encoding, elements
