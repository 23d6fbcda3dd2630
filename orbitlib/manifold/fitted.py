"""What a fit finds out about each point, and about each place on a map."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np


class Projection(NamedTuple):
    """`charts` is None for one orbit, and the last three are None unless it is a surface in 3-D.

    A point is `covered` if its nearest point lies within the scanned area, and not on its edge.
    The others have NaN for `signed_errors`, and for `dz`, the height above the surface.
    """

    times: np.ndarray
    charts: np.ndarray | None
    nearest: np.ndarray
    errors: np.ndarray
    signed_errors: np.ndarray | None = None
    covered: np.ndarray | None = None
    dz: np.ndarray | None = None


class Elevations(NamedTuple):
    """Over each place: the height, the standard error of a new point there and that of the surface
    itself, and the area that a point has to itself. All are NaN outside the scan."""

    z: np.ndarray
    errors: np.ndarray
    doubts: np.ndarray
    areas: np.ndarray


class Piece(NamedTuple):
    """Each vertex has a chart and a key. Those of different pieces with one key are one vertex,
    unless it is −1."""

    vertices: np.ndarray
    triangles: np.ndarray
    charts: np.ndarray
    keys: np.ndarray


def joined(pieces: Iterable[Piece]) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Each piece's new vertices, and its triangles by the numbers of all the vertices so far."""
    count, known = 0, dict[int, int]()
    for vertices, triangles, _, keys in pieces:
        numbers, shared = np.full(len(keys), -1), np.flatnonzero(keys >= 0)
        numbers[shared] = [known.get(key, -1) for key in keys[shared].tolist()]
        is_new = numbers < 0
        numbers[is_new] = count + np.arange(is_new.sum())
        count += int(is_new.sum())
        known.update(zip(keys[shared].tolist(), numbers[shared].tolist(), strict=True))
        yield vertices[is_new], numbers[triangles]
