"""Random directions, and how fast they grow: our reading of the paper's Procedure 1."""

from __future__ import annotations

import hashlib

import numpy as np
import torch
from torch import Tensor

from orbitlib.errors import InputError
from orbitlib.lyapunov.operators import Network, norms


class Directions:
    """A stream of random unit directions for each input, fixed by the seed and its content.

    The content enters through a few rounded means, so that the last bits of a resize, which
    differ between processors, do not change the directions.
    """

    def __init__(self, inputs: Tensor, seed: int) -> None:
        self._like = inputs
        flat = inputs.reshape(len(inputs), -1)
        pieces = flat.tensor_split(min(16, flat.shape[1]), 1)
        means = torch.stack([piece.mean(1, dtype=torch.float64) for piece in pieces], 1)
        self._keys = [
            int.from_bytes(hashlib.sha256(b"%d" % seed + row.tobytes()).digest())
            for row in ((means * 256).round() + 0.0).cpu().numpy()
        ]

    def __getitem__(self, index: int) -> Tensor:
        drawn = np.empty(self._like.shape, dtype=np.float32)
        for key, direction in zip(self._keys, drawn, strict=True):
            np.random.default_rng([key, index]).standard_normal(dtype=np.float32, out=direction)
        flat = torch.from_numpy(drawn).to(self._like).reshape(len(drawn), -1)
        return (flat / flat.norm(dim=1, keepdim=True)).view(self._like.shape)


def finite_growth(
    network: Network, inputs: Tensor, directions: Directions, trials: int, epsilon: float
) -> Tensor:
    """‖h(x + εd) − h(x)‖ / ε for each direction d: (batch, trials).

    Both trajectories run in float64, because a small step spread over every pixel is lost in
    float32's rounding.
    """
    smallest = 1e-12 * float(norms(inputs.reshape(len(inputs), -1)).nan_to_num(0, 0).max())
    if epsilon < smallest:
        raise InputError(
            f"epsilon={epsilon:g} is lost in rounding beside these inputs. Use at least "
            f"{smallest:.0e}, or leave it out for the infinitesimal estimate."
        )
    exact = network.to(network.device, torch.float64)
    start = exact.trajectory(inputs.double()).output.reshape(len(inputs), -1)
    gaps = []
    for trial in range(trials):
        end = exact.trajectory(inputs.double() + epsilon * directions[trial].double()).output
        gaps.append(norms(end.reshape(len(inputs), -1) - start))
    return torch.stack(gaps, 1) / epsilon
