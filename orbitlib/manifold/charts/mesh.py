"""Any fitted surface as triangles, over the data only.

A manifold gives grids of vertices, which are connected here. A blended surface that is no terrain
lies over no one plane, so its grid is of cubes, in which the blend's zeros are found.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
from scipy.sparse import coo_array, csgraph
from scipy.spatial import KDTree

from orbitlib.manifold.charts.atlas import grid_times
from orbitlib.manifold.charts.spline.blend import Blend
from orbitlib.manifold.charts.spline.surface import Surface
from orbitlib.manifold.fitted import Manifold, MeshGrid

_MOST_CUBES = 1_000_000
_FRAGMENT = 1000
"""A separate body of fewer triangles is left out, unless it is a twentieth of the largest."""
_GAP = 6
_BITS = 20
_CORNERS = np.array([(x << 2 * _BITS) + (y << _BITS) + z for x, y, z in np.ndindex(2, 2, 2)])
_TETRAHEDRA = np.array([np.cumsum([0, *steps]) for steps in itertools.permutations([4, 2, 1])])
"""The six that fill a cube, and meet those of the next cube face to face."""


class MeshPiece(NamedTuple):
    """A part of a mesh. Each vertex has a chart and a key. Those of different pieces with one key
    are one vertex, unless it is −1."""

    vertices: np.ndarray
    triangles: np.ndarray
    charts: np.ndarray
    keys: np.ndarray


def mesh_pieces(manifold: Manifold, most: float) -> Iterator[MeshPiece]:
    """Triangles that face the positive side, on grids of about `most` nodes."""
    if isinstance(manifold, Surface) and not manifold.is_terrain:
        yield _contour(manifold, most)
        return
    for grid in manifold.grids(most):
        if len(triangles := _connected(grid.has_vertex)):
            triangles = _facing(manifold, grid, triangles) if manifold.has_sides else triangles
            yield _piece(grid.vertices, triangles, grid.charts, grid.keys)


def joined(pieces: Iterable[MeshPiece]) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Each piece's new vertices, and its triangles by the numbers of all the vertices so far."""
    count, known = 0, dict[int, int]()
    for vertices, triangles, _, keys in pieces:
        numbers, shared = np.full(len(keys), -1), np.flatnonzero(keys >= 0)
        numbers[shared] = [known.get(key, -1) for key in keys[shared].tolist()]
        is_new = numbers < 0
        numbers[is_new] = count + np.arange(is_new.sum())
        count += int(is_new.sum())
        known.update(zip(keys[shared].tolist(), numbers[shared].tolist(), strict=True))
        yield vertices[is_new], numbers[triangles]


def _connected(has_vertex: np.ndarray) -> np.ndarray:
    """Two triangles for each square of a grid that has all its corners."""
    numbers = np.where(has_vertex, has_vertex.cumsum().reshape(has_vertex.shape) - 1, -1)
    squares = np.dstack([numbers[:-1, :-1], numbers[1:, :-1], numbers[1:, 1:], numbers[:-1, 1:]])
    return squares[squares.min(axis=2) >= 0][:, [0, 1, 2, 0, 2, 3]].reshape(-1, 3)


def _facing(manifold: Manifold, grid: MeshGrid, triangles: np.ndarray) -> np.ndarray:
    """The triangles, each turned to the positive side. A grid turns over at an orbit's pole."""
    a, b, c = grid.vertices[triangles.T]
    facing = (np.cross(b - a, c - a) * manifold.positive_side(a)).sum(axis=1, keepdims=True)
    return np.where(facing < 0, triangles[:, ::-1], triangles)


def _piece(
    vertices: np.ndarray, triangles: np.ndarray, charts: np.ndarray, keys: np.ndarray | None = None
) -> MeshPiece:
    """The piece, without the vertices that no triangle uses."""
    used, numbers = np.unique(triangles, return_inverse=True)
    keys = np.full(len(used), -1) if keys is None else keys[used]
    return MeshPiece(vertices[used], numbers.reshape(triangles.shape), charts[used], keys)


