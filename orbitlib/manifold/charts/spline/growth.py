"""From a cell to its spline charts: one, or as many as the noise or a tolerance calls for."""

from __future__ import annotations

import heapq
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from orbitlib.manifold.charts.cells import (
    FEWEST_POINTS,
    Cell,
    Cut,
    Tree,
    best_cut,
    canonical,
    digest_of,
    gap_cut,
    is_stray,
)
from orbitlib.manifold.charts.spline.chart import SplineChart
from orbitlib.manifold.charts.spline.fitting import ChartFit, Trial
from orbitlib.manifold.charts.spline.terrain import level_cut

_CHART_POINTS = 24_000
"""A cell of more points is cut without a try, if it may be."""
_PATCH_POINTS = 800
_MOST_POINTS = 200_000
_OVERLAP = 4
_SQUARES, _FEWER_SQUARES = 48 * 48, 32 * 32
"""The most in a chart's grid of knots; fewer if the user chose the charts, and so the bytes."""

Path = tuple[int, ...]


def cut_of(points: np.ndarray, density: float, is_level: bool) -> tuple[Cut, list[float]] | None:
    if is_level:
        return level_cut(points, density)
    return gap_cut(points, 3) or best_cut(points, 2, density, _OVERLAP)


@dataclass(frozen=True)
class Growth:
    """`tolerance` is in working units, and 0 is down to the noise. If it `fills`, it makes all the
    charts that it may. `alive` is a heartbeat."""

    is_level: bool
    tolerance: float
    fills: bool
    seed: int
    earlier: Mapping[int, SplineChart]
    alive: Callable[[], None]

    def fit(self, whole: Cell, most: float) -> tuple[Tree, list[SplineChart | None]]:
        """How a cell was cut into at `most` so many, the worst first, and each leaf's chart.

        A leaf whose points are those of one of the `earlier` charts, by digest, takes that chart.
        """
        cuts: dict[Path, Cut] = {}
        charts: dict[Path, SplineChart | None] = {}
        heap: list[tuple[float, Path, Cell, Cut, float]] = []

        def visit(path: Path, cell: Cell, capacity: float) -> None:
            charts[path] = self.earlier.get(digest_of(cell))
            if charts[path] or len(own := self._without_strays(cell).own) < FEWEST_POINTS:
                return
            fit, trial = None, Trial(np.inf, True)
            if len(cuts) + 1 < most and (found := cut_of(own, 1, self.is_level)):
                is_large = 2 * _PATCH_POINTS < len(own) <= _CHART_POINTS
                if is_large and np.isinf(capacity) and not self.fills:
                    capacity = self._capacity(own)
                if len(own) <= min(capacity, _CHART_POINTS) and any(found[0].margins):
                    trial = (fit := self._begin(cell)).trial(is_rough=self.fills)
                if trial.needs_cut or self.fills:
                    urgency = trial.error * (3 if trial.needs_cut else 1)
                    heapq.heappush(heap, (-urgency, path, cell, found[0], capacity))
                    return
            charts[path] = self._finish(cell, fit)

        visit((), canonical(whole, self.seed), np.inf)
        while heap:
            _, path, cell, cut, capacity = heapq.heappop(heap)
            if len(cuts) + 1 < most:
                cuts[path] = cut
                del charts[path]
                for side, half in enumerate(cut.divide(cell)):
                    visit((*path, side), half, capacity)
            else:
                charts[path] = self._finish(cell, None)
        return Tree.of(cuts), [charts[path] for path in sorted(charts)]

    def _capacity(self, points: np.ndarray) -> float:
        """How many points one chart can serve, going by the knots that a patch of them needs."""
        gaps = np.linalg.norm(points - points[0], ord=np.inf, axis=1)
        patch = points[gaps <= np.partition(gaps, _PATCH_POINTS)[_PATCH_POINTS]]
        chart = self._finish(Cell.of(patch), None)
        square = np.prod(2 * chart.half / np.subtract(chart.weights.shape, 3)) / chart.spacing**2
        # The rest of the grid is the margin in which the chart fades.
        return _CHART_POINTS if square > 8 else float(0.7 * square * _SQUARES)

    def _without_strays(self, cell: Cell) -> Cell:
        is_kept, is_own = np.ones(len(cell.points), bool), cell.outside == 0
        if is_own.any():
            is_kept[is_own] = ~is_stray(cell.own[:, : 2 if self.is_level else 3])
        return cell if is_kept.all() else Cell(cell.points[is_kept], cell.outside[is_kept])

    def _begin(self, cell: Cell) -> ChartFit:
        self.alive()
        taken = Cell(*(each[:_MOST_POINTS] for each in self._without_strays(cell)))
        squares = _FEWER_SQUARES if self.fills else _SQUARES
        return ChartFit(taken, self.is_level, self.tolerance, squares)

    def _finish(self, cell: Cell, fit: ChartFit | None) -> SplineChart:
        return (fit or self._begin(cell)).chart(int((cell.outside == 0).sum()), digest_of(cell))
