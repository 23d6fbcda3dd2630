"""The estimate of intrinsic dimension, on clouds whose dimension is known."""

import time
from collections.abc import Callable, Iterator

import numpy as np
from PIL import Image

from benchmarks.manifold import symmetries
from benchmarks.manifold.clouds import DIMS, available, cloud
from benchmarks.table import Row
from orbitlib import intrinsic_dimension
from orbitlib.manifold.dimension import choose_dimension


def photograph(picture: Image.Image, seed: int, count: int = 1200) -> np.ndarray:
    return symmetries.turned(picture, np.random.default_rng(seed).uniform(0, 360, count))


def torus(seed: int, count: int = 2400) -> np.ndarray:
    shifts = np.random.default_rng(seed).uniform(size=(count, 2))
    return symmetries.shifted(symmetries.pattern(seed), shifts)


def digit(seed: int, count: int = 2400) -> np.ndarray:
    """The digit `seed`, at any angle and up to three pixels off centre."""
    motions = np.random.default_rng(seed).uniform([0, -3, -3], [360, 3, 3], (count, 3))
    return symmetries.moved_digit(motions[:, 0], motions[:, 1:], seed)


def scan_lines(count: int) -> np.ndarray:
    across, along = np.indices((count, 1000)).reshape(2, -1) / [[count], [1000]]
    return np.column_stack([across, along, 0.1 * np.sin(4 * across + 3 * along)])


def _span(estimates: list[float | None]) -> str:
    found = [each for each in estimates if each is not None]
    spans = [f"{min(found):.1f} to {max(found):.1f}"] if found else []
    return ", ".join(spans + [f"{estimates.count(None)} null"] * (None in estimates))


def _row(title: str, dim: int, clouds: list[np.ndarray]) -> Row:
    """If `auto` so much as tries a fit of too few flows, that counts as its choice."""
    started = time.process_time()
    right = sum(choose_dimension(points, lambda _: 0, 0.02) == dim for points in clouds)
    seconds = (time.process_time() - started) / len(clouds)
    estimates = _span([intrinsic_dimension(points) for points in clouds])
    return Row(title, f"truth {dim}", estimates, f"auto: {right} of {len(clouds)}, {seconds:.1f} s")


def rows(device: str, quick: bool) -> Iterator[Row]:
    generator, seeds = np.random.default_rng(1), range(2 if quick else 10)
    pictures = symmetries.photographs(len(seeds))
    motions: list[tuple[str, int, Callable[[int], np.ndarray]]] = [
        ("Turned photographs", 1, lambda seed: photograph(pictures[seed], seed)),
        ("Patterns under two shifts", 2, torus),
        ("Digits under a turn and two shifts", 3, digit),
    ]
    for title, dim, make in motions:
        clean = [make(seed) for seed in seeds]
        for noise in (0, 0.05, 0.15):
            noisy = [generator.normal(points, noise) for points in clean]
            yield _row(f"{title}, noise {noise}", dim, noisy)
    for name in available():
        points = cloud(name, 0, 2000)
        radius = np.linalg.norm(points.std(axis=0))
        noisy = [generator.normal(points, share * radius) for share in (0, 0.02, 0.05)]
        yield _row(f"The {name}, noise up to 5% of its radius", DIMS[name], noisy)
    yield _row("8, 16, 40 and 200 scan lines", 2, [scan_lines(n) for n in (8, 16, 40, 200)])
    for dim in (2, 4, 8, 16, 32):
        for count in (20, 100, 4096):
            cubes = [generator.uniform(size=(count, dim)) for _ in seeds]
            estimates = _span([intrinsic_dimension(cube) for cube in cubes])
            yield Row(f"{count:,} points of a cube", f"truth {dim}", estimates, "")
