"""One chart: a small orbit with its own origin, fields and domain of times."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import torch
from scipy.special import ndtri
from torch import Tensor
from torch.nn import functional

from orbitlib.manifold.orbit.model.decoder import Decoder
from orbitlib.manifold.orbit.model.fields import Field

_MOST_QUADRATIC = 8


def hidden_units(dim: int) -> np.ndarray:
    """Rows [w b]. Any first few are spread evenly, and later ones are sharper."""
    count = 64 if dim == 1 else 256
    root = 2.0
    for _ in range(50):  # Roberts's generalisation of the golden ratio
        root = (1 + root) ** (1 / (dim + 2))
    spread = (0.5 + np.arange(1, count + 1)[:, None] / root ** np.arange(1, dim + 2)) % 1
    if dim == 2:
        directions = np.column_stack([np.cos(np.pi * spread[:, 0]), np.sin(np.pi * spread[:, 0])])
    else:
        directions = ndtri(spread[:, :dim].clip(1e-6, 1 - 1e-6))
        directions /= np.linalg.norm(directions, axis=1, keepdims=True)
    reach = np.abs(directions).sum(axis=1) if dim <= 2 else 1.0
    offsets = 0.9 * reach * (2 * spread[:, -1] - 1)
    sharpness = 2 * np.arange(3, count + 3) ** (1 / dim) / (3 if dim == 1 else 1)
    return (sharpness[:, None] * np.column_stack([directions, offsets])).astype(np.float32)


def quadratic_pairs(dim: int) -> Tensor:
    """The two times of each quadratic term. Many dimensions have too many, and get none."""
    return torch.triu_indices(dim, dim)[:, : None if dim <= _MOST_QUADRATIC else 0]


def polynomial_terms(dim: int) -> int:
    return 1 + dim + quadratic_pairs(dim).shape[1]


def monomials(times: Tensor) -> Tensor:
    first, second = quadratic_pairs(times.shape[-1])
    return torch.cat([times[..., :1] ** 0, times, times[..., first] * times[..., second]], -1)


def unit_inputs(times: Tensor, units: Tensor) -> Tensor:
    return functional.linear(times, units[:, :-1], units[:, -1])


@dataclass(frozen=True, eq=False)
class Chart:
    """g(t) = centre + [half ⊙ t, h(t)] · axes, for times t in [−1, 1]ᵐ.

    The first m `axes` are tangent, and the heights h lie along the others. Their coefficients are
    `polynomial`, and `step` × `weights` for the first few hidden units. `domain` is a grid over the
    times, true where there is data. `digest` identifies the `count` points that it was fitted to.
    """

    centre: np.ndarray
    axes: np.ndarray
    half: np.ndarray
    polynomial: np.ndarray
    weights: np.ndarray
    step: float
    domain: np.ndarray
    count: int
    digest: int

    def decoder(self) -> Decoder:
        """The same map as an origin and m fields, in float64 and measured from `centre`.

        Field i moves at unit rate in time i, and climbs as the heights do.
        """
        dim = len(self.half)
        axes, half = (torch.tensor(a, dtype=torch.float64) for a in (self.axes, self.half))
        units = torch.tensor(hidden_units(dim)[: len(self.weights)], dtype=torch.float64)
        to_times = torch.linalg.pinv(axes).T[:dim] / half[:, None]
        polynomial = torch.tensor(self.polynomial, dtype=torch.float64) @ axes[dim:]
        weights = self.step * torch.tensor(self.weights, dtype=torch.float64) @ axes[dim:]
        curvature = axes.new_zeros(dim, dim, axes.shape[1])
        curvature[tuple(quadratic_pairs(dim))] = polynomial[1 + dim :]
        curvature = curvature + curvature.transpose(0, 1)
        # The slope of softplus(z) is (1 + tanh(z / 2)) / 2.
        inner = torch.cat([units[:, :dim] @ to_times, units[:, dim:]], dim=1) / 2
        fields = []
        for time in range(dim):
            readout = (units[:, time, None] * weights).T / 2
            constant = half[time] * axes[time] + polynomial[1 + time] + readout.sum(dim=1)
            outer = torch.cat([curvature[time].T @ to_times, constant[:, None], readout], dim=1)
            fields.append(Field("mlp", outer, inner))
        origin = polynomial[0] + torch.nn.functional.softplus(units[:, dim]) @ weights
        return Decoder(origin, fields)
