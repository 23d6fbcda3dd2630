"""A blended surface as triangles, over the scanned area only."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

import numpy as np
from scipy.sparse import coo_array, csgraph
from scipy.spatial import KDTree

from orbitlib.manifold.charts.spline.blend import Blend
from orbitlib.manifold.fitted import Piece

_BLOCK = 256
_MOST_CUBES = 1_000_000
_SCRAP = 1000
_GAP = 6
_BITS = 20
_CORNERS = np.array([(x << 2 * _BITS) + (y << _BITS) + z for x, y, z in np.ndindex(2, 2, 2)])
_TETRAHEDRA = np.array([np.cumsum([0, *steps]) for steps in itertools.permutations([4, 2, 1])])
"""The six that fill a cube, and meet those of the next cube face to face."""


def mesh_pieces(blend: Blend, most: float = np.inf) -> Iterator[Piece]:
    """Triangles that face the positive side, on a grid of at `most` about so many squares."""
    areas = np.array([chart.domain.sum() for chart in blend.charts]) * blend.cells**2
    if not blend.is_level:
        side = np.sqrt(areas.sum() / (areas / blend.cells**2).sum())
        yield _contour(blend, max(side, np.sqrt(areas.sum() / min(most, _MOST_CUBES))))
        return
    side = min(np.quantile(blend.knot_spacings, 0.1) / 2, np.median(blend.cells))
    most = min(most, max(6 * sum(chart.count for chart in blend.charts), 100_000))
    yield from _blocks(blend, max(side, np.sqrt(areas.sum() / most)))


def _blocks(blend: Blend, side: float) -> Iterator[Piece]:
    """Terrain on an even grid."""
    low, high = (np.floor(ends[:, :2] / (_BLOCK * side)).astype(int) for ends in blend.bounds)
    blocks = {
        block
        for first, last in zip(low.tolist(), (high + 1).tolist(), strict=True)
        for block in itertools.product(*map(range, first, last))
    }
    nodes = np.indices((_BLOCK + 1, _BLOCK + 1)).reshape(2, -1).T
    a = np.flatnonzero((nodes < _BLOCK).all(axis=1))
    squares = np.column_stack([a, a + _BLOCK + 1, a + _BLOCK + 2, a + 1])
    is_border = (nodes % _BLOCK == 0).any(axis=1)
    for block in sorted(blocks):
        at = nodes + np.multiply(block, _BLOCK)
        places, found = blend.settle(np.pad(at * side, ((0, 0), (0, 1))))
        whole = squares[(found.charts[squares] >= 0).all(axis=1)]
        if len(whole):
            used, triangles = np.unique(whole[:, [0, 1, 2, 0, 2, 3]], return_inverse=True)
            keys = np.where(is_border, (at - low.min(axis=0) * _BLOCK) @ [2**31, 1], -1)
            yield Piece(places[used], triangles.reshape(-1, 3), found.charts[used], keys[used])


def _contour(narrow: Blend, side: float) -> Piece:
    """Any other surface, by marching tetrahedra."""
    blend = Blend(narrow.charts, narrow.sides, False, band=2.5 * side)
    origin = blend.bounds[0].min(axis=0) - 16 * side * (1 + 1 / np.pi)

    def placed(nodes: np.ndarray) -> np.ndarray:
        return origin + side * ((nodes[..., None] >> [2 * _BITS, _BITS, 0]) % 2**_BITS)

    times = [
        blend.middles(number)[:: max(1, int((side / cell) ** 2))]
        for number, cell in enumerate(blend.cells)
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
    triangles, extents = _without_scraps(vertices, triangles[(charts[triangles] >= 0).all(axis=1)])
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
    used, triangles = np.unique(triangles, return_inverse=True)
    return Piece(vertices[used], triangles.reshape(-1, 3), charts[used], np.full(len(used), -1))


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


def _without_scraps(vertices: np.ndarray, triangles: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The triangles without the tiny bodies that the charts' fading margins can leave, and for each
    vertex, the extent of its body."""
    ends = np.sort([triangles.ravel(), np.roll(triangles, -1, axis=1).ravel()], axis=0)
    edges = np.unique(ends[0] * 2**31 + ends[1], return_inverse=True)[1]
    size = len(triangles) + len(edges)
    links = (np.repeat(np.arange(len(triangles)), 3), len(triangles) + edges)
    graph = coo_array((np.ones(len(edges)), links), (size, size))
    bodies = csgraph.connected_components(graph)[1][: len(triangles)]
    sizes, extents = np.bincount(bodies), np.zeros(len(vertices))
    is_large = sizes >= min(_SCRAP, sizes.max(initial=0) / 20)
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
