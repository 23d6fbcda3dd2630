"""A cloud cut into cells by planes, most finely where a smooth surface fits it worst."""

from __future__ import annotations

import hashlib
import heapq
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import NamedTuple

import numpy as np
from scipy.spatial import KDTree

from orbitlib.manifold.frame import spectrum
from orbitlib.manifold.splits import point_hashes
from orbitlib.manifold.stream import Rows, batch_rows, in_batches

_CUT_SAMPLE = 768
_MOST_TERMS = 21
_CUT_AXES = 24
"""A cloud with more axes than this besides its tangents is *wide*, and is cut in so many."""
_WIDE_OVERLAP = 0.15
"""The most of the other side's points that a side of a wide cloud takes in."""
_SHEET = 0.3
FEWEST_POINTS = 8
"""Fewer points that lie apart from all others are strays."""

_STRAY_SAMPLE = 4096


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


def deduplicated(cell: Cell, seed: int) -> Cell:
    """The cell without repeated points, shuffled independently of the order they came in."""
    rows = np.unique(point_hashes(cell.points, seed), return_index=True)[1]
    return Cell(cell.points[rows], cell.outside[rows])


def digest_of(cell: Cell) -> int:
    digest = hashlib.blake2b(np.ascontiguousarray(cell.points).data, digest_size=7)
    return int.from_bytes(digest.digest())


