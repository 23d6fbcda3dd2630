"""One orbit, an atlas of softplus charts and a blended surface, asked the same questions."""

import numpy as np
import pytest
import trimesh
from sklearn.base import clone

from orbitlib import OrbitAtlas, OrbitManifold
from orbitlib.manifold import load_manifold
from orbitlib.manifold.charts import plan
from tests.manifold.cases import ball, saddle


@pytest.fixture(params=["orbit", "softplus", "spline"])
def fit(request, monkeypatch):
    if request.param == "orbit":
        return OrbitManifold(fields="affine", max_steps=100).fit
    if request.param == "softplus":  # as the first releases fitted every surface
        monkeypatch.setattr(plan, "_FEWEST_OF_A_SURFACE", np.inf)
    return OrbitAtlas(charts=16).fit


def test_a_saddle_is_terrain_and_its_mesh_faces_up(fit):
    fitted, lifts = fit(saddle(2000)), np.resize([0.05, -0.05], 200)
    assert fitted.is_terrain
    points = saddle(200, seed=1) * [0.9, 0.9, 0.81] + np.outer(lifts, [0, 0, 1])
    assert fitted.project(points).dz == pytest.approx(lifts, abs=5e-3)
    mesh = trimesh.Trimesh(*fitted.mesh(), process=False)
    assert np.average(mesh.face_normals[:, 2] > 0, weights=mesh.area_faces) > 0.99
    assert mesh.area_faces @ mesh.face_normals[:, 2] == pytest.approx(4, rel=0.15)


def test_a_sphere_is_no_terrain_and_its_outside_is_positive(fit):
    fitted = fit(ball(2000))
    assert not fitted.is_terrain
    assert (fitted.signed_error(1.05 * ball(400, seed=1)) > 0).mean() > 0.98
    volume = trimesh.Trimesh(*fitted.mesh(), process=False).volume
    assert volume == pytest.approx(4 * np.pi / 3, rel=0.1)


@pytest.mark.filterwarnings("ignore:The cloud is no surface")
@pytest.mark.parametrize("kind", [OrbitManifold(max_steps=20), OrbitAtlas()])
def test_two_level_layers_are_no_terrain_even_once_saved(kind, tmp_path):
    points = np.random.default_rng(0).uniform(-1, 1, (2000, 3))
    points[:, 2] = 0.1 * np.sign(points[:, 2])
    clone(kind).fit(points).save(tmp_path / "fit")
    assert not load_manifold(tmp_path / "fit").is_terrain


def test_an_orbits_mesh_is_as_coarse_as_was_asked(surface):
    (piece,) = surface.pieces(400)
    assert 200 < len(piece.vertices) <= 400
