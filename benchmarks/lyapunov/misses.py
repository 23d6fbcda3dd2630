"""How often a converged σ₁ is not the largest, on real images."""

from collections.abc import Iterator

import numpy as np
import torch
from scipy.sparse.linalg import LinearOperator, eigsh

import orbitlib
from benchmarks.lyapunov.speed import photographs
from benchmarks.table import Row
from orbitlib.lyapunov.jacobians.operators import Network
from orbitlib.lyapunov.models.networks import as_network

_SIZE = 48


def _by_scipy(network: Network, image: torch.Tensor) -> float:
    """Of the kernel's own products. In a flat region the max pool has ties, which another forward
    pass would break otherwise, and so give another Jacobian."""
    jacobian, size = network.linearise(image[None])[1], image.numel()

    def gram(v: np.ndarray) -> np.ndarray:
        return jacobian.transpose(jacobian.apply(image.new_tensor(v)[None]))[0].cpu().numpy()

    start = np.random.default_rng(0).standard_normal(size, dtype=np.float32)
    operator = LinearOperator((size, size), gram, dtype=np.float32)
    return np.log(eigsh(operator, 1, ncv=12, tol=1e-6, v0=start)[0][0]) / 2


def rows(device: str, quick: bool) -> Iterator[Row]:
    """An image's truth is the highest that any seed found, or SciPy at a tight tolerance."""
    model = orbitlib.load_model("timm/resnet18.a1_in1k").to(device).requires_grad_(False)
    batch, source = photographs(20 if quick else 500, model, _SIZE)
    network, batch = as_network(model), batch.to(device)
    seeds = range(5 if quick else 40)
    results = [orbitlib.lyapunov_exponents(network, batch, seed=seed) for seed in seeds]
    found, converged, rounds = (
        torch.stack([getattr(result, name) for result in results]).numpy()
        for name in ("log_growth", "converged", "iterations")
    )
    peer = np.array([_by_scipy(network, image) for image in batch])
    shortfalls = np.maximum(found.max(0), peer) - found
    yield Row(
        f"{found.size:,} solves: {source} at {_SIZE} pixels, ResNet-18, {len(seeds)} seeds",
        "the best seed, or SciPy `eigsh`",
        f"{(shortfalls > 5e-3).sum()} over 0.005 too low",
        f"{shortfalls.max():.0e} at worst; {converged.sum():,} converged, in {rounds.mean():.1f} "
        "rounds on average",
    )
