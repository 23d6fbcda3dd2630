"""The nearest of some places, in few axes or in many, and new points between such neighbours."""

from __future__ import annotations

import numpy as np
import torch
from scipy.spatial import KDTree

from orbitlib.manifold.fitted import Manifold
from orbitlib.manifold.frame import FEW_AXES, distances
from orbitlib.manifold.stream import batch_rows, in_batches

_NEIGHBOURS = 4


class Neighbours:
    """A k-d tree. In many axes that visits most of its places, and a matrix product is quicker."""

    def __init__(self, places: np.ndarray) -> None:
        self._places = places
        self._tree = KDTree(places) if places.shape[1] <= FEW_AXES else None

    def query(self, points: np.ndarray, most: int) -> tuple[np.ndarray, np.ndarray]:
        """The distances and the rows of each point's `most` nearest places, the nearest first."""
        count = min(most, len(self._places))
        if self._tree:
            return self._tree.query(points, range(1, count + 1), workers=torch.get_num_threads())

        def batch(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            gaps = torch.cdist(torch.from_numpy(rows), torch.from_numpy(self._places))
            least, nearest = gaps.topk(count, largest=False)
            return least.numpy(), nearest.numpy()

        return in_batches(batch, batch_rows(len(self._places)), points)


def sample_between(
    manifold: Manifold, places: np.ndarray, count: int, generator: np.random.Generator
) -> np.ndarray:
    """New points of a manifold, among the `places` (n, d) that some training points have on it.

    Each is the nearest to a point up to halfway from a place to one of its neighbours. Unlike a
    draw of times, that stays out of holes and of the corners where a fit has only extrapolated.
    """
    working = manifold.frame.lower(places)
    gaps, near = Neighbours(working).query(working, 1 + _NEIGHBOURS)
    rows = generator.integers(len(places), size=count)
    ranks = generator.integers(min(1, len(places) - 1), near.shape[1], size=count)
    # An outlier's neighbours lie across a gap, so it moves no farther than other places do.
    reach, gap = np.quantile(gaps[:, -1], 0.9, method="lower"), gaps[rows, ranks]
    shares = generator.uniform(0, 0.5, count) * np.minimum(gap, reach) / np.maximum(gap, 1e-300)

    def batch(rows: np.ndarray, others: np.ndarray, shares: np.ndarray) -> np.ndarray:
        starts = places[rows]
        found = manifold.nearest(starts + shares[:, None] * (places[others] - starts))
        # An encoder may miss the nearest point. The place itself is then the sample.
        is_near = distances(manifold.frame.lower(found), working[rows]) <= reach
        return np.where(is_near[:, None], found, starts)

    return in_batches(batch, batch_rows(places.shape[1]), rows, near[rows, ranks], shares)
