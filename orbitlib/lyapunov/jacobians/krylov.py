"""What Lanczos's vectors show of an operator J: its Ritz values, and where others could still hide.

With orthonormal vₗ and uᵢ, let M[i, l] = uᵢᵀ J vₗ, and call the part of it whose vectors have been
multiplied the core. The core's singular triples (p, θ, q) are J's Ritz triples, and the entries
beside the core give their residuals for nothing.

A small residual shows that θ is near some singular value, not that none is larger. But a true
triple (y, σ, x) obeys the same recurrence as the vectors, and its parts along those that wait to be
multiplied are at most 1. That bounds γ, the part of x along the start vectors, by a function of σ
alone. A random start almost never has so small a γ, so where the bound is tiny, no σ lies. For one
start vector this is the bound of Hochstenbach (2013).
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
from scipy.special import betaincinv
from torch import Tensor
from torch.nn.functional import pad

from orbitlib.lyapunov.jacobians.operators import norms

_GAPS = (1, 2, 4, 16, 64)
"""The distances from a Ritz value at which the bound is taken, in units of the margin."""


class Basis:
    """Orthonormal vectors for each row of a batch. A row whose space is used up gets zeros."""

    def __init__(self, like: Tensor, band: int) -> None:
        self._vectors = like.new_empty(len(like), 16, like.shape[1])
        self._band = band
        self.count = 0

    @property
    def vectors(self) -> Tensor:
        return self._vectors[:, : self.count]

    def keep(self, rows: Tensor) -> None:
        self._vectors = self._vectors[rows]

    def combined(self, mixtures: Tensor) -> Tensor:
        """(batch, k, n), from the coefficients (batch, k, c) of the first c vectors."""
        return mixtures.to(self._vectors) @ self._vectors[:, : mixtures.shape[2]]

    def extend(self, vector: Tensor) -> Tensor:
        """Append what is new in `vector`, and return its coefficients in the longer basis, on the
        CPU. However short the new part is, it is kept: a hidden singular value may be all in it."""
        coefficients = vector.new_zeros(len(vector), 1, self.count)

        def without(first: int, rest: Tensor) -> tuple[Tensor, Tensor]:
            known = self.vectors[:, first:]
            overlap = rest @ known.mT
            coefficients[:, :, first:] += overlap
            rest = torch.baddbmm(rest, overlap, known, alpha=-1)
            length = norms(rest, torch.float64)
            return rest, torch.where(length < norms(overlap, torch.float64), -length, length)

        # But for rounding, a product has parts along the band's vectors alone.
        rest, length = without(0, without(max(self.count - self._band, 0), vector[:, None])[0])
        if (length < 0).any():  # most of it cancelled, so what is left is not yet orthogonal
            rest, length = without(0, rest)
        length = length.clamp(min=0).to(vector.dtype)
        if self.count == self._vectors.shape[1]:
            self._vectors = pad(self._vectors, (0, 0, 0, self.count // 2))
        divisor = torch.where(length == 0, math.inf, length)[:, None]
        torch.div(rest[:, 0], divisor, out=self._vectors[:, self.count])
        self.count += 1
        return torch.cat([coefficients[:, 0], length[:, None]], 1).cpu().double()


@dataclass(frozen=True)
class Ritz:
    """The triples of a batch's cores, descending. `mixtures` (batch, c, c) has a q in each row.

    `beyond_right` is pᵀM on the v that wait, and `beyond_left` is Mq on the u that wait.
    """

    values: Tensor
    mixtures: Tensor
    beyond_right: Tensor
    beyond_left: Tensor

    @classmethod
    def of(cls, projected: Tensor, rows: int, columns: int) -> Ritz:
        """From M, whose core has that many rows and columns. One that is not finite gives NaN."""
        is_broken = ~projected.isfinite().all(2).all(1)
        projected = torch.where(is_broken[:, None, None], 0.0, projected)
        left, values, right = torch.linalg.svd(projected[:, :rows, :columns])
        values[is_broken] = torch.nan
        beyond_right = pad(left.mT @ projected[:, :rows, columns:], (0, 0, 0, columns - rows))
        beyond_left = right @ projected[:, rows:, :columns].mT
        return cls(pad(values, (0, columns - rows)), right, beyond_right, beyond_left)

    @property
    def misfits(self) -> Tensor:
        """‖Jᵀu − θv‖ or ‖Jv − θu‖ of each triple. The other is zero."""
        return norms(torch.cat([self.beyond_right, self.beyond_left], 2).flatten(0, 1)).view_as(
            self.values
        )

    def residual_of(self, mixture: Tensor) -> Tensor:
        """A bound on ‖JᵀJv / θ₁² − v‖ for the unit vector v that has this mixture (batch, c)."""
        parts = (self.mixtures @ mixture[:, :, None])[:, :, 0]
        largest = self.values[:, :1]
        inside = (parts * (1 - (self.values / largest) ** 2)).norm(dim=1)
        return inside + (parts.abs() * self.misfits / largest).sum(1)

    def largest_overlap(self, found: Tensor, band: int, margin: float) -> Tensor:
        """The most that γ can be for a singular value that is above the last of `found` (batch, k),
        and not within a share `margin` of any of them.

        The bound has its poles at the Ritz values, so it is taken ever more closely beside them.
        """
        factors = 1 + margin * found.new_tensor(_GAPS)
        places = (found[:, :, None] * torch.cat([factors, 1 / factors])).flatten(1)
        nearest = (places[:, :, None] / found[:, None]).log().abs().amin(2)
        is_open = (places > found[:, -1:]) & (nearest > 0.999 * math.log1p(margin))

        places = places[:, :, None]  # every length is in units of σ, so that no square overflows
        ratios = self.values[:, None] / places
        weights = self.mixtures[:, None, :, :band] / ((1 - ratios**2) * places)[..., None]
        parts = [
            (weights * ratios[..., None]).mT @ self.beyond_right[:, None],
            weights.mT @ self.beyond_left[:, None],
        ]
        bounds = torch.cat(parts, 3).flatten(2).norm(dim=2)
        return torch.where(is_open, bounds, 0.0).amax(1)


def rare_overlap(size: int, band: int, chance: float) -> float:
    """The length below which a unit vector's part along `band` random ones falls by that chance."""
    if band >= size:
        return 1.0
    return math.sqrt(betaincinv(band / 2, (size - band) / 2, chance))
