"""What a fit may claim against PCA and local PCA, and errors that favour no split."""

import numpy as np
import pytest
from scipy.stats import mannwhitneyu
from sklearn.datasets import load_digits

from benchmarks.manifold.clouds import cloud
from orbitlib import OrbitAtlas, OrbitManifold
from orbitlib.manifold import split_of
from orbitlib.manifold.cross_fitting import cross_fitted_errors
from orbitlib.manifold.yardsticks import beats_pca, is_behind_local_pca, is_clearly_positive

pytestmark = pytest.mark.filterwarnings("ignore::orbitlib.manifold.PcaFallbackWarning")
SPHERE, NEW = cloud("sphere", 0, 1500), cloud("sphere", 1, 300)


@pytest.fixture(scope="module")
def atlas():
    return OrbitAtlas(charts=8).fit(SPHERE)


@pytest.mark.parametrize("count", [3, 10, 30, 300])
def test_small_gains_that_rare_losses_cancel_are_seldom_taken_for_a_win(count):
    gains = 2 - np.random.default_rng(0).gamma(2, size=(2000, count))
    assert np.mean([is_clearly_positive(each) for each in gains]) < 0.025


def test_a_handful_of_points_does_not_call_a_good_fit_worse_than_pca():
    def arc(seed, count):
        generator = np.random.default_rng(seed)
        angles = generator.uniform(0, 1.5, count)
        return np.c_[np.cos(angles), np.sin(angles)] + generator.normal(0, 0.05, (count, 2))

    fits, new = [OrbitAtlas(1).fit(arc(seed, 40)) for seed in range(60)], arc(60, 500)
    good = [fit for fit in fits if -fit.score(new) < fit.pca_reconstruction_error(new).mean()]
    assert any(fit.test_error_ > 1.2 * fit.pca_error_ for fit in good if fit.test_error_)
    assert {fit.status_ for fit in good} == {"fitted"}


def test_a_win_over_pca_needs_more_than_a_handful_of_distinct_points(atlas):
    assert beats_pca(atlas, NEW)
    assert not beats_pca(atlas, np.repeat(NEW[:9], 100, axis=0))


def test_pca_does_not_beat_itself():
    points = np.random.default_rng(0).normal(size=(1000, 3)) * [5, 3, 0]
    assert not beats_pca(OrbitManifold(fields="constant", max_steps=5).fit(points), points + 1)


def test_an_orbit_that_local_pca_clearly_beats_says_so():
    curve = OrbitManifold(1, max_steps=20).fit(cloud("S-curve", 0, 1000))
    assert curve.status_ == "worse_than_local_pca"


def test_a_standardized_fit_is_judged_in_its_own_units():
    units = np.array([1, 1, 1000])
    train, test = SPHERE * units, NEW * units
    fit = OrbitManifold(fields="constant", standardize=True, max_steps=1).fit(train)
    assert is_behind_local_pca(fit, train, test)
    assert not is_behind_local_pca(fit, train, test, cells=1)


@pytest.mark.parametrize(
    "fit", [OrbitManifold(8, fields="constant", max_steps=5), OrbitAtlas(8, charts=1)]
)
def test_cross_fitted_errors_favour_no_split(fit):
    points = np.random.default_rng(0).normal(np.tile(load_digits().data[:150], 2), 3)
    points = np.r_[points, points[:10]]
    is_trained = split_of(points, 0) == 0

    def favour(errors):
        pairs = is_trained.sum() * (~is_trained).sum()
        return mannwhitneyu(errors[~is_trained], errors[is_trained]).statistic / pairs

    errors = cross_fitted_errors(fit.fit(points), points)
    assert favour(fit.reconstruction_error(points)) > 0.65 > 0.6 > favour(errors) > 0.4
    np.testing.assert_allclose(errors[-10:], errors[:10], rtol=1e-5)


def test_a_fit_that_favours_no_split_is_not_fitted_again():
    fit = OrbitManifold(fields="constant", max_steps=1).fit(SPHERE)
    assert cross_fitted_errors(fit, SPHERE) is None
