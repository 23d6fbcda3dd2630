"""Make the charts agree on which side of the surface is positive."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from scipy.sparse import coo_array, csgraph, csr_array
from scipy.spatial import KDTree

from orbitlib.manifold.charts.spline.blend import Blend
from orbitlib.manifold.charts.spline.chart import SplineChart

_PLACES = 300
_MOST_PLACES = 500_000


def sides_of(charts: Sequence[SplineChart]) -> np.ndarray:
    """1 or −1 for each chart. A side is passed on between the neighbours that agree most clearly.

    Then each separate piece takes its upper side if it has one, and otherwise its outer.
    """
    count, most = len(charts), int(np.clip(_MOST_PLACES / len(charts), 20, _PLACES))
    blend, sides = Blend(charts, np.ones(count), is_level=False), np.ones(count)
    times = [np.random.default_rng(0).permutation(blend.middles(n))[:most] for n in range(count)]
    sizes = np.array(list(map(len, times)))
    owners = np.repeat(np.arange(count), sizes)
    areas = (np.array([chart.domain.sum() for chart in charts]) / sizes * blend.cells**2)[owners]
    places = blend.on_charts(np.concatenate(times), owners)
    own = blend.above(places, owners)
    normals, doubts = own.gradients.T, own.errors / blend.spacings[owners] + 0.1
    votes = _votes(places, normals, owners, doubts, blend.spacings[owners])
    costs = abs(votes)
    costs.eliminate_zeros()
    costs.data = 1 / (costs.data + 1e-9)
    forest = csgraph.minimum_spanning_tree(costs)
    pieces = csgraph.connected_components(forest, directed=False)[1]
    for root in np.unique(pieces, return_index=True)[1]:
        order, parents = csgraph.breadth_first_order(forest, root, directed=False)
        for chart in order[1:]:
            sides[chart] = sides[parents[chart]] * np.sign(votes[chart, parents[chart]])
        for chart in np.tile(
            order, 2
        ):  # one false link must not outvote a chart's other neighbours
            sides[chart] = np.sign(votes[[chart]] @ sides)[0] or sides[chart]
        rows = pieces[owners] == pieces[root]
        facing = normals[rows] * (sides[owners[rows]] * areas[rows])[:, None]
        upward = facing[:, 2].sum() / areas[rows].sum()
        outward = (facing * (places[rows] - np.average(places[rows], 0, areas[rows]))).sum()
        sides[order] *= 1 if (upward if abs(upward) > 0.1 else outward) >= 0 else -1
    return sides.astype(np.int8)


def _votes(
    places: np.ndarray,
    normals: np.ndarray,
    owners: np.ndarray,
    doubts: np.ndarray,
    spacings: np.ndarray,
) -> csr_array:
    """For each pair of charts, how clearly their normals are of one side, or of opposite sides.

    A normal is mirrored in the plane halfway to its neighbour. That carries a side round a crease,
    and from the front of a thin sheet to its back.
    """
    second = KDTree(places).query(places, np.arange(1, min(len(places), 20) + 1))[1]
    first, ranks = np.nonzero(owners[second] != owners[:, None])
    second = second[first, ranks]
    chords = places[second] - places[first]
    lengths = np.linalg.norm(chords, axis=1)
    rises = [(normals[ends] * chords).sum(axis=1) / (lengths + 1e-300) for ends in (first, second)]
    cosines = (normals[first] * normals[second]).sum(axis=1) - 2 * rises[0] * rises[1]
    # Two charts of one sheet lie on each other, and the chord between those has no direction.
    is_apart = lengths > 0.8 * np.maximum(spacings[first], spacings[second])
    each = is_apart * cosines**3 / (doubts[first] * doubts[second])
    votes = coo_array((each, (owners[first], owners[second])), (owners.max() + 1,) * 2).tocsr()
    return votes + votes.T
