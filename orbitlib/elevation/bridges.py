"""Heights across the holes within a scan, such as a puddle or a pile's dropped top leaves."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
from scipy.sparse import coo_array, csgraph
from scipy.spatial import Delaunay

from orbitlib.manifold.fitted import Elevations

COMPASS = np.array([[1, 0], [0, 1], [-1, 0], [0, -1]])
_STENCIL = np.indices((5, 5)).reshape(2, -1).T - 2


class Bridges:
    """The triangles between a scan's `shore` places (n, 2) that span its holes.

    `seen` gives its `Elevations`, `inland` are places all over it, and `area` is its own.
    """

    def __init__(
        self,
        seen: Callable[[np.ndarray], Elevations],
        shore: np.ndarray,
        inland: np.ndarray,
        spacing: float,
        area: float,
    ) -> None:
        self._origin, self._spacing = shore.mean(axis=0), spacing
        self._mesh = mesh = Delaunay(shore - self._origin, qhull_options="QJ")
        corners = mesh.points[mesh.simplices]
        is_gap = np.isnan(seen(self._origin + corners.mean(axis=1)).z)
        self._areas, radii = _holes(mesh, is_gap, area)
        is_bridge = self._areas > 0
        self.boxes = self._origin + np.sort(corners[is_bridge], axis=1)[:, ::2].swapaxes(0, 1)
        # Wide holes take their slopes from a wide shore, since roughness would tilt a narrow one.
        steps = np.zeros(len(shore))
        np.maximum.at(steps, mesh.simplices[is_bridge], radii[is_bridge, None] / 6)
        used, self._slopes = np.flatnonzero(steps), np.zeros((len(shore), 2))
        self._shore = seen(shore)
        self._slopes[used] = _slopes(seen, shore[used], steps[used].clip(min=spacing))
        self._lags = spacing * 2.0 ** np.arange(2 + np.log2(max(6 * steps.max() / spacing, 1)))
        self._relief = _relief(seen, inland, self._lags if len(used) else [])

    def at(self, places: np.ndarray) -> tuple[np.ndarray, Elevations]:
        """The rows of the places that lie on a bridge, and what is known there.

        A bridge lies halfway between a flat triangle and the shore's slopes carried on, which is
        exact for a quadratic. Its 95% interval takes in both, and relief that the hole could hide.
        """
        mesh, places = self._mesh, places - self._origin
        triangles = mesh.find_simplex(places)
        rows = np.flatnonzero((triangles >= 0) & (self._areas[triangles] > 0))
        triangles, places = triangles[rows], places[rows]
        corners, maps = mesh.simplices[triangles], mesh.transform[triangles]
        shares = np.einsum("nij,nj->ni", maps[:, :2], places - maps[:, 2])
        shares = np.column_stack([shares, 1 - shares.sum(axis=1)]).clip(0, 1)
        offsets = places[:, None] - mesh.points[corners]
        bulges = np.einsum("nc,nck,nck->n", shares, offsets, self._slopes[corners]) / 2
        lags = np.sqrt(np.einsum("nc,nck,nck->n", shares, offsets, offsets))
        z, shore_errors = ((shares * each[corners]).sum(axis=1) for each in self._shore[:2])
        relief = np.interp(lags, self._lags, self._relief) if len(rows) else lags
        errors = np.sqrt((bulges / 1.96) ** 2 + relief**2 + shore_errors**2)
        areas = np.full(len(rows), self._spacing**2)
        return rows, Elevations(z + bulges, errors, errors, areas, self._areas[triangles])


def _holes(mesh: Delaunay, is_gap: np.ndarray, most: float) -> tuple[np.ndarray, np.ndarray]:
    """For each triangle, the area of the hole that it spans or 0, and that hole's radius.

    A gap is a hole if an empty disc in it, pushed away from the shore as it grows, comes to rest
    and does not escape. So a bay with a narrow mouth is one. The disc must stay under `most` in
    area, so that the land inside a ring road is none.
    """
    corners, numbers = mesh.points[mesh.simplices], np.arange(len(is_gap))
    sides = np.roll(corners, 1, axis=1) - np.roll(corners, 2, axis=1)
    squares, areas = np.square(sides).sum(axis=2), np.abs(np.linalg.det(sides[:, :2])) / 2
    radii = np.sqrt(squares.prod(axis=1)) / np.maximum(4 * areas, 1e-300)
    # The disc through an obtuse triangle's corners leaves by its longest side.
    is_obtuse = 2 * squares.max(axis=1) > 1.001 * squares.sum(axis=1)
    ends = np.where(is_obtuse, mesh.neighbors[numbers, squares.argmax(axis=1)], numbers)
    ends, radii = np.append(ends, -1), np.append(radii, np.inf)
    for _ in range(len(ends).bit_length()):
        ends = ends[ends]
    radii = radii[ends[:-1]]
    is_hole = is_gap[ends[:-1]] & (radii < np.sqrt(most / np.pi))
    first, side = np.nonzero(is_hole[:, None] & is_hole[mesh.neighbors] & (mesh.neighbors >= 0))
    links = coo_array(
        (np.ones(len(first)), (first, mesh.neighbors[first, side])), (len(areas),) * 2
    )
    holes = csgraph.connected_components(links, directed=False)[1]
    return is_hole * np.bincount(holes, areas)[holes], radii


def _slopes(
    seen: Callable[[np.ndarray], Elevations], places: np.ndarray, steps: np.ndarray
) -> np.ndarray:
    """Those (n, 2) of a plane through the ground within two steps of each place."""
    around = places[:, None] + steps[:, None, None] * _STENCIL
    heights = seen(around.reshape(-1, 2)).z.reshape(around.shape[:2])
    rises = heights - heights[:, len(_STENCIL) // 2, None]
    terms = np.insert(_STENCIL, 0, 1, axis=1) * np.isfinite(rises)[..., None]
    return (np.linalg.pinv(terms) @ np.nan_to_num(rises)[..., None])[:, 1:, 0] / steps[:, None]


def _relief(
    seen: Callable[[np.ndarray], Elevations], places: np.ndarray, lags: np.ndarray | list[float]
) -> np.ndarray:
    """For each lag, the RMS by which the seen ground departs from its mean that far around."""
    found, heights = [0.0], seen(places).z
    for lag in lags:
        around = seen((places + lag * COMPASS[:, None]).reshape(-1, 2)).z.reshape(4, -1)
        gaps = heights - around.mean(axis=0)
        gaps = gaps[np.isfinite(gaps)]
        found.append(max(np.sqrt(np.mean(gaps**2)), found[-1]) if len(gaps) > 20 else 2 * found[-1])
    return np.array(found[1:])
