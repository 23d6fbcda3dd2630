"""One chart: a small orbit with its own origin, fields and domain of times."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from orbitlib.manifold.atlas import basis
from orbitlib.manifold.model.decoder import Decoder
from orbitlib.manifold.model.fields import Field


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
        units = torch.tensor(basis.hidden_units(dim)[: len(self.weights)], dtype=torch.float64)
        to_times = torch.linalg.pinv(axes).T[:dim] / half[:, None]
        polynomial = torch.tensor(self.polynomial, dtype=torch.float64) @ axes[dim:]
        weights = self.step * torch.tensor(self.weights, dtype=torch.float64) @ axes[dim:]
        curvature = axes.new_zeros(dim, dim, axes.shape[1])
        curvature[tuple(basis.pairs(dim))] = polynomial[1 + dim :]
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


_STACKED = {
    "centre": np.float64,
    "axes": np.float32,
    "half": np.float32,
    "polynomial": np.float32,
    "step": np.float32,
    "count": np.int64,
    "digest": np.int64,
}


def to_arrays(charts: Sequence[Chart]) -> dict[str, np.ndarray]:
    if not charts:
        return {}
    stacked = {
        name: np.array([getattr(c, name) for c in charts], kind) for name, kind in _STACKED.items()
    }
    return stacked | {
        "units": np.array([len(chart.weights) for chart in charts], np.int16),
        "weights": np.concatenate([chart.weights for chart in charts]),
        "grids": np.array([chart.domain.shape for chart in charts], np.int16),
        "domains": np.packbits(np.concatenate([chart.domain.ravel() for chart in charts])),
    }


def from_arrays(arrays: dict[str, np.ndarray]) -> list[Chart]:
    if not arrays:
        return []
    grids = arrays["grids"].astype(np.int64)
    weights = np.split(arrays["weights"], arrays["units"].cumsum())
    domains = np.split(np.unpackbits(arrays["domains"]).view(bool), grids.prod(axis=1).cumsum())
    return [
        Chart(
            **{
                name: arrays[name][n] if arrays[name].ndim > 1 else arrays[name][n].item()
                for name in _STACKED
            },
            weights=weights[n],
            domain=domains[n].reshape(grid),
        )
        for n, grid in enumerate(grids)
    ]
