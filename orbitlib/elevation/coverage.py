"""How much ground a scan has lost and gained since another, however dense each is."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from scipy.spatial import KDTree

from orbitlib.elevation.ground import Ground
from orbitlib.elevation.regions import Lattice

_CELLS = 40_000
_RIM = 2
"""A surface reaches up to this many of its spacings beyond its points, so a sparse one is wider."""


class Coverage(NamedTuple):
    """The first scan's `area` in plan, and how much more than that the second covers."""

    area: float
    gain: float


def compare_coverage(before: Ground, after: Ground) -> Coverage:
    """Of two scans in one system."""
    (old, old_side), (new, new_side) = _covered(before), _covered(after)
    lost = _count_beyond(old, new, _RIM * before.spacing + new_side) * old_side**2
    gained = _count_beyond(new, old, _RIM * after.spacing + old_side) * new_side**2
    return Coverage(len(old) * old_side**2, gained - lost)


def _covered(ground: Ground) -> tuple[np.ndarray, float]:
    """The middles of the cells that have a height, and their side."""
    side = float(np.sqrt(ground.area / _CELLS))
    lattice = Lattice.under_all([ground.boxes], side)
    places = lattice.middles(np.arange(len(lattice)))
    return places[np.isfinite(ground.at(places).z)], side


def _count_beyond(places: np.ndarray, others: np.ndarray, reach: float) -> int:
    return int(np.isinf(KDTree(others).query(places, distance_upper_bound=reach)[0]).sum())
