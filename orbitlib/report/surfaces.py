"""A fitted manifold as line segments or triangles, drawn only where there are points."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np
from scipy.spatial import KDTree

from orbitlib.files.locations import Location

if TYPE_CHECKING:
    from orbitlib.manifold import OrbitAtlas

MESHED_CHARTS = 4096
_CURVE_NODES = 4000


@dataclass(frozen=True)
class Wireframe:
    vertices: np.ndarray
    edges: np.ndarray
    """Pairs of rows of `vertices`."""
    triangles: np.ndarray = field(default_factory=lambda: np.empty((0, 3), int))
    charts: np.ndarray = field(default_factory=lambda: np.empty(0, int))
    """The chart of each triangle."""


def wireframe(model: Location, times: np.ndarray, triangles: int = 12_000) -> Wireframe:
    """The curve or surface over the `times` (n, m) of sampled points, or else the model's own.

    Above two flows it is the slice along the first two, with the others at their medians. An
    atlas is drawn over its own domains, and as a surface has at most that many `triangles`.
    """
    # This brings in torch, which a report without manifolds need not wait for.
    from orbitlib.manifold.orbit_atlas import OrbitAtlas, load_manifold

    orbit = load_manifold(model)
    if isinstance(orbit, OrbitAtlas):
        return _atlas(orbit, triangles)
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


def _atlas(atlas: OrbitAtlas, most: int) -> Wireframe:
    """An atlas's wireframe. It is empty above two flows, and for too many charts to mesh."""
    if atlas.dim_ > 2 or (atlas.n_charts_ > MESHED_CHARTS and not atlas.is_blended):
        return Wireframe(np.empty((0, atlas.n_features_in_)), np.empty((0, 2), int))
    if atlas.dim_ == 1:
        return _arcs(atlas)
    places: list[np.ndarray] = []
    faces, owners = [np.empty((0, 3), int)], [np.empty(0, int)]
    for piece in atlas.pieces(most / 2.2 if atlas.is_terrain else 2 * most):
        faces.append(piece.triangles + sum(map(len, places)))
        places.append(piece.vertices)
        owners.append(piece.charts[piece.triangles[:, 0]])
    vertices = np.concatenate([np.empty((0, atlas.n_features_in_)), *places])
    vertices, triangles, kept = coarsened(vertices, np.concatenate(faces), most)
    return Wireframe(vertices, np.empty((0, 2), int), triangles, np.concatenate(owners)[kept])


def _arcs(atlas: OrbitAtlas) -> Wireframe:
    """Points of the curve, joined in the order of their times within each chart."""
    found = atlas.project(atlas.sample(_CURVE_NODES, random_state=0))
    assert found.charts is not None
    order = np.lexsort([found.times[:, 0], found.charts])
    edges = np.column_stack([order[:-1], order[1:]])
    return Wireframe(found.nearest, edges[np.diff(found.charts[order]) == 0])


def coarsened(
    vertices: np.ndarray, triangles: np.ndarray, most: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Vertices, at most `most` triangles, and the triangle that each came from.

    The vertices within each cube of a grid become one, which also closes the seams of charts.
    """
    if len(triangles) <= most:
        return vertices, triangles, np.arange(len(triangles))
    centred = vertices - vertices.mean(0)
    # Cubes in more than three dimensions would hold one vertex each.
    flat = centred @ np.linalg.svd(centred[:: 1 + len(centred) // 500], False)[2][:3].T
    sides = np.linalg.norm(np.subtract(*flat[triangles[:, :2].T]), axis=1)
    side = 0.6 * np.median(sides[sides > 0]) * np.sqrt(len(triangles) / most)
    while True:
        cubes = ((flat - flat.min(0)) // side).astype(int)
        owners = np.unique(np.ravel_multi_index(cubes.T, cubes.max(0) + 1), return_inverse=True)[1]
        merged = np.sort(owners[triangles], axis=1)
        kept = np.flatnonzero((np.diff(merged) > 0).all(1))
        kept = kept[np.unique(merged[kept], axis=0, return_index=True)[1]]
        if len(kept) <= most:
            break
        side *= 1.02 * np.sqrt(len(kept) / most)
    sums = np.zeros((owners.max() + 1, vertices.shape[1]))
    np.add.at(sums, owners, vertices)
    return sums / np.bincount(owners)[:, None], merged[kept], kept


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
