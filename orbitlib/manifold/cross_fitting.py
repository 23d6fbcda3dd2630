"""Each point's distance from a fit that never saw it.

A small fit lies nearer to its training points than to others, and bends to an outlier among them.
So its own errors rank the splits, and not the outliers.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from sklearn.base import clone

from orbitlib.errors import InputError
from orbitlib.manifold.estimator import ManifoldEstimator
from orbitlib.manifold.orbit_manifold import OrbitManifold
from orbitlib.manifold.splits import distinct_rows, point_hashes, split_of
from orbitlib.manifold.stream import ArrayStream
from orbitlib.manifold.yardsticks import SETTLED

MOST_POINTS = 4096

_FOLDS = 5
_FAVOUR = 0.6
"""A fit favours its training points if a held-out point is farther than one of them this often."""
_FEWEST_STEPS = 20
_UNFINISHED = 1.25
"""Folds whose errors are this many times the fit's own, on its held-out points, are not like it."""


def cross_fitted_errors(
    fit: ManifoldEstimator, points: np.ndarray, alive: Callable[[], None] = lambda: None
) -> np.ndarray | None:
    """For all the points of a fit. It is None if the fit's own errors clearly favour no split, if
    an orbit is all but exact, or if four fifths of the points are too few to fit.

    `alive` is called as the work goes on.
    """
    own, splits = fit.reconstruction_error(points), split_of(points, fit.random_state)
    is_held_out = splits >= (2 if fit.has_heights else 1)  # a surface trains on validation too
    if _is_even(own[~is_held_out], own[is_held_out]):
        return None
    try:
        if not isinstance(fit, OrbitManifold):
            return _errors_by_fold(clone(fit), points, alive)
        if is_held_out.any() and own[is_held_out].mean() < SETTLED * fit.radius_:
            return None
        # The folds share the steps that the fit took, unless that leaves them far behind it.
        steps = fit.history_[-1][0] if fit.history_ else 0
        share = min(max(steps // _FOLDS, _FEWEST_STEPS), fit.max_steps or _FOLDS * _FEWEST_STEPS)
        twin = clone(fit).set_params(dim=fit.dim_, max_steps=share)
        errors = _errors_by_fold(twin, points, alive)
        if share < steps and errors[is_held_out].sum() > _UNFINISHED * own[is_held_out].sum():
            return _errors_by_fold(twin.set_params(max_steps=fit.max_steps), points, alive)
        return errors
    except InputError:
        return None


def _is_even(trained: np.ndarray, held_out: np.ndarray) -> bool:
    """Whether the Mann–Whitney statistic lies two standard errors below `_FAVOUR`."""
    if not (len(trained) and len(held_out)):
        return False
    farther = np.searchsorted(np.sort(trained), held_out).mean() / len(trained)
    return bool(farther + 2 * np.sqrt((1 / len(trained) + 1 / len(held_out)) / 12) < _FAVOUR)


@dataclass(frozen=True)
class _Unsaved:
    """A `SavedState` that keeps nothing, and only tells of each round."""

    alive: Callable[[], None]

    def load(self) -> None:
        return None

    def save(self, content: bytes, /) -> None:
        self.alive()


def _errors_by_fold(
    twin: ManifoldEstimator, points: np.ndarray, alive: Callable[[], None]
) -> np.ndarray:
    """Folds are equal in size and blind to the splits, and repeats of a point share one."""
    folds = np.unique(point_hashes(points, 0), return_inverse=True)[1] % _FOLDS
    errors = np.empty(len(points))
    for fold in np.unique(folds):
        others = points[folds != fold]
        with warnings.catch_warnings(action="ignore"):  # of its status
            if isinstance(twin, OrbitManifold):
                # A stream has no test split to lose points to, and sets a tenth aside to validate.
                others = others[distinct_rows(others)]
                twin.fit_stream(ArrayStream(others, others[:0]), 0, _Unsaved(alive))
            else:
                twin.fit(others)
        errors[folds == fold] = twin.reconstruction_error(points[folds == fold])
        alive()
    return errors
