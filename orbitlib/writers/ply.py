"""Binary PLY, with coordinates in float64."""

from __future__ import annotations

import re
from pathlib import Path

import numpy as np

from orbitlib.readers.clouds.formats.ply import CRS_COMMENT
from orbitlib.writers.points import Points, numbers_of, numeric_types

_TYPES = {"i1": "char", "u1": "uchar", "i2": "short", "u2": "ushort", "i4": "int", "u4": "uint"}
_TYPES |= {"f4": "float", "f8": "double"}


def header(crs: str | None, vertices: int, properties: np.dtype, triangles: int = 0) -> bytes:
    lines = ["ply", "format binary_little_endian 1.0"]
    # Some readers have room for only 1,024 bytes a line.
    system = " ".join((crs or "").split())
    lines += [CRS_COMMENT + part for part in re.findall(r".{1,200}(?<! )(?! )|.+", system)]
    lines.append(f"element vertex {vertices}")
    lines += [f"property {_TYPES[properties[n].str[1:]]} {n}" for n in properties.names or ()]
    if triangles:
        lines += [f"element face {triangles}", "property list uchar int vertex_indices"]
    return "\n".join([*lines, "end_header\n"]).encode()


def write(path: Path, points: Points) -> None:
    types, names = numeric_types(points), dict(zip(points.axes, "xyz", strict=False))
    for name in (name for name in types if name not in names):
        word = re.sub(r"[^A-Za-z0-9_.]", "_", name)
        while word in (*names.values(), *"xyz", "end_header"):
            word += "_"
        names[name] = word
    fields = dict.fromkeys("xyz", "<f8")
    for name, word in names.items():  # PLY has no integers of 64 bits
        fields[word] = f"<{types[name].str[1:]}" if types[name].str[1:] in _TYPES else "<f8"
        if word in ("red", "green", "blue") and types[name].kind != "f":  # viewers want bytes
            low, high = points.statistics.ranges[name]
            fields[word] = "<u1" if 0 <= low <= high < 256 else fields[word]
    layout = np.dtype(list(fields.items()))
    with path.open("wb") as file:
        file.write(header(points.crs, points.statistics.count, layout))
        for table in points:
            rows = np.zeros(len(table), layout)
            for name, word in names.items():
                rows[word] = numbers_of(table, name)
            file.write(rows.data)
