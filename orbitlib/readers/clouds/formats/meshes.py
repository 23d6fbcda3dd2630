"""The vertices of OBJ, OFF and STL meshes, in the file's order.

trimesh parses OBJ and OFF, and is given the vertices alone: with faces it drops those that no face
uses and repeats those on a texture's seams, and rows would no longer be the file's.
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

_LARGEST_TEXT = 64 * 2**20
_OBJ_VERTEX = re.compile(r"^[ \t]*v((?:[ \t]+[^\s#]+){1,3}|[ \t]*$)", re.MULTILINE)
_OFF_HEADER = re.compile(r"\s*(?:ST)?C?N?OFF\s*(\d+)\s+(\d+).*")
_LARGEST_STL = 256 * 2**20
_FACET = np.dtype([("normal", "<f4", 3), ("corners", "<f4", (3, 3)), ("colour", "<u2")])
_VERTEX = re.compile(rb"(?:^|(?<=[\r\n]))[ \t]*vertex[ \t]([^\r\n]*)", re.IGNORECASE)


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
    require_at_most(location.info().size, _LARGEST_TEXT, f"an {location.suffix[1:].upper()} file")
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


@dataclass(frozen=True, kw_only=True)
class StlTable(Table):
    """The file repeats its corners for each triangle, and each is taken once."""

    def blocks(self, request: Request, span: range | None) -> Iterator[RawChunk]:
        corners = _corners(self.location.read()) + 0.0  # which turns -0.0 into 0.0
        as_bytes = corners.view(f"V{corners.strides[0]}")[:, 0]
        corners = corners[np.sort(np.unique(as_bytes, return_index=True)[1])]
        for start in range(0, len(corners), size := block_rows(24)):
            yield RawChunk.of(
                dict(zip("xyz", corners[start : start + size].T, strict=True)), request
            )


def _corners(content: bytes) -> np.ndarray:
    """Every triangle's corners. A binary STL may begin with "solid" too, so its facets decide."""
    if b"\0" not in content[:512] and re.search(rb"(?i)facet\s+normal", content[:4096]):
        if b"endsolid" not in content[-4096:].lower():
            raise truncated('it does not end with "endsolid"')
        if not (lines := _VERTEX.findall(content)) or not any(map(bytes.strip, lines)):
            raise FormatError("holds no vertices. Check how it was exported.")
        return np.loadtxt(lines, usecols=(0, 1, 2), comments=None, ndmin=2)
    count = int.from_bytes(content[80:84], "little")
    if not count or len(content) < 84 + count * _FACET.itemsize:
        raise FormatError("is truncated, empty or not an STL file. Copy or export it again.")
    return np.frombuffer(content, _FACET, count, 84)["corners"].reshape(-1, 3)


def inspect_stl(location: Location) -> Table:
    require_at_most(location.info().size, _LARGEST_STL, "an STL file")
    return StlTable(location=location, columns=tuple(Column(a, "number") for a in "xyz"), rows=None)
