"""A cloud cut into cells by planes, most finely where a smooth surface fits it worst."""

from __future__ import annotations

import heapq
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import numpy as np

_JUDGED_POINTS = 768
_MOST_TERMS = 21
_SHEET = 0.3


class Cell(NamedTuple):
    """Points (n, k), and how far each lies outside the cell. Those at zero are its own, and the
    others are the overlap with its neighbours."""

    points: np.ndarray
    outside: np.ndarray

    @classmethod
    def of(cls, points: np.ndarray) -> Cell:
        return cls(points, np.zeros(len(points)))

    @property
    def own(self) -> np.ndarray:
        return self.points[self.outside == 0]


class Cut(NamedTuple):
    """The plane normal · y = offset. `margins` are how far each side's overlap reaches past it."""

    normal: np.ndarray
    offset: float
    margins: tuple[float, float]

    def sides(
        self, points: np.ndarray, outside: np.ndarray
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """For the lower and then the upper side, the rows that it takes and their new `outside`."""
        # Summed row by row, a point's side does not depend on the points that come with it.
        above = np.einsum("nk,k->n", points, self.normal) - self.offset
        beyond = (above, np.where(above > 0, 0, np.maximum(-above, 1e-300)))
        for past, margin in zip(beyond, self.margins, strict=True):
            now = np.maximum(outside, past)
            rows = np.flatnonzero(now <= margin)
            yield rows, now[rows]

    def divide(self, cell: Cell) -> list[Cell]:
        return [Cell(cell.points[rows], outside) for rows, outside in self.sides(*cell)]


@dataclass(frozen=True)
class Tree:
    """A binary tree, as its nodes in preorder. None is a leaf, and leaves are numbered in order."""

    nodes: Sequence[Cut | None] = (None,)

    @property
    def leaves(self) -> int:
        return (len(self.nodes) + 1) // 2

    def route(
        self, points: np.ndarray, overlap: bool = True, outside: np.ndarray | None = None
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """For each leaf in turn, the rows of its points and how far outside it each lies."""
        waiting = [(np.arange(len(points)), np.zeros(len(points)) if outside is None else outside)]
        for cut in self.nodes:
            rows, outside = waiting.pop()
            if cut is None:
                yield rows, outside
            elif not len(rows):
                waiting += [(rows, outside)] * 2
            else:
                plane = cut if overlap else cut._replace(margins=(0, 0))
                sides = plane.sides(points[rows], outside)
                waiting += [(rows[kept], now) for kept, now in sides][::-1]

    def locate(self, points: np.ndarray) -> np.ndarray:
        leaves = np.empty(len(points), np.int64)
        for leaf, (rows, _) in enumerate(self.route(points, overlap=False)):
            leaves[rows] = leaf
        return leaves

    def grafted(self, subtrees: Sequence[Tree]) -> Tree:
        """The tree with each leaf replaced by a subtree."""
        each = iter(subtrees)
        return Tree([node for cut in self.nodes for node in ([cut] if cut else next(each).nodes)])

    def arrays(self) -> dict[str, np.ndarray]:
        cuts = [[*cut.normal, cut.offset, *cut.margins] for cut in self.nodes if cut]
        return {"is_cut": np.array([bool(cut) for cut in self.nodes]), "cuts": np.array(cuts)}

    @classmethod
    def from_arrays(cls, arrays: dict[str, np.ndarray]) -> Tree:
        cuts = (Cut(row[:-3], row[-3], (row[-2], row[-1])) for row in arrays["cuts"])
        return cls([next(cuts) if is_cut else None for is_cut in arrays["is_cut"]])


def fewest_points(dim: int) -> int:
    """The number of points below which a cell is not cut."""
    return 12 * dim


def principal_axes(points: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The mean, the deviations in descending order, and their axes as rows."""
    offsets = points - (centre := points.mean(axis=0))
    variances, axes = np.linalg.eigh(offsets.T @ offsets / len(points))
    return centre, np.sqrt(variances[::-1].clip(min=0)), axes.T[::-1]


@cache
def _powers(dim: int, most: int) -> np.ndarray:
    """The exponents of all monomials up to the highest degree that has at most that many."""
    found = [np.zeros(dim, int)]
    for degree in range(1, 7):
        factors = itertools.combinations_with_replacement(range(dim), degree)
        new = [np.bincount(each, minlength=dim) for each in itertools.islice(factors, most)]
        if degree > 1 and len(found) + len(new) > most:
            break
        found += new
    return np.array(found)


def roughness(points: np.ndarray, dim: int, terms: int = _MOST_TERMS) -> float:
    """The mean distance from a polynomial over the points' own tangent space."""
    centre, deviations, axes = principal_axes(points)
    local = (points - centre) @ axes.T
    widths = 2 * deviations[:dim] + 1e-9 * np.abs(local).max() + 1e-300
    times, powers = local[:, :dim] / widths, _powers(dim, terms)
    table = times.T[:, None] ** np.arange(powers.max() + 1)[:, None]
    design = table[np.arange(dim), powers].prod(axis=1)
    gram = design @ design.T + 1e-9 * len(points) * np.eye(len(design))
    gaps = local[:, dim:] - design.T @ np.linalg.solve(gram, design @ local[:, dim:])
    freedom = max(1 - len(design) / len(points), 0.05)
    return float(np.linalg.norm(gaps, axis=1).mean() / np.sqrt(freedom))


def best_cut(points: np.ndarray, dim: int, density: float = 1.0) -> tuple[Cut, list[float]] | None:
    """The cut of shuffled points that leaves both sides smoothest, and the sides' summed errors.

    The cloud has `density` points for each of these.
    """
    judged, fewest = points[:_JUDGED_POINTS], fewest_points(dim)
    if len(points) < 2 * fewest:
        return None
    centre, deviations, axes = principal_axes(judged)
    terms = int(np.clip(len(judged) // 8, 1, _MOST_TERMS))
    # Do not cut along a thin axis: slices of mere noise would look smooth.
    # Do not cut one sheet across its heights, which would turn a dome into steep rings.
    is_sheet = roughness(judged, dim, terms) < _SHEET * np.linalg.norm(deviations[dim:])
    normals = list(axes[deviations > deviations[0] / 5][: dim if is_sheet else dim + 2])
    pairs = itertools.combinations(normals[:3], 2)
    normals += [(a + sign * b) / 2**0.5 for a, b in pairs for sign in (1, -1)]
    options = []
    for normal in normals:
        is_above = (judged - centre) @ normal > 0
        if min(is_above.sum(), (~is_above).sum()) >= fewest * len(judged) / len(points) * 0.99 > 0:
            sides = (judged[~is_above], judged[is_above])
            if min(map(len, sides)) > dim:
                errors = [roughness(side, dim, terms) * len(side) / len(judged) for side in sides]
                options.append((sum(errors), errors, normal, sides))
    if not options:
        return None
    _, errors, normal, sides = min(options, key=lambda option: option[0])
    lower, upper = (
        _margin(side, len(side) / len(judged) * len(points) * density, dim) for side in sides
    )
    cut = Cut(normal, float(centre @ normal), (lower, upper))
    return cut, [error * len(points) for error in errors]


def _margin(side: np.ndarray, count: float, dim: int) -> float:
    """The width of a side's overlap: about two point spacings, and at least 5% of its radius."""
    return float(np.sqrt(side.var(axis=0).sum()) * np.clip(5 / count ** (1 / dim), 0.05, 0.4))


def plan_cells(
    points: np.ndarray,
    dim: int,
    count: int,
    density: float = 1.0,
    by_error: bool = True,
    alive: Callable[[], None] = lambda: None,
) -> Tree:
    """Up to `count` cells of shuffled points. The worst is cut each time, or else the fullest."""
    cuts: dict[tuple[int, ...], Cut] = {}
    heap: list[tuple[float, tuple[int, ...], np.ndarray]] = [(0.0, (), points)]
    while heap and len(cuts) + 1 < count:
        _, path, own = heapq.heappop(heap)
        alive()
        if found := best_cut(own, dim, density):
            cuts[path], errors = found
            for side, cell in enumerate(cuts[path]._replace(margins=(0, 0)).divide(Cell.of(own))):
                priority = errors[side] if by_error else len(cell.points)
                heapq.heappush(heap, (-priority, (*path, side), cell.points))
    paths = {(), *((*path, side) for path in cuts for side in (0, 1))}
    return Tree([cuts.get(path) for path in sorted(paths)])
