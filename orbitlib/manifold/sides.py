"""Which side of a surface is positive, and where it ends, for one that is not blended."""

from __future__ import annotations

import numpy as np
from scipy.sparse import coo_array, csgraph
from scipy.spatial import KDTree

MOST_PLACES = 50_000


def normals_of(tangents: np.ndarray) -> np.ndarray:
    normals = np.cross(tangents[:, 0], tangents[:, 1])
    return normals / np.maximum(np.linalg.norm(normals, axis=1, keepdims=True), 1e-300)


class Sides:
    """A surface's orientation, from places spread over it and the tangents (n, 2, 3) there.

    On terrain, up is positive. On any other surface one side is followed from neighbour to
    neighbour: the upper if it has one, and otherwise the outer.
    """

    def __init__(self, places: np.ndarray, tangents: np.ndarray) -> None:
        normals, spread = normals_of(tangents), places.std(axis=0)
        is_level = np.mean(np.abs(normals[:, 2]) > 0.5) > 0.8
        self.is_terrain = is_level or spread[2] < 0.15 * np.linalg.norm(spread) or len(places) < 2
        self._tree = KDTree(places)
        reaches = self._tree.query(places[:: 1 + len(places) // 2000], [min(6, len(places))])[0]
        self._reach = 1.5 * float(np.quantile(reaches, 0.99))
        if not self.is_terrain:
            self._normals = _oriented(places, normals, self._tree)

    def covers(self, nearest: np.ndarray, rises: np.ndarray, errors: np.ndarray) -> np.ndarray:
        """Whether points lie over the scanned area, from their `rises` along the normals.

        Past an edge, a point is off to the side of its nearest point, or that is far from the data.
        """
        is_beside = errors**2 - rises**2 > np.maximum(0.5 * errors, 0.1 * self._reach) ** 2
        return ~is_beside & (self._tree.query(nearest)[0] <= self._reach)

    def outward(self, places: np.ndarray, tangents: np.ndarray) -> np.ndarray:
        """Unit normals at these places of the surface, on its positive side."""
        normals = normals_of(tangents)
        guide = [0, 0, 1] if self.is_terrain else self._normals[self._tree.query(places)[1]]
        return np.where((normals * guide).sum(axis=1, keepdims=True) < 0, -normals, normals)


def _oriented(places: np.ndarray, normals: np.ndarray, tree: KDTree) -> np.ndarray:
    """Normals made to agree along a spanning tree that prefers parallel, adjacent neighbours."""
    count = len(places)
    second = tree.query(places, np.arange(2, min(count, 12) + 1))[1]
    first, second = np.repeat(np.arange(count), second.shape[1]), second.ravel()
    chords = places[second] - places[first]
    lengths = np.linalg.norm(chords, axis=1) + 1e-300
    across = np.abs((chords * normals[first]).sum(axis=1)) / lengths
    costs = 1.001 - np.abs((normals[first] * normals[second]).sum(axis=1)) + across
    forest = csgraph.minimum_spanning_tree(coo_array((costs, (first, second)), (count, count)))
    pieces = csgraph.connected_components(forest, directed=False)[1]
    normals, centre = normals.copy(), places.mean(axis=0)
    for root in np.unique(pieces, return_index=True)[1]:
        order, parents = csgraph.breadth_first_order(forest, root, directed=False)
        for place in order[1:]:
            normals[place] *= 1 if normals[place] @ normals[parents[place]] >= 0 else -1
        upward = normals[order, 2].mean()
        outward = (normals[order] * (places[order] - centre)).sum()
        normals[order] *= 1 if (upward if abs(upward) > 0.3 else outward) >= 0 else -1
    return normals
