"""Rings, arcs, tori and cylinders, against the motions that made them."""

import numpy as np
import pytest
import safetensors
from PIL import Image

from benchmarks.manifold.clouds import cloud, wide
from benchmarks.manifold.symmetries import (
    angle_errors,
    gait,
    moved_digit,
    pattern,
    shifted,
    shipped_photographs,
    turned,
)
from orbitlib.manifold import OrbitManifold
from orbitlib.manifold.local_pca import local_pca_errors
from orbitlib.manifold.stream import ArrayStream
from tests.manifold.cases import Slot, noise, relative_error

PICTURE = shipped_photographs(1)[0].resize((64, 64))
FRESH = np.arange(0.5, 360, 3)


def uniform(count, high=360.0, dim=(), seed=0):
    return np.random.default_rng(seed).uniform(0, high, (count, *dim))


def views(degrees, picture=PICTURE):
    return turned(picture, degrees, side=16)


def worst_angle(orbit, points, degrees):
    return angle_errors(orbit.transform(points)[:, 0] / orbit.periods_[0], degrees).max()


@pytest.fixture(scope="module")
def seen():
    """A picture that was never seen between 345° and 360°, and seldom near 180°."""
    degrees = np.degrees(np.random.default_rng(0).vonmises(0, 0.8, 700)) % 360
    return views(degrees[degrees < 345])


@pytest.fixture(scope="module")
def turning(seen):
    return OrbitManifold(1).fit(seen)


def test_a_turned_picture_is_a_ring_whose_time_is_the_angle(turning, seen):
    assert turning.status_ == "fitted"
    assert relative_error(turning) < 0.015
    assert worst_angle(turning, views(FRESH), FRESH) < 2
    gap = views(np.arange(345, 360))
    planes = min(local_pca_errors(seen, gap, 1, cells).mean() for cells in (16, 32, 64))
    assert turning.reconstruction_error(gap).mean() < planes / 2


def test_a_flow_goes_round_in_its_period_and_agrees_with_torchdiffeq(turning):
    times, period = turning.transform(views(FRESH[::20])), turning.periods_[0]
    places = turning.inverse_transform(times)
    np.testing.assert_allclose(turning.inverse_transform(times - 7 * period), places, atol=1e-4)
    np.testing.assert_allclose(turning._model.reference(times), places, atol=1e-4)
    halfway = turning.inverse_transform(times + period / 2)
    assert np.abs(halfway - views(FRESH[::20] + 180)).mean() < 0.01
    assert 0 < turning.flow_error_ < 1e-4 * turning.radius_
    slopes = (
        turning.inverse_transform(times + 0.01) - turning.inverse_transform(times - 0.01)
    ) * 50
    np.testing.assert_allclose(turning.tangents(times)[:, 0], slopes, atol=2e-3)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_a_ring_is_saved_in_format_three(turning, tmp_path, device):
    turning.save(file := tmp_path / "ring")
    loaded, points = OrbitManifold.load(file, device), views(FRESH[:9])
    np.testing.assert_array_equal(loaded.periods_, turning.periods_)
    np.testing.assert_allclose(loaded.transform(points), turning.transform(points), atol=1e-4)
    with safetensors.safe_open(file, "np") as opened:
        assert '"format_version": 3' in opened.metadata()["orbitlib"]


def test_under_noise_and_outliers_a_ring_is_closer_to_the_truth_than_local_pca():
    points, truth = views(uniform(600)), views(FRESH)
    points += 0.05 * noise(*points.shape).numpy()
    points[:8] = noise(8, points.shape[1], seed=1).numpy()
    orbit = OrbitManifold(1).fit(points)
    planes = min(local_pca_errors(points, truth, 1, cells).mean() for cells in (16, 32, 64))
    assert orbit.reconstruction_error(truth).mean() < 0.9 * planes
    assert worst_angle(orbit, truth, FRESH) < 2


@pytest.mark.parametrize(("share", "turns"), [(0.5, 2), (0.46, 1)], ids=["exactly", "nearly"])
def test_a_picture_that_is_the_same_upside_down(share, turns):
    picture = Image.blend(PICTURE, PICTURE.rotate(180), share)
    orbit = OrbitManifold(1).fit(views(uniform(600), picture))
    assert worst_angle(orbit, views(FRESH, picture), turns * FRESH) < 2 * turns


def test_a_third_of_a_turn_has_no_period_and_its_time_is_still_the_angle():
    orbit, degrees = OrbitManifold(1).fit(views(uniform(200, 120))), FRESH[1:39]
    assert np.isnan(orbit.periods_).all()
    assert relative_error(orbit) < 0.015
    times = orbit.transform(views(degrees))[:, 0]
    assert np.abs(np.polyval(np.polyfit(times, degrees, 1), times) - degrees).max() < 2


