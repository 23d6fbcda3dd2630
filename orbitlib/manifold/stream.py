"""What a fit needs from its caller: points in shards, and somewhere to keep its progress."""

from typing import Protocol

import numpy as np

from orbitlib.manifold.moments import Moments

_SHARD_VALUES = 8_000_000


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