class Cut(NamedTuple):
    """The plane normal · y = offset. `margins` are how far each side's overlap reaches past it."""

    normal: np.ndarray
    offset: float
    margins: tuple[float, float]

    def sides(
        self, points: np.ndarray | Rows, outside: np.ndarray
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """For the lower and then the upper side, the rows that it takes and their new `outside`."""
        # Summed row by row, a point's side does not depend on the points that come with it.
        along = partial(np.einsum, "k,nk->n", self.normal)
        above = in_batches(along, batch_rows(len(self.normal)), points) - self.offset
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

    @classmethod
    def of(cls, cuts: Mapping[tuple[int, ...], Cut]) -> Tree:
        """From each cut's path: the sides, 0 or 1, that lead to it from the root."""
        paths = {(), *((*path, side) for path in cuts for side in (0, 1))}
        return cls([cuts.get(path) for path in sorted(paths)])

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
                sides = plane.sides(Rows(points, rows), outside)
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

    def pruned(self, counts: np.ndarray, most: float) -> tuple[Tree, list[Tree]]:
        """The inverse of `grafted`, with the largest subtrees whose leaves' `counts` are `most`."""
        sizes, totals, each = [1] * len(self.nodes), [0.0] * len(self.nodes), counts.tolist()
        for at in reversed(range(len(self.nodes))):
            if self.nodes[at] is None:
                totals[at] = each.pop()
            else:
                upper = at + 1 + sizes[at + 1]
                sizes[at] += sizes[at + 1] + sizes[upper]
                totals[at] = totals[at + 1] + totals[upper]
        top, subtrees, at = list[Cut | None](), [], 0
        while at < len(self.nodes):
            top.append(self.nodes[at] if totals[at] > most else None)
            subtrees += [] if top[-1] else [Tree(self.nodes[at : at + sizes[at]])]
            at += 1 if top[-1] else sizes[at]
        return Tree(top), subtrees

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


def principal_axes(
    points: np.ndarray, most: int | None = None
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The mean, the deviations in descending order, and their axes as rows: all, or so many."""
    offsets, (count, columns) = points - (centre := points.mean(axis=0)), points.shape
    # Rows of zeros make up the number of axes where the points are too few to span them.
    padded = np.pad(offsets, ((0, max(min(most or columns, columns) - count, 0)), (0, 0)))
    variances, axes = spectrum(padded, most)
    return centre, np.sqrt(variances.clip(min=0) * (len(padded) / count)), axes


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


def monomials(times: np.ndarray, most: int) -> np.ndarray:
    """The values (terms, n) of at `most` so many, of the lowest degrees, at times (n, m)."""
    powers = _powers(times.shape[1], most)
    table = times.T[:, None] ** np.arange(powers.max() + 1)[:, None]
    return np.asarray(table[np.arange(times.shape[1]), powers].prod(axis=1))


def roughness(points: np.ndarray, dim: int, terms: int = _MOST_TERMS) -> float:
    """The mean distance from a polynomial over the points' own tangent space."""
    centre, deviations, axes = principal_axes(points)
    local = (points - centre) @ axes.T
    widths = 2 * deviations[:dim] + 1e-9 * np.abs(local).max() + 1e-300
    design = monomials(local[:, :dim] / widths, terms)
    gram = design @ design.T + 1e-9 * len(points) * np.eye(len(design))
    gaps = local[:, dim:] - design.T @ np.linalg.solve(gram, design @ local[:, dim:])
    freedom = max(1 - len(design) / len(points), 0.05)
    return float(np.linalg.norm(gaps, axis=1).mean() / np.sqrt(freedom))


def gap_cut(points: np.ndarray, axes: int) -> tuple[Cut, list[float]] | None:
    """A cut between two parts that lie far apart along one of the first `axes`, if there are such.

    It has no overlap, and both parts are to be cut before any other cell.
    """
    values = np.sort(points[:: 1 + len(points) // 65_536, :axes].T, axis=1)
    gaps = np.diff(values, axis=1)[:, FEWEST_POINTS - 1 : 1 - FEWEST_POINTS]
    if not gaps.size or gaps.max() <= (values[:, -1] - values[:, 0]).max() / 2:
        return None
    axis, at = np.unravel_index(gaps.argmax(), gaps.shape)
    offset = float(values[axis, at + FEWEST_POINTS] - gaps.max() / 2)
    return Cut(np.eye(points.shape[1])[axis], offset, (0.0, 0.0)), [np.inf, np.inf]


def best_cut(
    points: np.ndarray, dim: int, density: float = 1.0, overlap: float = 2
) -> tuple[Cut, list[float]] | None:
    """The cut of shuffled points that leaves both sides smoothest, and the sides' summed errors.

    The cloud has `density` points for each of these, and `overlap` is in their spacings.
    """
    sample, fewest = points[:_CUT_SAMPLE], fewest_points(dim)
    if len(points) < 2 * fewest:
        return None
    if is_wide := points.shape[1] > dim + _CUT_AXES:
        mean, _, basis = principal_axes(sample, dim + _CUT_AXES)
        sample = (sample - mean) @ basis.T
    terms, options = int(np.clip(len(sample) // 8, 1, _MOST_TERMS)), []
    for normal, offset in _planes(sample, dim, terms, is_wide):
        is_above = sample @ normal > offset
        if min(is_above.sum(), (~is_above).sum()) >= fewest * len(sample) / len(points) * 0.99 > 0:
            sides = (sample[~is_above], sample[is_above])
            if min(map(len, sides)) > dim:
                errors = [roughness(side, dim, terms) * len(side) / len(sample) for side in sides]
                options.append((sum(errors), errors, normal, offset, sides))
    if not options:
        return None
    _, errors, normal, offset, sides = min(options, key=lambda option: option[0])
    lower, upper = (
        _margin(side, overlap / (len(side) / len(sample) * len(points) * density) ** (1 / dim))
        for side in sides
    )
    if is_wide:
        # A wide cloud's radius is far above its spread along any one axis. By that alone, each
        # side would take in nearly all of the other.
        lower = min(lower, np.quantile(sides[1] @ normal - offset, _WIDE_OVERLAP))
        upper = min(upper, np.quantile(offset - sides[0] @ normal, _WIDE_OVERLAP))
        normal, offset = normal @ basis, offset + normal @ basis @ mean
    return Cut(normal, float(offset), (lower, upper)), [error * len(points) for error in errors]


def _planes(
    sample: np.ndarray, dim: int, terms: int, is_wide: bool
) -> Iterator[tuple[np.ndarray, float]]:
    """The normals and offsets of the cuts that are worth trying."""
    centre, deviations, axes = principal_axes(sample)
    # Do not cut along a thin axis: slices of mere noise would look smooth.
    # Do not cut one sheet across its heights, which would turn a dome into steep rings.
    is_sheet = roughness(sample, dim, terms) < _SHEET * np.linalg.norm(deviations[dim:])
    normals = list(axes[deviations > deviations[0] / 5][: dim if is_sheet else dim + 2])
    pairs = itertools.combinations(normals[:3], 2)
    normals += [(a + sign * b) / 2**0.5 for a, b in pairs for sign in (1, -1)]
    for normal in normals:
        yield normal, centre @ normal
        if is_wide and not is_sheet:
            yield _between_two_means(sample, normal, centre @ normal)


def _between_two_means(
    points: np.ndarray, normal: np.ndarray, offset: float
) -> tuple[np.ndarray, float]:
    """A plane moved by rounds of 2-means, so that it passes between clusters."""
    for _ in range(8):
        if not 0 < (is_above := points @ normal > offset).sum() < len(points):
            break
        lower, upper = points[~is_above].mean(axis=0), points[is_above].mean(axis=0)
        normal = (upper - lower) / np.linalg.norm(upper - lower)
        offset = (lower + upper) @ normal / 2
    return normal, offset


def _margin(side: np.ndarray, share: float) -> float:
    """That share of a side's width, and at least 5% of its radius."""
    return float(np.sqrt(side.var(axis=0).sum()) * np.clip(2.5 * share, 0.05, 0.6))


def plan_cells(
    points: np.ndarray,
    count: int,
    cut_of: Callable[[np.ndarray], tuple[Cut, list[float]] | None],
    by_error: bool,
) -> Tree:
    """Up to `count` cells of shuffled points. The worst is cut each time, or else the fullest."""
    cuts: dict[tuple[int, ...], Cut] = {}
    heap: list[tuple[float, tuple[int, ...], np.ndarray]] = [(0.0, (), points)]
    while heap and len(cuts) + 1 < count:
        _, path, own = heapq.heappop(heap)
        if found := cut_of(own):
            cuts[path], errors = found
            for side, cell in enumerate(cuts[path]._replace(margins=(0, 0)).divide(Cell.of(own))):
                priority = errors[side] if by_error else len(cell.points)
                heapq.heappush(heap, (-priority, (*path, side), cell.points))
    return Tree.of(cuts)


def is_stray(points: np.ndarray) -> np.ndarray:
    """Which of these shuffled points lie a whole width outside the rest, with few others near."""
    low, high = np.quantile(points[:_STRAY_SAMPLE], [0.06, 0.94], axis=0, method="nearest")
    width = (high - low).max()
    is_far = ((points < low - width) | (points > high + width)).any(axis=1) & (width > 0)
    if is_far.sum() >= FEWEST_POINTS:
        rest, far = points[~is_far][:_STRAY_SAMPLE], points[is_far]
        usual, own = (
            KDTree(p).query(q, [FEWEST_POINTS])[0] for p, q in ((rest, rest[:200]), (far, far))
        )
        is_far[is_far] = own[:, 0] > 4 * np.quantile(usual, 0.95, method="nearest")
    return is_far
