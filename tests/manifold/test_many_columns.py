"""Clouds of many columns: the axes that they get, and what their atlases keep to."""

import numpy as np
import pytest
from scipy.spatial import KDTree
from sklearn.datasets import load_digits
from sklearn.decomposition import PCA

from orbitlib import OrbitAtlas, OrbitManifold
from orbitlib.manifold import split_of
from orbitlib.manifold.charts.plan import AtlasOptions, plan_atlas
from orbitlib.manifold.frame import FEW_AXES, Frame
from orbitlib.manifold.local_pca import local_pca_errors


def ring(harmonics, columns, count=1500, noise=0.0, seed=0):
    """A closed curve of radius one that spans two axes for each of its equally strong harmonics."""
    generator = np.random.default_rng(seed)
    angles = np.outer(generator.uniform(0, 2 * np.pi, count), np.arange(1, harmonics + 1))
    axes = np.linalg.qr(np.random.default_rng(0).normal(size=(columns, 2 * harmonics)))[0].T
    points = np.hstack([np.cos(angles), np.sin(angles)]) @ axes / harmonics**0.5
    return points + generator.normal(0, noise, points.shape)


def frame_of(points):
    return Frame.principal(points, points.mean(axis=0), np.ones(points.shape[1]), 1)


@pytest.mark.parametrize(("columns", "noise"), [(160, 0), (400, 0.01), (900, 0.003)])
def test_the_frame_has_the_axes_of_the_shape_and_few_of_the_noise(columns, noise):
    points, truth = ring(70, columns, 700, noise), ring(70, columns, 100, seed=1)
    frame, pca = frame_of(points), PCA(140, svd_solver="full").fit(points)
    assert 140 <= len(frame.basis) <= 145
    assert frame.basis @ frame.basis.T == pytest.approx(np.eye(len(frame.basis)), abs=1e-12)
    best = np.linalg.norm(truth - pca.inverse_transform(pca.transform(truth)), axis=1)
    assert (frame.error(truth) < best + 1e-9).all()


@pytest.mark.parametrize("repeats", [1, 3])
def test_noise_earns_no_axes_even_if_points_repeat(repeats):
    points = np.repeat(ring(2, 300, 600, noise=0.02), repeats, axis=0)
    assert len(frame_of(points).basis) <= FEW_AXES + 5


def test_compact_types_are_fitted_as_their_float64_values_are():
    pixels = np.rint(128 + 200 * ring(2, 12, 100)).clip(0, 255)
    wide, *compact = (OrbitAtlas(1, charts=2).fit(pixels.astype(t)) for t in ("f8", "f4", "u1"))
    for atlas in compact:
        assert np.array_equal(atlas.transform(pixels.astype("u1")), wide.transform(pixels))


@pytest.fixture(scope="module")
def digits():
    """An atlas of real images, with its training and its held-out points."""
    points = load_digits().data[:900]
    splits = split_of(points, 0)
    return OrbitAtlas(2).fit(points), points[splits == 0], points[splits > 0]


def test_an_atlas_of_images_is_no_worse_than_as_many_planes(digits):
    atlas, train, held_out = digits
    planes = local_pca_errors(train, held_out, 2, atlas.n_charts_, rounds=300)
    assert atlas.reconstruction_error(held_out).mean() < planes.mean()


def test_samples_of_images_are_new_and_as_near_the_data_as_real_ones(digits, tmp_path):
    atlas, train, held_out = digits
    samples, tree = atlas.sample(1000, random_state=0), KDTree(train)
    assert tree.query(samples)[0].max() < tree.query(held_out)[0].max()
    assert len(np.unique(samples.round(3), axis=0)) > 950
    assert samples.std(axis=0) == pytest.approx(atlas.project(train).nearest.std(axis=0), abs=0.5)
    atlas.save(tmp_path / "a")
    assert np.array_equal(OrbitAtlas.load(tmp_path / "a").sample(1000, random_state=0), samples)


@pytest.mark.parametrize("fit", [OrbitAtlas(4, charts=1), OrbitManifold(4, max_steps=5)])
def test_samples_stay_out_of_a_hole_in_four_dimensions(fit):
    times = np.random.default_rng(0).normal(size=(1500, 4))
    times = times[np.linalg.norm(times, axis=1) > 2]
    points = np.column_stack([times, 0.1 * times[:, :1] ** 2])
    samples = fit.fit(points).sample(500, random_state=0)
    assert np.linalg.norm(samples[:, :4], axis=1).min() > 1.5


def test_an_atlas_in_more_than_64_axes_finds_a_curve():
    atlas, new = OrbitAtlas(1).fit(ring(40, 100, 3000)), ring(40, 100, 200, seed=1)
    assert len(atlas.manifold_.frame.basis) == 80
    assert np.median(atlas.reconstruction_error(new)) < 0.01
    assert atlas.flow_error_ < 1e-5


def test_the_cells_of_a_wide_cloud_hold_few_copies_of_its_points():
    points = np.random.default_rng(0).normal(size=(2000, 60))
    options = AtlasOptions.of(OrbitAtlas(4, charts=16).get_params())
    plan = plan_atlas(points, len(points), options)
    assert sum(len(rows) for rows, _ in plan.tree.route(plan.frame.lower(points))) < 2 * len(points)


def test_an_earlier_frame_is_kept_only_while_its_axes_hold_the_cloud():
    before = ring(1, 80, 300)
    atlas = OrbitAtlas(1, charts=1).fit(before)
    options, earlier = AtlasOptions.of(atlas.get_params()), atlas.manifold_
    assert plan_atlas(ring(1, 80, 300, seed=1), 300, options, earlier).frame is earlier.frame
    now = before[:, ::-1]
    assert plan_atlas(now, 300, options, earlier).frame.error(now).max() < 1e-9
