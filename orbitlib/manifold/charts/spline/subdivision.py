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
    deduplicated,
    digest_of,
    fewest_points,
    gap_cut,
    is_stray,
)
from orbitlib.manifold.charts.spline.chart import SplineChart
from orbitlib.manifold.charts.spline.fitting import ChartFit, Trial
from orbitlib.manifold.charts.spline.sheets import SHEET_CUT, Sheets

_CHART_POINTS = 24_000
"""A cell of more points is cut without a try, if it may be."""
_PATCH_POINTS = 800
_MOST_POINTS = 200_000
_OVERLAP, _TERRAIN_OVERLAP = 4, 8
"""In point spacings. On terrain, a chart must see across any gap that is no hole."""
_SQUARES, _FEWER_SQUARES = 48 * 48, 32 * 32
"""The most in a chart's grid of knots; fewer if the user chose the charts, and so the bytes."""

Path = tuple[int, ...]


def cut_of(points: np.ndarray, density: float, is_terrain: bool) -> tuple[Cut, list[float]] | None:
    if is_terrain:
        return _upright_cut(points, density)
    return gap_cut(points, 3) or best_cut(points, 2, density, _OVERLAP)


def _upright_cut(points: np.ndarray, density: float) -> tuple[Cut, list[float]] | None:
    """The upright cut that halves shuffled points across their longer side, and the halves' counts.

    The cloud has `density` points for each of these.
    """
    if len(points) < 2 * fewest_points(2):
        return None
    if apart := gap_cut(points, 2):
        return apart
    sample = points[:4096, :2]
    axis = int(np.argmax(_extents(sample)))
    values = np.unique(sample[:, axis])
    if len(values) < 2:
        return None
    # Between two points' values, so that rounding moves no row of a grid to the other side.
    at = np.clip(np.searchsorted(values, np.median(sample[:, axis])), 1, len(values) - 1)
    offset = float(values[at - 1 : at + 1].mean())
    margins, counts = [], []
    for half in (sample[sample[:, axis] < offset], sample[sample[:, axis] > offset]):
        sides, count = _extents(half), len(points) * len(half) / len(sample)
        spacing = np.sqrt(sides.prod() / (count * density))
        margin = np.clip(_TERRAIN_OVERLAP * spacing, 0.02 * sides.max(), 0.5 * sides.max())
        margins.append(float(margin))
        counts.append(count)
    return Cut(np.eye(3)[axis], offset, (margins[0], margins[1])), counts


def _extents(places: np.ndarray) -> np.ndarray:
    low, high = np.quantile(places, [0.02, 0.98], axis=0)
    return high - low


@dataclass(frozen=True)
class Subdivision:
    """Cuts a cell until its charts meet the `tolerance`, or until it `uses_every_chart` allowed.

    The tolerance is in working units, and 0 means the noise. `alive` is a heartbeat.
    """

    is_terrain: bool
    tolerance: float
    uses_every_chart: bool
    seed: int
    earlier: Mapping[int, SplineChart]
    alive: Callable[[], None]

    def fit(self, whole: Cell, most: float) -> tuple[Tree, list[SplineChart | None]]:
        """How a cell was cut into at `most` so many, the worst first, and each leaf's chart.

        A leaf whose points are those of one of the `earlier` charts, by digest, takes that chart.
        """
        cuts: dict[Path, Cut] = {}
        charts: dict[Path, SplineChart | None] = {}
        heap: list[tuple[float, Path, Cell, Cut | Sheets, float]] = []

        def visit(path: Path, cell: Cell, capacity: float) -> None:
            charts[path] = self.earlier.get(digest_of(cell))
            if charts[path] or len(own := self._without_strays(cell).own) < FEWEST_POINTS:
                return
            fit, trial = None, Trial(np.inf, True)
            if len(cuts) + 1 < most and (found := cut_of(own, 1, self.is_terrain)):
                sheets = None if self.is_terrain else Sheets.of(own)
                is_large = 2 * _PATCH_POINTS < len(own) <= _CHART_POINTS
                if is_large and np.isinf(capacity) and not self.uses_every_chart:
                    capacity = self._capacity(own)
                is_whole = any(found[0].margins) and not sheets
                if is_whole and len(own) <= min(capacity, _CHART_POINTS):
                    trial = (fit := self._start_fit(cell)).trial(is_quick=self.uses_every_chart)
                if trial.needs_cut or self.uses_every_chart:
                    priority = trial.error * (3 if trial.needs_cut else 1)
                    heapq.heappush(heap, (-priority, path, cell, sheets or found[0], capacity))
                    return
            charts[path] = self._chart_of(cell, fit)

        visit((), deduplicated(whole, self.seed), np.inf)
        while heap:
            _, path, cell, cut, capacity = heapq.heappop(heap)
            if len(cuts) + 1 < most:
                cuts[path] = SHEET_CUT if isinstance(cut, Sheets) else cut
                del charts[path]
                for side, half in enumerate(cut.divide(cell)):
                    visit((*path, side), half, capacity)
            else:
                charts[path] = self._chart_of(cell, None)
        return Tree.of(cuts), [charts[path] for path in sorted(charts)]

    def _capacity(self, points: np.ndarray) -> float:
        """How many points one chart can serve, going by the knots that a patch of them needs."""
        gaps = np.linalg.norm(points - points[0], ord=np.inf, axis=1)
        patch = points[gaps <= np.partition(gaps, _PATCH_POINTS)[_PATCH_POINTS]]
        chart = self._chart_of(Cell.of(patch), None)
        square = np.prod(2 * chart.half / np.subtract(chart.weights.shape, 3)) / chart.spacing**2
        # The rest of the grid is the margin in which the chart fades.
        return _CHART_POINTS if square > 8 else float(0.7 * square * _SQUARES)

    def _without_strays(self, cell: Cell) -> Cell:
        is_kept, is_own = np.ones(len(cell.points), bool), cell.outside == 0
        if is_own.any():
            is_kept[is_own] = ~is_stray(cell.own[:, : 2 if self.is_terrain else 3])
        return cell if is_kept.all() else Cell(cell.points[is_kept], cell.outside[is_kept])

    def _start_fit(self, cell: Cell) -> ChartFit:
        self.alive()
        taken = Cell(*(each[:_MOST_POINTS] for each in self._without_strays(cell)))
        squares = _FEWER_SQUARES if self.uses_every_chart else _SQUARES
        return ChartFit(taken, self.is_terrain, self.tolerance, squares)

    def _chart_of(self, cell: Cell, fit: ChartFit | None) -> SplineChart:
        return (fit or self._start_fit(cell)).chart(int((cell.outside == 0).sum()), digest_of(cell))
