"""Voronoi cells that share a cloud out evenly."""

import numpy as np
import torch
from sklearn.cluster import kmeans_plusplus
from torch import Tensor

from orbitlib.manifold.model.encoder import nearest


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
