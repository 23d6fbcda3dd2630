"""A fitted atlas of softplus charts, in the input's units."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import torch
from scipy import ndimage

from orbitlib.manifold.charts.atlas import Atlas, grid_times
from orbitlib.manifold.charts.softplus.stack import ChartStack
from orbitlib.manifold.fitted import MeshGrid
from orbitlib.manifold.frame import distances
from orbitlib.manifold.neighbours import sample_between
from orbitlib.manifold.orbit.model.decoder import Decoder
from orbitlib.manifold.sides import Unblended
from orbitlib.manifold.stream import in_batches

_BATCH_VALUES = 2**20
_MOST_ANCHORS = 50_000
_CHARTS_TOGETHER = 256
_KNOWN_POINTS = 2048


@dataclass(eq=False)
class SoftplusAtlas(Atlas, Unblended):
    """Charts that meet within their error. They are evaluated on this `device`.

    `known` has the `times` and the `charts` of some training points. Older files have none.
    """

    device: torch.device
    known: dict[str, np.ndarray] = field(default_factory=dict)
    kind = "softplus"

    @cached_property
    def stack(self) -> ChartStack:
        return ChartStack(self.charts, self.device)

    @property
    def _batch(self) -> int:
        return max(1, _BATCH_VALUES // len(self.frame.centre))

    def encode(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return in_batches(lambda x: self.stack.encode(self.frame.lower(x)), self._batch, points)

    def decode(self, times: np.ndarray, charts: np.ndarray) -> np.ndarray:
        def batch(times: np.ndarray, charts: np.ndarray) -> np.ndarray:
            return self.frame.lift(self.stack.decode(times, charts))

        return in_batches(batch, self._batch, times, charts)

    def linearise(self, times: np.ndarray, charts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return self.decode(times, charts), self.frame.stretch(self.stack.tangents(times, charts))

    def anchors(self) -> tuple[np.ndarray, np.ndarray]:
        times, charts = self.stack.anchors
        every = 1 + len(times) // _MOST_ANCHORS
        return times[::every], charts[::every]

    def remember(self, train: np.ndarray) -> None:
        """Keep the times of the first of these shuffled points, as they will be saved."""
        times, charts = self.encode(train[:_KNOWN_POINTS])
        self.known = {"times": times.astype(np.float16), "charts": charts.astype(np.int32)}

    def sample(self, count: int, generator: np.random.Generator) -> np.ndarray:
        if not self.known:
            return super().sample(count, generator)
        places = self.decode(self.known["times"].astype(float), self.known["charts"].astype(int))
        return sample_between(self, places, count, generator)

    def decoder(self, chart: int) -> Decoder:
        return self.charts[chart].decoder()

    def flow_error(self) -> float:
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

    def grids(self, most: float) -> Iterator[MeshGrid]:
        """The charts' domains, a few at a time, laid end to end with an empty row after each."""
        for first in range(0, len(self.charts), _CHARTS_TOGETHER):
            own = self.charts[first : first + _CHARTS_TOGETHER]
            width = max(chart.domain.shape[1] for chart in own)
            domains = [np.pad(c.domain, ((0, 1), (0, width - c.domain.shape[1]))) for c in own]
            times = [grid_times(chart) for chart in own]
            charts = first + np.repeat(np.arange(len(own)), list(map(len, times)))
            yield self._cut_at_seams(np.vstack(domains), np.concatenate(times), charts)

    def _cut_at_seams(self, domains: np.ndarray, times: np.ndarray, charts: np.ndarray) -> MeshGrid:
        """The grid cut back to each chart's own cell, so that neighbours meet but do not overlap.

        A node just outside moves towards its neighbours within, by bisection.
        """
        is_own = self._is_in_own_cell(times, charts)
        sums = np.zeros((*domains.shape, 3))
        sums[domains] = np.insert(times, 0, 1, axis=1) * is_own[:, None]
        sums = ndimage.correlate(sums, np.ones((3, 3, 1)), mode="constant")
        has_vertex, sums = domains & (sums[..., 0] > 0), sums[domains]
        is_kept = has_vertex[domains]
        rim = is_kept & ~is_own
        inner, outer = sums[rim, 1:] / sums[rim, :1], times[rim]
        for _ in range(6):
            middle = (inner + outer) / 2
            is_within = self._is_in_own_cell(middle, charts[rim])[:, None]
            inner, outer = np.where(is_within, middle, inner), np.where(is_within, outer, middle)
        times[rim] = outer
        return MeshGrid(has_vertex, self.decode(times[is_kept], charts[is_kept]), charts[is_kept])

    def _is_in_own_cell(self, times: np.ndarray, charts: np.ndarray) -> np.ndarray:
        leaves = np.flatnonzero([chart is not None for chart in self.leaves])
        return self.tree.locate(self.stack.decode(times, charts)) == leaves[charts]
