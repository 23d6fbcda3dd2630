"""How often a fit is falsely said to beat PCA, and which points its errors rank worst."""

import time
import warnings
from collections.abc import Iterator

import numpy as np
from sklearn.datasets import load_digits

from benchmarks.manifold.clouds import cloud
from benchmarks.table import Row
from orbitlib.manifold import OrbitAtlas, OrbitManifold, split_of
from orbitlib.manifold.cross_fitting import cross_fitted_errors
from orbitlib.manifold.yardsticks import is_clearly_positive

_DRAWS = 20_000
_WORST = 60


def _false_claims(title: str, gains: np.ndarray) -> Row:
    """Test points are drawn from real gains over PCA, shifted so that they average nothing."""
    generator, rates = np.random.default_rng(0), []
    for count in (10, 30, 100, 1000):
        draws = generator.choice(gains - gains.mean(), (_DRAWS, count))
        rates.append(f"{np.mean([is_clearly_positive(each) for each in draws]):.2%} of {count}")
    return Row(f"False wins over PCA, {title}", "", ", ".join(rates), "")


def _worst_points(fit: OrbitManifold | OrbitAtlas, classes: list[np.ndarray]) -> Row:
    own, crossed, seconds = [], [], np.zeros(2)
    for points in classes:
        started = time.process_time()
        own.append(fit.fit(points).reconstruction_error(points))
        fitted = time.process_time()
        errors = cross_fitted_errors(fit, points)
        crossed.append(own[-1] if errors is None else errors)
        seconds += fitted - started, time.process_time() - fitted
    is_held_out = split_of(np.concatenate(classes), 0) > 0
    before, after = (is_held_out[np.argsort(-np.concatenate(e))[:_WORST]] for e in (own, crossed))
    return Row(
        f"Held-out points among the {_WORST} worst, {fit}: {after.sum()}",
        f"by the fits' own errors: {before.sum()}; by chance: {_WORST * is_held_out.mean():.0f}",
        f"{seconds[1]:.1f} s after {seconds[0]:.1f} s of fitting",
        "",
    )


def rows(device: str, quick: bool) -> Iterator[Row]:
    warnings.simplefilter("ignore")  # of the fits' statuses
    digits, labels = load_digits(return_X_y=True)
    roll = np.random.default_rng(0).normal(cloud("Swiss roll", 0, 4000), 0.5)
    for title, points, known, fit in (
        ("an orbit of 100 digits", digits, 100, OrbitManifold(2)),
        ("an atlas of 900 digits", digits, 900, OrbitAtlas(4, charts=16)),
        ("an orbit of 60 points of a noisy Swiss roll", roll, 60, OrbitManifold(2)),
    ):
        new, fit = points[known:], fit.fit(points[:known])
        gains = fit.pca_reconstruction_error(new) - fit.reconstruction_error(new)
        yield _false_claims(title, gains)
    classes = [digits[labels == label][:60] for label in range(2 if quick else 10)]
    for fit in (OrbitManifold(2), OrbitManifold(4), OrbitAtlas(4, charts=4)):
        yield _worst_points(fit, classes)
