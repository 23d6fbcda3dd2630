"""What one start vector's Golub–Kahan coefficients say of a sum over all singular values.

The start vector puts a weight on each singular value: its squared part along that left vector. The
coefficients a₁, b₁, a₂, … fix the first moments of those weights, and so a rule of quadrature.
They also fix a continued fraction for G(z) = ∫ dμ(x) / (z − x), where μ has half of each weight at
σ and half at −σ. Whatever the later coefficients are, G(z) lies in a known disc, Weyl's. A sum over
the values above s is an integral of G along the line Re z = s, so the discs bound it.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

_STEP = 0.5
"""Between the line's points, in ln Im z. The trapezoid rule then errs by e^(−π² / step)."""


class Bracket:
    """Bounds on the weighted sums of ln(σ / s) and of 1 over σ > s, for each row of a batch.

    `largest` is about the largest coefficient that is to come.
    """

    def __init__(self, rows: int, s: float, largest: float) -> None:
        ends = math.log(s - 1) - 16, math.log(max(largest, s)) + 10
        self._heights = torch.arange(*ends, _STEP, dtype=torch.float64).exp()
        self._z = s + 1j * self._heights
        self._logs = (self._z / s).log()
        # The fraction is Σ share / pivot. Its first term, 1 / z, adds nothing to the integral.
        self._pivot = self._z.expand(rows, -1)
        self._share = torch.ones_like(self._pivot)
        self._sum = -1 / self._pivot

    def extend(self, coefficients: Tensor) -> None:
        for c in coefficients.T[:, :, None]:
            inverse = self._pivot.reciprocal()
            self._sum += self._share * inverse
            self._share *= (c * inverse).square()
            self._pivot = self._z - c * (c * inverse)

    def keep(self, rows: Tensor) -> None:
        self._pivot, self._share, self._sum = self._pivot[rows], self._share[rows], self._sum[rows]

    def sums(self) -> tuple[Tensor, Tensor]:
        """The middles and the half-widths, each (batch, 2)."""
        reach = self._share / (2 * self._pivot.imag)
        centres, radii = self._sum - 1j * reach, reach.abs()
        lengths = 2 / math.pi * _STEP * self._heights
        middles = [-(centres * self._logs).real @ lengths, -centres.real @ lengths]
        # The count is open by the most weight that could lie at s itself (Chebyshev and Markov).
        halves = [radii * self._logs.abs() @ lengths, 2 * self._heights[0] * radii[:, 0]]
        return torch.stack(middles, 1), torch.stack(halves, 1)


class Rule(NamedTuple):
    """`values` (batch, nodes) and their `weights`, which add up to 1: the mean of Radau's rule with
    a node at zero, in the even places, and of Gauss's. Their nodes interlace, so that most of their
    errors cancel.

    `triples` (batch, k) are Radau's other values θ, descending, for which J·v = θu. `mixtures`
    (batch, k, k + 1) has each u in terms of the recurrence's vectors, and `misfits` is ‖Jᵀu − θv‖.
    """

    values: Tensor
    weights: Tensor
    triples: Tensor
    mixtures: Tensor
    misfits: Tensor

    @classmethod
    def of(cls, coefficients: Tensor) -> Rule:
        """From a₁, b₁, …, bₖ, aₖ₊₁."""
        square = coefficients[:, ::2].diag_embed() + coefficients[:, 1::2].diag_embed(-1)
        gauss, radau = torch.linalg.svd(square), torch.linalg.svd(square[:, :, :-1])
        mixtures = radau.U.mT[:, :-1]
        return cls(
            values=torch.stack([pad(radau.S, (0, 1)), gauss.S], 2).flatten(1),
            weights=torch.stack([radau.U[:, 0], gauss.U[:, 0]], 2).flatten(1).square() / 2,
            triples=radau.S,
            mixtures=mixtures,
            misfits=coefficients[:, -1:] * mixtures[:, :, -1].abs(),
        )
