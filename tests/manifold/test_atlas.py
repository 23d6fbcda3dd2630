import warnings

import numpy as np
import pytest
import torch
import torchdiffeq
import trimesh
from scipy.spatial import KDTree
from sklearn.base import clone

from orbitlib import InputError, OrbitAtlas, OrbitManifold
from orbitlib.manifold import ToleranceWarning, load_manifold, split_of
from orbitlib.manifold.charts import plan
from orbitlib.manifold.local_pca import local_pca_errors
from tests.manifold.cases import CORNER, ball, hills, saddle, terrain


@pytest.fixture(scope="module")
def ground():
    return OrbitAtlas(charts=12).fit(terrain())


@pytest.fixture(scope="module")
def globe():
    return OrbitAtlas(charts=16).fit(ball(4000))


def test_an_atlas_finds_a_known_surface_far_more_closely_than_planes(ground):
    train, new = terrain(), terrain(500, seed=1)
    nearest = ground.inverse_transform(ground.transform(new), ground.predict(new))
    x, y, z = (nearest - CORNER).T
    assert np.abs(z - hills(x, y)).mean() < 1e-3
    errors = ground.reconstruction_error(new)
    assert errors == pytest.approx(np.linalg.norm(new - nearest, axis=1), abs=1e-6)
    assert errors.mean() < local_pca_errors(train, new, 2).mean() / 20
    assert (ground.n_charts_, set(ground.predict(new))) == (12, set(range(12)))


def test_the_figures_are_of_points_that_the_fit_never_saw(ground):
    points = terrain()
    errors = ground.reconstruction_error(points[split_of(points, 0) == 2])
    found = (ground.test_error_, ground.p95_error_, ground.p99_error_)
    assert found == pytest.approx((errors.mean(), *np.quantile(errors, [0.95, 0.99])))


@pytest.mark.parametrize("columns", [3, 4])
def test_a_chart_is_the_composed_flows_of_its_fields(globe, columns):
    globe = globe if columns == 3 else OrbitAtlas(charts=8).fit(padded(ball(1500), columns))
    points = padded(ball(200, seed=1), columns)
    times = globe.transform(points)[globe.predict(points) == 3]
    decoder, centre = globe.decoder(3)
    for time in times[:3]:
        place = decoder.origin.data[None]
        for field, length in zip(decoder.fields, time, strict=True):
            span = torch.tensor([0, length])
            with torch.no_grad():
                place = torchdiffeq.odeint(lambda t, y, f=field: f(y), place, span, rtol=1e-9)[1]
        flowed = globe.manifold_.frame.lift(centre + place.numpy())
        assert flowed == pytest.approx(globe.inverse_transform([time], 3), abs=1e-5)
    assert 0 < globe.flow_error_ < 1e-5


def test_encoding_finds_the_nearest_point_and_its_side(globe, ground):
    radii = np.random.default_rng(2).uniform(0.9, 1.2, 400)
    assert globe.signed_error(ball(400, 3) * radii[:, None]) == pytest.approx(radii - 1, abs=5e-3)
    lift = np.tile([[0, 0, 0.2], [0, 0, -0.2]], (200, 1))
    assert (np.sign(ground.signed_error(terrain(400, seed=1) + lift)) == np.sign(lift[:, 2])).all()


def test_the_mesh_covers_the_surface_once_and_faces_outwards(globe):
    mesh = trimesh.Trimesh(*globe.mesh(), process=False)
    assert np.linalg.norm(mesh.vertices, axis=1) == pytest.approx(1, abs=5e-3)
    assert mesh.area == pytest.approx(4 * np.pi, rel=0.06)
    assert ((mesh.face_normals * mesh.triangles_center).sum(axis=1) > 0).mean() > 0.98


@pytest.mark.parametrize(
    "fit", [OrbitAtlas(charts=1), OrbitAtlas(charts=6), OrbitManifold(max_steps=30)]
)
def test_a_hole_and_a_gap_are_not_bridged(fit):
    points = terrain(5000) - CORNER
    in_hole = np.linalg.norm(points[:, :2] - [25, 50], axis=1) < 15
    points = points[~in_hole & (np.abs(points[:, 0] - 70) > 10)] * [1, 1, 0.2]
    vertices, triangles = clone(fit).fit(points).mesh()
    assert KDTree(points).query(vertices[triangles].mean(axis=1))[0].max() < 5


def test_samples_and_far_points_land_on_the_data(ground):
    tree = KDTree(terrain())
    assert tree.query(ground.sample(2000, random_state=0))[0].max() < 5
    far = CORNER + np.random.default_rng(0).normal(size=(50, 3)) * 1e4
    assert tree.query(ground.project(far).nearest)[0].max() < 5


def padded(points, columns):
    """In four columns, a surface gets the charts that any dimension has."""
    return np.pad(points, ((0, 0), (0, columns - 3)))


