"""One fitted orbit as a `Manifold`."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from scipy.spatial import KDTree

from orbitlib.manifold.fitted import MeshGrid
from orbitlib.manifold.neighbours import sample_between
from orbitlib.manifold.orbit.model.reconstruction import Reconstruction
from orbitlib.manifold.sides import Unblended

_MESHED_POINTS = 20_000


@dataclass(eq=False)
class Orbit(Unblended):
    """A model with the `times` of some training points, and the options for applying it."""

    model: Reconstruction
    times: np.ndarray
    refine: bool | None
    integrator: str
    saved_is_terrain: bool | None

    def __post_init__(self) -> None:
        self.frame = self.model.frame
        if self.saved_is_terrain is not None:
            self.is_terrain = self.saved_is_terrain

    @property
    def dim(self) -> int:
        return self.times.shape[1]

    def encode(self, points: np.ndarray) -> tuple[np.ndarray, None]:
        return self.model.encode(points, self.refine), None

    def decode(self, times: np.ndarray, charts: object = None) -> np.ndarray:
        return self.model.decode(times, self.integrator)

    def linearise(self, times: np.ndarray, charts: object) -> tuple[np.ndarray, np.ndarray]:
        return self.decode(times), self.frame.stretch(self.model.rough_tangents(times))

    def anchors(self) -> tuple[np.ndarray, None]:
        return self.times, None

    def sample(self, count: int, generator: np.random.Generator) -> np.ndarray:
        return sample_between(self, self.decode(self.times), count, generator)

    def grids(self, most: float) -> Iterator[MeshGrid]:
        """One grid over the times.

        A node must be near a training point both in time, since an orbit may wrap round the data
        again, and in space, since a fast flow goes far in a short time.
        """
        known = self.times if self.model.landmarks is None else self.model.landmarks
        known = np.unique(known[:_MESHED_POINTS].astype(np.float64), axis=0)
        speeds = np.median(np.linalg.norm(self.model.rough_tangents(known[::20]), axis=2), axis=0)
        low, high = np.quantile(known, [0.0005, 0.9995], axis=0)
        lengths, nodes = (high - low) * speeds + 1e-30, min(most, max(2 * len(known), 2048))
        shape = (lengths * np.sqrt(nodes / lengths.prod())).clip(2, nodes).astype(int)
        times = low + np.indices(shape).reshape(2, -1).T * (high - low) / (shape - 1)
        vertices = self.decode(times)

        def placed(times: np.ndarray, points: np.ndarray) -> np.ndarray:
            return np.hstack([times * speeds, self.frame.lower(points)[:, :3]])

        tree = KDTree(placed(known, self.decode(known)))
        reaches = tree.query(tree.data, [min(9, tree.n)])[0][:, 0]
        reaches = 1.3 * reaches.clip(np.median(reaches), 3 * np.median(reaches))
        gaps, nearest = tree.query(places := placed(times, vertices))
        is_near = gaps <= reaches[nearest]
        # Growing the points by their reach closed the gaps among them. Shrinking restores the edge.
        is_near &= KDTree(places[~is_near]).query(places)[0] > 0.8 * reaches[nearest]
        yield MeshGrid(is_near.reshape(shape), vertices[is_near], np.zeros(is_near.sum(), int))
