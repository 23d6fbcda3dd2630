"""Atlases and single orbits of real sets of many columns, beside their peers."""

import time
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from sklearn.cluster import KMeans
from sklearn.metrics import pairwise_distances_argmin_min
from threadpoolctl import threadpool_limits
from torch import nn

from benchmarks.manifold import real_sets
from benchmarks.table import Row
from orbitlib import OrbitAtlas, OrbitManifold
from orbitlib.manifold import split_of
from orbitlib.manifold.frame import spectrum

SETS = {
    "Digits": (real_sets.digits, 2),
    "MNIST": (real_sets.mnist, 2),
    "Caltech's features": (real_sets.features, 8),
    "A protein": (real_sets.protein, 2),
}
_WIDTH, _BATCH, _EPOCHS, _FEWEST_STEPS = 256, 128, 80, 1000


class Result(NamedTuple):
    """Mean errors over the radius, and CPU seconds. The least is the best on validation."""

    validation: float
    test: float
    seconds: float
    setting: str = ""

    def __str__(self) -> str:
        return f"{self.test:.3f} in {self.seconds:.2g} s{self.setting}"


def measured(errors: Callable[[], list[float]], setting: str = "") -> Result:
    started = time.process_time()
    return Result(*errors(), time.process_time() - started, setting)


def planes(splits: list[np.ndarray], dim: int, cells: int) -> list[float]:
    """k-means with PCA in each cell. A point takes the nearest plane, whatever its own cell."""
    train, *held_out = splits
    owners, fits = KMeans(cells, n_init=3, random_state=0).fit_predict(train), []
    for own in (train[owners == cell] for cell in range(cells)):
        fits.append((own.mean(axis=0), spectrum(own - own.mean(axis=0), dim)[1][: len(own) - 1]))

    def error(points: np.ndarray) -> float:
        gaps = (points - mean - (points - mean) @ axes.T @ axes for mean, axes in fits)
        return np.min([np.linalg.norm(each, axis=1) for each in gaps], axis=0).mean()

    return [error(points) for points in held_out]


def autoencoder(splits: list[np.ndarray], dim: int, noise: float) -> list[float]:
    """Two hidden layers each way, on the same loss, kept at its best on validation. `noise` is
    the length of that which is added to its training inputs."""
    axes = spectrum(splits[0])[1]  # a few points need only as many inputs
    train, *held_out = (torch.tensor(points @ axes.T, dtype=torch.float32) for points in splits)
    aside = [torch.tensor(np.linalg.norm(x - x @ axes.T @ axes, axis=1)) for x in splits[1:]]

    def perceptron(inputs: int, outputs: int) -> nn.Module:
        hidden = (nn.Linear(inputs, _WIDTH), nn.GELU(), nn.Linear(_WIDTH, _WIDTH), nn.GELU())
        return nn.Sequential(*hidden, nn.Linear(_WIDTH, outputs))

    def rebuilt(points: torch.Tensor) -> torch.Tensor:
        return network(points * len(axes) ** 0.5) / len(axes) ** 0.5

    torch.manual_seed(0)
    network = nn.Sequential(perceptron(len(axes), dim), perceptron(dim, len(axes)))
    steps, found = max(_EPOCHS * len(train) // _BATCH, _FEWEST_STEPS), []
    adam = torch.optim.AdamW(network.parameters(), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(adam, 0.003, steps)
    for step in range(1, steps + 1):
        batch = train[torch.randint(len(train), (_BATCH,))]
        noisy = batch + noise / len(axes) ** 0.5 * torch.randn_like(batch)
        adam.zero_grad()
        (rebuilt(noisy) - batch).norm(dim=1).mean().backward()
        adam.step()
        schedule.step()
        if step % 50 == 0:
            with torch.no_grad():
                gaps = ((rebuilt(x) - x).norm(dim=1).double() for x in held_out)
                found.append([float(a.hypot(b).mean()) for a, b in zip(gaps, aside, strict=True)])
    return min(found)


def fitted(fit: OrbitAtlas | OrbitManifold, points: np.ndarray) -> list[float]:
    with warnings.catch_warnings(action="ignore"):
        fit.fit(points)
    return [fit.validation_error_ / fit.radius_, fit.test_error_ / fit.radius_]


def strays(fit: OrbitAtlas | OrbitManifold, points: np.ndarray) -> str:
    """The share of samples that lie farther from the training points than any test point."""
    splits, samples = split_of(points, 0), fit.sample(1000, random_state=0)
    new, real = (
        pairwise_distances_argmin_min(each, points[splits == 0])[1]
        for each in (samples, points[splits == 2])
    )
    return (
        f"{np.mean(new > real.max()):.1%}, with values {samples.min():.2g} to {samples.max():.2g}"
    )


def peers(points: np.ndarray, dim: int, charts: int) -> dict[str, Result]:
    numbers = split_of(points, 0)
    train = points[numbers == 0]
    scaled = (points - train.mean(axis=0)) / np.sqrt(train.var(axis=0).sum())
    splits = [scaled[numbers == split] for split in range(3)]
    counts = [2**power for power in range(1, 11) if 2**power * (dim + 1) <= len(train)]
    local = {
        n: measured(partial(planes, splits, dim, n), f", {n} cells") for n in (*counts, charts)
    }
    networks = [measured(partial(autoencoder, splits, dim, noise)) for noise in (0.1, 0.5)]
    return {
        "PCA": measured(partial(planes, splits, dim, 1)),
        "local PCA": local[charts],
        "local PCA at its best": min(local.values()),
        "autoencoder": min(networks),
    }


def over_splits(points: np.ndarray, dim: int) -> str:
    """The atlas beside as many planes on ten splits, since one of a small set tells little."""
    pairs = []
    for seed in range(10):
        atlas, numbers = OrbitAtlas(dim, random_state=seed), split_of(points, seed)
        ours = fitted(atlas, points)[1]
        (theirs,) = planes([points[numbers == 0], points[numbers == 2]], dim, atlas.n_charts_)
        pairs.append((ours, theirs / atlas.radius_))
    ours, theirs = np.transpose(pairs)
    return f"{ours.mean():.3f} against {theirs.mean():.3f}, closer on {np.sum(ours < theirs)} of 10"


def rows(device: str, quick: bool) -> Iterator[Row]:
    """All is on one thread of the CPU."""
    for name, (read, dim) in list(SETS.items())[: 1 if quick else None]:
        try:
            points = read()
        except FileNotFoundError as error:
            yield Row(f"{name}: skipped, since {error}", "", "", "")
            continue
        atlas, orbit = OrbitAtlas(dim), OrbitManifold(dim)
        with threadpool_limits(1):
            ours = [measured(partial(fitted, fit, points)) for fit in (atlas, orbit)]
            theirs = peers(points, dim, atlas.n_charts_)
        yield Row(
            f"{name}, {points.shape}, m = {dim}: the atlas {ours[0]}; one orbit {ours[1]}",
            "; ".join(f"{peer} {result}" for peer, result in theirs.items()),
            over_splits(points, dim) if len(points) < 1000 else "",
            f"stray samples {strays(atlas, points)}; of one orbit {strays(orbit, points)}",
        )
