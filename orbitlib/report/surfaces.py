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
    rest = np.median(times[:, len(shape) :], axis=0)
    vertices, points = (
        orbit.inverse_transform(np.hstack([lead, np.tile(rest, (len(lead), 1))]))
        for lead in (nodes, times[:, : len(shape)])
    )
    return among(Wireframe(vertices, edges), points)


def among(wire: Wireframe, points: np.ndarray) -> Wireframe:
    """The part of `wire` that lies among `points`: a fast flow goes far in a short time."""
    from sklearn.metrics import pairwise_distances_argmin_min

    if not len(wire.edges):
        return wire
    vertices, points = wire.vertices - points[0], points - points[0]
    gaps = pairwise_distances_argmin_min(vertices, points)[1]
    lengths = np.linalg.norm(np.subtract(*vertices[wire.edges.T]), axis=1)
    near = gaps <= 3 * max(np.median(gaps), np.median(lengths))
    return Wireframe(wire.vertices[near], _edges_within(wire.edges, near))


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
    return low + nodes[near] * span, _edges_within(edges, near)


def _edges_within(edges: np.ndarray, kept: np.ndarray) -> np.ndarray:
    """The edges between kept nodes, numbered as those nodes are once the rest are gone."""
    return (np.cumsum(kept) - 1)[edges[kept[edges].all(1)]]
