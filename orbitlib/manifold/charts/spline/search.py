"""The nearest point of a blended surface, within the area that was scanned."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np
from scipy.spatial import KDTree

from orbitlib.manifold.charts.spline.blend import Blend
from orbitlib.manifold.charts.spline.boxes import Boxes

_ROUNDS = 16


class Feet(NamedTuple):
    """Nearest `places` on the surface, with its unit `normals` and `charts` there."""

    places: np.ndarray
    normals: np.ndarray
    charts: np.ndarray
    covered: np.ndarray


class Search:
    def __init__(self, blend: Blend) -> None:
        self._blend = blend
        self.anchors = lru_cache(512)(self._anchors)

    def feet(self, points: np.ndarray) -> tuple[Feet, np.ndarray]:
        """With each point's height above terrain, which the search's first step finds."""
        places, found = self._blend.settle(points)
        heights = np.where(found.charts < 0, np.nan, found.values)
        feet = self._descend(points, places, found.gradients, found.charts)
        gaps = np.where(feet.charts < 0, np.inf, _lengths(points - feet.places))
        # A point that is not close may be nearer still to another part of the surface.
        rows = np.flatnonzero((gaps > self._blend.cells[feet.charts] / 2) | ~feet.covered)
        if len(rows):
            places, charts = self._nearest_anchors(points[rows], gaps[rows])
            rows, places, charts = rows[charts >= 0], places[charts >= 0], charts[charts >= 0]
            other = self._descend(points[rows], places, self._blend(places).gradients, charts)
            is_nearer = _lengths(points[rows] - other.places) < gaps[rows]
            for whole, part in zip(feet, other, strict=True):
                whole[rows[is_nearer]] = part[is_nearer]
        return feet, heights

    def _descend(
        self, points: np.ndarray, places: np.ndarray, gradients: np.ndarray, charts: np.ndarray
    ) -> Feet:
        """Slide the places along the surface towards their points, and stop at the scan's edge."""
        blend, normals = self._blend, _unit(gradients)
        is_blocked, trust = charts < 0, np.ones(len(points))
        active = np.flatnonzero(~is_blocked)
        for _ in range(_ROUNDS):
            offsets, cells = points[active] - places[active], blend.cells[charts[active]]
            moves = (
                offsets - np.einsum("nk,nk->n", offsets, normals[active])[:, None] * normals[active]
            )
            gaps, lengths = _lengths(offsets), _lengths(moves)
            # A step is worth taking while it would shorten the distance by a thousandth.
            is_there = lengths <= 0.045 * gaps + 1e-6 * cells
            is_blocked[active[is_there]] = False
            goes_on = ~is_there & (trust[active] > 0.01)
            if not len(active := active[goes_on]):
                break
            shares = trust[active] * np.minimum(1, cells[goes_on] / lengths[goes_on])
            trials, found = blend.settle(places[active] + shares[:, None] * moves[goes_on])
            is_blocked[active] = found.charts < 0
            is_better = ~is_blocked[active] & (_lengths(points[active] - trials) < gaps[goes_on])
            moved = active[is_better]
            places[moved], charts[moved] = trials[is_better], found.charts[is_better]
            normals[moved] = _unit(found.gradients[is_better])
            trust[active[~is_better]] /= 3
        return Feet(places, normals, charts, ~is_blocked)

    def highest(self, places: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Over each place (n, 2), the highest layer's z, chart (or −1) and expected error."""
        blend, count = self._blend, len(places)
        z, charts, errors = np.full(count, -np.inf), np.full(count, -1), np.zeros(count)
        for number, rows in _by_chart(*self._footprints.holding(places)):
            anchors = self.anchors(number).data
            gaps, which = KDTree(anchors[:, :2]).query(
                places[rows], 1, 0, 2, 2 * blend.cells[number]
            )
            rows, which = rows[np.isfinite(gaps)], which[np.isfinite(gaps)]
            starts = np.column_stack([places[rows], anchors[which, 2]])
            met, found = blend.settle(starts, np.tile([0.0, 0.0, 1.0], (len(rows), 1)))
            is_higher = (found.charts >= 0) & (met[:, 2] > z[rows])
            for whole, part in ((z, met[:, 2]), (charts, found.charts), (errors, found.errors)):
                whole[rows[is_higher]] = part[is_higher]
        return z, charts, errors

    @cached_property
    def _footprints(self) -> Boxes:
        return Boxes(*(corners[:, :2] for corners in self._blend.bounds))

    def _anchors(self, number: int) -> KDTree:
        """The surface over each cell of a chart's domain."""
        blend, times = self._blend, self._blend.middles(number)
        charts = np.full(len(times), number)
        own = blend.on_charts(times, charts)
        places, found = blend.settle(own, blend.axes[charts, 2])
        return KDTree(places[found.charts >= 0] if (found.charts >= 0).any() else own)

    @cached_property
    def _spheres(self) -> list[tuple[np.ndarray, KDTree, float]]:
        """The charts in groups of like size, each with its boxes' middles and largest radius."""
        low, high = self._blend.bounds
        radii = _lengths(high - low) / 2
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
                places[own], charts[own], least[own] = (
                    self.anchors(number).data[which],
                    number,
                    found,
                )

        lost, (low, high) = np.flatnonzero(np.isinf(gaps)), self._blend.bounds
        for own, tree, _ in self._spheres:
            ask(lost, own[tree.query(points[lost])[1]])
        for own, tree, radius in self._spheres:
            near = tree.query_ball_point(points, least + radius, return_sorted=False)
            rows = np.repeat(np.arange(len(points)), list(map(len, near)))
            asked = own[np.fromiter(itertools.chain.from_iterable(near), int)]
            beside = np.maximum(low[asked] - points[rows], points[rows] - high[asked]).clip(min=0)
            may_be = _lengths(beside) < least[rows]
            ask(rows[may_be], asked[may_be])
        return places, charts


def _by_chart(rows: np.ndarray, charts: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    order = np.argsort(charts, kind="stable")
    numbers, starts = np.unique(charts[order], return_index=True)
    return zip(numbers.tolist(), np.split(rows[order], starts[1:]), strict=False)


def _lengths(vectors: np.ndarray) -> np.ndarray:
    return np.sqrt(np.einsum("nk,nk->n", vectors, vectors))


def _unit(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.maximum(_lengths(vectors), 1e-300)[:, None]
