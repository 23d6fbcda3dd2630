"""One chart of a surface, with grids that say where it has data and how sure its heights are."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from scipy import ndimage
from scipy.spatial import ConvexHull, KDTree
from scipy.spatial.distance import cdist

from orbitlib.manifold.charts.cells import FEWEST_POINTS

BLEND = 3
"""A chart's share of the surface fades to nothing over this many grid cells past its domain."""

DEEP = 12
"""The greatest depth that is kept, in eighths of a grid cell."""

_NEIGHBOURS = 12
_HULL_RIM, _BAY_RIM = 0.25, 0.9
"""How far terrain reaches past its last points, in spacings. A disc sinks between them, and a
straight edge does not."""
_MOST_CELLS = 64 * 64
_GAP = 1.8
_CHANCE_GAP = 1.8
"""In spacings. An empty disc of this radius comes about once in 25,000 places."""


@dataclass(frozen=True, eq=False)
class SplineChart:
    """The graph centre + [half ⊙ t, h(t)] · axes, for times t in [−1, 1]².

    h is a bicubic B-spline, whose coefficients are `step` × `weights`. `domain` is a grid over the
    times, true where the chart answers for the surface. In each of its cells, a new point's height
    is expected to be off by `noise` × 2^(`grades` / 2), and the share `leverage` of that
    variance is the spline's own. On terrain, `counts` has each cell's points, and `depths` place
    the scan's edge between the cells' middles. `spacing` is the side of the area that a point has
    to itself, and `digest` identifies the cell whose `count` points it was fitted to.
    Off terrain, its share of the blend is halved at `fade` and twice its noise from its own sheet.
    """

    centre: np.ndarray
    axes: np.ndarray
    half: np.ndarray
    weights: np.ndarray
    step: float
    domain: np.ndarray
    grades: np.ndarray
    counts: np.ndarray
    depths: np.ndarray
    noise: float
    leverage: float
    spacing: float
    fade: float
    count: int
    digest: int


def spacing_of(points: np.ndarray, is_own: np.ndarray) -> tuple[float, float]:
    """The side of the area that one of a cell's own shuffled points has to itself, and the radius
    of the widest gap among them that is no hole."""
    sample = points[:4096]
    asked, count = points[is_own][:200], min(_NEIGHBOURS, len(sample) - 1)
    reaches = KDTree(sample, balanced_tree=False).query(asked, [count + 1])[0]
    usual, wide = np.quantile(reaches, [0.5, 0.95]) * np.sqrt(len(sample) / len(points))
    return float(usual * np.sqrt(np.pi / count)), float(_GAP * min(wide, 4 * usual))


@dataclass(frozen=True)
class Grid:
    """Square cells of side `cell`, from the corner `low`."""

    low: np.ndarray
    cell: float
    shape: tuple[int, int]

    @classmethod
    def around(cls, places: np.ndarray, spacing: float, margin: float) -> Grid:
        low, high = places.min(axis=0), places.max(axis=0)
        sides = high - low + spacing
        cell = max(spacing, np.sqrt(sides.prod() / _MOST_CELLS), sides.max() / 256)
        # Centred, so that the cells overshoot a tile's straight edges as little as they can.
        counts = (high - low) // cell + 1 + 2 * (np.ceil(margin / cell) + BLEND + 2)
        rows, columns = counts.astype(int).tolist()
        return cls((low + high - counts * cell) / 2, float(cell), (rows, columns))

    @property
    def sides(self) -> np.ndarray:
        return self.cell * np.array(self.shape)

    def middles(self) -> np.ndarray:
        return self.low + self.cell * (np.indices(self.shape).reshape(2, -1).T + 0.5)

    def holds(self, places: np.ndarray) -> np.ndarray:
        x, y = (places - self.low).T / self.sides[:, None]
        return (x >= 0) & (x < 1) & (y >= 0) & (y < 1)

    def cells(self, places: np.ndarray) -> np.ndarray:
        """The number of each place's cell. All lie within."""
        i, j = ((places - self.low) / self.cell).astype(int).T
        return np.minimum(i, self.shape[0] - 1) * self.shape[1] + np.minimum(j, self.shape[1] - 1)

    def sums(self, places: np.ndarray, values: np.ndarray | None = None) -> np.ndarray:
        """The sum of the `values` in each cell, or else the number of places."""
        size = self.shape[0] * self.shape[1]
        return np.bincount(self.cells(places), values, size).reshape(self.shape)


