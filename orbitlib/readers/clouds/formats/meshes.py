"""The vertices of OBJ and OFF meshes, in the file's order, through trimesh.

trimesh is given the vertices alone: with faces it drops those that no face uses and repeats those
on a texture's seams, and rows would no longer be the file's.
"""

from __future__ import annotations

import io
import re
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from orbitlib.files.locations import Location
from orbitlib.readers.clouds.table import (
    Column,
    FormatError,
    RawChunk,
    Request,
    Table,
    block_rows,
    require_at_most,
    truncated,
)

SIZE_LIMIT = 64 * 2**20
_OBJ_VERTEX = re.compile(r"^[ \t]*v((?:[ \t]+[^\s#]+){1,3}|[ \t]*$)", re.MULTILINE)
_OFF_HEADER = re.compile(r"\s*(?:ST)?C?N?OFF\s*(\d+)\s+(\d+).*")


@dataclass(frozen=True, kw_only=True)
class Mesh(Table):
    def blocks(self, request: Request, span: range | None) -> Iterator[RawChunk]:
        is_obj = self.location.suffix == ".obj"
        find, parse = (_obj_lines, _parse_obj) if is_obj else (_off_lines, _parse_off)
        # Only comments and names may hold anything but ASCII, and they are not used.
        with io.TextIOWrapper(self.location.open(), "utf-8-sig", errors="replace") as file:
            lines = find(file.read())
        _require_vertices(lines)
        size = block_rows(24)
        for start in range(0, len(lines), size):
            axes = parse(lines[start : start + size]).T
            yield RawChunk.of(dict(zip("xyz", axes, strict=True)), request)


def inspect(location: Location) -> Table:
    require_at_most(location.info().size, SIZE_LIMIT, f"an {location.suffix[1:].upper()} file")
    columns = tuple(Column(axis, "number") for axis in "xyz")
    return Mesh(location=location, columns=columns, rows=None)


def _obj_lines(text: str) -> list[str]:
    return _OBJ_VERTEX.findall(text.replace("\\\n", " "))


def _parse_obj(lines: list[str]) -> NDArray[np.float64]:
    from trimesh.exchange.obj import load_obj

    return load_obj(io.StringIO("".join(f"v {line}\n" for line in lines)))["vertices"]


def _off_lines(text: str) -> list[str]:
    text = re.sub(r"#.*", "", text)
    header = _OFF_HEADER.match(text)
    if header is None:
        raise FormatError('does not begin with "OFF" and its counts. Export it as ASCII OFF.')
    vertices, faces = map(int, header.groups())
    lines = re.findall(r"\S.*", text[header.end() :])
    if len(lines) < vertices + faces:
        raise truncated(f"it promises {vertices + faces} lines and holds {len(lines)}")
    return lines[:vertices]


def _parse_off(lines: list[str]) -> NDArray[np.float64]:
    from trimesh.exchange.off import load_off

    return load_off(io.StringIO("\n".join([f"OFF\n{len(lines)} 0 0", *lines])))["vertices"]


def _require_vertices(lines: list[str]) -> None:
    if not lines:
        raise FormatError("holds no vertices. Check how it was exported.")
    for row, line in enumerate(lines):
        if len(line.split()) < 3:
            raise truncated(f"vertex {row} has fewer than three coordinates")