@pytest.mark.parametrize(("turns", "pitch"), [(0.8, 0), (1, 0.03), (1.2, 0.03)])
def test_ends_that_only_come_near_give_no_period(turns, pitch):
    angles = uniform(400, 2 * np.pi * turns)
    coil = np.column_stack([np.cos(angles), np.sin(angles), pitch * angles])
    points = np.sin(coil @ noise(3, 30).numpy() + noise(30, seed=1).numpy())
    orbit = OrbitManifold(1).fit(points)
    assert np.isnan(orbit.periods_).all()
    assert relative_error(orbit) < 1e-3


def test_a_gait_of_varying_amplitude_is_not_followed_into_its_noise():
    points = gait(uniform(800, 2 * np.pi)) * (1 + 0.05 * noise(800, 1).numpy())
    orbit, cycle = OrbitManifold(1).fit(points), gait(np.linspace(0, 2 * np.pi, 500))
    assert orbit.reconstruction_error(cycle).mean() < 0.02 * orbit.radius_
    curve = orbit.inverse_transform(np.linspace(0, orbit.periods_, 500))
    lengths = [np.linalg.norm(np.diff(each, axis=0), axis=1).sum() for each in (curve, cycle)]
    assert lengths[0] == pytest.approx(lengths[1], rel=0.03)


def test_a_noisy_star_in_the_plane_resumes_from_its_checkpoint():
    def star(angles):
        return (1 + 0.3 * np.cos(5 * angles))[:, None] * np.c_[np.cos(angles), np.sin(angles)]

    points, slot = star(uniform(500, 2 * np.pi)) + 0.02 * noise(500, 2).numpy(), Slot()
    orbit = OrbitManifold(1).fit_stream(ArrayStream(points[50:], points[:50]), 0, slot)
    assert np.isfinite(orbit.periods_).all()
    assert orbit.reconstruction_error(star(np.radians(FRESH))).mean() < 0.006
    again = Slot(slot.saved[-1])
    resumed = OrbitManifold(1).fit_stream(ArrayStream(points[50:], points[:50]), 0, again)
    assert len(again.saved) == 1
    np.testing.assert_array_equal(resumed.transform(points), orbit.transform(points))


def test_a_pattern_under_two_shifts_is_a_torus_with_a_flow_for_each():
    tile, shifts = pattern(0, side=12, blur=1.5), uniform(200, 1, (2,), seed=1)
    orbit = OrbitManifold(2).fit(shifted(tile, uniform(1500, 1, (2,))))
    assert relative_error(orbit) < 0.002
    turns = orbit.transform(shifted(tile, shifts)) / orbit.periods_
    errors = np.array([[angle_errors(t, 360 * s).max() for s in shifts.T] for t in turns.T])
    assert min(errors.trace(), errors[::-1].trace()) < 2
    assert orbit.orbit_dimension() == 2


def test_a_digit_that_turns_and_slides_is_a_cylinder_that_goes_round_with_the_turn():
    degrees, slides = uniform(1500), np.c_[uniform(1500, 8, seed=1) - 4, np.zeros(1500)]
    orbit = OrbitManifold(2).fit(points := moved_digit(degrees, slides))
    assert relative_error(orbit) < 0.01
    assert np.isfinite(orbit.periods_).tolist() == [True, False]
    # The two motions do not commute, so the time is only near the angle.
    turns = orbit.transform(points)[:, 0] / orbit.periods_[0]
    assert np.median(angle_errors(turns, degrees)) < 5


def test_a_sheet_whose_near_places_are_nearly_as_far_apart_as_any_is_fitted_to_its_noise():
    orbit = OrbitManifold(2).fit(wide(3000, 256, dim=2, rate=7))
    assert relative_error(orbit) < 0.125  # the noise is 0.1


@pytest.mark.parametrize("closed", [True, False], ids=["a thin torus", "a cylinder"])
def test_periods_are_the_lengths_of_the_circles(closed):
    first, second = uniform(1200, 2 * np.pi, (2,)).T
    rest = 0.1 * np.c_[np.cos(second), np.sin(second)] if closed else 0.4 * second
    orbit = OrbitManifold(2).fit(np.c_[np.cos(first), np.sin(first), rest])
    expected = [2 * np.pi, 0.2 * np.pi if closed else np.nan]
    np.testing.assert_allclose(orbit.periods_ * orbit.radius_, expected, rtol=0.01)
    assert relative_error(orbit) < 1e-4


def test_a_torus_in_space_has_sides_a_mesh_and_samples():
    orbit = OrbitManifold(2).fit(cloud("torus", 0, 2000))

    def heights(points):
        return np.hypot(np.hypot(*points[:, :2].T) - 2, points[:, 2]) - 0.7

    assert np.isfinite(orbit.periods_).all()
    points = cloud("torus", 1, 300) + 0.05 * noise(300, 3).numpy()
    np.testing.assert_allclose(orbit.signed_error(points), heights(points), atol=1e-3)
    assert np.abs(heights(np.vstack([orbit.sample(300), orbit.mesh()[0]]))).max() < 1e-3
