"""The geometry of an orbit: its dimension, from Lie brackets, and paths within it."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from orbitlib.errors import InputError
from orbitlib.manifold.orbit.integrate.flows import VectorField, checked_velocity


def lie_bracket(first: VectorField, second: VectorField) -> VectorField:
    """[f, g](y) = Dg(y) f(y) − Df(y) g(y), by automatic differentiation."""

    def bracket(points: Tensor) -> Tensor:
        along, turned = torch.func.jvp(second, (points,), (first(points),))[:2]
        return turned - torch.func.jvp(first, (points,), (along,))[1]

    return bracket


def orbit_dimension(
    fields: Sequence[VectorField], point: ArrayLike, depth: int = 3, tolerance: float = 1e-6
) -> int:
    """The rank at `point` (d,) of the fields and their brackets of up to `depth` fields.

    The orbit through the point has at least this dimension. For analytic fields and a great
    enough depth it has exactly this one. Each field maps float64 (n, d) to (n, d), in coordinates
    where its features are about one unit across; `tolerance` is in those units.
    """
    place = np.asarray(point, dtype=np.float64)
    if place.ndim != 1 or not np.isfinite(place).all():
        raise InputError(f"the point has shape {place.shape} or is not finite. Give d numbers.")
    if not len(fields) or depth < 1:
        raise InputError(f"{len(fields)} fields at depth={depth}. Give at least one of each.")
    with torch.inference_mode(False):
        here = torch.tensor(place)[None]
        level = generators = [_unit(field, here) for field in fields]
        vectors: list[Tensor] = []
        for length in range(1, depth + 1):
            vectors += [field(here)[0].detach() for field in level]
            span = torch.stack(vectors)
            span /= span.norm(dim=1, keepdim=True).clamp(min=1)
            rank = int(torch.linalg.matrix_rank(span, atol=tolerance, rtol=0.0))
            if rank == len(place):
                break
            # By Jacobi's identity, brackets nested to the right span all the others.
            level = [
                lie_bracket(outer, inner)
                for i, outer in enumerate(generators)
                for inner in (level[i + 1 :] if length == 1 else level)
            ]
    return rank


def _unit(field: VectorField, here: Tensor) -> VectorField:
    """The field at about unit speed, which leaves its orbits as they are."""
    if isinstance(field, nn.Module):
        field = copy.deepcopy(field).double().cpu().requires_grad_(False)
    velocity = checked_velocity(field, here)
    size = float(velocity.norm() + torch.autograd.functional.jacobian(field, here).norm()) or 1.0
    return lambda points: field(points) / size


@dataclass(frozen=True, eq=False)
class SteeringPath:
    """From ξ, follow field j for `times[j]`; `legs[j]` (samples, d) are the places passed.

    The path ends at the target's reconstruction, which is `miss` away from the target.
    """

    times: np.ndarray
    legs: np.ndarray
    miss: float
