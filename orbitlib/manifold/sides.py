"""Whether a surface is terrain, which of its sides is positive, and where it ends."""

from __future__ import annotations

from abc import abstractmethod
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from scipy.sparse import coo_array, csgraph, csr_array
from scipy.spatial import KDTree

from orbitlib.manifold.fitted import UP, Manifold, Projection
from orbitlib.manifold.frame import distances, unit_vectors

_TERRAIN_SAMPLES = (32_768, 4096, 512)
_LEVEL = np.cos(np.radians(30))
"""Ground is mostly less steep than this, and an object that was scanned from one side is not."""


def has_one_height(sample: np.ndarray, exceptions: float) -> bool:
    """Whether shuffled points are terrain: under that share of them lie on walls or in layers.

    They are judged at the finest spacing at which they form sheets. Points that never do, such as
    those of trees, suit no chart, and level ones are the quickest.
    """
    for size in _TERRAIN_SAMPLES:
        points = np.unique(sample[:size], axis=0)
        if len(points) < 16:
            break
        asked = points[:: 1 + len(points) // 2000]
        if size == _TERRAIN_SAMPLES[0] and np.mean(_is_in_two_sheets(points, asked)) > 0.25:
            return False
        reaches, near = KDTree(points).query(asked, 16)
        offsets = points[near] - points[near].mean(axis=1, keepdims=True)
        variances, axes = np.linalg.eigh(offsets.transpose(0, 2, 1) @ offsets)
        if np.mean(variances[:, 0] > 0.1 * variances.sum(axis=1)) < 0.1:
            is_ground = np.median(np.abs(axes[:, 2, 0])) > _LEVEL
            return bool(np.mean(_is_stacked(points, asked, reaches, is_ground)) < exceptions)
    return bool(sample[:, 2].std() < 0.5 * sample[:, :2].std(axis=0).max())


def _is_in_two_sheets(points: np.ndarray, asked: np.ndarray) -> np.ndarray:
    """Where neighbours in plan lie on both sides of a plane and none in it, as on a thin shell.

    Sheets that are much closer than their points may be one whose heights were rounded.
    """
    reaches, near = KDTree(points[:, :2]).query(asked[::4, :2], min(32, len(points)))
    offsets = points[near] - asked[::4, None]
    terms = np.insert(offsets[..., :2], 0, reaches[:, -1:], axis=2)
    rises = (offsets[..., 2:] - terms @ (np.linalg.pinv(terms) @ offsets[..., 2:]))[..., 0]
    upper, lower = (np.ma.masked_less(sign * rises, 0) for sign in (1, -1))
    gaps, spreads = upper.mean(axis=1) + lower.mean(axis=1), (upper.std(axis=1), lower.std(axis=1))
    is_parted = (np.maximum(*spreads) < 0.2 * gaps) & (gaps > 0.1 * reaches[:, -1])
    return np.ma.filled(is_parted & (np.minimum(upper.count(1), lower.count(1)) > 7), False)


def _is_stacked(
    points: np.ndarray, asked: np.ndarray, reaches: np.ndarray, is_ground: bool
) -> np.ndarray:
    """Which points lie on a wall, or in layers: their neighbours in plan are far off in height.

    On ground, two kinds do not count. An outlier is part of no sheet. At a step that was scanned
    from above, the far neighbours lie to one side, and do not crowd together as a wall's do.
    """
    plan_reaches, near = KDTree(points[:, :2]).query(asked[:, :2], reaches.shape[1])
    offsets = points[near] - asked[:, None]
    is_far = np.abs(offsets[..., 2]) > 1.5 * reaches[:, 8:9]
    is_in_sheet = reaches[:, -1] < 1.5 * np.quantile(reaches[:, -1], 0.75)
    is_no_step = plan_reaches[:, -1] < 0.5 * reaches[:, -1]
    for sign in (1, -1):
        is_no_step |= is_surrounded(offsets, is_far & (sign * offsets[..., 2] > 0))
    return is_far[:, :5].any(axis=1) & (is_in_sheet & is_no_step if is_ground else True)


def is_surrounded(offsets: np.ndarray, is_used: np.ndarray | bool = True) -> np.ndarray:
    """Whether, in plan, no straight line parts each point from its neighbours (n, k, 2 or 3)."""
    angles = np.sort(np.where(is_used, np.arctan2(offsets[..., 1], offsets[..., 0]), np.nan))
    last = np.fmax.reduce(angles, axis=1)
    widest = np.fmax(np.fmax.reduce(np.diff(angles), axis=1), angles[:, 0] + 2 * np.pi - last)
    return np.asarray(widest < np.pi)


class Normals(NamedTuple):
    """Unit `normals` at `places` all over a surface. Those of one of the `patches` agree in side.

    Each place stands for one of the `areas`, and its vote on a side has one of the `weights`.
    Places that lie closer than their `spacings` are taken to coincide.
    """

    places: np.ndarray
    normals: np.ndarray
    patches: np.ndarray
    areas: np.ndarray
    weights: np.ndarray
    spacings: np.ndarray

    def sides(self, least_upward: float) -> np.ndarray:
        """1 or −1 for each patch, passed on between the neighbours that agree most clearly.

        Then each separate piece takes its upper side if its mean normal rises by `least_upward`,
        and otherwise its outer.
        """
        places, normals, patches, areas = self[:4]
        votes, sides = self._votes(), np.ones(patches.max() + 1)
        costs = abs(votes)
        costs.eliminate_zeros()
        costs.data = 1 / (costs.data + 1e-9)
        forest = csgraph.minimum_spanning_tree(costs)
        pieces = csgraph.connected_components(forest, directed=False)[1]
        rows = votes.indptr[1:-1]
        neighbours, agreements = np.split(votes.indices, rows), np.split(votes.data, rows)
        for root in np.unique(pieces, return_index=True)[1]:
            order, parents = csgraph.breadth_first_order(forest, root, directed=False)
            for patch in order[1:]:
                (agreement,) = agreements[patch][neighbours[patch] == parents[patch]]
                sides[patch] = sides[parents[patch]] * np.sign(agreement)
            for patch in np.tile(order, 2):  # one false link must not outvote the other neighbours
                sides[patch] = np.sign(agreements[patch] @ sides[neighbours[patch]]) or sides[patch]
            own = pieces[patches] == pieces[root]
            facing = normals[own] * (sides[patches[own]] * areas[own])[:, None]
            upward = facing[:, 2].sum() / areas[own].sum()
            outward = (facing * (places[own] - np.average(places[own], 0, areas[own]))).sum()
            sides[order] *= 1 if (upward if abs(upward) > least_upward else outward) >= 0 else -1
        return sides.astype(np.int8)

    def _votes(self) -> csr_array:
        """For each pair of patches, how clearly their normals are of one side, or of opposite ones.

        A normal is mirrored in the plane halfway to its neighbour. That carries a side round a
        crease, and from the front of a thin sheet to its back.
        """
        places, normals, patches, _, weights, spacings = self
        second = KDTree(places).query(places, np.arange(1, min(len(places), 20) + 1))[1]
        first, ranks = np.nonzero(patches[second] != patches[:, None])
        second = second[first, ranks]
        chords = places[second] - places[first]
        lengths = np.linalg.norm(chords, axis=1)
        rises = [
            (normals[end] * chords).sum(axis=1) / (lengths + 1e-300) for end in (first, second)
        ]
        cosines = (normals[first] * normals[second]).sum(axis=1) - 2 * rises[0] * rises[1]
        # Two patches of one sheet lie on each other, and the chord between those has no direction.
        is_apart = lengths > 0.8 * np.maximum(spacings[first], spacings[second])
        each = is_apart * cosines**3 * weights[first] * weights[second]
        pairs = tuple(patches[end].astype(np.int32) for end in (first, second))  # as csgraph needs
        votes = coo_array((each, pairs), (patches.max() + 1,) * 2).tocsr()
        return votes + votes.T


class Unblended(Manifold):
    """A manifold that saves neither its sides nor its edge, but finds them from its anchors."""

    @abstractmethod
    def linearise(self, times: np.ndarray, charts: Any) -> tuple[np.ndarray, np.ndarray]:
        """The points (n, d), and the tangents (n, m, d) there."""

    @abstractmethod
    def anchors(self) -> tuple[np.ndarray, Any]:
        """The times and charts of some thousands of places among the data."""

    @cached_property
    def _places(self) -> KDTree:
        return KDTree(self.decode(*self.anchors()))

    @cached_property
    def _reach(self) -> float:
        """How far the scanned area reaches from an anchor."""
        tree = self._places
        gaps = tree.query(tree.data[:: 1 + tree.n // 2000], [min(6, tree.n)])[0]
        return 1.5 * float(np.quantile(gaps, 0.99))

    @cached_property
    def is_terrain(self) -> bool:
        """For a file that does not say, the rule by which its errors were signed and stored."""
        if not self.has_sides:
            return False
        spread = self._places.data.std(axis=0)
        is_level = np.mean(np.abs(self._normals[:, 2]) > 0.5) > 0.8
        return bool(is_level or spread[2] < 0.15 * np.linalg.norm(spread) or self._places.n < 2)

    @cached_property
    def _normals(self) -> np.ndarray:
        return _unit_normals(self.linearise(*self.anchors())[1])

    @cached_property
    def _oriented_normals(self) -> np.ndarray:
        """At the anchors. Each is a patch of its own, since an orbit turns over at a pole."""
        ones = np.ones(count := self._places.n)
        found = Normals(self._places.data, self._normals, np.arange(count), ones, ones, 0 * ones)
        return self._normals * found.sides(least_upward=0.3)[:, None]

    def positive_side(self, points: np.ndarray) -> np.ndarray:
        return UP if self.is_terrain else self._oriented_normals[self._places.query(points)[1]]

    def _tangent_planes(self, times: np.ndarray, charts: Any) -> tuple[np.ndarray, np.ndarray]:
        """The points at these times, and the unit normals on their positive side."""
        places, tangents = self.linearise(times, charts)
        normals = _unit_normals(tangents)
        is_reversed = (normals * self.positive_side(places)).sum(axis=1, keepdims=True) < 0
        return places, np.where(is_reversed, -normals, normals)

    def project(self, points: np.ndarray) -> Projection:
        times, charts = self.encode(points)
        if not self.has_sides:
            nearest = self.decode(times, charts)
            return Projection(times, charts, nearest, distances(points, nearest))
        nearest, normals = self._tangent_planes(times, charts)
        errors, rises = distances(points, nearest), ((points - nearest) * normals).sum(axis=1)
        # Past an edge, a point is off to the side of its nearest point, or that is far from data.
        is_beside = errors**2 - rises**2 > np.maximum(0.5 * errors, 0.1 * self._reach) ** 2
        covered = ~is_beside & (self._places.query(nearest)[0] <= self._reach)
        signed = np.where(covered, np.copysign(errors, rises), np.nan)
        dz = np.full(len(points), np.nan)
        if self.is_terrain:
            dz[covered] = self._heights_above(points[covered], nearest[covered], normals[covered])
        return Projection(times, charts, nearest, errors, signed, covered, dz)

    def _heights_above(
        self, points: np.ndarray, nearest: np.ndarray, normals: np.ndarray
    ) -> np.ndarray:
        """Heights above terrain, by Newton's method down each vertical."""
        under, rows = points.copy(), np.arange(len(points))
        for _ in range(3):
            rises = ((under[rows] - nearest) * normals).sum(axis=1)
            steps = rises / np.maximum(normals[:, 2], 0.05)
            under[rows, 2] -= steps
            if not len(rows := rows[np.abs(steps) > 1e-3 * self.frame.scale.mean()]):
                break
            nearest, normals = self._tangent_planes(*self.encode(under[rows]))
        return points[:, 2] - under[:, 2]


def _unit_normals(tangents: np.ndarray) -> np.ndarray:
    return unit_vectors(np.cross(tangents[:, 0], tangents[:, 1]))
