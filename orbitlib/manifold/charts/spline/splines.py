"""Bicubic B-splines on an even grid of knots, and their fit by penalised least squares.

Places are given in knot intervals. A point touches 16 weights, so the equations are banded.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache, lru_cache

import numpy as np
from scipy import sparse
from scipy.linalg import lapack
from scipy.special import comb

_CUBICS = np.array([[1, -3, 3, -1], [4, 0, -6, 3], [1, 3, 3, -3], [0, 0, 0, 1]]) / 6
"""The four cubics that are not zero in an interval, by rising powers."""
_FIRST, _SECOND = np.triu_indices(4)
_STEP = np.log(8)
_LEAST, _MOST = -7, 6
"""The penalties that are tried are the powers of e^_STEP between these."""
_TENSION = 0.02
"""A slight price on slopes, which keeps the surface from soaring over a gap."""


def cubics(places: np.ndarray, intervals: np.ndarray | int) -> tuple[np.ndarray, np.ndarray]:
    """Each place's interval (n,), and the powers 0 to 3 of its position there (4, n)."""
    interval = np.clip(places.astype(np.int32), 0, intervals - 1)
    powers = np.ones((4, len(places)))
    np.subtract(places, interval, out=powers[1])
    np.square(powers[1], out=powers[2])
    np.multiply(powers[1], powers[2], out=powers[3])
    return interval, powers


