"""All of an atlas's charts at once: the points at given times, and the times of given points."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property

import numpy as np
import torch
from scipy.ndimage import distance_transform_edt
from torch import Tensor

from orbitlib.manifold.charts.atlas import grid_times
from orbitlib.manifold.charts.softplus.chart import (
    Chart,
    hidden_units,
    monomials,
    quadratic_pairs,
    unit_inputs,
)
from orbitlib.manifold.frame import FEW_AXES, lengths_of
from orbitlib.manifold.neighbours import Neighbours
from orbitlib.manifold.stream import in_batches

_BATCH_VALUES = {"cpu": 2**19, "cuda": 2**26}
_ANCHORS = 64
_NEAREST_ANCHORS = 8
_ROUNDS = 8


class ChartStack:
    """The charts as tensors in working coordinates; float32, about each chart's own centre."""

    def __init__(self, charts: Sequence[Chart], device: torch.device) -> None:
        self.charts, self.dim, self._device = charts, len(charts[0].half), device
        self._centres = np.array([chart.centre for chart in charts])
        self._axes = np.array([chart.axes for chart in charts])
        units = hidden_units(self.dim)[: max(len(chart.weights) for chart in charts)]
        weights = np.zeros((len(charts), charts[0].weights.shape[1], len(units)), np.float32)
        for own, chart in zip(weights, charts, strict=True):
            own[:, : len(chart.weights)] = chart.step * chart.weights.T
        self._units, self._weights = self._tensor(units), self._tensor(weights)
        self._halves = np.array([chart.half for chart in charts])
        self._half = self._tensor(self._halves)
        self._polynomial = self._tensor(np.array([chart.polynomial.T for chart in charts]))
        self._grids = np.array([chart.domain.shape for chart in charts])
        self._first_cell = np.cumsum([0, *self._grids.prod(axis=1)])
        self._batch = max(1, _BATCH_VALUES[device.type] // self._weights[0].numel())

    def _tensor(self, values: np.ndarray) -> Tensor:
        return torch.as_tensor(values, dtype=torch.float32, device=self._device)

    def _local(self, times: Tensor, charts: Tensor) -> tuple[Tensor, Tensor]:
        """Points (n, m + r) in their charts' axes, and the heights' slopes (n, r, m)."""
        arguments = unit_inputs(times, self._units)
        weights = self._weights.index_select(0, charts)
        polynomial, dim = self._polynomial[charts], self.dim
        # softplus(z) = z − ln σ(z), and the slopes need σ anyway.
        rates = arguments.clamp_(min=-20).sigmoid()
        heights = (weights * arguments.sub_(rates.log())[:, None]).sum(2)
        heights += (polynomial * monomials(times)[:, None]).sum(2)
        slopes = weights.mul_(rates[:, None]) @ self._units[:, :dim]
        slopes += polynomial[:, :, 1 : 1 + dim]
        for one, other in (pairs := quadratic_pairs(dim).to(self._device), pairs.flip(0)):
            picks = torch.eye(dim, device=self._device)[one]
            slopes += (polynomial[:, :, 1 + dim :] * times[:, None, other]) @ picks
        return torch.cat([times * self._half[charts], heights], 1), slopes

    def decode(self, times: np.ndarray, charts: np.ndarray) -> np.ndarray:
        """Points (n, k), at times first moved into their domains."""
        return self._centres[charts] + self._turned(self._decode(times, charts)[0], charts)

    def tangents(self, times: np.ndarray, charts: np.ndarray) -> np.ndarray:
        """The tangents (n, m, k) there."""
        return self._turned(self._decode(times, charts)[1], charts)

    def _decode(self, times: np.ndarray, charts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Points and tangents in their charts' axes."""

        def batch(times: np.ndarray, charts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            index = torch.as_tensor(charts, device=self._device)
            local, slopes = self._local(self._tensor(self.confined(times, charts)), index)
            along = torch.cat([self._half[index].diag_embed(), slopes.mT], 2)
            return local.double().cpu().numpy(), along.double().cpu().numpy()

        return in_batches(batch, self._batch, times, charts)

    def _turned(self, vectors: np.ndarray, charts: np.ndarray, inwards: bool = False) -> np.ndarray:
        """Vectors (n, ...) from their charts' axes to the working ones, or else `inwards`."""
        axes = self._axes.mT if inwards else self._axes
        turned = np.empty((*vectors.shape[:-1], axes.shape[2]))
        order = np.argsort(charts, kind="stable")
        numbers, starts = np.unique(charts[order], return_index=True)
        for chart, rows in zip(numbers, np.split(order, starts)[1:], strict=True):
            turned[rows] = vectors[rows] @ axes[chart]
        return turned

    @cached_property
    def _nearest_cells(self) -> np.ndarray:
        """For each cell of each chart's grid, the nearest that is in the domain."""

        def nearest(chart: Chart) -> np.ndarray:
            sizes = chart.half[: chart.domain.ndim] / chart.domain.shape
            found = distance_transform_edt(~chart.domain, sizes / sizes.max(), False, True)
            return found.reshape(chart.domain.ndim, -1).T.astype(np.int16)

        return np.concatenate([nearest(chart) for chart in self.charts])

    def confined(self, times: np.ndarray, charts: np.ndarray) -> np.ndarray:
        """The same times, or for those outside their chart's domain, the nearest within it."""
        times, grids = np.clip(times, -1, 1), self._grids[charts]
        axes = grids.shape[1]
        cells = np.minimum((times[:, :axes] + 1) / 2 * grids, grids - 1).astype(np.int64)
        flat = np.zeros(len(times), np.int64)
        for axis in range(axes):
            flat = flat * grids[:, axis] + cells[:, axis]
        nearest = self._nearest_cells[self._first_cell[charts] + flat]
        low, high = (nearest + 0.01) / grids * 2 - 1, (nearest + 0.99) / grids * 2 - 1
        outside = (nearest != cells).any(axis=1)
        times[outside, :axes] = np.clip(times[:, :axes], low, high)[outside]
        return times

    @cached_property
    def anchors(self) -> tuple[np.ndarray, np.ndarray]:
        """The times and charts of a few places spread over every domain."""
        found, most = [], _ANCHORS if self._centres.shape[1] <= FEW_AXES else _ANCHORS // 4
        for chart in self.charts:
            cells = np.argwhere(chart.domain)
            stride = max(1, round((len(cells) / most) ** (1 / chart.domain.ndim)))
            found.append(grid_times(chart, cells[np.unique(cells // stride, True, axis=0)[1]]))
        return np.concatenate(found), np.repeat(np.arange(len(found)), list(map(len, found)))

    @cached_property
    def _anchor_trees(self) -> tuple[list[tuple[np.ndarray, Neighbours]], np.ndarray]:
        """Anchors' numbers with their search trees, and about how far each chart reaches from one.

        Charts of like size share a tree, or the many anchors of small ones would hide a large one.
        """
        counts, places = np.bincount(self.anchors[1]), self.decode(*self.anchors)
        reaches = 2 * np.linalg.norm(self._halves, axis=1) / counts ** (1 / self.dim)
        scales = np.rint(np.log2(reaches / np.median(reaches)) / 1.5)[self.anchors[1]]
        groups = (np.flatnonzero(scales == scale) for scale in np.unique(scales))
        return [(own, Neighbours(places[own])) for own in groups], reaches

    def encode(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each point's times and chart: the best that Gauss–Newton finds on the nearest few."""
        (trees, reaches), (anchor_times, anchor_charts) = self._anchor_trees, self.anchors
        found_gaps, found_anchors = [], []
        for numbers, tree in trees:
            gaps, nearest = tree.query(points, _NEAREST_ANCHORS)
            found_gaps.append(gaps)
            found_anchors.append(numbers[nearest])
        order = np.argsort(np.hstack(found_gaps), axis=1, kind="stable")
        gaps, nearest = (
            np.take_along_axis(np.hstack(each), order, 1) for each in (found_gaps, found_anchors)
        )
        candidates = anchor_charts[nearest]
        times, charts = anchor_times[nearest[:, 0]], candidates[:, 0].copy()
        least = gaps[:, 0] * 1.001
        for rank in range(candidates.shape[1]):
            own = candidates[:, rank]
            is_new = (candidates[:, :rank] != own[:, None]).all(axis=1)
            rows = np.flatnonzero(is_new & (gaps[:, rank] - reaches[own] < least))
            offsets = points[rows] - self._centres[own[rows]]
            seen = self._turned(offsets, own[rows], inwards=True)
            aside = self._distance_from_span(offsets, seen)
            if rank:
                past = (np.abs(seen[:, : self.dim]) - self._halves[own[rows]]).clip(min=0)
                could_win = np.hypot(aside, lengths_of(past)) < least[rows]
                rows, seen, aside = rows[could_win], seen[could_win], aside[could_win]
            if len(rows):
                found, within = in_batches(self._project, self._batch, seen, own[rows])
                better = (distances := np.hypot(within, aside)) < least[rows]
                rows = rows[better]
                times[rows], charts[rows], least[rows] = found[better], own[rows], distances[better]
        return times, charts

    @staticmethod
    def _distance_from_span(offsets: np.ndarray, seen: np.ndarray) -> np.ndarray:
        """The length of each offset's part that lies off all its chart's axes."""
        if seen.shape == offsets.shape:
            return np.zeros(len(seen))
        return np.sqrt((lengths_of(offsets) ** 2 - lengths_of(seen) ** 2).clip(min=0))

    def _project(self, seen: np.ndarray, charts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For points in their charts' axes, the nearest times within the domains, and the
        distances left."""
        index = torch.as_tensor(charts, device=self._device)
        targets, half = self._tensor(seen.clip(-1e15, 1e15)), self._half[index]
        times = (targets[:, : self.dim] / half).clamp(-1, 1)
        local, slopes = self._local(times, index)
        gaps, trust = targets - local, torch.ones_like(half[:, :1])
        active = torch.arange(len(seen), device=self._device)
        for _ in range(_ROUNDS):
            tangents = torch.cat([half[active].diag_embed(), slopes[active]], 1)
            gradient = (tangents * gaps[active, :, None]).sum(1)
            move = torch.linalg.solve_ex(tangents.mT @ tangents, gradient)[0]
            move = move.nan_to_num(0.0, 0.0, 0.0)
            trial = (times[active] + trust[active] * move).clamp(-1, 1)
            # A step is worth taking while it would shorten the distance by a thousandth.
            promise = ((trial - times[active]) * gradient).sum(1)
            rounding = 1e-13 * half[active].square().sum(1)
            goes_on = promise > 2e-3 * gaps[active].square().sum(1) + rounding
            if not len(active := active[goes_on]):
                break
            local, turned = self._local(trial := trial[goes_on], index[active])
            better = (left := targets[active] - local).norm(dim=1) < gaps[active].norm(dim=1)
            moved = active[better]
            times[moved], gaps[moved], slopes[moved] = trial[better], left[better], turned[better]
            trust[active[~better]] /= 3
        free = times.double().cpu().numpy()
        found = self.confined(free, charts)
        outside = torch.as_tensor(np.flatnonzero((found != free).any(axis=1)), device=self._device)
        confined = self._local(self._tensor(found)[outside], index[outside])[0]
        gaps[outside] = targets[outside] - confined
        return found, gaps.double().norm(dim=1).cpu().numpy()
