"""Triangles as PLY, OBJ or STL, a piece at a time. In the first two they number all the
vertices so far."""

from __future__ import annotations

import itertools
import shutil
import tempfile
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from orbitlib.writers import ply

Pieces = Iterable[tuple[np.ndarray, np.ndarray]]
_FACE = np.dtype([("corners", "u1"), ("indices", "<i4", 3)])
_FACET = np.dtype([("numbers", "<f4", 12), ("attributes", "<u2")])
_FACET_TEXT = (
    "facet normal %.6g %.6g %.6g\nouter loop\n"
    + "vertex %.14g %.14g %.14g\n" * 3
    + "endloop\nendfacet"
)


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
            rows["corners"], rows["indices"] = 3, indices
            corners.write(points.astype("<f8").tobytes())
            faces.write(rows.tobytes())
            vertices, triangles = vertices + len(points), triangles + len(rows)
        file.write(ply.header(crs, vertices, np.dtype([(a, "<f8") for a in "xyz"]), triangles))
        for part in (corners, faces):
            part.seek(0)
            shutil.copyfileobj(part, file)
    return triangles


def write_obj(path: Path, pieces: Pieces, crs: str | None) -> int:
    triangles = 0
    with path.open("w", encoding="utf-8") as file:
        file.write(f"# crs {' '.join(crs.split())}\n" if crs else "")
        for points, indices in pieces:
            np.savetxt(file, points, "v %.17g %.17g %.17g")
            np.savetxt(file, indices + 1, "f %d %d %d")
            triangles += len(indices)
    return triangles


def write_stl(path: Path, pieces: Pieces, crs: str | None) -> int:
    """Binary STL has only float32, which would move survey coordinates by up to a quarter of a
    metre. Those are written as text."""
    facets, count = (points[indices] for points, indices in pieces), 0
    first = next(facets, np.zeros((0, 3, 3)))
    side = np.linalg.norm(first[:, 0] - first[:, 1], axis=1).mean() if len(first) else 0
    is_text = np.abs(first).max(initial=0) * 2**-24 > 1e-3 * side
    with path.open("wb") as file:
        file.write(b"solid surface\n" if is_text else bytes(84))
        for corners in itertools.chain([first], facets):
            normals = np.cross(corners[:, 1] - corners[:, 0], corners[:, 2] - corners[:, 0])
            normals /= np.maximum(np.linalg.norm(normals, axis=1, keepdims=True), 1e-300)
            numbers, count = np.hstack([normals, corners.reshape(-1, 9)]), count + len(corners)
            if is_text:
                np.savetxt(file, numbers, _FACET_TEXT)
            else:
                rows = np.zeros(len(corners), _FACET)
                rows["numbers"] = numbers
                file.write(rows.data)
        file.seek(file.tell() if is_text else 80)
        file.write(b"endsolid surface\n" if is_text else count.to_bytes(4, "little"))
    return count
