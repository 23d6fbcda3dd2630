"""The default atlas of three coordinates, against known surfaces and a TIN."""

import pickle

import numpy as np
import pytest
import trimesh
from scipy.interpolate import LinearNDInterpolator

from orbitlib import InputError, OrbitAtlas, OrbitManifold, read_cloud
from orbitlib.manifold import PcaFallbackWarning, ToleranceWarning, split_of
from orbitlib.manifold.sides import has_one_height
from orbitlib.manifold.splits import status_of
from tests.manifold.cases import CORNER, ball, hills, terrain

NOISE = 0.03
POINTS = terrain(noise=NOISE)
UP = np.array([0, 0, 1.0])


@pytest.fixture(scope="module")
def ground():
    return OrbitAtlas().fit(POINTS)


@pytest.fixture(scope="module")
def quilt():
    return OrbitAtlas(charts=12).fit(POINTS)


def tin_ratio(atlas, points):
    is_test, points = split_of(points, 0) == 2, points - (corner := points[0] * [1, 1, 0])
    train, test = points[~is_test], points[is_test]
    tin = LinearNDInterpolator(train[:, :2], train[:, 2])(test[:, :2])
    errors = np.array([atlas.height((test + corner)[:, :2]), tin]) - test[:, 2]
    return np.divide(*np.linalg.norm(errors[:, np.isfinite(errors).all(axis=0)], axis=1))


def test_heights_are_truer_than_the_points_and_than_a_tin(ground, tmp_path):
    truth = terrain(2000, seed=1)
    assert np.sqrt(np.nanmean(np.square(ground.height(truth[:, :2]) - truth[:, 2]))) < NOISE / 2
    assert tin_ratio(ground, POINTS) < 0.9
    test = POINTS[split_of(POINTS, 0) == 2]
    errors = test[:, 2] - ground.height(test[:, :2])
    assert ground.vertical_rmse_ == pytest.approx(np.sqrt(np.nanmean(errors**2)), rel=0.01)
    assert ground.covered_ >= 0.995
    ground.save(tmp_path / "a")
    assert (tmp_path / "a").stat().st_size < 5 * len(POINTS)
    loaded = OrbitAtlas.load(tmp_path / "a").height(truth[:, :2])
    assert np.array_equal(loaded, ground.height(truth[:, :2]), equal_nan=True)


def test_real_ground_with_a_stray_at_the_origin(shared_data):
    points = read_cloud(shared_data / "clouds/autzen_trim.laz", where="classification = 2").points
    atlas = OrbitAtlas().fit(np.vstack([points, np.zeros(3)]))
    assert tin_ratio(atlas, points) < 0.95
    assert atlas.reconstruction_error([[636514.07, 849336.24, 410.07]]) < 0.79
    assert atlas.reconstruction_error(np.zeros((1, 3))) > 1e6
    assert np.mean(atlas.signed_error(points + 3 * UP) < 0) < 0.002


@pytest.mark.parametrize("charts", [None, 12])
def test_strays_cost_the_rest_nothing_and_get_their_own_error(ground, quilt, charts):
    spikes = POINTS[:3] + np.outer([25, -25, 500], UP)
    strays, new = np.vstack([spikes, np.zeros(3), 2 * POINTS[0]]), terrain(3000, 1, NOISE)
    spoilt, clean = (
        OrbitAtlas(charts=charts).fit(np.vstack([POINTS, strays])),
        quilt if charts else ground,
    )
    after, before = (np.quantile(fit.reconstruction_error(new), 0.99) for fit in (spoilt, clean))
    assert after < 1.1 * before
    assert (spoilt.reconstruction_error(strays) > [19, 19, 490, 4e6, 4e6]).all()
    assert spoilt.height(spikes[:, :2]) == pytest.approx(POINTS[:3, 2], abs=4 * NOISE)


@pytest.mark.parametrize("seed", range(4))
def test_a_stray_in_a_gap_swings_nothing(seed):
    points, pair = terrain(6000, seed, NOISE), np.array([[50, 50, 0], [51.2, 50.3, 5]])
    pair[:, 2] += hills(*pair.T[:2])
    points = points[np.linalg.norm((points - CORNER)[:, :2] - 50, axis=1) > 7]
    atlas = OrbitAtlas().fit(np.vstack([points, CORNER + pair]))
    places = np.mgrid[42:58:0.5, 42:58:0.5].reshape(2, -1)
    assert np.nanmax(np.abs(atlas.height(CORNER[:2] + places.T) - hills(*places))) < 1
    assert atlas.reconstruction_error(CORNER + pair[1:]) > 3


def test_a_point_outside_the_scan_has_a_distance_but_no_side(quilt):
    found = quilt.project(CORNER + np.array([[50, 50, 5], [130, 50, 0], [50, -10, -1]]))
    assert found.covered.tolist() == [True, False, False]
    assert found.dz[0] == pytest.approx(5 - hills(50, 50), abs=NOISE)
    assert 0 < found.signed_errors[0] == found.errors[0] <= found.dz[0]
    assert found.errors[1:] == pytest.approx([30, 10], abs=2)
    assert np.isnan([*found.signed_errors[1:], *found.dz[1:]]).all()
    assert np.isnan(quilt.height([CORNER[:2] - 10, [0, 0]])).all()


