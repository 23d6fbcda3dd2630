"""The affine map between the input's coordinates and the few, well-scaled ones that flows use."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import torch

from orbitlib.manifold.stream import Rows, batch_rows, in_batches

FEW_AXES = 64
"""So many axes cost little, and are kept even if they hold only noise."""

_COMPARED_POINTS = 2048
_NEIGHBOURS_AMONG = 16_384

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
        """The leading principal axes of shuffled points, for `dim` flows: those that the points
        span, but for any trailing ones that hold only noise."""
        scaled = points - centre
        scaled /= scale
        variances, axes = spectrum(scaled)
        tails = np.cumsum(variances[::-1])[::-1]
        count = max(np.sum(tails > _NEGLIGIBLE * tails[0]), dim + 1)
        if count > (few := max(FEW_AXES, 2 * dim)):
            count = few + _smooth_axes(scaled[:_NEIGHBOURS_AMONG] @ axes[:count].T, few)
        axes = axes[:count]
        # LAPACK's signs are arbitrary; the third moment fixes them however the cloud is turned.
        working = scaled @ axes.T
        signs = np.where(np.einsum("nk,nk,nk->k", working, working, working) < 0, -1.0, 1.0)
        return cls(centre, scale, axes * signs[:, None])

    def leading(self, count: int) -> Frame:
        return Frame(self.centre, self.scale, self.basis[:count])

    def lower(self, points: np.ndarray | Rows) -> np.ndarray:
        """Working coordinates (n, k) of points (n, d)."""

        def batch(rows: np.ndarray) -> np.ndarray:
            with np.errstate(over="ignore"):
                scaled = np.clip((rows - self.centre) / self.scale, -_FARTHEST, _FARTHEST)
            return _product(scaled, self.basis.T)

        return in_batches(batch, batch_rows(len(self.centre)), points)

    def lift(self, working: np.ndarray) -> np.ndarray:
        """Points (n, d) at working coordinates (n, k)."""
        return self.centre + self.stretch(working)

    def stretch(self, vectors: np.ndarray) -> np.ndarray:
        """Working vectors (..., k) as vectors (..., d) in the input's units."""
        return _product(vectors, self.basis * self.scale)

    def height(self, points: np.ndarray) -> np.ndarray:
        """Each point's distance from the subspace, in working units."""

        def batch(rows: np.ndarray) -> np.ndarray:
            scaled = (rows - self.centre) / self.scale
            return distances(scaled, _product(_product(scaled, self.basis.T), self.basis))

        return in_batches(batch, batch_rows(len(self.centre)), points)

    def error(self, points: np.ndarray) -> np.ndarray:
        """Each point's distance from its projection, in the input's units."""
        size = batch_rows(len(self.centre))
        return in_batches(lambda rows: distances(rows, self.lift(self.lower(rows))), size, points)


def spectrum(offsets: np.ndarray, most: int | None = None) -> tuple[np.ndarray, np.ndarray]:
    """The variances of offsets (n, d) along their principal axes, and those axes as rows.

    They are in descending order, and there are min(n, d), or the `most` that are wanted.
    """
    count, columns = offsets.shape
    if count >= columns:
        variances, vectors = np.linalg.eigh(offsets.T @ offsets / count)
        return variances[::-1][:most], vectors.T[::-1][:most]
    # The smaller Gram matrix gives the same axes. QR mends those that are lost in its rounding.
    variances, vectors = spectrum(offsets.T, most)
    return variances * columns / count, np.linalg.qr(offsets.T @ vectors.T)[0].T


def _smooth_axes(working: np.ndarray, few: int) -> int:
    """How many axes after the first `few` hold part of the shape: near points agree along them.

    Neighbours are found in the first axes alone, so that noise in the others is independent.
    """
    leading, nearest = torch.from_numpy(working[:, :few].copy()), []
    for asked in leading[:_COMPARED_POINTS].split(256):
        gaps = torch.cdist(asked, leading)
        # A point agrees with itself and its repeats even in its noise.
        is_repeat = gaps < 1e-6 * asked.norm(dim=1, keepdim=True)
        nearest.append(gaps.masked_fill_(is_repeat, torch.inf).argmin(dim=1))
    products = working[:_COMPARED_POINTS, few:] * working[torch.cat(nearest).numpy(), few:]
    beyond_chance = products.sum(axis=0) - lengths_of(products.T)
    return int(np.cumsum([0, *beyond_chance]).argmax())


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
