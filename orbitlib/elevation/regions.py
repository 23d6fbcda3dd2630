"""The connected areas in which two surfaces differ by more than chance would make them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.sparse import coo_array, csgraph

from orbitlib.manifold.charts.spline.boxes import blocks_under

_BLOCK = 32
_ROW = 2**31
_FEWEST_POINTS = 6
_MARGIN = 1.5
"""In standard errors, above the largest that as many normal errors as there are points reach."""
_TAILS = 2
"""Real ground's errors have heavy tails. Those of a mean of n points are this over n wider."""
_CLEAR = 2.5
"""In levels of detection."""
_WINDOW = 8
"""In spacings of the points. Over such a square, a change an eighth as thick can be seen."""
_ROUGH = 4
"""In a region's mean thickness, which is a third of a cone's height."""
_RINGS = 64
_STEPS = ((0, 1), (1, 0), (0, -1), (-1, 0))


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


@dataclass(frozen=True)
class Difference:
    """For each cell: the second height less the first; its level of detection; the error of single
    points; its share of the variance of a volume; how many points of the sparser scan it holds; and
    whether either scan was bridged there. The numbers are NaN where either has no ground."""

    lattice: Lattice
    heights: np.ndarray
    levels: np.ndarray
    errors: np.ndarray
    variances: np.ndarray
    points: np.ndarray
    is_unseen: np.ndarray

    def z_scores(self, cells: np.ndarray, groups: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each group's mean change in standard errors, and how many points that rests on."""
        points = np.bincount(groups, self.points[cells])
        sums = np.bincount(groups, self.points[cells] * self.heights[cells] / self.errors[cells])
        return sums / np.sqrt(np.maximum(points, 1)), points


def find_regions(found: Difference, spacing: float) -> tuple[np.ndarray, np.ndarray]:
    """The cells that changed, and the number of each one's region.

    First come the places that exceed their level of detection, and then wide, thin changes.
    The heights of bridges that are too rough for their region are set to zero in `found`.
    """
    signs = np.zeros(len(found.heights), np.int8)
    cells = np.flatnonzero(np.abs(found.heights) > found.levels)
    _mark_significant(found, signs, cells, np.sign(found.heights[cells]))
    cells = np.flatnonzero(np.isfinite(found.heights) & (signs == 0))
    windows = found.lattice.windows(cells, _WINDOW * spacing)
    scores = found.z_scores(cells, windows)[0].astype(np.float32)[windows]
    _mark_significant(
        found, signs, cells[np.abs(scores) > 1.96], np.sign(scores[np.abs(scores) > 1.96])
    )
    _spread_over_holes(found, signs)
    cells = np.flatnonzero(signs)
    owners = _connected(found.lattice, cells, signs[cells])
    _discount_rough_bridges(found, cells, owners)
    return cells, owners


def _connected(lattice: Lattice, cells: np.ndarray, signs: np.ndarray) -> np.ndarray:
    """For sorted cells, the number of the connected piece of one sign that each is in."""
    links = []
    for step in _STEPS[:2]:
        others = lattice.beside(cells, step)
        ranks = np.searchsorted(cells, others) % max(len(cells), 1)
        rows = np.flatnonzero((cells[ranks] == others) & (signs[ranks] == signs))
        links.append(np.array([rows, ranks[rows]], np.int32))
    ends = np.hstack(links)
    graph = coo_array((np.ones(ends.shape[1], bool), tuple(ends)), (len(cells),) * 2)
    return np.asarray(csgraph.connected_components(graph, directed=False)[1])


def _mark_significant(
    found: Difference, signs: np.ndarray, cells: np.ndarray, suspected: np.ndarray
) -> None:
    """Of cells that are suspect, as one in twenty is by chance, mark the pieces that are beyond
    doubt. Then widen each for as long as the next ring of cells adds to it: a pile thins out below
    the level of detection, and that toe can be a tenth of it."""
    owners = _connected(found.lattice, cells, suspected)
    scores, points = found.z_scores(cells, owners)
    threshold = np.sqrt(2 * np.log(max(np.nansum(found.points), 2))) + _MARGIN
    threshold *= 1 + _TAILS / np.maximum(points, 1)
    # A hole errs as one, so its mean says little of a pile that stands far out of part of it.
    is_clear = found.is_unseen[cells] & (
        np.abs(found.heights[cells]) > _CLEAR * found.levels[cells]
    )
    clear = np.bincount(owners, found.points[cells] * is_clear)
    is_real = (np.where(np.abs(scores) > threshold, points, clear) >= _FEWEST_POINTS)[owners]
    cells, owners, sides = cells[is_real], owners[is_real], np.sign(scores)
    signs[cells] = sides[owners]
    is_shared = np.isfinite(found.heights)
    for _ in range(_RINGS):
        cells, owners = _mark_ring(found.lattice, signs, cells, owners, is_shared)
        adds = found.z_scores(cells, owners)[0][owners] * sides[owners] > 0.5
        cells, owners = cells[adds], owners[adds]
        if not len(cells):
            break


def _spread_over_holes(found: Difference, signs: np.ndarray) -> None:
    """Nothing shows where in a hole a change ends. So a region takes in the bridged cells that it
    touches, as far as twice its own width, and with them their uncertainty."""
    cells = np.flatnonzero(signs)
    owners = _connected(found.lattice, cells, signs[cells])
    steps = 2 * np.sqrt(np.bincount(owners))
    while len(cells):
        cells, owners = _mark_ring(found.lattice, signs, cells, owners, found.is_unseen)
        steps -= 1
        cells, owners = cells[steps[owners] > 0], owners[steps[owners] > 0]


def _discount_rough_bridges(found: Difference, cells: np.ndarray, owners: np.ndarray) -> None:
    """A bridge that errs by far more than a region is thick would swamp its volume. Such cells
    count as unchanged, and the region's uncertainty covers their being as thick as the rest."""
    sizes, levels = np.abs(found.heights[cells]), found.levels[cells]
    is_known = ~found.is_unseen[cells] | (sizes > levels)
    counts = np.bincount(owners, is_known).clip(min=1)
    thickness = (np.bincount(owners, found.heights[cells] * is_known) / counts)[owners]
    is_rough = ~is_known & (levels > _ROUGH * np.abs(thickness))
    shares = (thickness * found.lattice.side**2 / 1.96) ** 2 * np.bincount(owners, is_rough)[owners]
    found.heights[cells[is_rough]], found.variances[cells[is_rough]] = 0, shares[is_rough]


def _mark_ring(
    lattice: Lattice, signs: np.ndarray, cells: np.ndarray, owners: np.ndarray, is_open: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Give the cells' signs to the open, unmarked cells beside them. Returns those, with owners."""
    ring = []
    for step in _STEPS:
        others = lattice.beside(cells, step)
        is_new = (others >= 0) & (signs[others] == 0) & is_open[others]
        signs[others[is_new]] = signs[cells[is_new]]
        ring.append((others[is_new], owners[is_new]))
    cells, owners = map(np.concatenate, zip(*ring, strict=True))
    return cells, owners