def evaluate(
    weights: np.ndarray, first: np.ndarray | int, shape: np.ndarray, places: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Heights (n,) and slopes (2, n) at places (2, n).

    Each place has its own grid, of `shape` (2, n), which starts at `first` in the flat `weights`.
    """
    (i, across), (j, along) = (cubics(p, size - 3) for p, size in zip(places, shape, strict=True))
    near = np.arange(4)[:, None]
    grid = weights.take((first + (i + near) * shape[1] + j)[:, None] + near).astype(float)
    rates = _CUBICS[:, 1:] * [1, 2, 3]
    lines = np.einsum("abn,bn->an", grid, _CUBICS @ along)
    tilts = np.einsum("abn,bn->an", grid, rates @ along[:3])
    shares = _CUBICS @ across
    slopes = [
        np.einsum("an,an->n", *pair) for pair in ((lines, rates @ across[:3]), (tilts, shares))
    ]
    return np.einsum("an,an->n", lines, shares), np.array(slopes)


@dataclass(frozen=True)
class SmoothedFit:
    """A fitted spline. `freedom` is its effective number of weights, and `score` that of
    generalised cross-validation."""

    weights: np.ndarray
    residuals: np.ndarray
    freedom: float
    log_penalty: float
    score: float


class Smoother:
    """Fits a grid of weights of this `shape` to `heights` at places (2, n), given `precisions`."""

    def __init__(
        self,
        places: np.ndarray,
        heights: np.ndarray,
        precisions: np.ndarray,
        shape: tuple[int, ...],
    ) -> None:
        # The bands are as wide as a row of the grid, so the shorter side is laid along the rows.
        self._is_turned = shape[0] < shape[1]
        places, shape = (places[::-1], shape[::-1]) if self._is_turned else (places, shape)
        # The price on slopes must not bend a ramp, so the spline is fitted to what a plane leaves.
        terms = np.vstack([np.ones(len(heights)), places])
        weighted = terms * precisions
        plane = np.linalg.lstsq(weighted @ terms.T, weighted @ heights)[0]
        self._plane = plane[0] + np.tensordot(plane[1:], np.indices(shape) - 1, 1)
        heights = heights - plane @ terms
        self._heights, self._precisions, self._shape = heights, precisions, shape
        (i, across), (j, along) = (cubics(p, n - 3) for p, n in zip(places, shape, strict=True))
        across, along = across.T @ _CUBICS.T, along.T @ _CUBICS.T
        near = (np.arange(4)[:, None] * shape[1] + np.arange(4)).ravel().astype(np.int32)
        values = np.einsum("na,nb->nab", across, along)
        self._design = _rows(values, (i * shape[1] + j)[:, None] + near, shape[0] * shape[1])
        self._right_side = self._design.T @ (precisions * heights)
        # BᵀB factors by axis, so a point adds 10 × 10 products and not 16 × 16.
        intervals = shape[1] - 3
        near = ((3 * _FIRST + _SECOND) * intervals).astype(np.int32)
        products = across[:, _FIRST] * across[:, _SECOND] * precisions[:, None]
        by_row = _rows(products, (4 * intervals * i + j)[:, None] + near, 4 * shape[0] * intervals)
        sums = (by_row.T @ (along[:, _FIRST] * along[:, _SECOND])).reshape(-1, intervals, 10)
        pairs = np.zeros((4 * shape[0], shape[1], 4))
        for number, (first, second) in enumerate(zip(_FIRST, _SECOND, strict=True)):
            pairs[:, first : first + intervals, second - first] += sums[:, :, number]
        self._gram = pairs.ravel()

    def solve(self, order: int, log_penalty: float) -> tuple[np.ndarray, float, float]:
        """The weights, the penalised sum of squares, and the equations' log-determinant."""
        rows, columns = self._shape
        pairs = self._gram + np.exp(_STEP * log_penalty) * _penalty(self._shape, order)
        pairs = pairs.reshape(rows, 4, columns, 4)
        bands = np.zeros((rows, columns, 3 * columns + 4))
        for down, right in np.ndindex(4, 4):
            products = pairs[:, down, : columns - right, right]
            bands[:, : columns - right, down * columns + right] = products
            if down:
                bands[:, right:, down * columns - right] = products
        flat = bands.reshape(rows * columns, -1)
        flat[:, 0] += 1e-12 * flat[:, 0].max()
        factor, weights, _ = lapack.dpbsv(flat.T, self._right_side, lower=1, overwrite_ab=1)
        left = self._heights - self._design @ weights
        # At the solution this equals the squared residuals plus the penalty.
        squares = (self._precisions * left) @ self._heights
        squares = max(squares, (self._precisions * left) @ left, 1e-300)
        return weights, squares, 2 * np.log(factor[0]).sum()

    def best(self, order: int, guess: float) -> SmoothedFit:
        """The fit at the penalty with the greatest restricted likelihood, sought from `guess`."""
        size, free = self._shape[0] * self._shape[1], 3 if order == 3 else 1
        count = max(int(np.count_nonzero(self._precisions)) - free, 1)
        solved: dict[int, tuple[np.ndarray, float, float]] = {}

        def loss(step: int) -> float:
            if step not in solved:
                solved[step] = self.solve(order, guess + step)
            _, squares, determinant = solved[step]
            return count * np.log(squares) + determinant - (size - free) * _STEP * step

        middle = 0
        while True:
            move = (0, -1, 1)[np.argmin([loss(middle + step) for step in (0, -1, 1)])]
            if not move or not _LEAST <= guess + middle + move <= _MOST:
                break
            middle += move
        below, here, above = (loss(middle + step) for step in (-1, 0, 1))
        shift = float(np.clip((below - above) / max(2 * (below + above - 2 * here), 1e-9), -1, 1))
        shift = shift if 0.25 < abs(shift) < 1 else 0.0
        # The log-determinant's slope in the penalty's logarithm is `size` less the freedom.
        below, here, above = (solved[middle + step][2] for step in (-1, 0, 1))
        slope = ((above - below) / 2 + shift * (above + below - 2 * here)) / _STEP
        freedom = float(np.clip(size - slope, free, 0.95 * (count + free)))
        log_penalty = guess + middle + shift
        weights = (self.solve(order, log_penalty) if shift else solved[middle])[0]
        residuals = self._heights - self._design @ weights
        score = float(self._precisions @ residuals**2 / (count + free - freedom) ** 2)
        grid = weights.reshape(self._shape) + self._plane
        grid = grid.T.copy() if self._is_turned else grid
        return SmoothedFit(grid, residuals, freedom, log_penalty, score)


def _rows(values: np.ndarray, columns: np.ndarray, width: int) -> sparse.csr_array:
    starts = np.arange(0, columns.size + 1, columns.shape[1], dtype=np.int32)
    return sparse.csr_array((values.ravel(), columns.ravel(), starts), (len(columns), width))


@cache
def _differences(size: int, order: int) -> np.ndarray:
    """DᵀD for differences of that order, as each weight's products with itself and the next 3."""
    matrix = np.diff(np.eye(size), order, axis=0)
    square = matrix.T @ matrix
    return np.column_stack([np.pad(square.diagonal(step), (0, step)) for step in range(4)])


@lru_cache(32)
def _penalty(shape: tuple[int, ...], order: int) -> np.ndarray:
    """The thin-plate energy of that order, laid out as `Smoother`'s sums of products are.

    Order 3 suits a smooth surface. Order 1, a plate under full tension, suits a very rough one.
    """

    def energy(order: int) -> np.ndarray:
        terms = [
            comb(order, k) * np.outer(_differences(shape[0], k), _differences(shape[1], order - k))
            for k in range(order + 1)
        ]
        return np.sum(terms, axis=0)

    if order == 1:
        return (energy(2) + energy(1)).ravel()
    return (energy(order) + _TENSION * energy(order - 1)).ravel()
