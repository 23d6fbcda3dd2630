"""The benchmark clouds."""

import os
from pathlib import Path

import numpy as np
from scipy.stats import ortho_group
from sklearn.datasets import make_s_curve, make_swiss_roll

DIMS = {"helix": 1, "S-curve": 2, "Swiss roll": 2, "sphere": 2, "torus": 2, "bunny": 2}
POINTS = 20_000
"""Four fifths of these train."""


def available() -> list[str]:
    """The clouds that can be made here: the bunny is other people's data."""
    return [name for name in DIMS if name != "bunny" or _bunny_file().is_file()]


def cloud(name: str, seed: int, count: int = POINTS) -> np.ndarray:
    generator = np.random.default_rng(seed)
    first, second = generator.uniform(0, 2 * np.pi, (2, count))
    match name:
        case "helix":
            return np.column_stack([np.cos(2 * first), np.sin(2 * first), first / 2])
        case "S-curve":
            return make_s_curve(count, random_state=seed)[0]
        case "Swiss roll":
            return make_swiss_roll(count, random_state=seed)[0]
        case "sphere":
            points = generator.normal(size=(count, 3))
            return points / np.linalg.norm(points, axis=1, keepdims=True)
        case "torus":
            ring = 2 + 0.7 * np.cos(second)
            return np.column_stack(
                [ring * np.cos(first), ring * np.sin(first), 0.7 * np.sin(second)]
            )
        case "bunny":
            return generator.permutation(_bunny())[:count]
    raise KeyError(name)


def embedded(points: np.ndarray, seed: int) -> np.ndarray:
    """The cloud rotated into 50 dimensions, rescaled, and shifted by a million."""
    return 37.0 * points @ ortho_group.rvs(50, random_state=seed)[: points.shape[1]] + 1e6


def wide(count: int, columns: int, dim: int = 3, rate: float = 4) -> np.ndarray:
    """A cube of `dim` dimensions in float32, as a random wave in each column. Its radius is about
    one, and its noise a tenth of that."""
    generator, points = np.random.default_rng(0), np.empty((count, columns), np.float32)
    waves = generator.normal(0, rate, (dim, columns))
    phases = generator.uniform(0, 2 * np.pi, columns)
    for rows in np.array_split(points, 1 + points.size // 2**21):
        angles = generator.uniform(-1, 1, (len(rows), dim)) @ waves + phases
        noise = 0.1 * generator.standard_normal(rows.shape, np.float32)
        rows[:] = (2**0.5 * np.cos(angles.astype(np.float32)) + noise) / columns**0.5
    return points


def _bunny_file() -> Path:
    return Path(os.environ.get("ORBIT_TEST_DATA", ""), "clouds", "bun000_range_ascii.ply")


def _bunny() -> np.ndarray:
    """The scan's vertices. The project's readers need libraries that a bare GPU machine lacks."""
    lines = [line.strip() for line in _bunny_file().read_text().splitlines()]
    count = next(int(line.split()[2]) for line in lines if line.startswith("element vertex"))
    first = lines.index("end_header") + 1
    return np.loadtxt(lines[first : first + count])
