"""What a fit finds."""

import warnings

import numpy as np
import pytest
import torch
from scipy.linalg import subspace_angles
from sklearn.datasets import load_digits
from sklearn.decomposition import PCA

from benchmarks.manifold.clouds import cloud, embedded
from orbitlib.manifold import OrbitManifold, PcaFallbackWarning, split_of
from orbitlib.manifold.orbit.model.decoder import Decoder
from orbitlib.manifold.orbit.model.fields import CONTRACTION
from orbitlib.manifold.splits import USABLE
from orbitlib.manifold.stream import ArrayStream
from tests.manifold.cases import Slot, arc, gaussian, noise, relative_error, saddle


def test_a_helix_and_a_sphere_are_found_all_but_exactly(helix, sphere):
    for orbit in (helix, sphere):
        assert orbit.status_ == "fitted"
        assert relative_error(orbit) < 2e-3
        assert orbit.flow_error_ < 1e-3 * orbit.radius_


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_a_swiss_roll_is_unrolled_in_fifty_shifted_columns(device):
    orbit = OrbitManifold(2, max_steps=100, device=device)
    orbit.fit(embedded(cloud("Swiss roll", 0, 4000), 0))
    assert relative_error(orbit) < 0.03
    assert orbit.flow_error_ < 1e-3 * orbit.radius_


def test_a_range_scan_recovers_from_a_poor_first_chart(shared_data):
    orbit = OrbitManifold(2, random_state=1).fit(embedded(cloud("bunny", 1), 1))
    assert relative_error(orbit) < 0.03


def test_the_decoder_agrees_with_torchdiffeq_on_new_points(surface):
    times = surface.transform(saddle(300, seed=1))
    adaptive = surface._model.decode(times, "dopri5")
    assert np.abs(surface.inverse_transform(times) - adaptive).max() < 1e-3 * surface.radius_


@pytest.mark.parametrize("seed", range(3))
def test_constant_fields_recover_the_principal_subspace(seed):
    points = gaussian(seed=seed)
    orbit = OrbitManifold(2, fields="constant", encoder="linear", random_state=seed).fit(points)
    pca = PCA(2).fit(points[split_of(points, seed) == 0])
    assert orbit.status_ in USABLE  # many planes may be closer than one, even to a Gaussian
    assert subspace_angles(orbit.tangents([[0, 0]])[0].T, pca.components_.T).max() < 0.02


def test_errors_are_those_of_the_test_split_beside_pcas(surface):
    points = saddle()
    train, _, test = (points[split_of(points, 0) == index] for index in range(3))
    for model, error in ((surface, surface.test_error_), (PCA(2).fit(train), surface.pca_error_)):
        rebuilt = model.inverse_transform(model.transform(test))
        assert error == pytest.approx(np.linalg.norm(test - rebuilt, axis=1).mean())


def test_digits_beat_pca_by_fifteen_per_cent_and_stay_refined_once_saved(tmp_path):
    orbit = OrbitManifold(4).fit(digits := load_digits().data)
    assert orbit.test_error_ < 0.85 * orbit.pca_error_
    assert orbit.test_error_ < 0.495 * orbit.radius_  # a small autoencoder's
    orbit.save(tmp_path / "orbit.safetensors")
    saved = OrbitManifold.load(tmp_path / "orbit.safetensors")
    assert saved.score(digits) > saved.set_params(refine=False).score(digits)


@pytest.mark.parametrize("fields", ["mlp", "affine", "constant"])
def test_shapeless_points_do_no_worse_than_pca_and_a_fallback_is_announced(fields):
    fallbacks = 0
    for seed in range(4):
        points = noise(60, 12, seed=seed).numpy()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            orbit = OrbitManifold(4, fields=fields, max_steps=30).fit(points)
        validation = points[split_of(points, 0) == 1]
        assert -orbit.score(validation) <= orbit.pca_reconstruction_error(validation).mean() + 1e-5
        fell = orbit.status_ == "pca_fallback"
        assert [warning.category for warning in caught] == [PcaFallbackWarning] * fell
        fallbacks += fell
    assert bool(fallbacks) == (fields != "constant")


def test_a_gaussian_of_many_columns_falls_back_to_pca_without_a_step():
    with pytest.warns(PcaFallbackWarning):
        orbit = OrbitManifold(8).fit(noise(1000, 100).numpy() / np.arange(1, 101) ** 0.5)
    assert orbit.history_ == []


SPOILS = {
    "noise": lambda points: points + 0.02 * noise(*points.shape).numpy(),
    "outliers": lambda points: np.vstack([points, 3 * noise(20, 2).numpy(), [[1e7, 1e7]]]),
    "repeats": lambda points: np.vstack([points, points, np.tile(points[:1], (400, 1))]),
}


