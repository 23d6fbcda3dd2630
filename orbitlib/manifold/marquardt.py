"""Levenberg–Marquardt on a decoder, with every point's times as further unknowns.

A point's times absorb the part of its residual that is tangent to the manifold. Eliminating them
(variable projection) leaves k − m equations a point, along the normals, in the decoder's few
hundred coefficients alone. Reweighting turns the squares into the risk, the mean distance.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import cast

import torch
from torch import Tensor
from torch.nn.utils import parameters_to_vector, vector_to_parameters

from orbitlib.manifold.decoder import Decoder
from orbitlib.manifold.fields import Field
from orbitlib.manifold.projection import time_step
from orbitlib.manifold.runge_kutta import Passage

_BLOCK = 512
_EXACT = 2e-6
"""Distances below this are float32's rounding."""

_PRIOR = 1.0
"""The precision of a Gaussian prior on the coefficients, which tames fields between the points."""


@dataclass(frozen=True)
class _Fit:
    """Residuals at `times`; `settled` and `lengths` are what one more time step would give."""

    times: Tensor
    settled: Tensor
    tangents: Tensor | None
    gaps: Tensor
    lengths: Tensor

    @classmethod
    def at(cls, decoder: Decoder, points: Tensor, times: Tensor, free: bool) -> _Fit:
        if free:
            decoded, tangents = decoder.linearise(times)
            tangents = tangents.nan_to_num(0.0, 0.0, 0.0)
            move = time_step(tangents, points - decoded)
            gaps, settled = (
                points - decoded - (move[:, :, None] * tangents).sum(dim=1),
                times + move,
            )
        else:
            gaps, settled, tangents = points - decoder(times), times, None
        gaps = gaps.nan_to_num(1e3).clamp(-1e3, 1e3)
        return cls(times, settled, tangents, gaps, gaps.norm(dim=1))

    def directions(self) -> list[Tensor]:
        """Orthonormal directions (n, k) in which each point's residual is to be closed."""
        count, size = self.gaps.shape
        if self.tangents is None:
            return [axis.expand(count, -1) for axis in torch.eye(size).to(self.gaps)]
        # Any vectors in general position complete the tangents to a basis.
        seeded = torch.Generator().manual_seed(0)
        spare = torch.randn(size - self.tangents.shape[1], count, size, generator=seeded)
        basis: list[Tensor] = []
        for vector in (*self.tangents.unbind(dim=1), *spare.to(self.gaps)):
            for earlier in basis:
                vector = vector - (vector * earlier).sum(dim=1, keepdim=True) * earlier
            basis.append(torch.nn.functional.normalize(vector, dim=1))
        return basis[-len(spare) :]


@torch.no_grad()
def minimise(
    decoder: Decoder, points: Tensor, times: Tensor, iterations: int, free: bool = True
) -> tuple[Tensor, float, int]:
    """Improve `decoder` in place, and the times if `free`.

    Returns the times, the mean distance and the iterations taken.
    """
    learnt = [parameter for parameter in decoder.parameters() if parameter.requires_grad]
    vector = parameters_to_vector(learnt)
    fit = _Fit.at(decoder, points, times, free)
    damping, taken, slow = 1e-4, 0, 0
    while taken < iterations and slow < 3 and fit.lengths.mean() > _EXACT:
        taken += 1
        # The loss is Σ √(r² + softness²): the distance, with its corner at zero rounded off.
        softness = float(fit.lengths.median()) + _EXACT
        prior = _PRIOR * softness
        normal, descent = _normal_equations(decoder, fit, softness)
        ridge = float(normal.diagonal().mean())
        before = _cost(fit, vector, softness, prior)
        for _ in range(6):
            damped = normal.clone()
            damped.diagonal().add_(prior + damping * ridge)
            factor, failed = torch.linalg.cholesky_ex(damped)
            if not failed:
                pull = descent - prior * vector
                trial = vector + torch.cholesky_solve(pull[:, None], factor)[:, 0].to(vector)
                vector_to_parameters(trial, learnt)
                moved = fit.settled
                if fit.tangents is not None:
                    moved = moved + time_step(fit.tangents, points - decoder(moved))
                attempt = _Fit.at(decoder, points, moved, free)
                after = _cost(attempt, trial, softness, prior)
                if after < before:
                    break
            damping *= 6
        else:
            break
        vector, fit, damping = trial, attempt, max(damping / 3, 1e-8)
        slow = slow + 1 if after > 0.999 * before else 0
    vector_to_parameters(vector, learnt)
    return fit.settled, float(fit.lengths.mean()), taken


def _cost(fit: _Fit, vector: Tensor, softness: float, prior: float) -> float:
    distance = (fit.lengths.double().square() + softness**2).sqrt().sum()
    return float(distance + prior / 2 * vector.square().sum())


def _normal_equations(decoder: Decoder, fit: _Fit, softness: float) -> tuple[Tensor, Tensor]:
    """JᵀJ and Jᵀr of the reweighted residuals, in float64."""
    weights = (fit.lengths.square() + softness**2).pow(-0.25)[:, None]
    directions = torch.stack(fit.directions()) * weights
    residuals = (directions * fit.gaps).sum(dim=2)
    size = sum(parameter.numel() for parameter in decoder.parameters() if parameter.requires_grad)
    normal = fit.gaps.new_zeros(size, size, dtype=torch.float64)
    descent = normal.new_zeros(size)
    block = len(fit.times) if fit.times.is_cuda else _BLOCK
    for first in range(0, len(fit.times), block):
        rows = slice(first, first + block)
        path = passages(decoder, fit.times[rows])
        for direction, residual in zip(directions[:, rows], residuals[:, rows], strict=True):
            jacobian = jacobian_rows(decoder, path, direction).nan_to_num_(0.0, 0.0, 0.0)
            normal += jacobian @ jacobian.T
            descent += jacobian @ residual
    return normal, descent


def passages(decoder: Decoder, times: Tensor) -> list[Passage]:
    """The recorded flows that decode `times`, first to last."""
    here, path = decoder.origin.data[:, None].expand(-1, len(times)), []
    for module, column, steps in zip(decoder.fields, times.T, decoder.steps, strict=True):
        field = cast(Field, module)
        path.append(Passage(field.outer.data, field.inner.data, here, column, steps, record=True))
        here = path[-1].end
    return path


def jacobian_rows(decoder: Decoder, path: list[Passage], directions: Tensor) -> Tensor:
    """∂⟨direction, g(t)⟩/∂θ as (coefficients, n), in the order of the learnt parameters."""
    cotangent, blocks = directions.T, []
    for module, passage in reversed(list(zip(decoder.fields, path, strict=True))):
        field = cast(Field, module)
        of_outer, of_inner, cotangent = passage.gradients_by_point(cotangent)
        for parameter, block in ((field.inner, of_inner), (field.outer, of_outer)):
            if parameter.requires_grad:
                blocks.append(block.flatten(end_dim=1))
    return torch.cat([cotangent, *reversed(blocks)])
