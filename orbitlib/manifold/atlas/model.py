"""A fitted atlas of softplus charts, in the input's units."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch

from orbitlib.manifold.atlas.cells import Tree
from orbitlib.manifold.atlas.chart import Chart
from orbitlib.manifold.atlas.stack import ChartStack
from orbitlib.manifold.model.decoder import Decoder
from orbitlib.manifold.model.frame import Frame, distances

_BATCH_VALUES = 2**20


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
