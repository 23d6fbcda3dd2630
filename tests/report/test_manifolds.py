import numpy as np
import pandas as pd
import pytest
from scipy.spatial import KDTree
from scipy.spatial.distance import pdist

from orbitlib.files.locations import Location
from orbitlib.manifold import OrbitAtlas
from orbitlib.report import sampling, surfaces
from orbitlib.report.scenes import RADIUS, place
from orbitlib.report.surfaces import Wireframe, among, coarsened, grid_near, wireframe


def triples(values):
    return np.reshape(values, (-1, 3)) / RADIUS


def test_the_surface_lies_on_the_cloud_and_the_worst_points_are_found(lab, disc):
    model, cloud = disc
    lab.fit({None: cloud}, model=model)
    job = lab.report()["scan"]
    data, worst = job["results"], np.argsort(-cloud["error"])[:15]
    assert [point["row"] for point in data["worst"]] == list(worst)
    assert data["overall"]["relative_error"] == pytest.approx(cloud["error"][::4].mean(), rel=1e-5)
    assert job["findings"][0]["answer"] == "Yes, a close fit"

    (scene,) = data["scenes"]
    assert scene["outliers"] == sorted(worst)
    assert [worst[rank - 1] for rank in scene["ranks"]] == scene["outliers"]
    points, vertices = triples(scene["points"]), triples(scene["vertices"])
    np.testing.assert_allclose(pdist(points), pdist(cloud["coordinates"]), atol=0.03)
    assert np.abs(vertices[:, 2]).max() < 0.01
    assert 0.95 < np.hypot(*vertices[:, :2].T).max() < 1.12  # a full grid would reach √2


@pytest.mark.parametrize("keep", ["errors", "none"])
def test_without_coordinates_the_model_is_drawn_alone(lab, disc, keep):
    lab.fit({None: disc[1]}, model=disc[0], keep=keep)
    (scene,) = lab.report()["scan"]["results"]["scenes"]
    assert (scene["points"], scene["times"]) == ([], None)
    assert len(scene["edges"]) > 500


def test_an_atlas_is_drawn_chart_by_chart(lab, hill):
    model, cloud = hill
    lab.fit({None: cloud}, model=model, charts=model.n_charts_, local_pca_error=0.02, history=None)
    job = lab.report()["scan"]
    (scene,) = job["results"]["scenes"]
    points, vertices = triples(scene["points"]), triples(scene["vertices"])
    middles = vertices[np.reshape(scene["triangles"], (-1, 3))].mean(1)
    gaps, nearest = KDTree(points).query(middles)
    assert np.quantile(gaps, 0.9) < 0.05
    assert KDTree(middles).query(points)[0].max() < 0.1
    assert np.mean(cloud["chart"][nearest] == scene["triangle_charts"]) > 0.8  # neighbours overlap

    means = pd.Series(cloud["error"]).groupby(cloud["chart"]).mean().sort_values(ascending=False)
    charts = job["results"]["charts"]
    assert [row["chart"] for row in charts] == list(means.index)
    assert [row["mean_error"] for row in charts] == pytest.approx(list(means), rel=1e-5)
    ratio = 0.02 / cloud["error"][::4].mean()
    assert f"Local PCA's error is 0.02, {ratio:.2f} times" in job["findings"][0]["detail"]


def test_only_a_blended_surface_is_meshed_at_any_number_of_charts(lab, hill, monkeypatch):
    monkeypatch.setattr(surfaces, "MESHED_CHARTS", 2)
    points = np.pad(hill[1]["coordinates"], [(0, 0), (0, 1)])
    found = (model := OrbitAtlas(charts=6).fit(points)).project(points)
    cloud = {"coordinates": points, "times": found.times, "error": found.errors}
    lab.fit({None: cloud | {"chart": found.charts}}, model=model, charts=6)
    lab.fit({None: hill[1]}, "terrain", model=hill[0], charts=6)
    jobs = lab.report()
    (scene,) = jobs["scan"]["results"]["scenes"]
    assert (scene["triangles"], scene["charts"]) == ([], list(found.charts))
    assert "An atlas is drawn only up to" in scene["notes"][0]
    assert len(jobs["terrain"]["results"]["scenes"][0]["triangles"]) > 1000


