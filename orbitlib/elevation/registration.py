"""Whether the ground as a whole has shifted between two scans, which means a survey's error."""

from __future__ import annotations

import numpy as np

from orbitlib.elevation.ground import Ground

_ROUNDS = 8
_PATCHES = 6
_SURE = 5
"""In standard errors."""
_STABLE = 2
"""Stable ground differs by less than this many times the errors of its points."""


def misregistration(before: Ground, after: Ground, places: np.ndarray) -> tuple[float, ...] | None:
    """The move (x, y, z) that takes the first surface to the second, if most of the ground made it.

    The difference is regressed on the slope, after Nuth and Kääb (2011), with Tukey's weights.
    `places` are spread over the shared area, and fewer than either scan's points.
    """
    old, new = before.at(places), after.at(places)
    differences, errors = new.z - old.z, np.hypot(old.errors, new.errors)
    steps = 1.5 * max(before.spacing, after.spacing) * np.eye(2)
    slopes = [(before.at(places + s).z - before.at(places - s).z) / (2 * s.max()) for s in steps]
    design = np.column_stack([-slopes[0], -slopes[1], np.ones(len(places))]) / errors[:, None]
    if (is_used := np.isfinite(design).all(axis=1)).sum() < 100:
        return None
    places, design, errors = places[is_used], design[is_used], errors[is_used]
    heights, differences = old.z[is_used], differences[is_used] / errors
    # On an even slope, a move along it is the same as a move up. Then only the move up is named.
    for free in ([0, 1, 2], [2]):
        shift, left = np.array([0, 0, np.median(differences * errors)]), differences
        for number in range(_ROUNDS):
            left = (after.at(places + shift[:2]).z - heights - shift[2]) / errors
            left = np.nan_to_num(left, nan=1e9)
            scale = max(1.48 * np.median(np.abs(left)), 1e-9)
            weights = np.maximum(1 - np.square(left / (4.685 * scale)), 0) ** 2
            own = design[:, free]
            inverse = np.linalg.pinv(own.T @ (weights[:, None] * own))
            shift[free] += (move := inverse @ (own.T @ (weights * left)))
            standard_errors = max(scale, 1) * np.sqrt(inverse.diagonal())
            if number and (np.abs(move) <= standard_errors / 4).all():
                break
        if (np.abs(shift[free]) > _SURE * standard_errors)[:2].any():
            # Where the whole site was reshaped, some move helps a little, but explains nothing.
            is_explained = scale < max(_STABLE, 0.5 * np.median(np.abs(differences)))
            is_whole = is_explained and _is_everywhere(places, differences, design @ shift)
            return tuple(shift.tolist()) if is_whole else None
    return None


def _is_everywhere(places: np.ndarray, differences: np.ndarray, expected: np.ndarray) -> bool:
    """Whether three quarters of the site's patches show it, as they do not under a wide layer."""
    ranks = places.argsort(axis=0).argsort(axis=0) * _PATCHES // len(places)
    patches = ranks @ [_PATCHES, 1]
    shown, due = (np.bincount(patches, expected * each) for each in (differences, expected))
    return bool(np.mean((shown > due / 2)[due > 0]) >= 0.75)
