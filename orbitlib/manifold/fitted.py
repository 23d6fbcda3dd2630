"""What every fitted manifold offers, be it one orbit, an atlas of softplus charts or a surface."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

if TYPE_CHECKING:
    from orbitlib.manifold.frame import Frame

UP = np.array([0.0, 0.0, 1.0])


class Projection(NamedTuple):
    """What one search finds of each point.

    `charts` is None for one orbit, and the last three are None unless it is a surface in 3-D.
    A point is `covered` if its nearest point lies within the scanned area, and not on its edge.
    The others have NaN for `signed_errors`, and for `dz`, the height above the surface.
    """

    times: np.ndarray
    charts: np.ndarray | None
    nearest: np.ndarray
    errors: np.ndarray
    signed_errors: np.ndarray | None = None
    covered: np.ndarray | None = None
    dz: np.ndarray | None = None


class Elevations(NamedTuple):
    """Over each place: the height, the standard error of a new point there and that of the surface
    itself, the area that a point has to itself, and that of the gap in the points which the place
    lies in, or 0. All are NaN outside the scan."""

    z: np.ndarray
    errors: np.ndarray
    surface_errors: np.ndarray
    areas: np.ndarray
    gaps: np.ndarray

    def variances(self) -> np.ndarray:
        """That of a volume, for each unit of its area. A point errs on its own, over the area that
        it has to itself, and the surface errs as one across a gap."""
        return self.errors**2 * self.areas + self.surface_errors**2 * self.gaps


class MeshGrid(NamedTuple):
    """An even grid over a surface, which `has_vertex` at its nodes among the data.

    The rest have a row for each such node. Those of different grids with one of the `keys` are the
    same vertex.
    """

    has_vertex: np.ndarray
    vertices: np.ndarray
    charts: np.ndarray
    keys: np.ndarray | None = None


class Manifold(ABC):
    """A fitted manifold of `dim` flows. Points are (n, d) in the input's units, times (n, m)."""

    frame: Frame
    has_heights = False
    """Whether it gives `Elevations`, as a blended surface does."""

    @property
    @abstractmethod
    def dim(self) -> int: ...

    @property
    def has_sides(self) -> bool:
        """Whether it is a surface in three dimensions."""
        return (self.dim, len(self.frame.centre)) == (2, 3)

    @property
    @abstractmethod
    def is_terrain(self) -> bool:
        """Whether it is a surface with one height at each place."""

    @abstractmethod
    def encode(self, points: np.ndarray) -> tuple[np.ndarray, Any]:
        """Each point's times, and its chart if there are several."""

    @abstractmethod
    def decode(self, times: np.ndarray, charts: Any) -> np.ndarray:
        """The points at these times of those charts."""

    def nearest(self, points: np.ndarray) -> np.ndarray:
        """Each point's reconstruction."""
        return self.decode(*self.encode(points))

    @abstractmethod
    def project(self, points: np.ndarray) -> Projection: ...

    def positive_side(self, points: np.ndarray) -> np.ndarray:
        """At vertices of its `grids`, directions that lead off the surface to its positive side."""
        return UP

    @abstractmethod
    def sample(self, count: int, generator: np.random.Generator) -> np.ndarray:
        """New points on it, spread as the training points are."""

    @abstractmethod
    def grids(self, most: float) -> Iterator[MeshGrid]:
        """Grids that cover a surface, with about `most` nodes if it can be so coarse."""
