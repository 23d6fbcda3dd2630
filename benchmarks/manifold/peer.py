"""The peer: a d-64-64-m-64-64-d tanh autoencoder, on the same split and the same loss."""

import time

import numpy as np
import torch
from torch import nn

from orbitlib.manifold import Moments, split_of

_BATCH = 512
_SCHEDULES = (8000, 16_000, 32_000, 64_000, 128_000)
_PEAK_RATE = 0.01


def trained_peer(points: np.ndarray, dim: int, seed: int, device: str) -> tuple[float, float]:
    """Its relative test error, and the seconds of the training that gave it.

    The schedule is doubled until that lowers the validation error by less than a tenth. On a cloud
    without noise that may never happen, so there is a longest one.
    """
    runs: list[tuple[float, float, float]] = []
    for steps in _SCHEDULES:
        runs.append(_train(points, dim, seed, steps, device))
        if len(runs) > 1 and runs[-1][0] >= 0.9 * runs[-2][0]:
            break
    return min(runs)[1:]


def _train(
    points: np.ndarray, dim: int, seed: int, steps: int, device: str
) -> tuple[float, float, float]:
    """The validation error, the test error and the seconds of Adam on a one-cycle schedule."""
    splits = split_of(points, seed)
    moments = Moments.of(points[splits == 0])
    scaled = torch.tensor((points - moments.mean) / moments.radius, dtype=torch.float32)
    train, *held_out = (scaled[splits == split].to(device) for split in range(3))

    torch.manual_seed(seed)
    columns = points.shape[1]
    network = nn.Sequential(_perceptron(columns, dim), _perceptron(dim, columns)).to(device)
    adam = torch.optim.Adam(network.parameters(), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(adam, _PEAK_RATE, steps)
    started = time.perf_counter()
    for _ in range(steps):
        batch = train[torch.randint(len(train), (_BATCH,), device=device)]
        adam.zero_grad()
        (network(batch) - batch).norm(dim=1).mean().backward()
        adam.step()
        schedule.step()
    with torch.no_grad():
        validation, test = (float((network(x) - x).norm(dim=1).mean()) for x in held_out)
    return validation, test, time.perf_counter() - started


def _perceptron(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(
        nn.Linear(inputs, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, outputs)
    )
