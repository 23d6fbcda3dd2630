import numpy as np
import pandas as pd
import pytest

import orbitlib
from orbitlib.files.locations import Location
from orbitlib.manifold import split_of

QUICK = ["--dim", 1, "--max-steps", 40]


def arcs(count, seed=0):
    """Two circular arcs in survey coordinates, one above the other."""
    random = np.random.default_rng(seed)
    angle, upper = random.uniform(0, 3, count), np.arange(count) % 2
    return pd.DataFrame(
        {
            "name": [f"{n:04d}" for n in range(count)],
            "X": 500_000 + 30 * np.cos(angle),
            "Y": 4_000_000 + 30 * np.sin(angle),
            "Z": 100.0 * upper,
            "kind": np.array(["01", "=up"])[upper],
        }
    )


def test_a_fit_is_in_the_inputs_units_and_is_not_repeated(orbit, tmp_path):
    cloud, out = arcs(1200).query("Z == 0").reset_index(drop=True), tmp_path / "out"
    cloud.loc[5, "Y"] = np.nan
    cloud[:300].to_csv(tmp_path / "a.csv", index=False)
    cloud[300:].to_csv(tmp_path / "b.csv", index=False)
    command = ["fit", tmp_path / "*.csv", "--out", out, *QUICK, "--label", "source", "--id", "name"]
    assert "X, Y, Z" in orbit(*command).err
    assert orbit.last_run(out, "rows, rejected, nodes") == (599, 1, 2)
    assert orbit.query(out, "SELECT source, row FROM rejects") == [("a.csv", 5)]

    points = pd.read_parquet(out / "points").sort_values("id")
    given = cloud.dropna()
    assert list(points.id) == list(given.name)
    coordinates, nearest = np.stack(points.coordinates), np.stack(points.reconstruction)
    assert coordinates == pytest.approx(given[["X", "Y", "Z"]].to_numpy(), abs=1e-6)
    assert list(points.error) == pytest.approx(np.linalg.norm(coordinates - nearest, axis=1))
    (fit,) = pd.read_parquet(out / "fits").itertuples()
    assert fit.test_error == pytest.approx(points[points.split == "test"].error.mean())
    assert fit.test_error < fit.pca_error / 5
    assert (fit.beats_pca, round(fit.intrinsic_dimension)) == (True, 1)
    saved = orbitlib.OrbitManifold.load(out / fit.model_path)
    assert saved.inverse_transform(np.stack(points.times)) == pytest.approx(nearest, abs=1e-3)
    classes = orbit.query(out, "SELECT label, count FROM point_classes")
    assert classes == [("a.csv", 299), ("b.csv", 300)]

    assert "Nothing has changed" in orbit(*command).err
    assert orbit.query(out, "SELECT count(*) FROM runs") == [(1,)]


def test_a_cylinders_closed_flow_has_its_period_in_the_store(orbit, tmp_path):
    angle, height = np.random.default_rng(0).uniform(0, 2 * np.pi, (2, 600))
    np.save(tmp_path / "tube.npy", np.c_[3 * np.cos(angle), 3 * np.sin(angle), height, 0 * angle])
    orbit("fit", tmp_path / "tube.npy", "--out", tmp_path / "out", "--dim", 2)
    sql = "SELECT periods[1] * radius, periods[2] FROM fits"
    assert orbit.query(tmp_path / "out", sql) == [(pytest.approx(6 * np.pi, rel=0.02), None)]


