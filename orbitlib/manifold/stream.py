"""What a fit needs from its caller: points in shards, their moments, and a place for progress."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Protocol

import numpy as np

from orbitlib.errors import InputError

_SHARD_VALUES = 8_000_000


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

    def scale(self, standardize: bool) -> np.ndarray:
        """The `units`, enlarged until the cloud has radius one in them."""
        if not np.isfinite(self.radius):
            raise InputError("the coordinates are too large to square. Rescale them.")
        if not self.radius:
            raise InputError(
                "the training points are too few, or all the same point. Check the columns."
            )
        units = self.units(standardize)
        return units * np.linalg.norm(self.deviations / units)


class PointStream(Protocol):
    """A cloud that need not fit in memory."""

    @property
    def moments(self) -> Moments:
        """The moments of all training points."""

    @property
    def shards(self) -> int:
        """How many shards there are."""

    @property
    def validation(self) -> np.ndarray:
        """A bounded float64 (n, d) sample of the validation points; it may be empty."""

    def shard(self, index: int, /) -> np.ndarray:
        """A shuffled, uniform float64 (n, d) sample of the training points, of at most 64 MB."""


class SavedState(Protocol):
    """Where a fit keeps its progress, as bytes, so that another process can resume it."""

    def load(self) -> bytes | None:
        """What was last saved, if anything."""

    def save(self, content: bytes, /) -> None:
        """Replace what was saved, all at once."""


class ArrayStream:
    """A `PointStream` over arrays in memory."""

    def __init__(self, train: np.ndarray, validation: np.ndarray, seed: int = 0) -> None:
        generator = np.random.default_rng(seed)
        self.shards = max(1, -(-train.size // _SHARD_VALUES))
        self.validation = validation[generator.permutation(len(validation))]
        self._train = train
        self._rows = np.array_split(generator.permutation(len(train)), self.shards)
        parts = (Moments.of(self.shard(index)) for index in range(self.shards))
        self.moments = sum(parts, Moments.of(train[:0]))

    def shard(self, index: int, /) -> np.ndarray:
        return self._train[self._rows[index]]
