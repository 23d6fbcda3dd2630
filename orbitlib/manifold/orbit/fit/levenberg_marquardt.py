"""Levenberg–Marquardt on a decoder, with every point's times as further unknowns.

A point's times absorb the part of its residual that is tangent to the manifold. Eliminating them
(variable projection) leaves k − m equations a point, along the normals, in the decoder's few
hundred coefficients alone. Reweighting turns the squares into the risk, the mean distance.
"""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn.utils import parameters_to_vector, vector_to_parameters

from orbitlib.manifold.orbit.integrate.runge_kutta import RecordedFlow
from orbitlib.manifold.orbit.model.decoder import Decoder, time_step

_BATCH = 512
_EXACT = 2e-6
"""Distances below this are float32's rounding."""

_PRIOR = 0.1
"""The precision of a Gaussian prior on the coefficients, which tames fields between the points."""

_SLIDING_PENALTY = 0.03
"""On moving the manifold along itself, as a share of the cost of moving it across.

Sliding does not change the risk. Without a penalty, it bunches the flow lines until no
linearisation holds.
"""

_SLIDING_POINTS = 192


@torch.no_grad()
def minimise(
    decoder: Decoder, points: Tensor, times: Tensor, iterations: int, free: bool = True
) -> tuple[Tensor, float, int]:
    """Improve `decoder` in place, and the times if `free`.

    Returns the times, the mean distance and the iterations taken.
    """
    learnt = [parameter for parameter in decoder.parameters() if parameter.requires_grad]
    vector = parameters_to_vector(learnt)
    tangents = decoder.linearise(times)[1] if free else None
    times, gaps = _reproject(decoder, points, times, tangents)
    damping, taken, slow = 1e-4, 0, 0
    while taken < iterations and slow < 3 and gaps.norm(dim=1).mean() > _EXACT:
        taken += 1
        tangents = decoder.linearise(times)[1] if free else None
        # The loss is Σ √(r² + softness²): the distance, with its corner at zero rounded off.
        softness = float(gaps.norm(dim=1).median()) + _EXACT
        normal, descent = _normal_equations(decoder, times, gaps, tangents, softness)
        if tangents is not None and any(len(field.inner) for field in decoder.built_in):
            normal += _sliding(decoder, times, tangents, taken) * (_SLIDING_PENALTY / softness)
        # Marquardt damps each coefficient by its own curvature, which is near zero for a new hidden
        # unit and lets it take a huge step. So take the geometric mean with the average curvature.
        scales = (normal.diagonal() * normal.diagonal().mean()).sqrt()
        before, prior = _cost(gaps, vector, softness), _PRIOR * softness
        for _ in range(6):
            damped = normal.clone()
            damped.diagonal().add_(prior + damping * scales)
            factor, failed = torch.linalg.cholesky_ex(damped)
            if not failed:
                pull = descent - prior * vector
                trial = vector + torch.cholesky_solve(pull[:, None], factor)[:, 0].to(vector)
                vector_to_parameters(trial, learnt)
                moved, left = _reproject(decoder, points, times, tangents)
                after = _cost(left, trial, softness)
                if after < before:
                    break
            damping *= 6
        else:
            break
        vector, times, gaps, damping = trial, moved, left, max(damping / 3, 1e-8)
        slow = slow + 1 if after > 0.999 * before else 0
    vector_to_parameters(vector, learnt)
    return times, float(gaps.norm(dim=1).mean()), taken