def _contour(surface: Surface, most: float) -> MeshPiece:
    """The blend's zeros, by marching tetrahedra."""
    areas, cells = surface.blend.domain_areas, surface.blend.cells
    side = np.sqrt(areas.sum() / min((areas / cells**2).sum(), most, _MOST_CUBES))
    blend = Blend(surface.charts, surface.blend.sides, False, band=2.5 * side)
    origin = blend.bounds[0].min(axis=0) - 16 * side * (1 + 1 / np.pi)

    def placed(nodes: np.ndarray) -> np.ndarray:
        return origin + side * ((nodes[..., None] >> [2 * _BITS, _BITS, 0]) % 2**_BITS)

    times = [
        grid_times(chart)[:: max(1, int((side / cell) ** 2))]
        for chart, cell in zip(blend.charts, cells, strict=True)
    ]
    owners = np.repeat(np.arange(len(times)), list(map(len, times)))
    seeds = blend.on_charts(np.concatenate(times), owners)
    cubes = np.unique(((seeds - origin) / side).astype(int) @ _CORNERS[[4, 2, 1]])
    seen, found = np.empty(0, int), []
    while len(cubes):  # spread to the neighbours of the cubes that the surface passes through
        nodes, corners = np.unique(cubes[:, None] + _CORNERS, return_inverse=True)
        values = blend(placed(nodes)).values[corners.reshape(-1, 8)]
        is_crossed = (values.min(axis=1) <= 0) & (values.max(axis=1) > 0)
        found.append((cubes[is_crossed], values[is_crossed]))
        seen = np.sort(np.concatenate([seen, cubes]), kind="stable")
        near = np.unique(cubes[is_crossed, None] + [*_CORNERS[[4, 2, 1]], *-_CORNERS[[4, 2, 1]]])
        cubes = near[seen[np.searchsorted(seen, near) % len(seen)] != near]
    cubes, values = map(np.concatenate, zip(*found, strict=True))
    corners = (cubes[:, None] + _CORNERS)[:, _TETRAHEDRA].reshape(-1, 4)
    nodes, corners = np.unique(corners, return_inverse=True)
    heights = np.empty(len(nodes))
    heights[corners.reshape(-1, 4)] = values[:, _TETRAHEDRA].reshape(-1, 4)
    vertices, triangles = _crossings(placed(nodes), heights, corners.reshape(-1, 4))
    charts = blend(vertices).charts
    triangles, extents = _without_fragments(
        vertices, triangles[(charts[triangles] >= 0).all(axis=1)]
    )
    scanned = KDTree(seeds)
    for loop in _holes(triangles):
        # A hole no wider than a gap among the points is a flaw of the blend, and not the scan's.
        middle = vertices[loop].mean(axis=0)
        gaps, near = scanned.query(np.vstack([middle, (vertices[loop] + middle) / 2]))
        is_flaw = (gaps < _GAP * np.maximum(blend.cells[owners[near]], side)).all()
        if is_flaw and np.ptp(vertices[loop], axis=0).max() < extents[loop[0]] / 3:
            fan = np.column_stack([np.roll(loop, -1), loop, np.full(len(loop), len(vertices))])
            vertices, triangles = np.vstack([vertices, middle]), np.vstack([triangles, fan])
            charts = np.append(charts, charts[loop[0]])
    return _piece(surface.frame.lift(vertices), triangles, charts)


def _crossings(
    places: np.ndarray, heights: np.ndarray, tetrahedra: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Vertices where the heights are zero along edges, and one or two triangles a tetrahedron."""
    tetrahedra = np.take_along_axis(tetrahedra, np.argsort(heights[tetrahedra], axis=1), 1)
    below, edges = (heights[tetrahedra] <= 0).sum(axis=1), []
    a, b, c, d = places[tetrahedra].transpose(1, 0, 2)
    is_mirrored = (np.cross(b - a, c - a) * (d - a)).sum(axis=1) < 0
    for count, pairs in (
        (1, [(0, 1), (0, 2), (0, 3)]),
        (2, [(0, 2), (0, 3), (1, 3)]),
        (2, [(0, 2), (1, 3), (1, 2)]),
        (3, [(0, 3), (1, 3), (2, 3)]),
    ):
        keys = tetrahedra[below == count][:, pairs] @ [len(places), 1]
        edges.append(np.where(is_mirrored[below == count, None], keys[:, ::-1], keys))
    keys, triangles = np.unique(np.concatenate(edges), return_inverse=True)
    inner, outer = np.divmod(keys, len(places))
    # Off the ends, so that no two vertices coincide.
    shares = (heights[inner] / (heights[inner] - heights[outer])).clip(0.01, 0.99)[:, None]
    return places[inner] + shares * (places[outer] - places[inner]), triangles.reshape(-1, 3)


def _without_fragments(
    vertices: np.ndarray, triangles: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The triangles without the tiny bodies that the charts' fading margins can leave, and for each
    vertex, the extent of its body."""
    ends = np.sort([triangles.ravel(), np.roll(triangles, -1, axis=1).ravel()], axis=0)
    edges = np.unique(ends[0] * 2**31 + ends[1], return_inverse=True)[1]
    size = len(triangles) + len(edges)
    links = (np.repeat(np.arange(len(triangles)), 3), len(triangles) + edges)
    graph = coo_array((np.ones(len(edges)), links), (size, size))
    bodies = csgraph.connected_components(graph)[1][: len(triangles)]
    sizes, extents = np.bincount(bodies), np.zeros(len(vertices))
    is_large = sizes >= min(_FRAGMENT, sizes.max(initial=0) / 20)
    for body in np.flatnonzero(is_large & (sizes > 0)):
        own = triangles[bodies == body].ravel()
        extents[own] = np.maximum(extents[own], np.ptp(vertices[own], axis=0).max())
    return triangles[is_large[bodies]], extents


def _holes(triangles: np.ndarray) -> Iterator[np.ndarray]:
    """The loops of edges that have a triangle on one side only. None passes a vertex twice."""
    starts, ends = triangles.ravel(), np.roll(triangles, -1, axis=1).ravel()
    is_open = ~np.isin(starts * 2**31 + ends, ends * 2**31 + starts, assume_unique=True)
    onwards: dict[int, list[int]] = {}
    for start, end in zip(starts[is_open].tolist(), ends[is_open].tolist(), strict=True):
        onwards.setdefault(start, []).append(end)
    for first in onwards:
        path, ranks = [first], {first: 0}
        while onwards[path[-1]]:
            if (vertex := onwards[path[-1]].pop()) in ranks:
                yield np.array(path[ranks[vertex] :])
                while path[-1] != vertex:
                    del ranks[path.pop()]
            else:
                ranks[vertex] = len(path)
                path.append(vertex)
