"""Random directions, and how fast they grow: our reading of the paper's Procedure 1."""

from __future__ import annotations

import copy
import hashlib
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from torch import Tensor

from orbitlib.errors import InputError
from orbitlib.lyapunov.jacobians.operators import Network, norms
from orbitlib.readers.prefetch import prefetched

_DRAWING_THREADS = 8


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
        return self._unit(self._draw(index))

    def several(self, indices: Iterable[int]) -> Iterator[Tensor]:
        """Those directions in turn. For a GPU, the next is drawn while the last is in use."""
        drawn = map(self._draw, indices)
        return map(self._unit, prefetched(drawn, 1) if self._like.is_cuda else drawn)

    def select(self, rows: Tensor, like: Tensor) -> Directions:
        """The streams of those inputs alone, which are now `like`."""
        chosen = copy.copy(self)
        chosen._like, chosen._keys = like, [self._keys[row] for row in rows.tolist()]
        return chosen

    def _draw(self, index: int) -> Tensor:
        drawn = torch.empty(self._like.shape, dtype=torch.float32, pin_memory=self._like.is_cuda)

        def fill(key: int, direction: np.ndarray) -> None:
            np.random.default_rng([key, index]).standard_normal(dtype=np.float32, out=direction)

        # One thread draws about 700 directions a second, which a GPU can outrun.
        with ThreadPoolExecutor(_DRAWING_THREADS) as pool:
            list((pool.map if self._like.is_cuda else map)(fill, self._keys, drawn.numpy()))
        return drawn

    def _unit(self, drawn: Tensor) -> Tensor:
        flat = drawn.to(self._like, non_blocking=True).reshape(len(drawn), -1)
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
    for direction in directions.several(range(trials)):
        end = exact.trajectory(inputs.double() + epsilon * direction.double()).output
        gaps.append(norms(end.reshape(len(inputs), -1) - start))
    return torch.stack(gaps, 1) / epsilon
