"""Fit one spline chart to a cell's points, with as many knots as they need."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from scipy.spatial import KDTree

from orbitlib.manifold.charts.cells import Cell, principal_axes
from orbitlib.manifold.charts.spline import splines
from orbitlib.manifold.charts.spline.chart import (
    DEEP,
    SplineChart,
    depths_of,
    domain_of,
    gap_errors,
    grades_of,
    spacing_of,
)

_SQUARES_A_POINT = 1.2
"""The finest grid of knots, in its squares to a point."""
_POINTS_A_SQUARE = 12
"""A first try at a grid of knots takes only this many points for each of its squares."""
_CORRELATION = 0.03
"""The correlation of neighbours' residuals above which finer knots would gain."""
_STRAY = 8
"""A stray departs from its neighbours by this many times their own scatter."""
_UNUSUAL_SLOPE = 0.5
"""A point may be a stray too where the slope differs by this much from the chart's mean slope."""
_FADE = 1 / 8
"""In spacings. A wider blend rounds creases, and draws the faces of a thin part together."""
_FEWEST_UNFOLDED = 120
"""The halves of a smaller cell would have too few points to tell which way they face."""


class Trial(NamedTuple):
    """A first fit's `error`, summed over the cell's own points, and whether to cut the cell."""

    error: float
    needs_cut: bool


