"""The connected areas in which two surfaces differ by more than chance would make them."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from scipy.sparse import coo_array, csgraph

from orbitlib.elevation.lattice import Lattice

_FEWEST_POINTS = 6
_MARGIN = 1.5
"""In standard errors, above the largest that as many normal errors as there are points reach."""
_RINGS = 64


@dataclass(frozen=True)
class Difference:
    """For each cell: the second height less the first, its level of detection, its share of the
    variance of a volume, and the points of the sparser scan in it. NaN where either has none."""

    lattice: Lattice
    heights: np.ndarray
    levels: np.ndarray
    variances: np.ndarray
    points: np.ndarray


def changed_cells(found: Difference) -> tuple[np.ndarray, np.ndarray]:
    """The cells that exceed their level of detection within a region, and its number for each.

    One cell in twenty exceeds it by chance, so a region must also hold a volume beyond doubt.
    """
    cells = np.flatnonzero(np.abs(found.heights) > found.levels)
    if not len(cells):
        return cells, cells
    is_fill, links = found.heights[cells] > 0, []
    for step in ((0, 1), (1, 0)):
        others = found.lattice.beside(cells, step)
        ranks = np.searchsorted(cells, others) % len(cells)
        rows = np.flatnonzero((cells[ranks] == others) & (is_fill[ranks] == is_fill))
        links.append(np.array([rows, ranks[rows]], np.int32))
    ends = np.hstack(links)
    graph = coo_array((np.ones(ends.shape[1], bool), tuple(ends)), (len(cells),) * 2)
    owners = csgraph.connected_components(graph, directed=False)[1]
    sums, variances, points = (
        np.bincount(owners, each[cells]) for each in (found.heights, found.variances, found.points)
    )
    bar = np.sqrt(2 * np.log(max(np.nansum(found.points), 2))) + _MARGIN
    volumes = np.abs(sums) * found.lattice.side**2
    is_real = (volumes > bar * np.sqrt(variances)) & (points >= _FEWEST_POINTS)
    return cells[is_real[owners]], (np.cumsum(is_real) - 1)[owners[is_real[owners]]]


def with_toes(
    found: Difference, cells: np.ndarray, owners: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The regions, each widened for as long as the next ring of cells adds to its volume.

    A pile thins out below the level of detection, and that toe can be a tenth of it.
    """
    signs = np.sign(np.bincount(owners, found.heights[cells]))
    is_taken = np.append(np.isnan(found.heights), True)
    is_taken[cells], rings = True, [(cells, owners)]
    for _ in range(_RINGS):
        parts = []
        for step in ((0, 1), (1, 0), (0, -1), (-1, 0)):
            others = found.lattice.beside(cells, step)
            is_new = ~is_taken[others]
            is_taken[others] = True
            parts.append((others[is_new], owners[is_new]))
        cells, owners = map(np.concatenate, zip(*parts, strict=True))
        rings.append((cells, owners))
        sums, levels, counts = (
            np.bincount(owners, each, len(signs))
            for each in (found.heights[cells], found.levels[cells], None)
        )
        adds = (sums * signs > levels / np.sqrt(counts + 1))[owners]
        if not len(cells := cells[adds]):
            break
        owners = owners[adds]
    cells, owners = map(np.concatenate, zip(*rings, strict=True))
    return cells, owners
