"""The functions that a chart's heights are made of, over its times t in [−1, 1]ᵐ.

A height is a quadratic plus Σ cⱼ softplus(wⱼ · t + bⱼ). Its slope along each time is therefore an
affine function plus a sum of tanh units, which makes the chart an orbit of MLP fields whose flows
have a closed form. All charts share the units (w, b), so a chart is linear in what it stores.
"""

from __future__ import annotations

import numpy as np
import torch
from scipy.special import ndtri
from torch import Tensor
from torch.nn import functional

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


def pairs(dim: int) -> Tensor:
    """The two times of each quadratic term. Many dimensions have too many, and get none."""
    return torch.triu_indices(dim, dim)[:, : None if dim <= _MOST_QUADRATIC else 0]


def polynomial_terms(dim: int) -> int:
    return 1 + dim + pairs(dim).shape[1]


def polynomial(times: Tensor) -> Tensor:
    first, second = pairs(times.shape[-1])
    return torch.cat([times[..., :1] ** 0, times, times[..., first] * times[..., second]], -1)


def arguments(times: Tensor, units: Tensor) -> Tensor:
    return functional.linear(times, units[:, :-1], units[:, -1])
