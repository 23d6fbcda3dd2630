"""The charts as one function of space, whose zeros are the surface.

Each chart gives a point's signed height above it. The function is their weighted mean, with weights
that fade to nothing past a chart's domain. On terrain it is z less the blended elevation.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.ndimage import distance_transform_edt

from orbitlib.manifold.charts.spline import splines
from orbitlib.manifold.charts.spline.boxes import Boxes
from orbitlib.manifold.charts.spline.chart import (
    BLEND,
    SplineChart,
    areas_per_point,
    gap_areas,
    ramp_of,
)
from orbitlib.manifold.stream import in_batches

EDGE = 1 - 0.5 / BLEND
"""A chart's ramp at the edge of its domain. It is 1 within, and 0 where its share ends."""
_BATCH = 4096
_ROUNDS = 8


class Heights(NamedTuple):
    """Points' `values` above single `charts`, with the `gradients` (3, n) of those."""

    charts: np.ndarray
    values: np.ndarray
    gradients: np.ndarray
    weights: np.ndarray
    ramps: np.ndarray
    errors: np.ndarray


class Blended(NamedTuple):
    """`values` are NaN where no chart has a share. `charts` is one whose domain holds the point, or
    else −1. `gradients` (n, 3) leave out the weights' own, and `errors` are the expected ones."""

    values: np.ndarray
    gradients: np.ndarray
    charts: np.ndarray
    errors: np.ndarray
    weights: np.ndarray


