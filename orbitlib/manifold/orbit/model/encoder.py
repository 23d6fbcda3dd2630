"""The encoder a(y), from working coordinates to times.

No continuous map unrolls a closed curve or surface: it must tear somewhere. So the network has one
output layer for each Voronoi cell of a set of centres, and may jump between cells. With one cell it
is an ordinary perceptron, and with no hidden units as well it is linear.
"""

from __future__ import annotations

import numpy as np
import torch
from sklearn.cluster import kmeans_plusplus
from torch import Tensor, nn

from orbitlib.manifold.orbit.integrate import simd
from orbitlib.manifold.orbit.model.fields import tanh_features

_MARGIN = 0.75
"""How far past its training points' times a cell may go, as a share of their range."""


class Encoder(nn.Module):
    """a(y) = clamp([z, 1, tanh(inner · [z, 1])] · heads[c], low[c], high[c]).

    c is the nearest centre, and z = (y − centres[c]) / widths[c].
    """

    centres: Tensor
    widths: Tensor
    low: Tensor
    high: Tensor

    def __init__(
        self,
        centres: Tensor,
        widths: Tensor,
        inner: Tensor,
        heads: Tensor,
        low: Tensor,
        high: Tensor,
    ) -> None:
        super().__init__()
        self.inner = nn.Parameter(inner, requires_grad=len(inner) > 0)
        self.heads = nn.Parameter(heads)
        self.register_buffer("centres", centres)
        self.register_buffer("widths", widths)
        self.register_buffer("low", low)
        self.register_buffer("high", high)

    @classmethod
    def blank(cls, centres: Tensor, widths: Tensor, inner: Tensor, dim: int) -> Encoder:
        """An encoder that returns zero, with no limits on its times yet."""
        cells, size = centres.shape
        heads = centres.new_zeros(cells, size + 1 + len(inner), dim)
        limit = centres.new_full((cells, dim), np.inf)
        return cls(centres, widths, inner, heads, -limit, limit)

    @classmethod
    def projecting(cls, directions: Tensor, inner: Tensor) -> Encoder:
        """a(y) = directions · y in one cell, with the hidden units silent."""
        dim, size = directions.shape
        encoder = cls.blank(directions.new_zeros(1, size), directions.new_ones(1), inner, dim)
        encoder.heads.data[0, :size] = directions.T
        return encoder

    def features(self, points: Tensor, cells: Tensor) -> Tensor:
        offsets = points - self.centres.index_select(0, cells)
        return tanh_features(offsets / self.widths.index_select(0, cells)[:, None], self.inner)

    def unclamped(self, points: Tensor, cells: Tensor) -> Tensor:
        features = self.features(points, cells)
        if len(self.heads) == 1:
            return features @ self.heads[0]
        return torch.bmm(features[:, None], self.heads.index_select(0, cells))[:, 0]

    def forward(self, points: Tensor) -> Tensor:
        cells = nearest(points, self.centres)
        low, high = self.low.index_select(0, cells), self.high.index_select(0, cells)
        return self.unclamped(points, cells).nan_to_num().clamp(low, high)

    @torch.no_grad()
    def limit(self, times: Tensor, cells: Tensor, limits: tuple[float, float]) -> None:
        """Confine each cell to a little more than the range of its `times`, within `limits`."""
        index, zeros = cells[:, None].expand_as(times), torch.zeros_like(self.low)
        low = zeros.scatter_reduce(0, index, times, "amin", include_self=False)
        high = zeros.scatter_reduce(0, index, times, "amax", include_self=False)
        margin = _MARGIN * (high - low)
        self.low, self.high = (low - margin).clamp(*limits), (high + margin).clamp(*limits)


@torch.no_grad()
def nearest(points: Tensor, centres: Tensor) -> Tensor:
    """The index of the centre nearest to each point."""
    if len(centres) == 1:
        return points.new_zeros(len(points), dtype=torch.long)
    if simd.accepts(points, centres):
        return simd.nearest(points, centres)
    lengths, across = centres.square().sum(dim=1), -2 * centres.T
    batches = points.split(8192)
    return torch.cat([torch.addmm(lengths, batch, across).argmin(dim=1) for batch in batches])


def centres_of(points: Tensor, count: int, generator: np.random.Generator) -> Tensor:
    """At most `count` k-means centres, each the nearest to at least one point."""
    seeds = np.unique(points[: 12 * count].double().cpu().numpy(), axis=0)
    seed = int(generator.integers(2**31))
    seeds = kmeans_plusplus(seeds, min(count, len(seeds)), random_state=seed, n_local_trials=2)[0]
    centres = torch.as_tensor(seeds).to(points)
    for _ in range(4):
        centres = centres[nearest(points, centres).unique()]
        centres = cell_means(points, nearest(points, centres), len(centres))
    return centres[nearest(points, centres).unique()]


def cell_means(values: Tensor, cells: Tensor, count: int) -> Tensor:
    """The mean of the rows of `values` in each of `count` cells; zero for an empty one."""
    # On a GPU, index_add_ sums in no fixed order, and a fit would not repeat.
    rows, index = values.double().cpu().reshape(len(values), -1), cells.cpu()
    sums = rows.new_zeros(count, rows.shape[1]).index_add_(0, index, rows)
    means = sums / index.bincount(minlength=count).clamp(min=1)[:, None]
    return means.reshape(count, *values.shape[1:]).to(values)


def by_cell(values: Tensor, cells: Tensor, count: int, most: int) -> Tensor:
    """The first `most` rows of each cell as (count, most, columns), padded with zeros."""
    order = cells.argsort(stable=True)
    sizes = cells.bincount(minlength=count)
    ranks = torch.arange(len(cells), device=cells.device) - (sizes.cumsum(0) - sizes)[cells[order]]
    order, ranks = order[ranks < most], ranks[ranks < most]
    padded = values.new_zeros(count, min(most, int(sizes.max())), values.shape[1])
    padded[cells[order], ranks] = values[order]
    return padded
