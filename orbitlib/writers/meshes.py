"""Triangles as PLY or OBJ, a piece at a time."""

from __future__ import annotations

import shutil
import tempfile
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from orbitlib.writers import ply

Pieces = Iterable[tuple[np.ndarray, np.ndarray]]
_FACE = np.dtype([("corners", "u1"), ("indices", "<i4", 3)])


def write_ply(path: Path, pieces: Pieces, crs: str | None) -> int:
    """Returns the number of triangles. The header needs it, so the rest waits in two files."""
    vertices = triangles = 0
    with (
        tempfile.TemporaryFile(dir=path.parent) as corners,
        tempfile.TemporaryFile(dir=path.parent) as faces,
        path.open("wb") as file,
    ):
        for points, indices in pieces:
            rows = np.empty(len(indices), _FACE)
            rows["corners"], rows["indices"] = 3, indices + vertices
            corners.write(points.astype("<f8").tobytes())
            faces.write(rows.tobytes())
            vertices, triangles = vertices + len(points), triangles + len(rows)
        file.write(ply.header(crs, vertices, np.dtype([(a, "<f8") for a in "xyz"]), triangles))
        for part in (corners, faces):
            part.seek(0)
            shutil.copyfileobj(part, file)
    return triangles


def write_obj(path: Path, pieces: Pieces, crs: str | None) -> int:
    vertices = triangles = 0
    with path.open("w", encoding="utf-8") as file:
        file.write(f"# crs {' '.join(crs.split())}\n" if crs else "")
        for points, indices in pieces:
            np.savetxt(file, points, "v %.17g %.17g %.17g")
            np.savetxt(file, indices + vertices + 1, "f %d %d %d")
            vertices, triangles = vertices + len(points), triangles + len(indices)
    return triangles
