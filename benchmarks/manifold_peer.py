"""The peer: a d-64-64-m-64-64-d tanh autoencoder, on the same split and the same loss."""

import time

import numpy as np
import torch
from torch import nn

from orbitlib.manifold import Moments, split_of

_BATCH = 512
_PEAK_RATE = 0.01


def peer_error(points: np.ndarray, dim: int, seed: int, seconds: float, device: str) -> float:
    """Relative test error after `seconds` of Adam on a one-cycle schedule that ends with them."""
    splits = split_of(points, seed)
    moments = Moments.of(points[splits == 0])
    scaled = torch.tensor((points - moments.mean) / moments.radius, dtype=torch.float32)
    train, test = scaled[splits == 0].to(device), scaled[splits == 2].to(device)

    torch.manual_seed(seed)
    columns = points.shape[1]
    network = nn.Sequential(_perceptron(columns, dim), _perceptron(dim, columns)).to(device)
    adam = torch.optim.Adam(network.parameters(), fused=True)
    started = time.perf_counter()
    while (spent := (time.perf_counter() - started) / seconds) < 1:
        adam.param_groups[0].update(_one_cycle(spent))
        batch = train[torch.randint(len(train), (_BATCH,), device=device)]
        adam.zero_grad()
        (network(batch) - batch).norm(dim=1).mean().backward()
        adam.step()
    with torch.no_grad():
        return float((network(test) - test).norm(dim=1).mean())


def _perceptron(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(
        nn.Linear(inputs, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, outputs)
    )


def _one_cycle(spent: float) -> dict[str, object]:
    """torch's OneCycleLR with its defaults, by the clock rather than by a count of steps."""
    rising = spent < 0.3
    height = (1 - np.cos(np.pi * (spent / 0.3 if rising else (1 - spent) / 0.7))) / 2
    floor = _PEAK_RATE / 25 if rising else _PEAK_RATE / 25e4
    rate = floor + (_PEAK_RATE - floor) * height
    return {"lr": float(rate), "betas": (float(0.95 - 0.1 * height), 0.999)}