@pytest.mark.parametrize(("seed", "columns"), [(0, 3), (4, 4), (8, 4)])
def test_a_tolerance_is_met_with_more_bytes_as_it_tightens(seed, columns, tmp_path):
    points, sizes = terrain(8000, seed), []
    points[:, 2] += 0.3 * np.sin(points[:, 0] / 1.2)
    for tolerance in (0.5, 0.02):
        with warnings.catch_warnings(action="error", category=ToleranceWarning):
            atlas = OrbitAtlas(tolerance=tolerance).fit(padded(points, columns))
        assert atlas.p95_error_ <= tolerance
        atlas.save(tmp_path / "a")
        sizes.append((tmp_path / "a").stat().st_size)
    assert sizes[0] < sizes[1]


@pytest.mark.parametrize("columns", [3, 4])
def test_cutting_stops_at_the_noise_or_at_the_limit_and_says_so(columns):
    with pytest.warns(ToleranceWarning, match="noise"):
        noisy = OrbitAtlas(tolerance=0.01).fit(padded(terrain(4000, noise=0.3), columns))
    assert noisy.n_charts_ < 12
    assert noisy.p95_error_ == pytest.approx(1.96 * 0.3, rel=0.2)
    with pytest.warns(ToleranceWarning, match="more charts"):
        assert OrbitAtlas(tolerance=1e-5, charts=3).fit(padded(ball(2000), columns)).n_charts_ == 3


def test_a_saved_atlas_gives_the_same_numbers(ground, tmp_path):
    ground.save(file := tmp_path / "a.safetensors")
    points, loaded = terrain(300, seed=4), load_manifold(file)
    assert np.array_equal(loaded.project(points).nearest, ground.project(points).nearest)
    assert (loaded.get_params(), loaded.p99_error_) == (ground.get_params(), ground.p99_error_)
    with pytest.raises(InputError, match="holds an orbit atlas"):
        OrbitManifold.load(file)


@pytest.mark.parametrize(("dim", "columns"), [(1, 2), (1, 30), (2, 100), (4, 12), (10, 40)])
def test_other_dimensions(dim, columns):
    generator = np.random.default_rng(dim)
    times = generator.uniform(-1, 1, (1500, dim))
    curved = np.column_stack([times, np.sin(1.5 * times[:, 0])])
    points = curved @ np.linalg.qr(generator.normal(size=(columns, dim + 1)))[0].T
    atlas = OrbitAtlas(dim, charts=3).fit(points)
    assert atlas.test_error_ < atlas.pca_error_ / 2
    assert atlas.sample(5).shape == (5, columns)


def test_standardising_makes_the_fit_independent_of_each_columns_unit():
    points, units = ball(1500), np.array([1, 1000, 0.001])
    fits = [OrbitAtlas(charts=8, standardize=True).fit(points * u) for u in (1, units)]
    new = ball(200, seed=5)
    assert np.abs(fits[1].project(new * units).nearest / units - new).mean() < 2e-3
    assert fits[0].reconstruction_error(new).mean() < 2e-3


def test_a_cell_too_large_for_memory_is_thinned_and_still_counted(monkeypatch):
    monkeypatch.setattr(plan, "GROUP_VALUES", 1000)
    (chart,) = OrbitAtlas(charts=1).fit(terrain(5000)).manifold_.charts
    assert chart.count == pytest.approx(4000, rel=0.15)
    assert chart.count % 8 == 0


@pytest.mark.parametrize(
    "points",
    [np.repeat(ball(40), 30, axis=0), np.outer(np.arange(300.0), [1, 2, 0]), ball(15) * 1e-9],
)
def test_degenerate_clouds_give_finite_errors(points):
    errors = OrbitAtlas(charts=50).fit(points).reconstruction_error(points)
    assert (errors <= np.ptp(points, axis=0).max()).all()


@pytest.mark.parametrize(
    "options", [{"charts": 0}, {"charts": 10**7}, {"tolerance": -1}, {"dim": 3}, {"dim": "auto"}]
)
def test_unusable_options_are_named(options):
    with pytest.raises(InputError, match=next(iter(options))):
        OrbitAtlas(**options).fit(ball(100))


def test_one_orbit_brings_no_point_back_farther_than_its_nearest_training_points_place():
    points = ball(1500) * (1 + 0.3 * np.sin(6 * ball(1500)[:, :1]))
    orbit = OrbitManifold(max_steps=30).fit(points)
    train, new = points[split_of(points, 0) == 0], ball(2000, seed=1)
    places = orbit.project(train).nearest[KDTree(train).query(new)[1]]
    excess = orbit.reconstruction_error(new) - np.linalg.norm(new - places, axis=1)
    assert excess.max() < 1e-3


def scores_by_default_plain_and_refined(points):
    """On the validation points. A gain near 5% would leave the choice to rounding."""
    orbit = OrbitManifold(max_steps=30).fit(points)
    validation = points[split_of(points, 0) == 1]
    return [orbit.set_params(refine=refine).score(validation) for refine in (None, False, True)]


def test_a_default_fit_does_not_refine_for_a_slight_gain():
    points = saddle() + np.random.default_rng(1).normal(0, 0.05, saddle().shape)
    default, plain, refined = scores_by_default_plain_and_refined(points)
    assert default == plain < refined < 0.95 * plain


def test_a_default_fit_refines_for_a_large_gain():
    default, plain, refined = scores_by_default_plain_and_refined(ball(3000))
    assert default == refined > 0.95 * plain
