"""A fitted atlas in the input's units, and its arrays in a saved file."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch

from orbitlib.manifold.atlas import chart as saved_charts
from orbitlib.manifold.atlas.cells import Tree
from orbitlib.manifold.atlas.chart import Chart
from orbitlib.manifold.atlas.surface import Surface
from orbitlib.manifold.model.archive import nested, within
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
    def surface(self) -> Surface:
        return Surface(self.charts, self.device)

    def _batches(self, count: int) -> list[slice]:
        size = max(1, _BATCH_VALUES // len(self.frame.centre))
        return [slice(start, start + size) for start in range(0, max(count, 1), size)]

    def encode(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each point's times and chart."""
        batches = (self.frame.lower(points[rows]) for rows in self._batches(len(points)))
        times, charts = zip(*map(self.surface.encode, batches), strict=True)
        return np.concatenate(times), np.concatenate(charts)

    def decode(self, times: np.ndarray, charts: np.ndarray) -> np.ndarray:
        batches = self._batches(len(times))
        return np.concatenate(
            [self.frame.lift(self.surface.decode(times[r], charts[r])[0]) for r in batches]
        )

    def linearise(self, times: np.ndarray, charts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The points (n, d), and the tangents (n, m, d) there."""
        points, tangents = self.surface.decode(times, charts)
        return self.frame.lift(points), self.frame.stretch(tangents)

    def owners(self, times: np.ndarray, charts: np.ndarray) -> np.ndarray:
        """Whether each of these places lies in its chart's own cell, and not in the overlap."""
        leaves = np.flatnonzero([chart is not None for chart in self.leaves])
        return self.tree.locate(self.surface.decode(times, charts)[0]) == leaves[charts]

    def flow_error(self) -> float:
        """The largest gap of the closed form from torchdiffeq's flows, on a few charts."""
        times, owners = self.surface.anchors
        gaps = []
        for number in np.unique(np.linspace(0, len(self.charts) - 1, 3).astype(int)):
            chart, own = self.charts[number], times[owners == number][::4]
            tolerance = 1e-9 * min(1, chart.half.max())
            with torch.no_grad():
                flowed = chart.decoder().adaptive(torch.tensor(own), tolerance)
            closed = self.decode(own, np.full(len(own), number))
            gaps.append(distances(closed, self.frame.lift(chart.centre + flowed.numpy())).max())
        return float(max(gaps))

    def arrays(self) -> dict[str, np.ndarray]:
        return nested("frame", vars(self.frame)) | leaf_arrays(self.tree, self.leaves)

    @classmethod
    def from_arrays(cls, arrays: dict[str, np.ndarray], device: torch.device) -> Atlas:
        return cls(Frame(**within("frame", arrays)), *leaves_of(arrays), device)


def leaf_arrays(tree: Tree, leaves: Sequence[Chart | None]) -> dict[str, np.ndarray]:
    charts = saved_charts.to_arrays([chart for chart in leaves if chart])
    has_chart = np.array([chart is not None for chart in leaves])
    return nested("tree", tree.arrays() | {"has_chart": has_chart}) | nested("charts", charts)


def leaves_of(arrays: dict[str, np.ndarray]) -> tuple[Tree, list[Chart | None]]:
    charts = iter(saved_charts.from_arrays(within("charts", arrays)))
    leaves = [next(charts) if has_chart else None for has_chart in arrays["tree.has_chart"]]
    return Tree.from_arrays(within("tree", arrays)), leaves
