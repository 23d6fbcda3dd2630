"""A mesh in pieces, and the pieces joined into one."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np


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
