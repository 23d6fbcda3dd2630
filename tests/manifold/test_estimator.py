"""The scikit-learn interface, saved files, and unusable input."""

import copy
import pickle

import numpy as np
import pytest
import safetensors
import torch
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.linear_model import LinearRegression
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from benchmarks.manifold.clouds import cloud
from orbitlib.errors import InputError
from orbitlib.manifold import OrbitManifold, archive
from tests.manifold.cases import arc, gaussian, noise, saddle


def test_a_clone_has_the_parameters_and_no_fit(helix):
    twin = clone(helix)
    assert twin.get_params() == helix.get_params()
    with pytest.raises(NotFittedError):
        twin.transform(np.zeros((1, 3)))


def test_a_pipeline_regresses_on_the_times():
    points = cloud("helix", 0, 1000)
    pipeline = make_pipeline(StandardScaler(), OrbitManifold(1, max_steps=30), LinearRegression())
    fresh = cloud("helix", 1, 100)
    assert pipeline.fit(points, points[:, 2]).score(fresh, fresh[:, 2]) > 0.99
    assert list(pipeline[:2].get_feature_names_out()) == ["orbitmanifold0"]


def test_a_grid_search_prefers_curved_fields_on_an_arc():
    grid = {"fields": ["constant", "affine"]}
    search = GridSearchCV(OrbitManifold(1, max_steps=40), grid, cv=2, refit=False).fit(arc())
    assert search.best_params_ == {"fields": "affine"}


def test_errors_are_distances_from_the_manifold_so_anomalies_score_lowest(sphere):
    points = cloud("sphere", 1, 200)
    points[:5] *= 1.2
    assert set(np.argsort(sphere.score_samples(points))[:5]) == set(range(5))
    refined = copy.copy(sphere).set_params(refine=True)
    np.testing.assert_allclose(refined.reconstruction_error(points[:5]), 0.2, atol=5e-3)


def test_refinement_never_moves_a_point_farther(surface):
    points = saddle(300, seed=1) + 0.1 * noise(300, 3).numpy()
    plain = copy.copy(surface).set_params(refine=False).reconstruction_error(points)
    refined = copy.copy(surface).set_params(refine=True).reconstruction_error(points)
    assert (refined <= plain + 1e-6).all()
    assert refined.mean() < plain.mean()


def test_samples_lie_on_the_helix_and_spread_along_it(helix):
    points = helix.sample(500, random_state=0)
    np.testing.assert_array_equal(points, helix.sample(500, random_state=0))
    angles = 4 * points[:, 2]
    np.testing.assert_allclose(points[:, :2].T, [np.cos(angles), np.sin(angles)], atol=5e-3)
    assert np.histogram(angles, 4, (0, 4 * np.pi))[0].min() > 90


def test_times_stay_in_a_range_that_holds_zero(surface):
    low, high = surface.time_range_
    times = surface.transform(1e200 * noise(50, 3).numpy())
    assert (low <= np.minimum(times, 0)).all()
    assert (high >= np.maximum(times, 0)).all()
    assert np.isfinite(surface.inverse_transform([[1e300, -1e300]])).all()


def test_results_do_not_depend_on_the_batch(surface):
    points = saddle(70_000, seed=2)
    whole = surface.reconstruction_error(points)
    np.testing.assert_allclose(whole[-3:], surface.reconstruction_error(points[-3:]), atol=1e-5)
    assert surface.inverse_transform(surface.transform(points[:0])).shape == (0, 3)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_a_saved_manifold_loads_as_it_was(surface, tmp_path, device):
    surface.save(tmp_path / "m.safetensors")
    loaded, points = OrbitManifold.load(tmp_path / "m.safetensors", device), saddle(50, seed=1)
    assert loaded.get_params() == surface.get_params() | {"device": device}
    assert (loaded.test_error_, loaded.history_) == (surface.test_error_, surface.history_)
    errors = loaded.reconstruction_error(points), surface.reconstruction_error(points)
    np.testing.assert_allclose(*errors, atol=0 if device == "cpu" else 1e-4)
    with safetensors.safe_open(tmp_path / "m.safetensors", "np") as file:
        assert '"format_version": 1' in file.metadata()["orbitlib"]


def test_a_fit_survives_pickling(surface):
    twin = pickle.loads(pickle.dumps(surface))
    assert twin.score(saddle(seed=1)) == surface.score(saddle(seed=1))


def test_missing_damaged_and_newer_files_are_named(surface, tmp_path):
    surface.save(file := tmp_path / "newer")
    newer = b'version\\": %d' % (archive.FORMAT_VERSION + 1)
    file.write_bytes(file.read_bytes().replace(b'version\\": 1', newer))
    (tmp_path / "cut").write_bytes((tmp_path / "newer").read_bytes()[:-9])
    for name, cause in (("absent", "no such file"), ("cut", "damaged"), ("newer", "Upgrade")):
        with pytest.raises(InputError, match=f"{name}: .*{cause}"):
            OrbitManifold.load(tmp_path / name)


def test_own_modules_are_trained_as_copies_and_needed_again_to_load(tmp_path):
    module = torch.nn.Linear(2, 2)
    module.weight.data, module.bias.data = torch.tensor([[0.2, -1], [1, 0.1]]), torch.zeros(2)
    orbit = OrbitManifold(1, fields=[module], max_steps=300).fit(arc())
    assert orbit.test_error_ < 0.3 * orbit.pca_error_
    assert not module.bias.any()
    orbit.save(tmp_path / "own")
    with pytest.raises(InputError, match="own modules"):
        OrbitManifold.load(tmp_path / "own")
    loaded = OrbitManifold.load(tmp_path / "own", fields=[torch.nn.Linear(2, 2)])
    assert loaded.score(arc(seed=1)) == orbit.score(arc(seed=1))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_fit_works_where_gradients_are_off(mode):
    with mode():
        orbit = OrbitManifold(1, stable=True, max_steps=60).fit(arc())
        assert orbit.history_[-1][2] < orbit.history_[0][2]


@pytest.mark.parametrize(
    ("options", "points", "cause"),
    [
        ({"dim": 6}, gaussian(), "not below the 6"),
        ({"dim": 0}, gaussian(), "dim: 0"),
        ({"dim": 2}, gaussian(13), "too few"),
        ({"dim": 2}, gaussian(0), "too few"),
        ({"dim": 1}, np.full((50, 3), np.nan), "finite"),
        ({"dim": 1}, np.arange(50.0), "one row a point"),
        ({"dim": 1}, np.ones((50, 3)), "same point"),
        ({"fields": "cubic"}, gaussian(), "Use one of mlp"),
        ({"fields": [torch.nn.Identity()]}, gaussian(), "one torch module for each"),
        ({"fields": [torch.nn.Linear(6, 2)] * 2}, gaussian(), "must map points"),
        ({"fields": "constant", "stable": True}, gaussian(), "cannot be made stable"),
        ({"max_time": -1}, gaussian(), "max_time"),
        ({"device": "tpu"}, gaussian(), "device"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_unusable_input_gets_one_line(options, points, cause):
    with pytest.raises(InputError, match=cause) as error:
        OrbitManifold(**options).fit(points)
    assert "\n" not in str(error.value)


def test_the_wrong_number_of_columns_is_refused(helix):
    with pytest.raises(InputError, match="expecting 3"):
        helix.transform(np.zeros((2, 4)))
    with pytest.raises(InputError, match=r"shape \(n, 1\)"):
        helix.inverse_transform(np.zeros((2, 2)))
