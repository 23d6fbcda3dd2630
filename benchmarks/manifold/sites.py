"""Small sites with the faults of real surveys, each scanned twice, with and without a change.

A site is 50 m square, with a point to a square metre and 3 cm of noise. The seed draws its ground
(the rough hillside, or smooth hills), the scans, the pile, and the size of the fault.
"""

from typing import NamedTuple

import numpy as np

from benchmarks.manifold.terrains import CORNER, hillside

SIDE = 50
FAULTS = ("a dropped top", "a puddle", "a wall", "an offset", "a tilt")


class Site(NamedTuple):
    """`still` and `piled` are two later scans with the fault; the second has a cone of `volume`.
    Both lie higher than the first by `offset`, at the middle of the site."""

    first: np.ndarray
    still: np.ndarray
    piled: np.ndarray
    centre: np.ndarray
    radius: float
    volume: float
    offset: float


def site(fault: str, seed: int) -> Site:
    random = np.random.default_rng([seed, FAULTS.index(fault)])
    places, start = random.uniform(0, SIDE, (2, SIDE**2, 2)), random.uniform(0, 300, 2)
    x, y = np.moveaxis(places + start, -1, 0)
    z = hillside(x, y) if seed % 2 else 2 * np.sin(x / 12) * np.cos(y / 15)
    centre, radius = random.uniform(20, 30, 2), random.uniform(9, 13)
    height, turn = radius * random.uniform(0.3, 0.7), random.uniform(0, 2 * np.pi)
    direction = np.array([np.cos(turn), np.sin(turn)])
    away, along = np.linalg.norm(places - centre, axis=2), (places - SIDE / 2) @ direction
    is_seen, offset = np.ones(z.shape, bool), 0.0
    if fault == "a dropped top":
        is_seen[1] = away[1] > radius * random.uniform(0.25, 0.65)
    elif fault == "a puddle":
        middle = centre + direction * radius * random.uniform(0, 1)
        is_seen[0] = np.linalg.norm(places[0] - middle, axis=1) > random.uniform(3, 9)
    elif fault == "a wall":  # 10 m high, and from touching the pile's toe to 3 m off
        beyond = (places - centre) @ direction - radius - random.uniform(0, 3)
        z += np.clip(beyond * np.tan(np.radians(random.uniform(80, 88))), 0, 10)
    elif fault == "an offset":
        offset = random.choice([-1, 1]) * 10 ** random.uniform(-2, -1)
        z[1] += offset
    elif fault == "a tilt":
        z[1] += along[1] * 10 ** random.uniform(-3.3, -2.3)
    scans = np.dstack([places, z + random.normal(0, 0.03, z.shape)]) + CORNER
    piled = scans[1] + np.outer(height * np.maximum(1 - away[1] / radius, 0), [0, 0, 1])
    return Site(
        scans[0][is_seen[0]],
        scans[1][is_seen[1]],
        piled[is_seen[1]],
        centre + CORNER[:2],
        radius,
        np.pi * radius**2 * height / 3,
        offset,
    )