def test_a_set_by_class_on_s3_names_the_nearest_class_of_new_points(orbit, tmp_path, bucket):
    cloud, out = arcs(1000), f"{bucket}/out"
    cloud.loc[:2, "kind"] = "rare"
    Location.of(f"{bucket}/cloud.parquet").write(cloud.to_parquet())
    flags = ["--out", out, *QUICK, "--label", "kind", "--per-class", "--points", "errors"]
    assert "Too small to fit: rare" in orbit("fit", f"{bucket}/cloud.parquet", *flags).err
    fits = orbit.query(out, "SELECT label, points, test_error < 2 FROM fits ORDER BY 1")
    assert fits == [("01", 498, True), ("=up", 499, True), ("rare", 3, None)]
    assert orbit.query(out, "SELECT count(*), count(times) FROM points") == [(1000, 0)]

    models = f"{out}/models/{'/'.join(orbit.last_run(out, 'job, run_id'))}"
    arcs(40, seed=1).to_csv(tmp_path / "new.csv", index=False)
    applied = tmp_path / "applied"
    orbit("fit", tmp_path / "new.csv", "--out", applied, "--manifold", models, "--label", "kind")
    sql = "SELECT split, label, nearest_class, count(*) FROM points GROUP BY ALL ORDER BY ALL"
    assert orbit.query(applied, sql) == [("applied", "01", "01", 20), ("applied", "=up", "=up", 20)]


def test_small_classes_get_their_dimension_and_errors_that_rank_outliers(orbit, tmp_path):
    random, sizes = np.random.default_rng(0), {"line": (60, 1), "solid": (200, 3), "few": (15, 1)}
    classes = [random.uniform(size=s) @ random.normal(size=(s[1], 400)) for s in sizes.values()]
    points = random.normal(np.concatenate(classes), 0.005)
    labels = np.repeat(list(sizes), [len(each) for each in classes])
    stray = np.flatnonzero(split_of(points + 1, 0)[:60] == 0)[0]
    points[stray] += 1  # a fit that trains on it bends towards it
    np.save(tmp_path / "a.npy", points)
    (tmp_path / "labels.txt").write_text("\n".join(labels))
    command = ["fit", tmp_path / "a.npy", "--labels", tmp_path / "labels.txt", "--dim", 3]
    dimensions = [(orbitlib.intrinsic_dimension(points[labels == c]),) for c in sorted(sizes)]
    assert [found and round(found) for (found,) in dimensions] == [None, 1, 3]
    sql = "SELECT intrinsic_dimension FROM {} ORDER BY label"

    command += ["--fields", "constant", "--max-steps", 5, "--starts", 1]
    said = orbit(*command, "--per-class", "--out", (out := tmp_path / "out"))
    assert "no clear gain on PCA" in said.out
    assert "try an atlas" not in said.err
    assert orbit.query(out, sql.format("fits")) == dimensions
    assert orbit.query(out, sql.format("point_classes")) == dimensions
    stored = pd.read_parquet(out / "points").query("label != 'few'").set_index("row")
    assert stored.cross_fitted_error.idxmax() == stray != stored.error.idxmax()
    tested = orbit.query(out, "SELECT sum(test_points)::INT FROM fits")
    assert tested == [((stored.split == "test").sum(),)]

    said = orbit(*command, "--points", "none", "--out", (out := tmp_path / "one"))
    assert orbit.query(out, sql.format("point_classes")) == dimensions
    assert "try an atlas: --dim 3 --charts 128" in said.err
    assert "but local PCA is closer" in said.out


def test_one_point_repeated_is_too_few(orbit, tmp_path):
    np.save(tmp_path / "same.npy", np.ones((500, 3)))
    line = orbit.refuses("fit", tmp_path / "same.npy", "--out", tmp_path / "out", "--dim", 1)
    assert "points" in line
    assert not (tmp_path / "out/runs").exists()


@pytest.mark.parametrize("model", [QUICK, ["--dim", 1, "--charts", 2]], ids=["orbit", "atlas"])
def test_storing_more_of_each_point_refits_nothing(orbit, tmp_path, model):
    arcs(600).query("Z == 0").to_csv(cloud := tmp_path / "a.csv", index=False)
    command = ["fit", cloud, "--out", (out := tmp_path / "out"), *model]
    assert "Fitting on cpu" in orbit(*command, "--points", "errors").err
    before = orbit.query(out, sql := "SELECT error FROM points ORDER BY row")
    assert "Fitting" not in orbit(*command).err
    assert orbit.query(out, sql) == before
    assert orbit.query(out, "SELECT count(times) FROM points") == [(300,)]
    assert "Nothing has changed" in orbit(*command).err
    assert list(out.glob("_checked/*.json"))
