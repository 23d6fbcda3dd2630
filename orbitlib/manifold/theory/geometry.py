"""The decoder's derivative and its paths, in the input's units."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from orbitlib.manifold.model.orbit import Model


@dataclass(frozen=True, eq=False)
class SteeringPath:
    """From ξ, follow field j for `times[j]`; `legs[j]` (samples, d) are the places passed.

    The path ends at the target's reconstruction, which is `miss` away from the target.
    """

    times: np.ndarray
    legs: np.ndarray
    miss: float


def steering_path(
    model: Model, target: np.ndarray, times: np.ndarray, samples: int, integrator: str
) -> SteeringPath:
    dim = len(times)
    done, flowing = np.tri(dim, k=-1)[:, None], np.eye(dim)[:, None]
    shares = done + flowing * np.linspace(0, 1, samples)[:, None]
    legs = model.decode((shares * times).reshape(-1, dim), integrator).reshape(dim, samples, -1)
    return SteeringPath(times, legs, float(np.linalg.norm(legs[-1, -1] - target)))


def tangent_spaces(model: Model, times: np.ndarray, tolerance: float) -> np.ndarray:
    """Orthonormal rows (n, m, d) that span ∂g/∂t; rows beyond its rank are zero."""
    _, values, axes = np.linalg.svd(model.tangents(times), full_matrices=False)
    bases = np.linalg.qr(model.frame.stretch(axes).mT)[0].mT
    return bases * (values > tolerance * values[:, :1])[:, :, None]
