"""The shift and tilt that stable ground shows between two scans, which are a survey's error."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from orbitlib.elevation.ground import Ground

_ROUNDS = 8
_PARTS = 6
_SURE, _SURE_OF_A_SLIDE = 4, 5
"""In standard errors."""
_STABLE = 2
"""Stable ground differs by less than this many times the errors of its points."""
_PATCH = 6
"""In spacings. The mean change over a square of this side tells a thin layer from stable ground."""
_SAMPLES = (np.indices((4, 4)).reshape(2, -1).T + 0.5) / 4
_FEWEST_PATCHES, _MOST_PATCHES = 8, 1500
_TRIES = 300
_MOST, _SOME = 0.6, 0.15
"""Shares of the site."""


@dataclass(frozen=True)
class Registration:
    """Stable ground has moved by `slide` in x and y, and risen by a `plane`: its height at `centre`
    and its two slopes, which have this `covariance`."""

    slide: np.ndarray
    centre: np.ndarray
    plane: np.ndarray
    covariance: np.ndarray

    def terms(self, places: np.ndarray) -> np.ndarray:
        return np.insert(places - self.centre, 0, 1, axis=1)

    @property
    def shift(self) -> tuple[float, ...] | None:
        """In x, y and z, if it is beyond chance."""
        is_sure = self.slide.any() or self.plane[0] ** 2 > _SURE**2 * self.covariance[0, 0]
        return (*self.slide.tolist(), float(self.plane[0])) if is_sure else None

    @property
    def tilt(self) -> tuple[float, ...] | None:
        slopes = self.plane[1:]
        is_sure = slopes @ np.linalg.pinv(self.covariance[1:, 1:]) @ slopes > _SURE**2
        return tuple(slopes.tolist()) if is_sure else None


def register(before: Ground, after: Ground, places: np.ndarray) -> Registration:
    """`places` are shuffled, spread over the shared area, and fewer than either scan's points."""
    slide, centre = _slide(before, after, places), places.mean(axis=0)
    side = _PATCH * max(before.spacing, after.spacing)
    corners, firsts = np.unique((places - centre) // side, axis=0, return_index=True)
    corners = centre + side * corners[np.argsort(firsts)[:_MOST_PATCHES]]
    samples = (corners[:, None] + side * _SAMPLES).reshape(-1, 2)
    old, new = before.at(samples), after.at(samples + slide)
    each = new.z - old.z, old.variances() + new.variances()
    changes, variances = np.reshape(each, (2, len(corners), -1)).mean(axis=2)
    is_used = np.isfinite(changes)
    terms = np.insert(corners + side / 2 - centre, 0, 1, axis=1)[is_used]
    plane = _stable_plane(terms, changes[is_used], np.sqrt(variances[is_used]) / side)
    return Registration(slide, centre, *plane)


def _stable_plane(
    terms: np.ndarray, changes: np.ndarray, errors: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The plane that stable patches' `changes` lie in, and its covariance; zeros if there are none.

    Patches are stable if they share a plane, and are most of the site or moved far less than the
    rest. Of two such planes, the nearer to zero is taken. So the level top of a wide fill is not
    mistaken for the ground.
    """
    found, is_left = (np.zeros(3), np.zeros((3, 3))), np.ones(len(changes), bool)
    design, scores, least = terms / errors[:, None], changes / errors, np.inf
    for _ in range(2):
        if is_left.sum() < _FEWEST_PATCHES:
            break
        is_stable = is_left.copy()
        plane, is_stable[is_left] = _commonest_plane(design[is_left], scores[is_left])
        is_left &= ~is_stable
        if is_stable.sum() < max(_SOME * len(changes), _FEWEST_PATCHES):
            break
        size = np.abs(terms @ plane).mean()
        is_ground = is_stable.mean() > _MOST or size < np.median(np.abs(changes[~is_stable])) / 2
        if is_ground and size < least:
            found, least = (plane, np.linalg.pinv(design[is_stable].T @ design[is_stable])), size
    return found


def _commonest_plane(design: np.ndarray, scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The plane that most rows meet within three standard errors, by RANSAC, and those rows."""
    triples = np.random.default_rng(0).integers(len(scores), size=(_TRIES, 3))
    planes = (np.linalg.pinv(design[triples]) @ scores[triples, None])[..., 0]
    plane = planes[np.minimum(np.square(planes @ design.T - scores), 4).sum(axis=1).argmin()]
    for _ in range(_ROUNDS):
        is_met = np.abs(design @ plane - scores) < 3
        plane = np.linalg.lstsq(design[is_met], scores[is_met])[0]
    return plane, is_met


def _slide(before: Ground, after: Ground, places: np.ndarray) -> np.ndarray:
    """The move in x and y that most of the ground has made, or zeros.

    The difference is regressed on the slope, after Nuth and Kääb (2011), with Tukey's weights. On
    an even slope, a move along it is the same as a move up, and is not named.
    """
    old, new = before.at(places), after.at(places)
    errors = np.hypot(old.errors, new.errors)
    steps = 1.5 * max(before.spacing, after.spacing) * np.eye(2)
    slopes = [(before.at(places - s).z - before.at(places + s).z) / (2 * s.max()) for s in steps]
    design = np.column_stack([*slopes, np.ones(len(places)), places - places.mean(axis=0)])
    design /= errors[:, None]
    if (is_used := np.isfinite(design).all(axis=1) & (old.gaps + new.gaps == 0)).sum() < 100:
        return np.zeros(2)
    places, design, errors, heights = (each[is_used] for each in (places, design, errors, old.z))
    differences = new.z[is_used] - heights
    move = np.array([0, 0, np.median(differences), 0, 0])
    for number in range(_ROUNDS):
        left = (after.at(places + move[:2]).z - heights) / errors - design[:, 2:] @ move[2:]
        left = np.nan_to_num(left, nan=1e9)
        scale = max(1.48 * np.median(np.abs(left)), 1e-9)
        weights = np.maximum(1 - np.square(left / (4.685 * scale)), 0) ** 2
        inverse = np.linalg.pinv(design.T @ (weights[:, None] * design))
        move += (step := inverse @ (design.T @ (weights * left)))
        standard_errors = max(scale, 1) * np.sqrt(inverse.diagonal())
        if number and (np.abs(step) <= standard_errors / 4).all():
            break
    unslid = differences / errors - design[:, 2:] @ move[2:]
    is_sure = (np.abs(move) > _SURE_OF_A_SLIDE * standard_errors)[:2].any()
    # Where the whole site was reshaped, some move helps a little, but explains nothing.
    is_explained = scale < max(_STABLE, 0.5 * np.median(np.abs(unslid)))
    is_real = is_sure and is_explained and _is_everywhere(places, unslid, design[:, :2] @ move[:2])
    return move[:2] if is_real else np.zeros(2)


def _is_everywhere(places: np.ndarray, differences: np.ndarray, expected: np.ndarray) -> bool:
    """Whether three quarters of the site's parts show it, as they do not if one bank has moved."""
    ranks = places.argsort(axis=0).argsort(axis=0) * _PARTS // len(places)
    parts = ranks @ [_PARTS, 1]
    shown, due = (np.bincount(parts, expected * each) for each in (differences, expected))
    return bool(np.mean((shown > due / 2)[due > 0]) >= 0.75)
