import laspy
import numpy as np
import pandas as pd
import pyproj
import pytest
import trimesh

import orbitlib
from tests.manifold.cases import CORNER, hills, terrain
from tests.scans import write_las


def survey(folder, seed=0, lift=0.0, only=(0, 1)):
    """Two tiles of ground, with trees above it."""
    points = terrain(5000, seed)
    trees = np.arange(len(points)) % 5 == 0
    points[:, 2] += 10 * trees + lift
    for tile in only:
        own = (points[:, 0] > CORNER[0] + 75) == tile
        classes, numbers = np.where(trees, 5, 2)[own], np.flatnonzero(own)
        file = folder / f"{tile}.laz"
        write_las(file, points[own], "EPSG:32610", classification=classes, intensity=numbers)
    return folder


def test_a_survey_is_filtered_fitted_exported_and_fitted_again_where_it_changed(orbit, tmp_path):
    tiles, out = survey(tmp_path / "tiles"), tmp_path / "out"
    command = ["fit", tiles, "--out", out, "--charts", 12, "--where", "classification = 2"]
    assert "left out 1,000 of 5,000" in orbit(*command).err
    (fit,) = pd.read_parquet(out / "fits").itertuples()
    assert (fit.points, fit.charts, fit.charts_reused, fit.crs) == (4000, 12, 0, "EPSG:32610")
    assert fit.test_error < fit.p99_error < 0.05 < fit.local_pca_error * 2
    points = pd.read_parquet(out / "points")
    inside = points[points.covered]  # a held-out point can lie past the others' edge
    assert len(inside) > 3995 and points.signed_error.count() == len(inside)
    assert list(inside.signed_error.abs()) == pytest.approx(list(inside.error))
    saved = orbitlib.OrbitAtlas.load(out / fit.model_path)
    decoded = saved.inverse_transform(np.stack(points.times), points.chart.to_numpy())
    assert decoded == pytest.approx(np.stack(points.reconstruction), abs=1e-4)
    assert saved.crs_ == "EPSG:32610"

    orbit("export", out, "--output", tmp_path / "errors.laz")
    exported, given = (
        laspy.read(tmp_path / "errors.laz"),
        [laspy.read(f) for f in sorted(tiles.iterdir())],
    )
    for name in ("x", "y", "z", "intensity"):
        ground = [np.array(tile[name])[tile.classification == 2] for tile in given]
        assert np.array_equal(exported[name], np.concatenate(ground))
    assert np.array_equal(exported.signed_error, points.signed_error, equal_nan=True)
    assert exported.header.parse_crs() == pyproj.CRS("EPSG:32610")
    orbit("export", out, "--output", tmp_path / "ground.ply", "--mesh")
    x, y, z = (trimesh.load(tmp_path / "ground.ply", process=False).vertices - CORNER).T
    assert np.abs(z - hills(x, y)).mean() < 0.01
    assert orbitlib.read_cloud(tmp_path / "ground.ply").crs == "EPSG:32610"

    write_las(tmp_path / "elsewhere.las", terrain(50), "EPSG:32611")
    line = orbit.refuses(
        "fit", tmp_path / "elsewhere.las", "--out", out, "--manifold", out / fit.model_path
    )
    assert "zone 10N" in line
    assert "zone 11N" in line

    survey(tiles, seed=1, only=[1])
    assert "1.laz has changed" in orbit.refuses("export", out, "--output", tmp_path / "errors.laz")
    assert len(laspy.read(tmp_path / "errors.laz")) == 4000
    orbit(*command)
    ((charts, reused, error, path),) = orbit.query(
        out, "SELECT charts, charts_reused, test_error, model_path FROM fits"
    )
    before, after = (
        {c.digest: c for c in a.manifold_.charts}
        for a in (saved, orbitlib.OrbitAtlas.load(out / path))
    )
    assert (charts, reused) == (12, len(before.keys() & after.keys()))
    assert 4 <= reused < 12
    refitted = np.array([after[digest].centre for digest in after.keys() - before.keys()])
    assert (saved.manifold_.frame.lift(refitted)[:, 0] > CORNER[0] + 50).all()
    assert error < 0.01


def test_atlases_by_class_to_a_tolerance_are_applied_to_new_points(orbit, tmp_path):
    def layers(count, seed):
        cloud = pd.DataFrame(terrain(count, seed, noise=0.02), columns=list("xyz"))
        cloud["kind"] = np.array(["low", "high"])[np.arange(count) % 2]
        cloud["z"] += 20 * (cloud.kind == "high")
        return cloud

    cloud, out = layers(3000, 0), tmp_path / "out"
    cloud.loc[:2, "kind"] = "rare"
    cloud.to_parquet(tmp_path / "a.parquet")
    flags = ["--out", out, "--label", "kind"]
    ending = orbit("fit", tmp_path / "a.parquet", *flags, "--per-class", "--tolerance", 0.001)
    assert "The fit misses its tolerance of 0.001. In high" in ending.out
    fits = orbit.query(out, "SELECT label, status, p95_error < 0.1 FROM fits ORDER BY 1")
    assert fits == [("high", "fitted", True), ("low", "fitted", True), ("rare", "too_small", None)]

    models = out / "models" / "/".join(orbit.last_run(out, "job, run_id"))
    new = layers(60, 1)
    new.assign(z=new.z + 1).to_csv(tmp_path / "new.csv", index=False)
    orbit("fit", tmp_path / "new.csv", *flags, "--manifold", models, "--job", "new")
    sql = "SELECT count(*) FROM points WHERE label = nearest_class AND signed_error > 0.5"
    assert orbit.query(out, sql) == [(60,)]


def test_an_interrupted_atlas_resumes_from_its_finished_groups(orbit, tmp_path, monkeypatch):
    np.save(tmp_path / "a.npy", terrain(42_000))
    command = [
        "fit",
        tmp_path / "a.npy",
        "--out",
        tmp_path / "out",
        "--charts",
        3,
        "--points",
        "none",
    ]
    with monkeypatch.context() as patch:
        patch.setattr("tasks.fit.cloud.ClassGroups.fits", lambda *_: open(tmp_path / "no" / "such"))  # noqa: PTH123, SIM115
        orbit(*command, status=1)
    first, *others = sorted(tmp_path.glob("out/_work/**/charts/*"))
    for file in [first, *tmp_path.glob("out/_work/**/note.json")]:
        file.unlink()
    assert others
    assert "1/1 groups of charts" in orbit(*command).err
    expected = orbitlib.OrbitAtlas(charts=3).fit(terrain(42_000)).test_error_
    assert orbit.query(tmp_path / "out", "SELECT test_error FROM fits")[0][0] < 2 * expected


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--charts", 4, "--max-steps", 9], "--max-steps does not go with --charts"),
        (["--tolerance", 1, "--dim", "auto"], "needs a number for --dim"),
        (["--charts", 4, "--where", "clas = 2"], '"clas" not found'),
        (["--charts", 4, "--where", "z > 900"], "--where leaves out 5,000 points and keeps 0"),
        (["--charts", 4, "--where", "z <"], "--where: syntax error"),
    ],
)
def test_a_wrong_atlas_is_refused_before_anything_starts(bare_orbit, tmp_path, flags, words):
    assert words in bare_orbit.refuses("fit", survey(tmp_path), "--out", tmp_path / "out", *flags)
