"""Random directions, and how fast they grow: our reading of the paper's Procedure 1."""

from __future__ import annotations

import hashlib
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from orbitlib.errors import InputError
from orbitlib.lyapunov.jacobians.operators import Network, norms

_WINDOWS = 2**20


@lru_cache(maxsize=2)
def _noise(seed: int, size: int, device: torch.device) -> Tensor:
    """Gaussian noise that is drawn once, with room for many windows of that size."""
    stream = np.random.default_rng(seed % 2**64).standard_normal(size + _WINDOWS - 1, np.float32)
    return torch.from_numpy(stream).to(device)


class Directions:
    """A stream of random unit directions for each input, fixed by the seed and its content.

    Each is a window on the seed's noise, so that a device only copies it. The content chooses the
    window through a few rounded means, so that the last bits of a resize, which differ between
    processors, do not change it.
    """

    def __init__(self, inputs: Tensor, seed: int) -> None:
        flat = inputs.reshape(len(inputs), -1)
        self._like, self._noise = inputs, _noise(seed, flat.shape[1], inputs.device)
        pieces = flat.tensor_split(min(16, flat.shape[1]), 1)
        means = torch.stack([piece.mean(1, dtype=torch.float64) for piece in pieces], 1)
        self._keys = [row.tobytes() for row in ((means * 256).round() + 0.0).cpu().numpy()]

    def __getitem__(self, index: int) -> Tensor:
        hashes = (hashlib.sha256(b"%d " % index + key).digest() for key in self._keys)
        starts, size = (int.from_bytes(each) % _WINDOWS for each in hashes), self._like[0].numel()
        flat = torch.stack([self._noise[n : n + size] for n in starts]).to(self._like.dtype)
        return (flat / flat.norm(dim=1, keepdim=True)).view(self._like.shape)


def finite_growth(
    network: Network, inputs: Tensor, directions: Directions, trials: int, epsilon: float
) -> Tensor:
    """‖h(x + εd) − h(x)‖ / ε for each direction d, and each block's state h and then the
    output: (batch, trials, blocks + 1).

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

    def states(points: Tensor) -> list[Tensor]:
        found = exact.trajectory(points)
        return [state.reshape(len(points), -1) for state in (*found.blocks, found.output)]

    starts, gaps = states(inputs.double()), []
    for trial in range(trials):
        ends = states(inputs.double() + epsilon * directions[trial].double())
        gaps.append(torch.stack([norms(b - a) for a, b in zip(starts, ends, strict=True)], 1))
    return torch.stack(gaps, 1) / epsilon
