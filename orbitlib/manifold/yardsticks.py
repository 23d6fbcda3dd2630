"""Whether a fit is closer than PCA, or farther than local PCA, by more than chance gives."""

from __future__ import annotations

import numpy as np
from scipy.special import stdtrit

from orbitlib.manifold.estimator import ManifoldEstimator
from orbitlib.manifold.frame import distances
from orbitlib.manifold.local_pca import PLANES, local_pca_errors
from orbitlib.manifold.splits import FEWEST_TESTED, distinct_rows
from orbitlib.manifold.stream import Moments, in_batches

_LEVEL = 0.001
"""Errors are skewed, and a run may test hundreds of classes."""
_TESTED = 4096
_ROUNDING = 1e-5
SETTLED = 2e-3
"""One orbit stops improving at about this share of the radius, however close planes come."""
_CLEARLY = 0.9


def is_clearly_positive(gains: np.ndarray) -> bool:
    """Student's one-sided test of their mean. A handful cannot show how heavy their tail is."""
    if (count := len(gains)) < FEWEST_TESTED:
        return False
    return bool(gains.mean() > stdtrit(count - 1, 1 - _LEVEL) * gains.std(ddof=1) / np.sqrt(count))


def beats_pca(fit: ManifoldEstimator, test: np.ndarray) -> bool:
    test = _independent(test)
    if len(test) < FEWEST_TESTED:
        return False
    gains = fit.pca_reconstruction_error(test) - fit.reconstruction_error(test)
    return is_clearly_positive(gains - _ROUNDING * fit.radius_)


def is_behind_local_pca(
    fit: ManifoldEstimator, train: np.ndarray, test: np.ndarray, cells: int = PLANES
) -> bool:
    """Whether local PCA is closer by over a tenth, in the units that the fit works in."""
    test, moments = _independent(test), Moments.of(train)
    if len(test) < FEWEST_TESTED:
        return False
    units = moments.units(fit.get_params(deep=False)["standardize"])
    slack = (_ROUNDING if fit.n_charts_ else SETTLED) * np.linalg.norm(moments.deviations / units)
    nearest = in_batches(fit.manifold_.nearest, 256, test)
    allowed = _CLEARLY * distances(test / units, nearest / units) - slack
    if allowed.mean() <= 0:
        return False
    planes = local_pca_errors(train / units, test / units, fit.dim_, cells)
    return is_clearly_positive(allowed - planes)


def _independent(test: np.ndarray) -> np.ndarray:
    """Repeats of a point are no further evidence."""
    return test[distinct_rows(test)[:_TESTED]]