@pytest.mark.parametrize("spoil", SPOILS)
def test_a_spoilt_arc_is_still_found(spoil):
    orbit = OrbitManifold(1, max_steps=80).fit(SPOILS[spoil](arc(800)))
    assert orbit.reconstruction_error(arc(seed=1)).mean() < 0.015


def test_separate_pieces_are_all_fitted():
    pieces = np.vstack([arc(600), arc(600, seed=1) * [1, -1] + [4, 0]])
    assert relative_error(OrbitManifold(1, max_steps=120).fit(pieces)) < 0.02


def test_a_curve_in_2048_columns_is_found():
    points = arc(500) @ noise(2, 2048).numpy() + 0.01 * noise(500, 2048, seed=1).numpy()
    orbit = OrbitManifold(1, max_steps=60).fit(points)
    assert orbit.test_error_ < 1.2 * 0.01 * 2048**0.5


@pytest.mark.filterwarnings("ignore::orbitlib.manifold.PcaFallbackWarning")
def test_odd_small_clouds_give_finite_results():
    for seed in range(16):
        generator = np.random.default_rng(seed)
        columns = int(generator.integers(2, 9))
        dim = int(generator.integers(1, columns))
        points = generator.standard_cauchy((generator.integers(24, 60), columns))
        points = points.round(seed % 3) * (generator.random(columns) < 0.8)
        points[:, 0] += np.arange(len(points))
        points *= 10.0 ** generator.integers(-30, 30)
        fields = ("mlp", "affine", "recurrent", "constant")[seed % 4]
        orbit = OrbitManifold(dim, fields=fields, standardize=seed > 7, max_steps=8).fit(points)
        assert np.isfinite(orbit.reconstruction_error(np.vstack([points, 1e9 * points]))).all()
        assert np.isfinite([orbit.validation_error_, orbit.flow_error_]).all()


@pytest.mark.parametrize(
    ("options", "share"),
    [
        ({"fields": "recurrent"}, 0.3),
        ({"encoder": "smooth"}, 0.1),
        ({"encoder": "linear"}, 0.7),
        ({"bounded": True}, 0.1),
    ],
    ids=str,
)
def test_each_option_beats_pca_on_an_arc(options, share):
    orbit = OrbitManifold(1, max_steps=150, **options).fit(arc())
    assert orbit.test_error_ < share * orbit.pca_error_


def test_adam_trains_through_torchdiffeq(monkeypatch):
    """Stable fields are fitted by Adam alone, so the curve can only fall by its steps."""
    solves, adaptive = [], Decoder.adaptive
    monkeypatch.setattr(
        Decoder, "adaptive", lambda *given, **named: solves.append(1) or adaptive(*given, **named)
    )
    orbit = OrbitManifold(1, stable=True, integrator="dopri5", max_steps=60).fit(arc())
    assert len(solves) >= orbit.history_[-1][0] == 60
    assert orbit.history_[-1][2] < 0.99 * orbit.history_[0][2]


def test_stable_bounded_fits_keep_their_promises():
    orbit = OrbitManifold(1, stable=True, bounded=True, max_time=3.0, max_steps=80).fit(arc())
    times = orbit.transform(50 * noise(200, 2).numpy())
    assert times.min() >= 0
    assert times.max() <= 3
    jacobians = torch.func.vmap(torch.func.jacrev(orbit._model.decoder.fields[0]))(
        noise(50, 2).float()
    )
    assert torch.linalg.eigvalsh(jacobians + jacobians.mT).max() <= -2 * CONTRACTION + 1e-5
    assert torch.linalg.matrix_norm(jacobians, 2).max() <= 1 + 1e-5


def test_standardize_makes_a_columns_unit_irrelevant():
    orbit = OrbitManifold(1, standardize=True, fields="affine").fit(arc() * [1e4, 1])
    rebuilt = orbit.inverse_transform(orbit.transform(arc(seed=1) * [1e4, 1]))
    assert np.abs(rebuilt / [1e4, 1] - arc(seed=1)).mean() < 1e-3


def test_a_fit_repeats_by_seed_and_resumes_from_any_checkpoint():
    points = SPOILS["noise"](arc(300))

    def fitted(slot, start=0):
        orbit = OrbitManifold(1, max_steps=60)
        return orbit.fit_stream(ArrayStream(points[50:], points[:50]), start, slot).transform(
            points
        )

    whole = Slot()
    expected = fitted(whole)
    for content in (b"damaged", whole.saved[1], whole.saved[-2]):
        np.testing.assert_array_equal(fitted(Slot(content)), expected)
    finished = Slot(whole.saved[-1])
    np.testing.assert_array_equal(fitted(finished), expected)
    assert len(finished.saved) < len(whole.saved)
    assert not np.array_equal(fitted(Slot(whole.saved[-1]), start=1), expected)
