"""The mean and spread of a cloud, mergeable across its parts."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True, eq=False)
class Moments:
    """A count, a mean, and each column's sum of squared deviations from that mean.

    Deviations, unlike raw sums of squares, keep their digits at survey-sized offsets.
    """

    count: int
    mean: np.ndarray
    squares: np.ndarray

    @classmethod
    def of(cls, points: np.ndarray) -> Moments:
        """The moments of (n, d) points; n may be zero."""
        points = np.asarray(points, dtype=np.float64)
        if not len(points):
            return cls(0, np.zeros(points.shape[1]), np.zeros(points.shape[1]))
        # Measuring from one of the points makes a constant column's spread exactly zero.
        offsets = points - points[0]
        shift = offsets.mean(axis=0)
        offsets -= shift
        return cls(len(points), points[0] + shift, np.einsum("nd,nd->d", offsets, offsets))

    def __add__(self, other: Moments) -> Moments:
        if not self.count or not other.count:
            return self if self.count else other
        count = self.count + other.count
        gap, share = other.mean - self.mean, other.count / count
        squares = self.squares + other.squares + gap**2 * self.count * share
        return Moments(count, self.mean + gap * share, squares)

    @property
    def deviations(self) -> np.ndarray:
        """Each column's standard deviation."""
        return np.sqrt(self.squares / max(self.count, 1))

    @property
    def radius(self) -> float:
        """The root-mean-square distance from the mean."""
        return float(np.sqrt(self.squares.sum() / max(self.count, 1)))

    def units(self, standardize: bool) -> np.ndarray:
        """What each column is divided by: its deviation if it varies and is standardized, or 1."""
        return np.where(standardize & (self.deviations > 0), self.deviations, 1.0)
