"""The affine map between the input's coordinates and the few, well-scaled ones that flows use."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import torch
from sklearn.utils.extmath import randomized_svd

WORKING_AXES = 64
"""The most axes that a fit works in, unless it has over half as many flows."""

_FARTHEST = 1e9
"""Working coordinates stop here, so that their squares stay finite in float32."""

_NEGLIGIBLE = 1e-11
"""The share of the variance that may be left out as rounding."""


@dataclass(frozen=True, eq=False)
class Frame:
    """x = centre + scale ⊙ (y · basis), with `basis` (k, d) orthonormal and all in float64."""

    centre: np.ndarray
    scale: np.ndarray
    basis: np.ndarray

    @classmethod
    def principal(
        cls, points: np.ndarray, centre: np.ndarray, scale: np.ndarray, dim: int
    ) -> Frame:
        """The leading principal axes for `dim` flows: as many as the points span, within limits."""
        scaled = (points - centre) / scale
        count, columns = scaled.shape
        fewest, most = dim + 1, min(columns, max(WORKING_AXES, 2 * dim))
        if min(count, columns) > max(512, 2 * most):
            _, values, axes = randomized_svd(scaled, most, n_oversamples=20, random_state=0)
            variances = values**2
        elif count < columns:
            _, values, axes = np.linalg.svd(scaled, full_matrices=False)
            variances = values**2
        else:
            variances, vectors = np.linalg.eigh(scaled.T @ scaled)
            variances, axes = variances[::-1], vectors.T[::-1]
        tails = np.cumsum(variances[::-1])[::-1]
        axes = axes[: np.clip(np.sum(tails > _NEGLIGIBLE * tails[0]), fewest, most)]
        # LAPACK's signs are arbitrary; the third moment fixes them however the cloud is turned.
        signs = np.where(((scaled @ axes.T) ** 3).sum(axis=0) < 0, -1.0, 1.0)
        return cls(centre, scale, axes * signs[:, None])

    def leading(self, count: int) -> Frame:
        return Frame(self.centre, self.scale, self.basis[:count])

    def lower(self, points: np.ndarray) -> np.ndarray:
        """Working coordinates (n, k) of points (n, d)."""
        with np.errstate(over="ignore"):
            scaled = np.clip((points - self.centre) / self.scale, -_FARTHEST, _FARTHEST)
        return _product(scaled, self.basis.T)

    def lift(self, working: np.ndarray) -> np.ndarray:
        """Points (n, d) at working coordinates (n, k)."""
        return self.centre + self.stretch(working)

    def stretch(self, vectors: np.ndarray) -> np.ndarray:
        """Working vectors (..., k) as vectors (..., d) in the input's units."""
        return _product(vectors, self.basis * self.scale)

    def height(self, points: np.ndarray) -> np.ndarray:
        """Each point's distance from the subspace, in working units."""
        scaled = (points - self.centre) / self.scale
        return np.linalg.norm(scaled - _product(_product(scaled, self.basis.T), self.basis), axis=1)

    def error(self, points: np.ndarray) -> np.ndarray:
        """Each point's distance from its projection, in the input's units."""
        return distances(points, self.lift(self.lower(points)))


def _product(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """A matrix product on torch's threads. NumPy's keep spinning on cores that the flows need."""
    first, second = (torch.from_numpy(np.require(a, float, ["C", "W"])) for a in (left, right))
    return (first @ second).numpy()


def distances(points: np.ndarray, others: np.ndarray) -> np.ndarray:
    return lengths_of(points - others)


def lengths_of(vectors: np.ndarray) -> np.ndarray:
    """The rows' Euclidean lengths, finite even where their squares are not."""
    with np.errstate(over="ignore"):
        lengths = np.sqrt(np.einsum("nd,nd->n", vectors, vectors))
        huge = np.isinf(lengths)
        lengths[huge] = np.hypot.reduce(vectors[huge], axis=1)
    return lengths


def unit_vectors(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.maximum(lengths_of(vectors), 1e-300)[:, None]
