import numpy as np
import pytest
import torch

from benchmarks.manifold.clouds import cloud
from orbitlib.errors import InputError
from orbitlib.manifold import OrbitManifold, lie_bracket, orbit_dimension
from tests.manifold.cases import noise, random_field, rotation, saddle


def drive(p):
    return torch.stack([torch.ones_like(p[:, 0]), 0 * p[:, 0], -p[:, 1] / 2], dim=1)


def strafe(p):
    return torch.stack([0 * p[:, 0], torch.ones_like(p[:, 0]), p[:, 0] / 2], dim=1)


def test_the_bracket_of_linear_fields_is_their_commutator():
    first, second, points = noise(3, 3, seed=1), noise(3, 3, seed=2), noise(5, 3)
    bracket = lie_bracket(lambda y: y @ first.T, lambda y: y @ second.T)
    torch.testing.assert_close(bracket(points), points @ (second @ first - first @ second).T)


@pytest.mark.parametrize("point", [[1, 0, 0], [0, 0, 1], [0.3, -2, 0.5]])
def test_two_rotations_stay_on_a_sphere_and_heisenberg_fields_fill_space(point):
    assert orbit_dimension([rotation(0, 1), rotation(0, 2)], point) == 2
    assert orbit_dimension([drive, strafe], point) == 3
    assert orbit_dimension([drive, strafe], point, depth=1) == 2


def test_orbits_of_a_fixed_point_and_of_constant_fields():
    assert orbit_dimension([rotation(0, 1), rotation(0, 2)], [0, 0, 0]) == 0
    assert orbit_dimension([random_field("constant", 5, s) for s in (1, 2)], np.ones(5)) == 2


def test_a_field_of_the_wrong_shape_is_refused():
    with pytest.raises(InputError, match="must map points"):
        orbit_dimension([lambda y: y[:, :2]], [1, 2, 3])


def test_a_fitted_curve_has_a_one_dimensional_orbit(helix):
    assert helix.orbit_dimension() == 1


def test_tangent_spaces_of_a_sphere_are_across_its_radii(sphere):
    points = cloud("sphere", 1, 200)
    times = sphere.transform(points)
    regular = sphere.is_immersion(times, tolerance=0.1)
    assert regular.mean() > 0.8
    bases = sphere.tangent_spaces(times[regular])
    assert np.abs(bases @ bases.mT - np.eye(2)).max() < 1e-9
    radii = sphere.inverse_transform(times[regular])
    assert np.abs(bases @ radii[:, :, None]).max() < 0.01


def test_tangents_are_the_derivative_of_the_decoder(surface):
    times = surface.transform(0.8 * saddle(30, seed=1))
    slopes = [
        (surface.inverse_transform(times + nudge) - surface.inverse_transform(times - nudge)) / 0.02
        for nudge in 0.01 * np.eye(2)
    ]
    np.testing.assert_allclose(surface.tangents(times), np.stack(slopes, axis=1), atol=5e-3)


def test_an_orbit_signs_its_errors_outward_and_upward(sphere, surface):
    offsets = np.resize([0.05, -0.05], 400)
    signed = sphere.signed_error(cloud("sphere", 1, 400) * (1 + offsets[:, None]))
    assert (np.sign(signed) == np.sign(offsets)).mean() > 0.98  # a pole has no normal
    lifted = saddle(400, seed=1) + offsets[:, None] * [0, 0, 1]
    assert (np.sign(surface.signed_error(lifted)) == np.sign(offsets)).mean() > 0.98


def test_equal_fields_make_no_immersion():
    same = rotation(0, 1).requires_grad_(False)
    orbit = OrbitManifold(2, fields=[same, same], max_steps=1).fit(cloud("sphere", 0, 100))
    times = orbit.transform(cloud("sphere", 1, 10))
    assert not orbit.is_immersion(times).any()
    np.testing.assert_allclose(np.linalg.norm(orbit.tangent_spaces(times), axis=2), [[1, 0]] * 10)


def test_the_steering_path_runs_along_the_sphere_from_the_origin_to_the_point(sphere):
    target = np.array([0.6, 0.0, -0.8])
    path = sphere.steering_path(target, samples=20)
    assert path.legs.shape == (2, 20, 3)
    np.testing.assert_allclose(path.legs[0, 0], sphere.origin_, atol=1e-6)
    np.testing.assert_allclose(path.legs[1, 0], path.legs[0, -1], atol=1e-6)
    np.testing.assert_allclose(np.linalg.norm(path.legs, axis=2), 1, atol=2e-3)
    assert path.miss == pytest.approx(np.linalg.norm(path.legs[1, -1] - target))
    assert path.miss < 0.01
