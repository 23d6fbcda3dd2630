"""What a fit needs from its caller: points in shards, their moments, and a place for progress."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from orbitlib.errors import InputError

_SHARD_VALUES = 8_000_000
_BATCH_VALUES = 2**21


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


@dataclass(frozen=True, eq=False)
class Rows:
    """Some rows of a user's array, which are copied, as float64, only when they are indexed."""

    points: np.ndarray
    numbers: np.ndarray

    def __len__(self) -> int:
        return len(self.numbers)

    def __getitem__(self, rows: slice | np.ndarray) -> np.ndarray:
        return self.points[self.numbers[rows]].astype(np.float64, copy=False)

    @property
    def shape(self) -> tuple[int, int]:
        return len(self), self.points.shape[1]


def drawn(points: np.ndarray | Rows, most: int, generator: np.random.Generator) -> np.ndarray:
    """A shuffled sample of at most so many of the points."""
    return points[generator.permutation(len(points))[:most]]


class ArrayStream:
    """A `PointStream` over arrays in memory."""

    def __init__(
        self, train: np.ndarray | Rows, validation: np.ndarray | Rows, seed: int = 0
    ) -> None:
        generator, (count, columns) = np.random.default_rng(seed), train.shape
        self.shards = max(1, -(-count * columns // _SHARD_VALUES))
        self.validation = drawn(validation, 1 + _SHARD_VALUES // columns, generator)
        self._train = train
        self._rows = np.array_split(generator.permutation(count), self.shards)
        parts = (Moments.of(self.shard(index)) for index in range(self.shards))
        self.moments = sum(parts, Moments.of(train[:0]))

    def shard(self, index: int, /) -> np.ndarray:
        return self._train[self._rows[index]]


def batch_rows(columns: int) -> int:
    """How many rows of so many columns to work on at a time."""
    return 1 + _BATCH_VALUES // columns


def in_batches(function: Callable[..., Any], size: int, *arrays: Any) -> Any:
    """`function(*arrays)`, computed `size` rows at a time. It returns an array or a tuple."""
    count, results = len(arrays[0]), list[np.ndarray]()
    if count <= size:
        return function(*(array[:] for array in arrays))
    for start in range(0, count, size):
        found = function(*(array[start : start + size] for array in arrays))
        parts = found if isinstance(found, tuple) else (found,)
        results = results or [np.empty((count, *part.shape[1:]), part.dtype) for part in parts]
        for result, part in zip(results, parts, strict=True):
            result[start : start + size] = part
    return tuple(results) if isinstance(found, tuple) else results[0]
