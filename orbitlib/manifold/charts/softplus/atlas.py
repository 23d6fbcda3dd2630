"""A fitted atlas of softplus charts, in the input's units."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch

from orbitlib.manifold.charts.cells import Tree
from orbitlib.manifold.charts.softplus.chart import Chart
from orbitlib.manifold.charts.softplus.stack import ChartStack, grid_times
from orbitlib.manifold.frame import Frame, distances
from orbitlib.manifold.orbit.model.decoder import Decoder

_BATCH_VALUES = 2**20
_CHARTS_TOGETHER = 256


@dataclass(frozen=True, eq=False)
class Atlas:
    """`leaves` has the chart of each leaf of the `tree`, or None for a leaf without points."""

    frame: Frame
    tree: Tree
    leaves: Sequence[Chart | None]
    device: torch.device

    @cached_property
    def charts(self) -> list[Chart]:
        return [chart for chart in self.leaves if chart]

    @cached_property
    def stack(self) -> ChartStack:
        return ChartStack(self.charts, self.device)

    def _batches(self, count: int) -> list[slice]:
        size = max(1, _BATCH_VALUES // len(self.frame.centre))
        return [slice(start, start + size) for start in range(0, max(count, 1), size)]

    def encode(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each point's times and chart."""
        batches = (self.frame.lower(points[rows]) for rows in self._batches(len(points)))
        times, charts = zip(*map(self.stack.encode, batches), strict=True)
        return np.concatenate(times), np.concatenate(charts)

    def decode(self, times: np.ndarray, charts: np.ndarray) -> np.ndarray:
        batches = self._batches(len(times))
        return np.concatenate(
            [self.frame.lift(self.stack.decode(times[r], charts[r])[0]) for r in batches]
        )

    def linearise(self, times: np.ndarray, charts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The points (n, d), and the tangents (n, m, d) there."""
        points, tangents = self.stack.decode(times, charts)
        return self.frame.lift(points), self.frame.stretch(tangents)

    def owners(self, times: np.ndarray, charts: np.ndarray) -> np.ndarray:
        """Whether each of these places lies in its chart's own cell, and not in the overlap."""
        leaves = np.flatnonzero([chart is not None for chart in self.leaves])
        return self.tree.locate(self.stack.decode(times, charts)[0]) == leaves[charts]

    def decoder(self, chart: int) -> Decoder:
        return self.charts[chart].decoder()

    def flow_error(self) -> float:
        """The largest gap of the closed form from torchdiffeq's flows, on a few charts."""
        times, owners = self.stack.anchors
        gaps = []
        for number in np.unique(np.linspace(0, len(self.charts) - 1, 3).astype(int)):
            chart, own = self.charts[number], times[owners == number][::4]
            tolerance = 1e-9 * min(1, chart.half.max())
            with torch.no_grad():
                flowed = chart.decoder().adaptive(torch.tensor(own), tolerance)
            closed = self.decode(own, np.full(len(own), number))
            gaps.append(distances(closed, self.frame.lift(chart.centre + flowed.numpy())).max())
        return float(max(gaps))


def mesh_pieces(atlas: Atlas) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """For a few charts at a time: the vertices' times, their charts, and triangles of them.

    Each chart is a grid, cut back to its own cell, so that neighbours meet without overlapping.
    """
    for first in range(0, len(atlas.charts), _CHARTS_TOGETHER):
        grids = [_grid(chart) for chart in atlas.charts[first : first + _CHARTS_TOGETHER]]
        sizes = [len(times) for times, _ in grids]
        times = np.concatenate([times for times, _ in grids])
        charts = first + np.repeat(np.arange(len(grids)), sizes)
        starts = np.cumsum([0, *sizes])
        triangles = np.concatenate(
            [own + start for (_, own), start in zip(grids, starts, strict=False)]
        )
        is_own = atlas.owners(times, charts)
        triangles = triangles[is_own[triangles].any(axis=1)]
        _pull_to_the_seam(atlas, times, charts, triangles, is_own)
        used, triangles = np.unique(triangles, return_inverse=True)
        yield times[used], charts[used], triangles.reshape(-1, 3)


def _grid(chart: Chart) -> tuple[np.ndarray, np.ndarray]:
    """The middles of the domain's cells, and the triangles between neighbours."""
    numbers = np.where(chart.domain, chart.domain.cumsum().reshape(chart.domain.shape) - 1, -1)
    a, b, c, d = (
        corner.ravel()
        for corner in (numbers[:-1, :-1], numbers[1:, :-1], numbers[1:, 1:], numbers[:-1, 1:])
    )
    triangles = np.concatenate([np.column_stack([a, b, c]), np.column_stack([a, c, d])])
    return grid_times(chart, np.argwhere(chart.domain)), triangles[triangles.min(axis=1) >= 0]


def _pull_to_the_seam(
    atlas: Atlas, times: np.ndarray, charts: np.ndarray, triangles: np.ndarray, is_own: np.ndarray
) -> None:
    """Move each vertex beyond its chart's cell towards its neighbours within, by bisection."""
    edges = triangles[:, [0, 1, 1, 2, 2, 0, 1, 0, 2, 1, 0, 2]].reshape(-1, 2)
    edges = edges[~is_own[edges[:, 0]] & is_own[edges[:, 1]]]
    beyond, which, counts = np.unique(edges[:, 0], return_inverse=True, return_counts=True)
    inner = np.zeros((len(beyond), 2))
    np.add.at(inner, which, times[edges[:, 1]] / counts[which, None])
    outer = times[beyond]
    for _ in range(6):
        middle = (inner + outer) / 2
        is_within = atlas.owners(middle, charts[beyond])[:, None]
        inner, outer = np.where(is_within, middle, inner), np.where(is_within, outer, middle)
    times[beyond] = outer
