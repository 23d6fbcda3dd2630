"""The nearest point of a blended surface, within the area that was scanned."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np
from scipy.spatial import KDTree

from orbitlib.manifold.charts.atlas import grid_times
from orbitlib.manifold.charts.spline.blend import Blend
from orbitlib.manifold.charts.spline.boxes import Boxes
from orbitlib.manifold.fitted import UP
from orbitlib.manifold.frame import lengths_of, unit_vectors

_ROUNDS = 16


class Feet(NamedTuple):
    """Nearest `places` on the surface, with its unit `normals` and `charts` there."""

    places: np.ndarray
    normals: np.ndarray
    charts: np.ndarray
    covered: np.ndarray


class Search:
    """Descends from the blend's zeros and from anchors, the surface over each domain cell."""

    def __init__(self, blend: Blend) -> None:
        self._blend = blend
        self.anchors = lru_cache(512)(self._anchors)

    def feet(self, points: np.ndarray) -> tuple[Feet, np.ndarray]:
        """Each point's foot on the surface, and its height above it if that is terrain."""
        places, found = self._blend.onto_surface(points)
        heights = np.where(self._blend.is_scanned(points, found.charts), found.values, np.nan)
        feet = self._descend(points, places, found.gradients, found.charts)
        gaps = np.where(feet.charts < 0, np.inf, lengths_of(points - feet.places))
        # A point that is not close may be nearer still to another part of the surface.
        rows = np.flatnonzero((gaps > self._blend.cells[feet.charts] / 2) | ~feet.covered)
        if len(rows):
            places, charts = self._nearest_anchors(points[rows], gaps[rows])
            rows, places, charts = rows[charts >= 0], places[charts >= 0], charts[charts >= 0]
            other = self._descend(points[rows], places, self._blend(places).gradients, charts)
            is_nearer = lengths_of(points[rows] - other.places) < gaps[rows]
            for whole, part in zip(feet, other, strict=True):
                whole[rows[is_nearer]] = part[is_nearer]
        feet.covered[~self._blend.is_scanned(feet.places, feet.charts)] = False
        return feet, heights

    def _descend(
        self, points: np.ndarray, places: np.ndarray, gradients: np.ndarray, charts: np.ndarray
    ) -> Feet:
        """Slide the places along the surface towards their points, and stop at the scan's edge."""
        blend, normals = self._blend, unit_vectors(gradients)
        is_blocked, trust = charts < 0, np.ones(len(points))
        active = np.flatnonzero(~is_blocked)
        for _ in range(_ROUNDS):
            offsets, cells = points[active] - places[active], blend.cells[charts[active]]
            rises = np.einsum("nk,nk->n", offsets, normals[active])
            moves = offsets - rises[:, None] * normals[active]
            gaps, lengths = lengths_of(offsets), lengths_of(moves)
            # A step is worth taking while it would shorten the distance by a thousandth.
            is_there = lengths <= 0.045 * gaps + 1e-6 * cells
            is_blocked[active[is_there]] = False
            goes_on = ~is_there & (trust[active] > 0.01)
            if not len(active := active[goes_on]):
                break
            shares = trust[active] * np.minimum(1, cells[goes_on] / lengths[goes_on])
            trials, found = blend.onto_surface(places[active] + shares[:, None] * moves[goes_on])
            is_blocked[active] = found.charts < 0
            is_better = ~is_blocked[active] & (lengths_of(points[active] - trials) < gaps[goes_on])
            moved = active[is_better]
            places[moved], charts[moved] = trials[is_better], found.charts[is_better]
            normals[moved] = unit_vectors(found.gradients[is_better])
            trust[active[~is_better]] /= 3
        return Feet(places, normals, charts, ~is_blocked)

    def highest(self, places: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Over each place (n, 2), the highest layer's z, chart (or −1) and expected error."""
        blend, count = self._blend, len(places)
        z, charts, errors = np.full(count, -np.inf), np.full(count, -1), np.zeros(count)
        for number, rows in _by_chart(*self._footprints.holding(places)):
            anchors = self.anchors(number).data
            plan, reach = KDTree(anchors[:, :2]), 2 * blend.cells[number]
            gaps, which = plan.query(places[rows], distance_upper_bound=reach)
            rows, which = rows[np.isfinite(gaps)], which[np.isfinite(gaps)]
            starts = np.column_stack([places[rows], anchors[which, 2]])
            met, found = blend.onto_surface(starts, np.tile(UP, (len(rows), 1)))
            is_higher = (found.charts >= 0) & (met[:, 2] > z[rows])
            for whole, part in ((z, met[:, 2]), (charts, found.charts), (errors, found.errors)):
                whole[rows[is_higher]] = part[is_higher]
        return z, charts, errors

    @cached_property
    def _footprints(self) -> Boxes:
        return Boxes(*(corners[:, :2] for corners in self._blend.bounds))

    def _anchors(self, number: int) -> KDTree:
        """The surface over each cell of a chart's domain."""
        blend, times = self._blend, grid_times(self._blend.charts[number])
        charts = np.full(len(times), number)
        own = blend.on_charts(times, charts)
        places, found = blend.onto_surface(own, blend.axes[charts, 2])
        return KDTree(places[found.charts >= 0] if (found.charts >= 0).any() else own)

    @cached_property
    def _spheres(self) -> list[tuple[np.ndarray, KDTree, float]]:
        """The charts in groups of like size, each with its boxes' middles and largest radius."""
        low, high = self._blend.bounds
        radii = lengths_of(high - low) / 2
        scales = np.rint(np.log2(radii / np.median(radii)) / 2)
        groups = (np.flatnonzero(scales == scale) for scale in np.unique(scales))
        return [(own, KDTree((low + high)[own] / 2), radii[own].max()) for own in groups]

    def _nearest_anchors(
        self, points: np.ndarray, gaps: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Each point's nearest anchor and its chart, which is −1 if none is about within `gaps`."""
        places, charts = points.copy(), np.full(len(points), -1)
        least = gaps + self._blend.cells.max()

        def ask(rows: np.ndarray, asked: np.ndarray) -> None:
            for number, own in _by_chart(rows, asked):
                found, which = self.anchors(number).query(points[own])
                is_nearer = found < least[own]
                own, found, which = own[is_nearer], found[is_nearer], which[is_nearer]
                places[own] = self.anchors(number).data[which]
                charts[own], least[own] = number, found

        lost, (low, high) = np.flatnonzero(np.isinf(gaps)), self._blend.bounds
        for own, tree, _ in self._spheres:
            ask(lost, own[tree.query(points[lost])[1]])
        for own, tree, radius in self._spheres:
            near = tree.query_ball_point(points, least + radius, return_sorted=False)
            rows = np.repeat(np.arange(len(points)), list(map(len, near)))
            asked = own[np.fromiter(itertools.chain.from_iterable(near), int)]
            beside = np.maximum(low[asked] - points[rows], points[rows] - high[asked]).clip(min=0)
            may_be = lengths_of(beside) < least[rows]
            ask(rows[may_be], asked[may_be])
        return places, charts


def _by_chart(rows: np.ndarray, charts: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    order = np.argsort(charts, kind="stable")
    numbers, starts = np.unique(charts[order], return_index=True)
    return zip(numbers.tolist(), np.split(rows[order], starts[1:]), strict=False)
