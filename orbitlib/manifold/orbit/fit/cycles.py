"""First guesses at every point's angles, from the loops that the cloud closes.

Cell centres are joined in order of their distance. A loop that stays unfilled for long is a hole of
the cloud itself (persistent cohomology), and the smoothest angle that winds once round it is a
circular coordinate (de Silva, Morozov and Vejdemo-Johansson, 2011). Unlike a graph's slowest modes,
this finds a torus's small circle as readily as its large one.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.linalg import eigh, solve
from scipy.sparse import csgraph
from scipy.spatial.distance import cdist
from sklearn.neighbors import kneighbors_graph
from torch import Tensor

from orbitlib.manifold.orbit.model.encoder import cell_means, nearest

_CELLS = {1: 160, 2: 400, 3: 700}
_NEIGHBOURS = 12
_EDGES_A_CELL = 24
_LASTING = 1.4
"""A loop counts if it is still open at this many times the length of the edge that closed it."""
_STANDS_OUT = 1.2
"""It must also last this many times longer than the first loop that there is no flow for."""
_OPEN_SHARE = 0.5
"""An open coordinate spans this share of a turn, so that a series in it can end freely."""


@dataclass(frozen=True, eq=False)
class Loop:
    """A hole that edges of lengths from `birth` to `death` leave open.

    `crossings[i, j]` counts how often the edge from cell i to cell j crosses a cut through it.
    """

    birth: float
    death: float
    crossings: np.ndarray

    @property
    def life(self) -> float:
        return self.death / self.birth


class Skeleton:
    """Evenly spaced cells of a cloud of `dim` dimensions: each point's cell, and the `lengths`
    between cells."""

    def __init__(self, cells: np.ndarray, lengths: np.ndarray, dim: int) -> None:
        self.cells, self.lengths, self.dim = cells, lengths + 1e-9, dim
        self._tree = csgraph.minimum_spanning_tree(self.lengths).toarray()
        self.spacing = float(np.median(self._tree[self._tree > 0]))

    @classmethod
    def by_chords(cls, points: Tensor, dim: int) -> Skeleton:
        """With straight lengths, which also cross gaps."""
        centres = points[_farthest_first(points, dim)]
        for _ in range(2):
            cells = nearest(points, centres).unique(return_inverse=True)[1]
            centres = cell_means(points, cells, int(cells.max()) + 1)
        return cls(cells.numpy(), cdist(centres, centres), dim)

    @classmethod
    def by_paths(cls, points: Tensor, dim: int) -> Skeleton:
        """With lengths from neighbour to neighbour, unless those leave the cloud in pieces.

        In many axes, the chord to the next cell may be nearly as long as that to any other.
        """
        graph = kneighbors_graph(points.numpy(), _NEIGHBOURS, mode="distance")
        if csgraph.connected_components(graph, directed=False)[0] > 1:
            return cls.by_chords(points, dim)
        centres = _farthest_first(points, dim)
        paths = csgraph.dijkstra(graph, directed=False, indices=centres)
        return cls(paths.argmin(axis=0), paths[:, centres], dim)

    @cached_property
    def loops(self) -> list[Loop]:
        """At most `dim` loops, the longest lasting first. They outlast those that chance makes."""
        found = sorted(_persistent_loops(self.lengths, self.spacing), key=lambda loop: -loop.life)
        chance = found[self.dim].life if found[self.dim :] else 1
        return [loop for loop in found[: self.dim] if loop.life > _STANDS_OUT * chance]

    def angles(self, loops: list[Loop]) -> np.ndarray:
        """Each point's angles (n, dim): round each of the `loops`, and then along the rest."""
        reach = max([2.5 * self.spacing, *(loop.birth for loop in loops)])
        is_edge = self._is_direct & (self.lengths <= reach)
        is_edge &= self.lengths < min((loop.death for loop in loops), default=np.inf)
        # The tree joins separate pieces, whose angles would otherwise be free.
        is_edge |= (self._tree + self._tree.T) > 0
        circular = self._circular(loops, is_edge)
        return np.hstack([circular, self._open(circular, is_edge)])[self.cells]

    @cached_property
    def _is_direct(self) -> np.ndarray:
        """The pairs of cells between which no third lies. Along a curve they form a chain."""
        detours = np.stack([np.maximum(row, self.lengths).min(axis=1) for row in self.lengths])
        return (self.lengths < 1.25 * detours) & ~np.eye(len(detours), dtype=bool)

    def _circular(self, loops: list[Loop], is_edge: np.ndarray) -> np.ndarray:
        """The angles that change least along the edges, for the shortest basis of the loops."""
        if not loops:
            return np.empty((len(is_edge), 0))
        # With these weights a curve's angle is its arc length, and a flat torus's is linear.
        weights = is_edge * self.lengths ** (self.dim - 2)
        crossings = np.stack([loop.crossings for loop in loops])
        laplacian = csgraph.laplacian(weights) + weights.mean()
        turns = solve(laplacian, (weights * crossings).sum(axis=2).T, assume_a="pos").T
        steps = (turns[:, None] - turns[:, :, None] + crossings)[:, is_edge]
        return 2 * np.pi * (_shortest_basis(steps * weights[is_edge] @ steps.T) @ turns).T

    def _open(self, circular: np.ndarray, is_edge: np.ndarray) -> np.ndarray:
        """Isomap's leading coordinates, apart from all that the `circular` ones explain."""
        count, wanted = len(circular), self.dim - circular.shape[1]
        if not wanted:
            return np.empty((count, 0))
        phases = np.kron(circular, np.arange(1, 7))
        known = np.linalg.qr(np.c_[np.ones(count), np.cos(phases), np.sin(phases)])[0]
        rest = np.eye(count) - known @ known.T
        paths = csgraph.dijkstra(self.lengths * is_edge)
        places = eigh(rest @ paths**2 @ rest, subset_by_index=(0, wanted - 1))[1]
        return 2 * np.pi * _OPEN_SHARE * places / np.ptp(places, axis=0)


