"""Orbits of turned photographs, shifted patterns and moved digits, beside local PCA."""

import time
from collections.abc import Iterator

import numpy as np

from benchmarks.manifold.symmetries import (
    angle_errors,
    moved_digit,
    pattern,
    photographs,
    shifted,
    turned,
)
from benchmarks.table import Row
from orbitlib.manifold import OrbitManifold
from orbitlib.manifold.local_pca import local_pca_errors
from orbitlib.manifold.splits import split_of

_NOISE = 0.05
_CELLS = (16, 32, 64, 256)


def rows(device: str, quick: bool) -> Iterator[Row]:
    generator = np.random.default_rng(0)
    degrees, fresh = generator.uniform(0, 360, 1500), np.arange(0.25, 360)
    shifts, moves = generator.random((4000, 2)), generator.random((360, 2))
    pictures = [(turned(p, degrees), turned(p, fresh)) for p in photographs(2 if quick else 10)]
    tiles = [pattern(seed) for seed in range(1 if quick else 2)]
    patterns = [(shifted(tile, shifts), shifted(tile, moves)) for tile in tiles]
    for name, clouds, angles in (
        ("turned photographs", pictures, fresh[:, None]),
        ("shifted patterns", patterns, 360 * moves),
    ):
        yield _row(name, clouds, angles, device)
        noisy = [(x + generator.normal(0, _NOISE, x.shape), truth) for x, truth in clouds]
        yield _row(f"{name}, in noise", noisy, angles, device)
    gaps = [(x[degrees > 15], truth[fresh < 15]) for x, truth in pictures]
    yield _row("turned photographs, across a withheld 15°", gaps, fresh[fresh < 15, None], device)
    seen, new = (generator.uniform([0, -3, -3], [360, 3, 3], (count, 3)) for count in (3000, 360))
    digits = [
        (moved_digit(seen[:, 0], seen[:, 1:], index), moved_digit(new[:, 0], new[:, 1:], index))
        for index in range(1 if quick else 10)
    ]
    yield _row("digits under a turn and two shifts", digits, new[:, :1], device, slides=2)


def _row(
    name: str,
    clouds: list[tuple[np.ndarray, np.ndarray]],
    angles: np.ndarray,
    device: str,
    slides: int = 0,
) -> Row:
    """Each cloud comes with new points that are free of noise, at the true `angles`. It has
    `slides` more motions, which do not go round."""
    dim, found = angles.shape[1] + slides, []
    for points, truth in clouds:
        started = time.process_time()
        orbit = OrbitManifold(dim, device=device).fit(points)
        seconds, train = time.process_time() - started, points[split_of(points, 0) == 0]
        planes = min(local_pca_errors(train, truth, dim, cells).mean() for cells in _CELLS)
        turns = (orbit.transform(truth) / orbit.periods_)[:, : angles.shape[1]]
        off = np.max([min(angle_errors(t, a).max() for a in angles.T) for t in turns.T])
        found.append((-orbit.score(truth) / orbit.radius_, planes / orbit.radius_, seconds, off))
    errors, planes, seconds, off = np.transpose(found)
    return Row(
        f"{len(clouds)} {name}: {np.median(errors):.2g} at the median, {errors.max():.2g} at worst"
        f", in at most {seconds.max():.1f} CPU s",
        f"local PCA: {np.median(planes):.2g}",
        f"closer on {np.sum(errors < planes)}",
        f"{np.isfinite(off).sum()} closed; times at most {np.nanmax(off):.1f}° off",
    )
