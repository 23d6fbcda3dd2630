"""Clouds of many columns: the axes that they get, and what their atlases keep to."""

import numpy as np
import pytest
from sklearn.decomposition import PCA

from orbitlib import OrbitAtlas
from orbitlib.manifold.frame import FEW_AXES, Frame


def ring(harmonics, columns, count=1500, noise=0.0, seed=0):
    """A closed curve of radius one that spans two axes for each of its equally strong harmonics."""
    generator = np.random.default_rng(seed)
    angles = np.outer(generator.uniform(0, 2 * np.pi, count), np.arange(1, harmonics + 1))
    axes = np.linalg.qr(np.random.default_rng(0).normal(size=(columns, 2 * harmonics)))[0].T
    points = np.hstack([np.cos(angles), np.sin(angles)]) @ axes / harmonics**0.5
    return points + generator.normal(0, noise, points.shape)


def frame_of(points):
    return Frame.principal(points, points.mean(axis=0), np.ones(points.shape[1]), 1)


@pytest.mark.parametrize(("columns", "noise"), [(160, 0), (400, 0), (400, 0.01), (2000, 0.003)])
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
    pixels = np.rint(128 + 200 * ring(2, 12, 300)).clip(0, 255)
    wide, *compact = (OrbitAtlas(1, charts=4).fit(pixels.astype(t)) for t in ("f8", "f4", "u1"))
    for atlas in compact:
        assert np.array_equal(atlas.transform(pixels.astype("u1")), wide.transform(pixels))
