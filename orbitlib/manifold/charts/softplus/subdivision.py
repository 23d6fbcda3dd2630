"""From cells to charts: one to a cell, or as many as a tolerance needs."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from orbitlib.manifold.charts.cells import Cell, Cut, Tree, best_cut, deduplicated, digest_of
from orbitlib.manifold.charts.softplus.chart import Chart
from orbitlib.manifold.charts.softplus.solver import Solver

_GAIN = 0.97
_PATIENCE = 2
"""Cutting ends after this many cuts in a row have gained under 3%. One is not enough: the halves
of a tube fit no better than the whole, though its quarters do."""


@dataclass(frozen=True)
class Tolerance:
    """The error to reach, in the input's units. `stretch` takes working vectors to those units."""

    distance: float
    stretch: np.ndarray
    most_charts: float


@dataclass(eq=False)
class _Node:
    """A cell. `error` is summed over its own points, and `beyond` counts those past the tolerance.

    A node gives up its `Patch` when it is cut, or every level of the tree would hold the points.
    """

    patch: Any
    count: int = 0
    error: float = 0.0
    beyond: float = 0.0
    stalls: int = 0
    cut: Cut | None = None
    sides: list[_Node] = field(default_factory=list)

    def preorder(self) -> Iterator[_Node]:
        yield self
        for side in self.sides:
            yield from side.preorder()

    @property
    def leaves(self) -> list[_Node]:
        return [node for node in self.preorder() if not node.sides]


def fit_cells(
    cells: Sequence[Cell],
    solver: Solver,
    seed: int,
    tolerance: Tolerance | None,
    earlier: Mapping[int, Chart],
) -> list[tuple[Tree, list[Chart | None]]]:
    """For each cell, how it was cut further and each leaf's chart; None where it has no points.

    A cell whose points are those of one of the `earlier` charts, by digest, takes that chart.
    """
    found: list[tuple[Tree, list[Chart | None]]] = []
    roots: dict[int, _Node] = {}
    cells = [deduplicated(cell, seed) for cell in cells]
    for number, cell in enumerate(cells):
        found.append((Tree(), [chart := earlier.get(digest_of(cell)) if earlier else None]))
        if chart is None and (cell.outside == 0).any():
            roots[number] = _Node(solver.initialise(cell))
    solver.refine([root.patch for root in roots.values()])
    if tolerance and roots:
        _cut_to(tolerance, list(roots.values()), solver, tolerance.most_charts - len(cells))
    for number, root in roots.items():
        tree, charts = Tree([node.cut for node in root.preorder()]), []
        routes = tree.route(cells[number].points, outside=cells[number].outside)
        for leaf, (rows, outside) in zip(root.leaves, routes, strict=True):
            if leaf.patch is None:
                leaf.patch = solver.initialise(Cell(cells[number].points[rows], outside))
                solver.refine([leaf.patch])
            solver.polish(leaf.patch)
            charts.append(solver.verify(leaf.patch))
        found[number] = (tree, [*charts])
    return found


def _cut_to(tolerance: Tolerance, roots: list[_Node], solver: Solver, remaining: float) -> None:
    """Rounds of cutting the cells with the most points beyond the tolerance."""

    def measure(nodes: list[_Node]) -> None:
        for node in nodes:
            errors = np.linalg.norm(node.patch.residuals @ tolerance.stretch, axis=1)
            node.count = int(node.patch.is_own.sum())
            # Errors count up to a few tolerances, so that outliers do not decide what a cut gains.
            ceiling = 10 * max(tolerance.distance, np.median(errors))
            node.error = node.count * float(np.minimum(errors, ceiling).mean())
            node.beyond = node.count * float((errors > tolerance.distance).mean())

    measure(roots)
    leaves, allowed = list(roots), _allowed_misses(sum(root.count for root in roots))
    while (excess := sum(leaf.beyond for leaf in leaves) - allowed) > 0 and remaining > 0:
        worst = [leaf for leaf in leaves if leaf.beyond and leaf.stalls < _PATIENCE]
        worst.sort(key=lambda leaf: -leaf.beyond)
        if not worst:
            break
        # Cut just enough cells to remove the excess, and none that is far better than the worst.
        needed = int(np.searchsorted(np.cumsum([node.beyond for node in worst]), excess)) + 1
        chosen = [
            n for n in worst[: int(min(needed, remaining))] if n.beyond >= worst[0].beyond / 2
        ]
        for node in chosen:
            if found := best_cut(node.patch.cell.own, solver.dim):
                node.cut = found[0]
                node.sides = [_Node(solver.initialise(c)) for c in node.cut.divide(node.patch.cell)]
            else:
                node.stalls = _PATIENCE
        sides = [side for node in chosen for side in node.sides]
        solver.refine([side.patch for side in sides])
        measure(sides)
        for node in (node for node in chosen if node.sides):
            has_gained = sum(side.error for side in node.sides) < _GAIN * node.error
            for side in node.sides:
                side.stalls = 0 if has_gained else node.stalls + 1
            node.patch = None
        leaves, remaining = [n for n in leaves if not n.sides] + sides, remaining - len(sides) // 2
    if excess > 0:
        for root in roots:
            _prune(root)


def _allowed_misses(count: int) -> float:
    """How many leave-one-out errors may exceed the tolerance.

    The share is under 5% by 2.5 standard errors of the test split, which is an eighth as large, so
    that the test split meets the tolerance too.
    """
    return count * max(0.047 - 2.5 * (0.05 * 0.95 * 8 / count) ** 0.5, 0.015)


def _prune(node: _Node) -> None:
    """Undo the cuts that gained little. At the noise level, more charts only cost bytes."""
    for side in node.sides:
        _prune(side)
    if node.sides and sum(leaf.error for leaf in node.leaves) >= _GAIN * node.error:
        node.cut, node.sides = None, []