def _reproject(
    decoder: Decoder, points: Tensor, times: Tensor, tangents: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Times and residuals after two steps along `tangents`, each kept only where it helps."""
    gaps = (points - decoder(times)).nan_to_num(1e3).clamp(-1e3, 1e3)
    trust = torch.ones_like(gaps[:, :1])
    for _ in range(2):
        if tangents is not None:
            moved = times + trust * time_step(tangents, gaps)
            left = points - decoder(moved)
            better = left.norm(dim=1, keepdim=True) < gaps.norm(dim=1, keepdim=True)
            times, gaps = torch.where(better, moved, times), torch.where(better, left, gaps)
            trust = torch.where(better, 1.0, 0.3)
    return times, gaps


def _cost(gaps: Tensor, vector: Tensor, softness: float) -> float:
    distance = (gaps.double().square().sum(dim=1) + softness**2).sqrt().sum()
    return float(distance + _PRIOR * softness / 2 * vector.square().sum())


def _normal_equations(
    decoder: Decoder, times: Tensor, gaps: Tensor, tangents: Tensor | None, softness: float
) -> tuple[Tensor, Tensor]:
    """JᵀJ and Jᵀr of the reweighted residuals, in float64."""
    count, size = gaps.shape
    if tangents is None:
        directions = torch.eye(size).to(gaps)[:, None].expand(-1, count, -1)
    else:
        directions = _normals(tangents)
    directions = directions * (gaps.square().sum(dim=1, keepdim=True) + softness**2).pow(-0.25)
    residuals = (directions * gaps).sum(dim=2)
    unknowns = sum(part.numel() for part in decoder.parameters() if part.requires_grad)
    normal = gaps.new_zeros(unknowns, unknowns, dtype=torch.float64)
    descent = normal.new_zeros(unknowns)
    batch = count if gaps.is_cuda else _BATCH
    for first in range(0, count, batch):
        rows = slice(first, first + batch)
        path = recorded_flows(decoder, times[rows])
        for direction, residual in zip(directions[:, rows], residuals[:, rows], strict=True):
            jacobian = jacobian_rows(decoder, path, direction)
            normal += jacobian @ jacobian.T
            descent += jacobian @ residual
    return normal, descent


def _normals(tangents: Tensor) -> Tensor:
    """Orthonormal (k − m, n, k) directions across the manifold, by Gram–Schmidt."""
    count, dim, size = tangents.shape
    # Any vectors in general position complete the tangents to a basis.
    spare = torch.randn(size - dim, count, size, generator=torch.Generator().manual_seed(0))
    basis: list[Tensor] = []
    for vector in (*tangents.unbind(dim=1), *spare.to(tangents)):
        for earlier in basis:
            vector = vector - (vector * earlier).sum(dim=1, keepdim=True) * earlier
        basis.append(torch.nn.functional.normalize(vector, dim=1))
    return torch.stack(basis[dim:]).nan_to_num_(0.0)


def _sliding(decoder: Decoder, times: Tensor, tangents: Tensor, turn: int) -> Tensor:
    """JᵀJ of motion along the manifold, estimated from a few points that change each turn."""
    every = 1 + len(times) // _SLIDING_POINTS
    rows = slice(turn % every, None, every)
    path = recorded_flows(decoder, times[rows])
    directions = torch.nn.functional.normalize(tangents[rows], dim=2).unbind(dim=1)
    jacobian = torch.cat([jacobian_rows(decoder, path, along) for along in directions], dim=1)
    return jacobian @ jacobian.T * (every / 2)


def recorded_flows(decoder: Decoder, times: Tensor) -> list[RecordedFlow]:
    """The recorded flows that decode `times`, first to last."""
    here, path = decoder.origin.data[:, None].expand(-1, len(times)), []
    for field, column, steps in zip(decoder.built_in, times.T, decoder.steps, strict=True):
        outer, inner = field.outer.data, field.inner.data
        path.append(RecordedFlow(outer, inner, here, column, steps, record=True))
        here = path[-1].end
    return path


def jacobian_rows(decoder: Decoder, path: list[RecordedFlow], directions: Tensor) -> Tensor:
    """∂⟨direction, g(t)⟩/∂θ as (coefficients, n), in the order of the learnt parameters."""
    cotangent, parts = directions.T, []
    for field, recorded in reversed(list(zip(decoder.built_in, path, strict=True))):
        of_outer, of_inner, cotangent = recorded.gradients_by_point(cotangent)
        for parameter, part in ((field.inner, of_inner), (field.outer, of_outer)):
            if parameter.requires_grad:
                parts.append(part.flatten(end_dim=1))
    return torch.cat([cotangent, *reversed(parts)]).nan_to_num_(0.0, 0.0, 0.0)