class ChartFit:
    """The fit of one cell's shuffled points, on a grid of knots of at `most` so many squares.

    The chart is level if it `is_terrain`. Its grid is fine enough once 98% of the errors are within
    `tolerance`, or the residuals are mere noise.
    """

    def __init__(self, cell: Cell, is_terrain: bool, tolerance: float, most: int) -> None:
        self._is_terrain, self._tolerance = is_terrain, tolerance
        own, is_own = cell.own, cell.outside == 0
        self._centre, self._axes = own.mean(axis=0), np.eye(3)
        if not is_terrain:
            axes = principal_axes(own)[2][:2]
            self._axes = np.array([*axes, np.cross(*axes)], np.float32).astype(float)
        local = (cell.points - self._centre) @ self._axes.T
        near = slice(None) if is_terrain else is_own
        spacing, gap = spacing_of(local[near, : 2 if is_terrain else 3], is_own[near])
        self._spacing = spacing = float(np.float32(max(spacing, 1e-9)))
        # Off terrain a chart's plane may pass from limb to limb, so it keeps nearer its points.
        gap *= 1 if is_terrain else 0.7
        self._grid, self._domain = domain_of(local[:, :2], is_own, spacing, gap)
        self._outline = local[:, :2], spacing, gap
        is_within = self._grid.holds(local[:, :2])
        self._places, self._heights = local[is_within, :2], local[is_within, 2]
        self._is_own, self._is_stray = is_own[is_within], np.zeros(is_within.sum(), bool)
        # Off terrain a neighbour's point may be of another sheet, until a fit shows that it is not.
        self._precisions = np.where(self._is_own | is_terrain, 1.0, 0.01)
        wanted = max(_SQUARES_A_POINT * self._grid.sides.prod() / spacing**2, 1)
        self._is_limited, self._finest = wanted > most, min(wanted, most)
        self._squares, self._is_fine = self._finest / 16, False
        self._order, self._log_penalty = 2, -2.8
        self._fit_grid()

    def trial(self, is_quick: bool = False) -> Trial:
        """Whether the cell needs cutting. One that `is_quick` stops short of the finest knots."""
        self._refine(self._finest / 4)
        if not (is_quick or self._is_folded()):
            self._refine(self._finest)
        needs_cut = (self._is_limited and not self._is_fine and not is_quick) or self._is_folded()
        return Trial(float(np.abs(self._errors()).mean() * self._is_own.sum()), needs_cut)

    def _refine(self, squares: float) -> None:
        while not self._is_fine and self._squares < squares:
            # A grid twice as fine needs about five times the penalty.
            self._squares, self._log_penalty = 4 * self._squares, self._log_penalty + 0.75
            self._fit_grid()

    def _fit_grid(self) -> None:
        """Fit the present grid to some of the points, and to all if it then seems fine enough."""
        total, orders = len(self._heights), (2, 3) if self._squares == self._finest / 4 else ()
        for count in sorted({min(total, max(int(_POINTS_A_SQUARE * self._squares), 400)), total}):
            self._smooth(count, orders)
            is_close = np.mean(np.abs(self._errors()) > self._tolerance) <= 0.02
            self._is_fine = bool(is_close) or not self._has_correlated_residuals()
            if not self._is_fine:
                break

    def _smooth(self, count: int, orders: tuple[int, ...] = ()) -> None:
        """Fit the first `count` points, without any strays that the fit brings to light.

        Of the penalties of these `orders`, it takes the best by cross-validation.
        """
        sides = self._grid.sides
        intervals = np.rint(sides * np.sqrt(self._squares / sides.prod())).clip(1, 128).astype(int)
        places, shape = self._in_knots(self._places[:count], intervals), tuple(intervals + 3)
        for _ in range(3):
            precisions = np.where(self._is_stray, 0, self._precisions)[:count]
            smoother = splines.Smoother(places, self._heights[:count], precisions, shape)
            fits = {
                order: smoother.best(order, self._log_penalty) for order in orders or [self._order]
            }
            self._order = min(fits, key=lambda order: fits[order].score)
            self._smoothed, orders = fits[self._order], ()
            self._log_penalty = self._smoothed.log_penalty
            if not self._find_strays():
                break
        if not self._is_terrain:
            self._reweigh()

    def _in_knots(self, places: np.ndarray, intervals: np.ndarray) -> np.ndarray:
        return ((places - self._grid.low) * (intervals / self._grid.sides)).T

    def _spline(self, places: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The fitted heights, and the secants of the slopes."""
        shape = np.array(self._smoothed.weights.shape)
        knots = self._in_knots(places, shape - 3)
        heights, slopes = splines.evaluate(self._smoothed.weights, 0, shape[:, None], knots)
        slopes *= ((shape - 3) / self._grid.sides)[:, None]
        return heights, np.sqrt(1 + np.square(slopes).sum(axis=0))

    @property
    def _inflation(self) -> float:
        """How much larger a new point's error is than a fitted point's residual."""
        return 1 / max(1 - self._smoothed.freedom / len(self._smoothed.residuals), 0.1)

    def _errors(self) -> np.ndarray:
        """About what the own points' residuals would be, had each been left out."""
        is_judged = (self._is_own & ~self._is_stray)[: len(self._smoothed.residuals)]
        return self._smoothed.residuals[is_judged if is_judged.any() else ...] * self._inflation

    def _find_strays(self) -> bool:
        """Mark the points that stand far out from their neighbours, and say if any are new."""
        residuals = self._smoothed.residuals
        is_stray, places = self._is_stray[: len(residuals)], self._places[: len(residuals)]
        usual = 1.48 * np.median(np.abs(residuals)) * self._inflation + 1e-6 * self._spacing
        # In a gap the spline passes through a stray, which then shows only by the slope there.
        is_suspect = (np.abs(residuals) > _STRAY * usual) | self._has_unusual_slope(places)
        suspects = np.flatnonzero(is_suspect & ~is_stray)
        if not len(suspects) or len(residuals) < 12:
            return False
        near = KDTree(places, balanced_tree=False).query(places[suspects], 11)[1][:, 1:]
        departures = [(residuals[suspects], residuals[near])]
        if self._is_terrain:
            offsets = np.insert(places[near] - places[suspects, None], 0, self._spacing, axis=2)
            rises = self._heights[near] - self._heights[suspects, None]
            planes = np.linalg.pinv(offsets) @ rises[..., None]
            scatters = rises - (offsets @ planes)[..., 0]
            departures.append((-self._spacing * planes[:, 0, 0], scatters))
        for own, others in departures:
            middle = np.median(others, axis=1)
            scatter = np.maximum(np.sort(np.abs(others - middle[:, None]), axis=1)[:, 7], usual)
            is_stray[suspects] |= np.abs(own - middle) > _STRAY * scatter
        return bool(is_stray[suspects].any())

    def _has_unusual_slope(self, places: np.ndarray) -> np.ndarray | bool:
        """Whether terrain's slope at each place is far from its usual one."""
        if not self._is_terrain:
            return False
        intervals = np.subtract(self._smoothed.weights.shape, 3)
        slopes = np.array(np.gradient(self._smoothed.weights, *(self._grid.sides / intervals)))
        is_steep = np.hypot(*(slopes - slopes.mean(axis=(1, 2), keepdims=True))) > _UNUSUAL_SLOPE
        return is_steep[tuple(np.rint(self._in_knots(places, intervals)).astype(int) + 1)]

    def _reweigh(self) -> None:
        """Reweight so that the loss is a distance, and overlap points that fit badly drop out."""
        heights, self._secants = self._spline(self._places)
        gaps = np.abs(self._heights - heights) / self._secants
        gaps /= 2 * np.median(gaps[self._is_own]) * self._inflation + 1e-9 * self._spacing
        self._precisions = 1 / np.sqrt(1 + gaps**2) / self._secants**2
        self._precisions /= np.where(self._is_own, 1, 1 + gaps**2 / 9)

    def _has_correlated_residuals(self) -> bool:
        """Whether neighbours' residuals agree more than noise would."""
        found, count = self._smoothed, len(self._smoothed.residuals)
        is_used = ~self._is_stray[:count]
        residuals = (found.residuals * np.sqrt(self._precisions[:count]))[is_used]
        cell = self._spacing * np.sqrt(2 * len(self._heights) / count)
        i, j = ((self._places[:count][is_used] - self._grid.low) / cell).astype(np.int64).T
        cells = (i * (j.max() + 1) + j) % 2**22
        sizes, sums, squares = (np.bincount(cells, v) for v in (None, residuals, residuals**2))
        agreement = (sums**2 - squares).sum() / max(((sizes - 1) * squares).sum(), 1e-300)
        # The fit itself turns neighbours' residuals against each other.
        expected = -found.freedom / max(count - found.freedom, 1)
        return bool(agreement - expected > _CORRELATION + 1 / np.sqrt(count))

    def _is_folded(self) -> bool:
        """Whether the points are no graph over the plane: steep, or in several sheets."""
        if self._is_terrain or self._is_own.sum() < _FEWEST_UNFOLDED:
            return False
        middle, high, top = np.quantile(np.abs(self._errors()), [0.5, 0.9, 0.99])
        is_thin = middle < 0.02 * self._grid.sides.max()
        is_noise = is_thin and 1.8 * middle < high and top < 6 * middle
        is_steep = np.quantile(self._secants[self._is_own], 0.99) > 2
        return bool(is_steep or (top > self._spacing / 2 and not is_noise))

    def chart(self, count: int, digest: int) -> SplineChart:
        """The finished chart, rounded as it is saved."""
        self._refine(self._finest)
        if len(self._smoothed.residuals) < len(self._heights) or not self._is_terrain:
            self._smooth(len(self._heights), () if self._is_terrain else (1, 2, 3))
        errors, weights = self._errors(), self._smoothed.weights
        # Rounding to the median error adds under 1% to it. A weight that serves many points is
        # kept more finely, since over a volume their noise averages out and its rounding does not.
        step = np.median(np.abs(errors)) * min(2 * np.sqrt(weights.size / len(self._heights)), 1)
        step = max(step, np.abs(weights).max() / 2**24, 1e-30)
        noise = max(np.sqrt(np.mean(errors**2)), 1e-7 * self._spacing)
        step, noise = np.array([step, noise], np.float32).tolist()
        domain, grades, counts = self._grids(noise)
        depths = np.full(domain.shape, DEEP, np.int8)
        return SplineChart(
            centre=self._centre + (self._grid.low + self._grid.sides / 2) @ self._axes[:2],
            axes=self._axes,
            half=self._grid.sides / 2,
            weights=np.rint(weights / step).astype(np.int32),
            step=step,
            domain=domain,
            grades=grades,
            counts=np.minimum(counts, 255).astype(np.uint8),
            depths=depths_of(self._grid, *self._outline) if self._is_terrain else depths,
            noise=noise,
            leverage=float(np.float32(1 - 1 / self._inflation)),
            spacing=self._spacing,
            fade=_FADE * self._spacing,
            count=count,
            digest=digest,
        )

    def _grids(self, noise: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The domain, the grades and the counts."""
        grid, sizes = self._grid, self._smoothed.residuals * self._inflation / noise
        if self._is_terrain:
            places, sizes = self._places[~self._is_stray], sizes[~self._is_stray]
            counts, heights = grid.sums(places), self._spline(grid.middles())[0]
            gap_error = gap_errors(heights.reshape(grid.shape), counts) / noise
            grades = grades_of(grid, self._domain, places, sizes, self._spacing, gap_error, True)
            return self._domain, grades, counts
        # Past a silhouette the spline leaves the points, though seen from above it is beside them.
        points, middles = KDTree(np.column_stack([self._places, self._heights])), grid.middles()
        gaps, near = points.query(np.column_stack([middles, self._spline(middles)[0]]))
        spacings = 0.72 * points.query(points.data[near], [min(7, points.n)])[0][:, 0]
        away = (gaps / np.maximum(spacings, 1e-12)).reshape(grid.shape)
        domain = self._domain & (away <= max(1.5, away[self._domain].min()))
        # Another sheet that merely passes over this one says nothing of its errors.
        is_used = self._is_own | (np.abs(self._smoothed.residuals) < 3 * self._spacing)
        gap_error = self._spacing / noise * np.maximum(away - 0.7, 0) ** 2 / 2
        places, sizes = self._places[is_used], (sizes / self._secants)[is_used]
        grades = grades_of(grid, domain, places, sizes, self._spacing, gap_error, False)
        return domain, grades, 0 * domain