def test_an_atlas_of_a_curve_is_drawn_as_arcs(tmp_path):
    angle = np.random.default_rng(0).uniform(0, 2 * np.pi, 600)
    circle = np.column_stack([np.cos(angle), np.sin(angle)])
    OrbitAtlas(1, charts=4).fit(circle).save(tmp_path / "atlas")
    wire = wireframe(Location.of(tmp_path / "atlas"), np.empty((0, 1)))
    lengths = np.linalg.norm(np.subtract(*wire.vertices[wire.edges.T]), axis=1)
    assert np.hypot(*wire.vertices.T) == pytest.approx(1, abs=0.05)
    assert lengths.sum() == pytest.approx(2 * np.pi, rel=0.15)


def test_a_coarsened_mesh_keeps_its_area(hill):
    def area(vertices, triangles):
        a, b, c = vertices[triangles.T]
        return np.linalg.norm(np.cross(b - a, c - a), axis=1).sum() / 2

    fine = hill[0].mesh()
    coarse = coarsened(*fine, len(fine[1]) // 4)[:2]
    assert len(fine[1]) // 8 < len(coarse[1]) <= len(fine[1]) // 4
    assert area(*coarse) == pytest.approx(area(*fine), rel=0.15)


def test_a_missing_model_leaves_the_points(lab, disc):
    lab.fit({None: disc[1]}, model_path="models/gone.safetensors")
    (scene,) = lab.report()["scan"]["results"]["scenes"]
    assert (len(scene["points"]), scene["edges"]) == (disc[1]["coordinates"].size, [])
    assert "gone.safetensors: no such file" in scene["notes"][0]


@pytest.mark.parametrize("scanned", [10**9, 90_000])
def test_a_large_sorted_cloud_is_sampled_from_end_to_end(lab, monkeypatch, scanned):
    monkeypatch.setattr(sampling, "SCANNED_VALUES", scanned)
    along = np.linspace(0, 1, 60_000)
    cloud = {"coordinates": np.column_stack([along] * 3), "error": np.zeros(len(along))}
    lab.fit({None: cloud}, parts=20)
    (scene,) = lab.report()["scan"]["results"]["scenes"]
    counts = np.histogram(triples(scene["points"])[:, 0], 2)[0]
    assert counts == pytest.approx([10_000, 10_000], rel=0.04)
    assert scene["notes"] == (
        [] if scanned > 10**6 else ["Points come from 10 of the run's 20 files."]
    )


def test_many_fits_in_many_dimensions_stay_small(lab):
    rng = np.random.default_rng(0)
    clouds = {
        f"c{index}": {"coordinates": rng.normal(size=(8, 2048)), "error": np.full(8, index + 1.0)}
        for index in range(20)
    }
    lab.fit(clouds)
    whole, *single = lab.report()["scan"]["results"]["scenes"]
    assert (len(whole["points"]), whole["width"]) == (160 * 3, 2048)
    assert [scene["label"] for scene in single] == [f"c{i}" for i in (19, 18, 17, 16, 15, 14, 1, 0)]
    assert lab.output.stat().st_size < 200_000


def test_projection_agrees_with_a_full_svd():
    points = np.random.default_rng(0).normal(size=(300, 40)) * 0.7 ** np.arange(40) + 5
    placed, shown = place(points, len(points))
    left, values, _ = np.linalg.svd(points - points.mean(0), full_matrices=False)
    assert shown == pytest.approx((values[:3] ** 2).sum() / (values**2).sum())
    for axis in range(3):
        assert abs(np.corrcoef(placed[:, axis], left[:, axis])[0, 1]) > 0.9999


def test_a_curve_is_not_drawn_across_a_gap():
    times = np.concatenate([np.linspace(0, 1, 200), np.linspace(3, 4, 200)])[:, None]
    nodes, edges = grid_near(times, (100,))
    assert np.abs(nodes - 2).min() > 0.95
    assert len(edges) == len(nodes) - 2
    np.testing.assert_allclose(np.diff(nodes[edges, 0]), 4 / 99)


@pytest.mark.parametrize("shift", [0, 1e9])
def test_a_curve_is_cut_where_it_leaves_the_cloud(shift):
    line = np.linspace(0, 1, 50)[:, None] * [1, 0, 0] + shift
    vertices = line.copy()
    vertices[20:23, 2] += 5
    wire = among(Wireframe(vertices, np.arange(49)[:, None] + [0, 1]), line[::2])
    np.testing.assert_array_equal(wire.vertices, np.delete(line, [20, 21, 22], axis=0))
    lengths = np.linalg.norm(np.subtract(*wire.vertices[wire.edges.T]), axis=1)
    np.testing.assert_allclose(lengths, np.full(45, 1 / 49), rtol=1e-4)
