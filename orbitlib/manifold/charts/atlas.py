"""What atlases of either kind of chart share."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np

from orbitlib.manifold.charts.cells import Tree
from orbitlib.manifold.fitted import Manifold
from orbitlib.manifold.frame import Frame
from orbitlib.manifold.orbit.model.decoder import Decoder

Kind = Literal["terrain", "surface", "softplus"]
"""The charts: level splines, splines that each face their own way, or sums of softplus units."""


@dataclass(eq=False)
class Atlas(Manifold):
    """A `tree` of cells, and in `leaves` each one's chart, or None if it has no points."""

    frame: Frame
    tree: Tree
    leaves: Sequence[Any]

    @cached_property
    def charts(self) -> list[Any]:
        return [chart for chart in self.leaves if chart]

    @property
    def dim(self) -> int:
        return len(self.charts[0].half)

    @property
    @abstractmethod
    def kind(self) -> Kind: ...

    @abstractmethod
    def decoder(self, chart: int) -> Decoder:
        """A chart as an origin and fields, in float64 and measured from its centre."""

    @abstractmethod
    def flow_error(self) -> float:
        """The largest gap of the charts' closed form from torchdiffeq's flows, on a sample."""

    def sample(self, count: int, generator: np.random.Generator) -> np.ndarray:
        sizes = np.array([chart.count for chart in self.charts])
        owners = generator.choice(len(sizes), count, p=sizes / sizes.sum())
        if self.dim > 3:  # the domain is a box, whose corners are far from the data
            return self.decode(generator.normal(0, 0.25, (count, self.dim)), owners)
        times = np.empty((count, self.dim))
        for number in np.unique(owners):
            rows, chart = owners == number, self.charts[number]
            cells = generator.choice(np.argwhere(chart.domain), rows.sum())
            times[rows] = grid_times(chart, cells + generator.uniform(-0.5, 0.5, cells.shape))
        return self.decode(times, owners)


def grid_times(chart: Any, cells: np.ndarray | None = None) -> np.ndarray:
    """The times at the middles of a chart's grid `cells` (n, axes); by default, its domain's."""
    cells = np.argwhere(chart.domain) if cells is None else cells
    times = (cells + 0.5) / chart.domain.shape * 2 - 1
    return np.pad(times, ((0, 0), (0, len(chart.half) - chart.domain.ndim)))
