"""The corners of an STL mesh. It repeats them for each triangle, and each is taken once."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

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

SIZE_LIMIT = 256 * 2**20
_FACET = np.dtype([("normal", "<f4", 3), ("corners", "<f4", (3, 3)), ("colour", "<u2")])
_VERTEX = re.compile(rb"(?:^|(?<=[\r\n]))[ \t]*vertex[ \t]([^\r\n]*)", re.IGNORECASE)


@dataclass(frozen=True, kw_only=True)
class StlTable(Table):
    def blocks(self, request: Request, span: range | None) -> Iterator[RawChunk]:
        corners = _corners(self.location.read()) + 0.0  # which turns -0.0 into 0.0
        as_bytes = corners.view(f"V{corners.strides[0]}")[:, 0]
        corners = corners[np.sort(np.unique(as_bytes, return_index=True)[1])]
        for start in range(0, len(corners), size := block_rows(24)):
            yield RawChunk.of(
                dict(zip("xyz", corners[start : start + size].T, strict=True)), request
            )


def _corners(content: bytes) -> np.ndarray:
    """Every triangle's corners. A binary file may begin with "solid" too, so its facets decide."""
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


def inspect(location: Location) -> Table:
    require_at_most(location.info().size, SIZE_LIMIT, "an STL file")
    return StlTable(location=location, columns=tuple(Column(a, "number") for a in "xyz"), rows=None)
