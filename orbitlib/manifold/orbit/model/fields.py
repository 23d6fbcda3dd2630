"""The built-in vector fields, all of one form: f(y) = A y + u + V tanh(W y + b).

| family    | learnt        | fixed               |
|-----------|---------------|---------------------|
| constant  | u             | A = 0, no tanh      |
| affine    | A, u          | no tanh             |
| recurrent | W, b          | A = 0, u = 0, V = I |
| mlp       | A, u, V, W, b |                     |

One form means one integrator, one adjoint and one saved layout for all four.
"""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor, nn

from orbitlib.manifold.orbit.integrate.flows import TanhField

CONTRACTION = 0.02
"""The λ of stable fields, Df + Dfᵀ ⪯ −2λI, in working units."""


class Field(TanhField):
    """f(y) = outer · [y, 1, tanh(inner · [y, 1])], so outer = [A u V] and inner = [W b]."""

    def __init__(self, family: str, outer: Tensor, inner: Tensor) -> None:
        super().__init__()
        self.family = family
        self.outer = nn.Parameter(outer.contiguous(), requires_grad=family != "recurrent")
        self.inner = nn.Parameter(inner.contiguous(), requires_grad=len(inner) > 0)

    @classmethod
    def along(cls, family: str, velocity: Tensor, units: Tensor) -> Field:
        """The field that equals `velocity` everywhere; an MLP gets `units` as its [W b].

        A recurrent field needs every component of the velocity to be below one.
        """
        size = len(velocity)
        affine = torch.cat([velocity.new_zeros(size, size), velocity[:, None]], dim=1)
        if family == "recurrent":
            outer = torch.cat([0 * affine, torch.eye(size).to(affine)], dim=1)
            return cls(family, outer, affine.atanh())
        inner = units if family == "mlp" else units[:0]
        return cls(family, torch.cat([affine, affine.new_zeros(size, len(inner))], dim=1), inner)

    def features(self, points: Tensor) -> Tensor:
        return tanh_features(points, self.inner)

    def forward(self, points: Tensor) -> Tensor:
        size = points.shape[-1]
        affine = nn.functional.linear(points, self.outer[:, :size], self.outer[:, size])
        hidden = nn.functional.linear(points, self.inner[:, :size], self.inner[:, size]).tanh()
        return affine + hidden @ self.outer[:, size + 1 :].T

    def parts(self) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
        """A, u, V, W and b, as views that write through."""
        outer, inner, size = self.outer.data, self.inner.data, len(self.outer)
        return outer[:, :size], outer[:, size], outer[:, size + 1 :], inner[:, :-1], inner[:, -1]

    def widened(self, units: Tensor) -> Field:
        """The same field as an MLP with further hidden units, which start silent."""
        outer = nn.functional.pad(self.outer.data, (0, len(units)))
        return Field("mlp", outer, torch.cat([self.inner.data, units]))

    def resized(self, size: int) -> Field:
        """The field on the first `size` axes; on any new axis it is zero."""
        old = len(self.outer)
        kept = min(old, size)
        outer = self.outer.new_zeros(size, size + 1 + len(self.inner))
        inner = self.inner.new_zeros(len(self.inner), size + 1)
        outer[:kept, :kept] = self.outer.data[:kept, :kept]
        outer[:kept, size:] = self.outer.data[:kept, old:]
        inner[:, :kept], inner[:, size] = self.inner.data[:, :kept], self.inner.data[:, old]
        return Field(self.family, outer, inner)

    def lipschitz(self) -> float:
        """‖A‖ + ‖V‖‖W‖, an upper bound on the Lipschitz constant."""
        linear, _, readout, weights, _ = self.parts()
        return _norm(linear) + _norm(readout) * _norm(weights)

    def constrain(self, stable: bool, bounded: bool) -> None:
        """Move the coefficients back into the family, and within the bounds asked for."""
        linear, offset, readout, weights, bias = self.parts()
        if self.family == "constant":
            linear.zero_()
        if bounded and self.family == "recurrent":
            weights /= max(1.0, _norm(weights))
            bias /= max(1.0, float(bias.norm()))
        elif bounded:
            offset /= max(1.0, float(offset.norm()))
            if stable:
                # The linear part must outweigh the rest, and both must fit under one.
                readout /= max(1.0, _norm(readout) * _norm(weights) / (0.5 - CONTRACTION))
            else:
                excess = max(1.0, self.lipschitz())
                linear /= excess
                readout /= excess
        if stable:
            bend = _norm(readout) * _norm(weights)
            rate = CONTRACTION + bend
            values, vectors = torch.linalg.eigh((linear + linear.T) / 2)
            linear -= vectors * (values + rate).clamp(min=0) @ vectors.T
            if bounded and _norm(linear) > 1 - bend:
                # Both sets are convex and hold −rate·I, so a blend with it keeps the contraction.
                share = (1 - bend - rate) / (_norm(linear) - rate)
                linear.mul_(share).diagonal().sub_((1 - share) * rate)


def first_speed(family: str) -> float:
    """How fast a new field runs. tanh never reaches one, so recurrent fields go slower."""
    return 0.5 if family == "recurrent" else 1.0


def tanh_features(points: Tensor, inner: Tensor) -> Tensor:
    """[y, 1, tanh(inner · [y, 1])] for each row y."""
    affine = nn.functional.pad(points, (0, 1), value=1.0)
    return torch.cat([affine, (affine @ inner.T).tanh()], dim=1)


def random_units(
    points: Tensor, count: int, sharpness: float, generator: np.random.Generator
) -> Tensor:
    """[W b] for `count` tanh units, each turning across one of `points` in a random direction."""
    directions = torch.as_tensor(generator.normal(size=(count, points.shape[1]))).to(points)
    weights = sharpness * nn.functional.normalize(directions, dim=1)
    through = points[generator.integers(len(points), size=count)]
    return torch.cat([weights, -(weights * through).sum(dim=1, keepdim=True)], dim=1)


def _norm(matrix: Tensor) -> float:
    return float(torch.linalg.matrix_norm(matrix, 2)) if matrix.numel() else 0.0