class Blend:
    """The function. Call it on points (n, 3) in working coordinates.

    `sides` turn each chart's heights towards the positive side. Off terrain, a chart has a share
    only within a band round its own sheet, which is at least `band` wide.
    """

    def __init__(
        self, charts: Sequence[SplineChart], sides: np.ndarray, is_terrain: bool, band: float = 0.0
    ) -> None:
        self.charts, self.sides, self.is_terrain = charts, sides, is_terrain

        def stacked(name: str) -> np.ndarray:
            return np.array([getattr(chart, name) for chart in charts])

        self.centres, self.axes, self.halves = map(stacked, ("centre", "axes", "half"))
        self._steps, self.noise, self.spacings = map(stacked, ("step", "noise", "spacing"))
        self.leverages = stacked("leverage")
        self._turns = self.axes.transpose(1, 2, 0).copy()
        self._knots = np.array([chart.weights.shape for chart in charts]).T
        self._grids = np.array([chart.grades.shape for chart in charts]).T
        self._first_weight = np.cumsum([0, *self._knots.prod(axis=0)])
        self._first_cell = np.cumsum([0, *self._grids.prod(axis=0)])
        self._weights = np.concatenate([chart.weights.ravel() for chart in charts])
        self.cells = 2 * self.halves[:, 0] / self._grids[0]
        self.domain_areas = np.array([chart.domain.sum() for chart in charts]) * self.cells**2
        self.knot_spacings = (2 * self.halves / (self._knots.T - 3)).min(axis=1)
        noise = np.minimum(self.noise, self.spacings)
        self._thicknesses = self.spacings + 2 * noise
        self._fades = stacked("fade") + 2 * noise
        self._bands = np.maximum(3 * self.spacings + 4 * noise, band)
        ends = [(chart.weights.min(), chart.weights.max()) for chart in charts]
        self._ranges = np.array(ends).T * self._steps
        usual = float(np.median(self.noise if is_terrain else self.noise + 0.1 * self.spacings))
        self._cell_values = np.concatenate(
            [_cell_values(chart, usual, is_terrain) for chart in charts], axis=1
        )

    @cached_property
    def bounds(self) -> tuple[np.ndarray, np.ndarray]:
        """The corners (n, 3) of a box round each chart."""
        low, high = self._ranges
        middles = self.centres + self.axes[:, 2] * (low + high)[:, None] / 2
        halves = np.column_stack([self.halves, (high - low) / 2])
        reaches = np.einsum("na,nak->nk", halves, np.abs(self.axes))
        return middles - reaches, middles + reaches

    @cached_property
    def _boxes(self) -> Boxes:
        low, high = self.bounds
        if self.is_terrain:
            return Boxes(low[:, :2], high[:, :2])
        return Boxes(low - self._bands[:, None], high + self._bands[:, None])

    def local(self, points: np.ndarray, charts: np.ndarray) -> np.ndarray:
        """The points in their charts' axes, as (3, n)."""
        offsets = points - self.centres.take(charts, axis=0)
        if self.is_terrain:
            return offsets.T
        return np.einsum("akn,kn->an", self._turns.take(charts, axis=2), offsets.T.copy())

    def above(self, points: np.ndarray, charts: np.ndarray) -> Heights:
        """Each point's height above its own chart alone."""
        local, halves = self.local(points, charts), self.halves.take(charts, axis=0).T
        shares = np.clip(local[:2] / halves, -1, 1) / 2 + 0.5
        knots, steps = self._knots.take(charts, axis=1), self._steps.take(charts)
        first = self._first_weight.take(charts)
        heights, slopes = splines.evaluate(self._weights, first, knots, shares * (knots - 3))
        values = local[2] - heights * steps
        gradients = np.vstack([slopes * (knots - 3) * (-0.5 * steps / halves), np.ones(len(steps))])
        ramps, weights, errors, _ = self._on_grid(shares, charts)
        errors *= self.noise.take(charts)
        if not self.is_terrain:
            cosines = 1 / np.linalg.norm(gradients, axis=0)
            reach = np.maximum(1 - np.square(values / self._bands[charts]), 0)
            scales = cosines * self.sides[charts]
            values *= scales
            gradients = np.einsum("an,akn->kn", gradients * scales, self._turns.take(charts, 2))
            weights *= np.square(cosines * reach) / (1 + (values / self._fades[charts]) ** 4)
            ramps = np.where(np.abs(values) < self._thicknesses[charts], ramps, 0)
        return Heights(charts, values, gradients, weights, ramps, errors)

    def _on_grid(self, shares: np.ndarray, charts: np.ndarray) -> np.ndarray:
        """The `_cell_values` (4, n), interpolated between the cells' middles."""
        grids = self._grids.take(charts, axis=1)
        places = np.clip(shares * grids - 0.5, 0, grids - 1.000001)
        cells = places.astype(np.intp)
        across, along = places - cells
        first = self._first_cell.take(charts) + cells[0] * grids[1] + cells[1]
        corners = np.array([first, first + 1, first + grids[1], first + grids[1] + 1])
        parts = np.array([1 - across, across])[:, None] * np.array([1 - along, along])
        values = self._cell_values.take(corners, axis=1).astype(float)
        return np.einsum("cn,fcn->fn", parts.reshape(4, -1), values)

    def is_scanned(self, points: np.ndarray, charts: np.ndarray) -> np.ndarray:
        """Whether points that these charts hold, or none if −1, lie within the scan's edge.

        A domain reaches a little further, so that a point just outside has a surface to be near.
        """
        own = charts.clip(min=0)
        shares = self.local(points, own)[:2] / self.halves[own].T
        return (charts >= 0) & (self._on_grid(shares / 2 + 0.5, own)[3] >= 0)

    def areas(self, points: np.ndarray, charts: np.ndarray) -> np.ndarray:
        """The area that the scan's point nearest to each has to itself, and that of the gap in
        which each lies (2, n). Off terrain, they are the usual one and 0."""
        if not self.is_terrain:
            return np.outer([1, 0], np.square(self.spacings[charts]))
        grids = self._grids[:, charts]
        shares = self.local(points, charts)[:2] / self.halves[charts].T
        cells = np.clip((shares + 1) / 2 * grids, 0, grids - 1).astype(np.intp)
        numbers = self._first_cell[charts] + cells[0] * grids[1] + cells[1]
        return self._cell_areas[:, numbers] * self.cells[charts] ** 2

    @cached_property
    def _cell_areas(self) -> np.ndarray:
        areas = []
        for chart, spacing in zip(self.charts, self.spacings / self.cells, strict=True):
            gaps = gap_areas(chart.counts, chart.domain & (chart.depths > 0), spacing)
            areas.append([areas_per_point(chart.counts, chart.domain).ravel(), gaps.ravel()])
        return np.concatenate(areas, axis=1, dtype="f4")

    def pairs(self, points: np.ndarray) -> tuple[np.ndarray, Heights]:
        """Rows of the points, and their heights above each chart that may have a share there."""
        rows, charts = self._boxes.holding(points[:, :2] if self.is_terrain else points)
        if not self.is_terrain:  # a turned chart fills little of its box
            local = self.local(points.take(rows, axis=0), charts)
            (low, high), bands = self._ranges.take(charts, axis=1), self._bands.take(charts)
            is_near = (np.abs(local[:2]) < self.halves.take(charts, axis=0).T).all(axis=0)
            is_near &= (low - bands < local[2]) & (local[2] < high + bands)
            rows, charts = rows[is_near], charts[is_near]
        return rows, self.above(points.take(rows, axis=0), charts)

    def __call__(self, points: np.ndarray) -> Blended:
        return Blended(*in_batches(self._blended, _BATCH, points))

    def _blended(self, points: np.ndarray) -> Blended:
        count, (rows, each) = len(points), self.pairs(points)
        total = np.bincount(rows, each.weights, count)
        shares = each.weights / np.maximum(total, 1e-300).take(rows)
        values, *gradients = (
            np.bincount(rows, shares * v, count) for v in (each.values, *each.gradients)
        )
        holds = np.flatnonzero((each.ramps >= EDGE) & (each.weights > 0))
        heaviest, charts, errors = np.zeros(count), np.full(count, -1), np.full(count, np.nan)
        np.maximum.at(heaviest, rows[holds], each.weights[holds])
        holds = holds[each.weights[holds] == heaviest[rows[holds]]]
        charts[rows[holds]], errors[rows[holds]] = each.charts[holds], each.errors[holds]
        values = np.where(total > 0, values, np.nan)
        return Blended(values, np.column_stack(gradients), charts, errors, total)

    def onto_surface(
        self, points: np.ndarray, directions: np.ndarray | None = None
    ) -> tuple[np.ndarray, Blended]:
        """The points moved onto the surface along `directions`, or else along its normals, and the
        blend there. Its `charts` are −1 for those that met no scanned surface."""
        points, found = points.copy(), self(points)
        if self.is_terrain:  # where the direction is always the vertical
            points[:, 2] -= np.nan_to_num(found.values)
            return points, found
        active, scale = np.arange(len(points)), np.median(self.spacings)
        for _ in range(_ROUNDS):
            active = active[np.abs(found.values[active]) > 1e-5 * scale]
            if not len(active):
                break
            gradients = found.gradients[active]
            along = gradients if directions is None else directions[active]
            rates = (gradients * along).sum(axis=1)
            rates = np.copysign(np.maximum(np.abs(rates), 0.1), rates)
            points[active] -= (found.values[active] / rates)[:, None] * along
            for whole, part in zip(found, self(points[active]), strict=True):
                whole[active] = part
        found.charts[np.abs(found.values) > 1e-2 * scale] = -1
        return points, found

    def on_charts(self, times: np.ndarray, charts: np.ndarray) -> np.ndarray:
        """The points at these times on each chart's own spline, before it is blended."""
        knots = self._knots[:, charts]
        places = (times.T + 1) / 2 * (knots - 3)
        heights = splines.evaluate(self._weights, self._first_weight[charts], knots, places)[0]
        local = np.column_stack([times * self.halves[charts], heights * self._steps[charts]])
        return self.centres[charts] + np.einsum("na,nak->nk", local, self.axes[charts])

    def confined(self, times: np.ndarray, charts: np.ndarray) -> np.ndarray:
        """The same times, or for those outside their chart's domain, its nearest cell's middle."""
        times = np.clip(times, -1, 1)
        is_outside = self._on_grid(times.T / 2 + 0.5, charts)[0] < EDGE - 1e-5
        for number in np.unique(charts[is_outside]):
            rows, domain = is_outside & (charts == number), self.charts[number].domain
            nearest = distance_transform_edt(~domain, None, False, True)
            cells = np.minimum((times[rows] + 1) / 2 * domain.shape, np.subtract(domain.shape, 1))
            times[rows] = (nearest[:, *cells.astype(int).T].T + 0.5) / domain.shape * 2 - 1
        return times


def _cell_values(chart: SplineChart, usual_noise: float, is_terrain: bool) -> np.ndarray:
    """For each cell of a chart's grid: its ramp, weight, error over the chart's noise, and depth.

    The weight is the precision, so a chart gives way to one that knows the place better.
    """
    ramps, ratios = ramp_of(chart.domain).ravel(), 2 ** (chart.grades.ravel() / 2)
    # Off terrain, the splines of a clean scan are not as sure beside a crease as their noise says.
    floor = 0 if is_terrain else 0.1 * chart.spacing
    precisions = (usual_noise / np.hypot(ratios * chart.noise, floor)) ** 2
    weights = ramps**2 * (3 - 2 * ramps) * precisions
    return np.array([ramps, weights, ratios, chart.depths.ravel()], np.float32)