def domain_of(
    places: np.ndarray, is_own: np.ndarray, spacing: float, gap: float
) -> tuple[Grid, np.ndarray]:
    """A grid that leaves room to blend, and its cells that are the chart's domain.

    The scanned area is what a disc of radius `gap` cannot reach without touching a point, and a
    rim of one `spacing`. A chart's domain is the part of it that is nearest to its own points.
    """
    grid = Grid.around(places[is_own], spacing, 2 * gap)
    is_near = grid.holds(places)
    own, others = (grid.sums(places[is_near & which]) for which in (is_own, ~is_own))
    to_own, to_any = (ndimage.distance_transform_edt(n == 0) for n in (own, own + others))
    radius = max(gap / grid.cell, 1.5)
    scanned = ndimage.distance_transform_edt(to_any <= radius) > radius - spacing / grid.cell
    parts, count = ndimage.label(scanned)
    sizes = np.bincount(parts.ravel(), (own + others).ravel(), count + 1)
    is_kept = sizes >= min(FEWEST_POINTS, sizes[1:].max())
    domain = scanned & is_kept[parts] & (to_own <= to_any + 1.5)
    domain = domain if domain.any() else own > 0
    low, high = (end(np.argwhere(domain), axis=0) for end in (np.min, np.max))
    domain = np.pad(domain[low[0] : high[0] + 1, low[1] : high[1] + 1], BLEND)
    return Grid(grid.low + (low - BLEND) * grid.cell, grid.cell, domain.shape), domain


def depths_of(grid: Grid, places: np.ndarray, spacing: float, gap: float) -> np.ndarray:
    """How far each cell's middle lies within the scan, in eighths of a cell and up to `DEEP`.

    The scan ends at the places' convex hull, and at every empty disc wider than `gap`.
    """
    middles, gap = grid.middles(), max(gap, 1.5 * grid.cell)
    sides = ConvexHull(np.tile(places, (1 + 3 // len(places), 1)), qhull_options="QJ").equations
    depths = _HULL_RIM * spacing - (middles @ sides[:, :2].T + sides[:, 2]).max(axis=1)
    is_empty = grid.sums(places[grid.holds(places)]).ravel() == 0
    radii = KDTree(places, balanced_tree=False).query(middles[is_empty])[0]
    if (is_disc := (gap < radii) & (radii < gap + 2 * grid.cell)).any():
        rows = np.flatnonzero(depths > -DEEP * grid.cell / 8)
        to_discs = cdist(middles[rows], middles[is_empty][is_disc]) - radii[is_disc]
        depths[rows] = np.minimum(depths[rows], to_discs.min(axis=1) + _BAY_RIM * spacing)
    return np.rint(8 * depths / grid.cell).clip(-DEEP, DEEP).astype(np.int8).reshape(grid.shape)


def ramp_of(domain: np.ndarray) -> np.ndarray:
    """1 in the domain, and falling to 0 where the chart's share of the surface ends."""
    return np.maximum(1 - ndimage.distance_transform_edt(~domain) / BLEND, 0)


def areas_per_point(counts: np.ndarray, domain: np.ndarray) -> np.ndarray:
    """For each cell of a grid, the area that its nearest point has to itself, in cells."""
    nearest = np.ravel_multi_index(
        ndimage.distance_transform_edt(counts == 0, None, False, True), counts.shape
    )
    cells = np.bincount(nearest[domain], minlength=counts.size).clip(min=1)
    return (cells / counts.ravel().clip(min=1))[nearest]


def gap_areas(counts: np.ndarray, inside: np.ndarray, spacing: float) -> np.ndarray:
    """For each cell of a grid, the area of the gap that it lies in, or 0. Both are in cells.

    A gap is wider than chance leaves among points that lie `spacing` apart.
    """
    radius = _CHANCE_GAP * spacing + 0.5
    is_core = inside & (ndimage.distance_transform_edt(counts == 0) > radius)
    gaps = ndimage.label(is_core.any() & (ndimage.distance_transform_edt(~is_core) < radius))[0]
    return np.where(gaps, np.bincount(gaps.ravel())[gaps], 0)


def gap_errors(heights: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """How far heights on a grid may be off between the points, going by how much they bend there.

    Residuals do not show this: beside a gap, as under a bank, a spline passes through its points.
    """
    bends = np.pad(ndimage.laplace(heights)[1:-1, 1:-1], 1, "edge")
    gaps = ndimage.distance_transform_edt(counts == 0)
    return np.asarray(np.sqrt(ndimage.gaussian_filter(bends**2, 1.5)) * gaps**2 / 4)


def grades_of(
    grid: Grid,
    domain: np.ndarray,
    places: np.ndarray,
    errors: np.ndarray,
    spacing: float,
    gap_error: np.ndarray,
    is_terrain: bool,
) -> np.ndarray:
    """Each cell's expected error in half-octaves of the noise, from points' `errors` in that unit.

    It is higher on rough ground, and far from the points: in a gap, or at the scan's edge. Each
    cell's `gap_error` is added. Off terrain, grades are more local but coarser.
    """
    counts, squares = grid.sums(places), grid.sums(places, errors**2)
    width, prior, step = (2.0, 0.3, 1) if is_terrain else (1.0, 0.05, 2)
    width, prior = max(width * spacing / grid.cell, 1), prior * (grid.cell / spacing) ** 2
    near, summed = ndimage.gaussian_filter([counts, squares], width, mode="constant", axes=(1, 2))
    away = ndimage.distance_transform_edt(counts == 0) * grid.cell / spacing
    variances = (summed + prior) / (near + prior) * (1 + np.maximum(away - 1, 0) ** 2)
    grades = step * np.rint(np.log2(variances + gap_error**2) / step)
    return (np.clip(grades, -20, 40) * (ramp_of(domain) > 0)).astype(np.int8)