def test_charts_meet_without_a_step_and_make_one_mesh(quilt):
    x, y = np.linspace(2, 98, 50_000), np.linspace(10, 80, 50_000)
    line = np.column_stack([x, y, hills(x, y)]) + CORNER
    assert len(set(quilt.predict(line[::100]))) > 3
    assert np.abs(np.diff(quilt.height(line[:, :2]) - line[:, 2])).max() < NOISE / 100
    vertices, triangles = quilt.mesh()
    mesh = trimesh.Trimesh(vertices - CORNER, triangles, process=False)
    assert (mesh.body_count, mesh.euler_number) == (1, 1)
    assert (mesh.face_normals[:, 2] > 0).all()
    assert mesh.area_faces @ mesh.face_normals[:, 2] == pytest.approx(100**2, rel=0.06)


def test_a_closed_shape_has_a_closed_mesh_and_its_highest_layer_for_a_height():
    globe = OrbitAtlas().fit(ball(4000))
    mesh = trimesh.Trimesh(*globe.mesh(), process=False)
    assert (mesh.is_watertight, mesh.body_count) == (True, 1)
    assert mesh.volume == pytest.approx(4 * np.pi / 3, rel=0.01)
    assert globe.height([[0, 0], [0.6, 0], [2, 0]]) == pytest.approx(
        [1, 0.8, np.nan], abs=0.01, nan_ok=True
    )
    assert (globe.is_terrain, globe.vertical_rmse_) == (False, None)


@pytest.mark.parametrize("shape", ["lens", "shell"])
def test_two_sheets_that_lie_close_together_are_both_fitted(shape, tmp_path):
    points = ball(6000) * [1, 0.7, 0.03]
    if shape == "shell":
        points = ball(12_000)[ball(12_000)[:, 2] > 0.3]
        points[::2] *= 0.95
    atlas = OrbitAtlas(charts=32).fit(points)
    assert (atlas.status_, atlas.is_terrain) == ("fitted", False)
    assert atlas.test_error_ < 0.002 * atlas.radius_
    atlas.save(tmp_path / "a")
    loaded = OrbitAtlas.load(tmp_path / "a").reconstruction_error(points[:500])
    assert loaded == pytest.approx(atlas.reconstruction_error(points[:500]), abs=1e-7)


def test_the_ground_beside_an_overhang_keeps_its_side():
    # A floor that curls up and back over itself, like a wave.
    along, y = np.random.default_rng(0).uniform([[-20], [0]], [[5 * np.pi], [20]], (2, 6000))
    turn = np.maximum(along, 0) / 5
    points = np.column_stack([np.minimum(along, 0) + 5 * np.sin(turn), y, 5 - 5 * np.cos(turn)])
    inwards = np.column_stack([-np.sin(turn), 0 * y, np.cos(turn)])
    signed = OrbitAtlas().fit(points).signed_error(points + 0.5 * inwards)
    assert np.isfinite(signed).mean() > 0.98
    assert signed[np.isfinite(signed)] == pytest.approx(0.5, abs=0.05)


@pytest.mark.parametrize(
    ("file", "is_terrain"),
    [
        ("surveys/4_6_crop.las", True),
        ("clouds/bun000_range_ascii.ply", False),
        ("clouds/stereo_organised_nan.pcd", False),
    ],
)
def test_a_wood_is_terrain_and_an_object_seen_from_one_side_is_not(shared_data, file, is_terrain):
    points = np.random.default_rng(0).permutation(read_cloud(shared_data / file).points)
    assert has_one_height(points, 0.01) == is_terrain


def test_trees_are_no_surface():
    points = terrain(noise=NOISE)
    points[::3, 2] += np.random.default_rng(0).uniform(2, 15, len(points[::3]))
    with pytest.warns(ToleranceWarning, match="no surface"):
        assert OrbitAtlas().fit(points).status_ == "no_surface"


def test_heights_need_a_surface_and_places(ground):
    with pytest.raises(InputError, match="places have 3 columns"):
        ground.height(POINTS)
    with pytest.raises(InputError, match="heights need"):
        OrbitAtlas(1, charts=2).fit(POINTS[:200]).height([[0, 0]])


def test_one_orbit_of_a_noisy_plane_ends_after_its_first_try():
    with pytest.warns(PcaFallbackWarning):
        orbit = OrbitManifold().fit(np.random.default_rng(0).normal(size=(400, 3)) * [5, 3, 0.05])
    assert (orbit.status_, len(orbit.history_)) == ("pca_fallback", 1)


def test_a_surface_that_has_been_searched_survives_pickling(quilt):
    errors = quilt.signed_error(POINTS[:50] + UP)
    twin = pickle.loads(pickle.dumps(quilt))
    np.testing.assert_array_equal(twin.signed_error(POINTS[:50] + UP), errors)


def test_a_level_floor_is_fitted_though_chance_may_favour_pca():
    floors = np.random.default_rng(0).normal(0, NOISE, (8, 2000, 3))
    floors[..., :2] = np.random.default_rng(1).uniform(0, 10, (8, 2000, 2))
    fits = [OrbitAtlas().fit(floor) for floor in floors]
    assert any(fit.test_error_ > 1.001 * fit.pca_error_ for fit in fits)
    assert {fit.status_ for fit in fits} == {"fitted"}


@pytest.mark.parametrize(
    ("error", "held_out"), [(1.31, 10), (1.11, 30), (1.02, 200), (1.001, 10_000)]
)
def test_a_fit_that_is_worse_than_pca_is_not_fitted(error, held_out):
    assert status_of("fitted", error, 1, 1, held_out) == "worse_than_pca"