def _farthest_first(points: Tensor, dim: int) -> list[int]:
    """Rows that cover the points evenly, however unevenly those were sampled."""
    squares, rows = points.square().sum(dim=1), [0]
    gaps = squares + np.inf
    while len(rows) < min(_CELLS[dim], len(points) // 2):
        gaps = gaps.minimum(squares + squares[rows[-1]] - 2 * points @ points[rows[-1]])
        rows.append(int(gaps.argmax()))
    return rows


def _persistent_loops(lengths: np.ndarray, spacing: float) -> list[Loop]:
    """The lasting classes of the Rips complex's first cohomology, as its edges enter by length.

    Each edge holds its value under every live cocycle. A new edge takes those of a path of two
    edges between its ends. If two such paths disagree, their triangles fill the youngest loop in
    which they do; if there is none, the edge closes a new loop.
    """
    count = len(lengths)
    first, second = np.triu_indices(count, 1)
    order = lengths[first, second].argsort(kind="stable")[: _EDGES_A_CELL * count]
    first, second = first[order], second[order]
    is_joined, pieces = np.zeros((count, count), dtype=bool), np.arange(count)
    # Row `edge[i, j]` of `values` is that of the edge from i to j, and a column is a cocycle's.
    edge, values = np.zeros((count, count), dtype=int), np.zeros((2 * len(order) + 1, 0), "f4")
    births, free, loops = dict[int, float](), list[int](), list[Loop]()

    def end(column: int, death: float) -> None:
        birth = max(births.pop(column), spacing)
        if death > _LASTING * birth:
            loops.append(Loop(birth, death, values[edge, column].round()))

    for number, (i, j) in enumerate(zip(first.tolist(), second.tolist(), strict=True)):
        row, between = 2 * number + 1, (is_joined[i] & is_joined[j]).nonzero()[0]
        if len(between):
            paths = values[edge[i, between]] + values[edge[between, j]]
            while (differs := np.abs(paths - paths[0]) > 1e-3).any():
                relation = paths[differs.any(axis=1).argmax()] - paths[0]
                youngest = next(c for c in reversed(births) if abs(relation[c]) > 1e-3)
                end(youngest, lengths[i, j])
                for matrix in (values[:row], paths):
                    rows = matrix[:, youngest].nonzero()[0]
                    matrix[rows] -= np.outer(matrix[rows, youngest], relation / relation[youngest])
                free.append(youngest)
            values[row] = paths[0]
        elif pieces[i] != pieces[j]:
            pieces[pieces == pieces[j]] = pieces[i]
        else:
            if not free:
                free += range(values.shape[1], values.shape[1] + 16)
                values = np.pad(values, ((0, 0), (0, 16)))
            births[column := free.pop()], values[row, column] = lengths[i, j], 1
        values[row + 1] = -values[row]
        edge[i, j], edge[j, i] = row, row + 1
        is_joined[i, j] = is_joined[j, i] = True
    for column in list(births):
        end(column, lengths[first[-1], second[-1]])
    return loops


def _shortest_basis(gram: np.ndarray) -> np.ndarray:
    """Whole-number combinations of vectors with this Gram matrix, of which none shortens another.

    Any basis of a torus's loops would serve, but only this one follows its two motions separately.
    """
    basis = np.eye(len(gram))
    for _ in range(8):
        for row in range(len(gram)):
            for other in set(range(len(gram))) - {row}:
                along = basis[other] @ gram
                basis[row] -= np.round(along @ basis[row] / (along @ basis[other])) * basis[other]
    return basis[np.argsort(np.einsum("ij,jk,ik->i", basis, gram, basis))]
