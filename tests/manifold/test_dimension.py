import numpy as np
import pytest
from scipy.stats import ortho_group

from benchmarks.manifold.clouds import cloud
from benchmarks.manifold.dimension import digit, photograph, scan_lines, torus
from benchmarks.manifold.symmetries import shipped_photographs
from orbitlib import InputError, OrbitManifold, intrinsic_dimension
from orbitlib.manifold.dimension import choose_dimension

SPHERE = cloud("sphere", 0, 1000)


def noise(*shape):
    return np.random.default_rng(1).normal(size=shape)


def unfitted(dim):
    raise AssertionError(f"{dim} flows were fitted in vain")


@pytest.mark.parametrize(
    ("make", "dim"),
    [
        (lambda: photograph(shipped_photographs(1)[0], 0, 600), 1),
        (lambda: torus(0, 1500), 2),
        (lambda: digit(0, 1500), 3),
    ],
    ids=["photograph", "torus", "digit"],
)
def test_the_motions_of_a_picture_are_counted_without_a_fit_even_under_noise(make, dim):
    points = make()
    for deviation in (0, 0.05):
        assert choose_dimension(points + deviation * noise(*points.shape), unfitted, 0.02) == dim


@pytest.mark.parametrize(
    ("points", "dim"),
    [
        pytest.param(np.repeat(SPHERE, 3, axis=0), 2, id="repeats"),
        pytest.param(np.repeat(SPHERE, 3, axis=0) + 1e-7 * noise(3000, 3), 2, id="near repeats"),
        pytest.param(np.r_[SPHERE, [[1e200, 0, 0]]], 2, id="a wild point"),
        pytest.param(1e-3 * SPHERE + 4e6, 2, id="far from the origin"),
        pytest.param(np.indices((40, 40)).reshape(2, -1).T, 2, id="a grid"),
        pytest.param(np.exp(noise(2000, 3)) ** [1, 1, 0], 2, id="uneven"),
        pytest.param(scan_lines(16), 2, id="scan lines"),
        pytest.param(scan_lines(2), 1, id="two lines"),
        pytest.param(cloud("helix", 0, 2000) + 0.1 * noise(2000, 3), 1, id="a thick helix"),
        pytest.param(SPHERE[:20], 2, id="20 points"),
        pytest.param(noise(2000, 5), 5, id="solid"),
    ],
)
def test_awkward_clouds_have_their_dimension(points, dim):
    assert intrinsic_dimension(points) == pytest.approx(dim, abs=0.45)


@pytest.mark.parametrize(
    "points",
    [SPHERE[:0], SPHERE[:19], np.repeat(SPHERE[:19], 50, axis=0), noise(40, 2048), np.eye(100)],
    ids=["none", "19", "19 repeated", "few for their dimension", "all equally far"],
)
def test_too_few_points_give_no_number(points):
    assert intrinsic_dimension(points) is None


def test_the_order_of_the_points_is_of_no_account():
    assert intrinsic_dimension(SPHERE) == intrinsic_dimension(SPHERE[::-1])


@pytest.mark.parametrize("points", [[1.0, 2.0], [[np.nan, 1]] * 30, [["a", "b"]]])
def test_what_is_no_cloud_is_refused(points):
    with pytest.raises(InputError, match="Give finite numbers"):
        intrinsic_dimension(points)


@pytest.mark.parametrize("deviation", [0.0, 0.02])
@pytest.mark.parametrize(("name", "dim"), [("helix", 1), ("Swiss roll", 2)])
def test_auto_finds_the_dimension_in_ten_columns(name, dim, deviation):
    points = cloud(name, 0, 2000) @ ortho_group.rvs(10, random_state=0)[:3]
    points += deviation * np.sqrt(points.var(axis=0).sum()) * noise(2000, 10)
    orbit = OrbitManifold("auto", max_steps=5).fit(points)
    assert orbit.dim_errors_ == {dim: orbit.validation_error_}


def test_auto_keeps_a_flat_cloud_that_fills_its_plane():
    orbit = OrbitManifold("auto", max_steps=20).fit(np.c_[noise(400, 2), np.zeros(400)])
    assert orbit.dim_ == 2
    assert orbit.test_error_ < 1e-5


def test_auto_makes_up_for_the_estimates_shortfall_on_a_flat_cloud():
    cube = np.random.default_rng(0).uniform(size=(2000, 9)) @ noise(9, 30)
    assert intrinsic_dimension(cube) < 8.5
    assert choose_dimension(cube, unfitted, 0.02) == 9


@pytest.mark.filterwarnings("ignore::orbitlib.manifold.PcaFallbackWarning")
def test_auto_takes_fewer_flows_if_they_reach_the_threshold():
    ribbon = np.random.default_rng(0).uniform(size=(400, 3)) * [1, 0.25, 0]
    dims = [OrbitManifold("auto", threshold=t, max_steps=5).fit(ribbon).dim_ for t in (0.02, 0.3)]
    assert dims == [2, 1]
