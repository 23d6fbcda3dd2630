"""Levenberg–Marquardt on a decoder, with every point's times as further unknowns.

A point's times absorb the part of its residual that is tangent to the manifold. Eliminating them
(variable projection) leaves k − m equations a point, along the normals, in the decoder's few
hundred coefficients alone. Reweighting turns the squares into the risk, the mean distance.
"""

from __future__ import annotations

from collections import defaultdict
from functools import partial
from typing import cast

import torch
from torch import Tensor
from torch.nn.utils import parameters_to_vector, vector_to_parameters

from orbitlib.manifold.orbit.integrate import simd
from orbitlib.manifold.orbit.integrate.flows import flow, rk4
from orbitlib.manifold.orbit.model.decoder import Decoder, time_step
from orbitlib.manifold.orbit.model.fields import Field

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
        for direction, residual in zip(directions[:, rows], residuals[:, rows], strict=True):
            jacobian = jacobian_rows(decoder, times[rows], direction)
            normal += jacobian.T @ jacobian
            descent += residual @ jacobian
    return normal, descent


def _normals(tangents: Tensor) -> Tensor:
    """Orthonormal (k − m, n, k) directions across the manifold, by Gram–Schmidt."""
    count, dim, size = tangents.shape
    # Any vectors in general position complete the tangents to a basis.
    arbitrary = torch.randn(size - dim, count, size, generator=torch.Generator().manual_seed(0))
    basis: list[Tensor] = []
    for vector in (*tangents.unbind(dim=1), *arbitrary.to(tangents)):
        for earlier in basis:
            vector = vector - (vector * earlier).sum(dim=1, keepdim=True) * earlier
        basis.append(torch.nn.functional.normalize(vector, dim=1))
    return torch.stack(basis[dim:]).nan_to_num_(0.0)


def _sliding(decoder: Decoder, times: Tensor, tangents: Tensor, turn: int) -> Tensor:
    """JᵀJ of motion along the manifold, estimated from a few points that change each turn."""
    every = 1 + len(times) // _SLIDING_POINTS
    rows = slice(turn % every, None, every)
    directions = torch.nn.functional.normalize(tangents[rows], dim=2).unbind(dim=1)
    jacobian = torch.cat([jacobian_rows(decoder, times[rows], along) for along in directions])
    return jacobian.T @ jacobian * (every / 2)


def jacobian_rows(decoder: Decoder, times: Tensor, directions: Tensor) -> Tensor:
    """Each point's ∂⟨direction, g(t)⟩/∂θ, as (n, coefficients) in the learnt parameters' order."""
    differentiate = _by_kernel if simd.accepts(times, decoder.origin) else _by_autograd
    gradients = differentiate(decoder, times, directions)
    rows = [gradients[part].flatten(1) for part in decoder.parameters() if part.requires_grad]
    return torch.cat(rows, dim=1).nan_to_num_(0.0, 0.0, 0.0)


def _by_kernel(decoder: Decoder, times: Tensor, cotangent: Tensor) -> dict[Tensor, Tensor]:
    """Each point's gradient in each parameter, from the last flow back to the origin."""
    starts, fields = [decoder.origin.expand(len(times), -1)], decoder.built_in
    for index, field in enumerate(fields[:-1]):
        starts.append(flow(field, starts[-1], times[:, index], decoder.steps[index]))
    gradients: dict[Tensor, Tensor] = {}
    for index, field in reversed(list(enumerate(fields))):
        arguments = (field.outer, field.inner, starts[index], times[:, index])
        outer, inner, cotangent, _ = simd.adjoint(arguments, decoder.steps[index], cotangent, True)
        gradients |= {field.outer: outer, field.inner: inner}
    return gradients | {decoder.origin: cotangent}


@torch.enable_grad()
def _by_autograd(decoder: Decoder, times: Tensor, cotangent: Tensor) -> dict[Tensor, Tensor]:
    """The same in torch. Autograd would sum a matrix's gradient over the points, so it is asked
    for those of the matrix's products with each point's features. `vmap` is four times slower."""
    uses: dict[Tensor, list[tuple[Tensor, Tensor]]] = defaultdict(list)

    def multiply(matrix: Tensor, features: Tensor) -> Tensor:
        product = features @ matrix.data.T
        product.retain_grad()
        uses[matrix].append((product, features.data))
        return product

    def velocity(field: Field, points: Tensor) -> Tensor:
        features = torch.nn.functional.pad(points, (0, 1), value=1.0)
        if len(field.inner):
            features = torch.cat([features, multiply(field.inner, features).tanh()], dim=1)
        return multiply(field.outer, features)

    here = start = decoder.origin.data.repeat(len(times), 1).requires_grad_()
    for field, column, steps in zip(decoder.built_in, times.T, decoder.steps, strict=True):
        here = rk4(partial(velocity, field), here, column, steps)
    (of_start,) = torch.autograd.grad(here, start, cotangent)
    gradients: dict[Tensor, Tensor] = {decoder.origin: of_start}
    for matrix, stages in uses.items():
        of_products = torch.stack([cast(Tensor, product.grad) for product, _ in stages], dim=1)
        gradients[matrix] = of_products.mT @ torch.stack([each for _, each in stages], dim=1)
    return gradients
