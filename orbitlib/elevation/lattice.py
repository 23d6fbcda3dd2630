"""A grid of square cells that is held only where there is ground."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

_BLOCK = 32
_ROW = 2**31


def blocks_under(
    low: np.ndarray, high: np.ndarray, side: np.ndarray | float
) -> set[tuple[int, ...]]:
    """The blocks of that side, counted from the origin, that any of these boxes (n, 2) touch."""
    first, last = (np.floor(ends / side).astype(int) for ends in (low, high))
    spans = np.unique(np.hstack([first, last + 1]), axis=0).tolist()
    return {block for s in spans for block in itertools.product(*map(range, s[:2], s[2:]))}


@dataclass(frozen=True)
class Lattice:
    """Cells are numbered block after block. `blocks` are sorted keys of their rows and columns."""

    origin: np.ndarray
    side: float
    blocks: np.ndarray

    @classmethod
    def under_all(cls, scans: Sequence[tuple[np.ndarray, np.ndarray]], side: float) -> Lattice:
        """The blocks that every scan's boxes touch."""
        origin = np.min([low.min(axis=0) for low, _ in scans], axis=0) - _BLOCK * side
        each = (blocks_under(low - origin, high - origin, _BLOCK * side) for low, high in scans)
        return cls(
            origin, side, np.array(sorted(i * _ROW + j for i, j in set.intersection(*each)), int)
        )

    def __len__(self) -> int:
        return len(self.blocks) * _BLOCK**2

    def _indices(self, cells: np.ndarray) -> np.ndarray:
        blocks, within = np.divmod(cells, _BLOCK**2)
        return np.array(np.divmod(self.blocks[blocks], _ROW)) * _BLOCK + np.divmod(within, _BLOCK)

    def middles(self, cells: np.ndarray) -> np.ndarray:
        return self.origin + self.side * (self._indices(cells).T + 0.5)

    def windows(self, cells: np.ndarray, width: float) -> np.ndarray:
        """For each cell, the number of the square of about that width in which it lies."""
        size = int(np.clip(2 ** np.rint(np.log2(width / self.side)), 1, _BLOCK))
        rows, columns = np.divmod(cells, _BLOCK)
        return rows // size * (_BLOCK // size) + columns // size

    def beside(self, cells: np.ndarray, step: tuple[int, int]) -> np.ndarray:
        """The cell that lies a step from each, or −1."""
        blocks, within = np.divmod(self._indices(cells) + np.array(step)[:, None], _BLOCK)
        keys = blocks[0] * _ROW + blocks[1]
        found = np.searchsorted(self.blocks, keys) % len(self.blocks)
        numbers = (found * _BLOCK + within[0]) * _BLOCK + within[1]
        return np.where(self.blocks[found] == keys, numbers, -1)
