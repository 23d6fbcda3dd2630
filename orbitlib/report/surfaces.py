"""A fitted manifold as line segments, drawn only where there are points."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from scipy.spatial import KDTree

from orbitlib.locations import Location


@dataclass(frozen=True)
class Wireframe:
    vertices: np.ndarray
    edges: np.ndarray
    """Pairs of rows of `vertices`."""


def wireframe(model: Location, times: np.ndarray) -> Wireframe:
    """The curve or surface over the `times` (n, m) of sampled points, or else the model's own.

    Above two flows it is the slice along the first two, with the others at their medians.
    """
    # This brings in torch, which a report without manifolds need not wait for.
    from orbitlib.manifold.estimator import OrbitManifold

    orbit = OrbitManifold.load(model)
    times = times[:, : orbit.dim_]
    times = times[np.isfinite(times).all(1)]
    if len(times) < 3:
        times = orbit.transform(orbit.sample(3000, random_state=0))
    shape = (400,) if orbit.dim_ == 1 else (int(np.clip(np.sqrt(len(times)) / 2, 16, 56)),) * 2
    nodes, edges = grid_near(times[:, : len(shape)], shape)
    rest = np.tile(np.median(times[:, len(shape) :], axis=0), (len(nodes), 1))
    return Wireframe(orbit.inverse_transform(np.hstack([nodes, rest])), edges)


def grid_near(times: np.ndarray, shape: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
    """The nodes and edges of a regular grid that lie among `times`.

    Away from the data nothing constrains the flows, and the surface there would mislead.
    """
    low, span = times.min(0), np.ptp(times, axis=0)
    unit = (times - low) / np.where(span > 0, span, 1)
    nodes = np.indices(shape).reshape(len(shape), -1).T / (np.array(shape) - 1)
    tree = KDTree(unit)
    spacing = np.median(tree.query(unit, k=[min(5, len(unit))])[0])
    near = tree.query(nodes)[0] <= max(spacing, 0.6 / (shape[0] - 1))
    index = np.arange(len(nodes)).reshape(shape)
    edges = np.concatenate(
        [
            np.stack([np.delete(index, -1, axis).ravel(), np.delete(index, 0, axis).ravel()], 1)
            for axis in range(len(shape))
        ]
    )
    edges = edges[near[edges].all(1)]
    return low + nodes[near] * span, (np.cumsum(near) - 1)[edges]
