"""Labels and first rows, as the command takes them."""

import zipfile

import numpy as np

from orbitlib import OrbitManifold, read_cloud
from tests.pictures import picture
from tests.readers.trees import written


def test_a_split_of_a_zip_is_labelled_by_its_table(orbit, small, tmp_path):
    with zipfile.ZipFile(file := tmp_path / "trees.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("train.csv", "id,tree\n0,ash\n1,elm\n2,ash\n")
        for number, name in enumerate(["train/0", "train/1", "train/2", "test/0"]):
            archive.writestr(f"{name}.png", picture(number))
    flags = [*small, "--out", (out := tmp_path / "store"), "--job", "trees"]
    assert "holds splits" in orbit.refuses("lyapunov", file, *flags)
    assert "train.csv" in orbit.refuses("lyapunov", file / "train", *flags)
    orbit("lyapunov", file / "train", *flags, "--label-column", "tree")
    assert orbit.query(out, "SELECT path, label FROM lyapunov ORDER BY path") == [
        (f"trees.zip#train/{number}.png", tree) for number, tree in enumerate(["ash", "elm", "ash"])
    ]


def test_a_flag_settles_a_first_row_of_numbers(bare_orbit, tmp_path):
    points = np.random.default_rng(0).normal(size=(200, 2))
    np.savetxt(file := tmp_path / "a.csv", points, "%.3f", ",", header="0,1", comments="")
    command = ["fit", file, "--dim", 1, "--out", tmp_path / "store", "--dry-run"]
    assert "--no-header" in bare_orbit.refuses(*command)
    assert "numbered from 0" in bare_orbit(*command, "--no-header").out
    assert "numbered from 0" not in bare_orbit(*command, "--header").out


def test_a_manifold_is_applied_to_other_columns_only_by_their_order(bare_orbit, tmp_path):
    points = np.random.default_rng(0).normal(size=(60, 3))
    fit = OrbitManifold(dim=1, fields="constant", max_steps=1).fit(points)
    fit.feature_names_in_ = np.array(list("xyz"), dtype=object)
    fit.save(tmp_path / "fit.safetensors")
    np.save(tmp_path / "a.npy", points)
    np.savetxt(tmp_path / "a.csv", points, delimiter=",", header="r,g,b", comments="")
    flags = ["--manifold", tmp_path / "fit.safetensors", "--out", tmp_path / "store", "--dry-run"]
    bare_orbit("fit", tmp_path / "a.npy", *flags)
    assert "--columns" in bare_orbit.refuses("fit", tmp_path / "a.csv", *flags)
    bare_orbit("fit", tmp_path / "a.csv", *flags, "--columns", "r,g,b")


def test_a_run_without_labels_says_so_once(bare_orbit, small, tmp_path):
    files = {"images/0.png": picture(0), "images/1.png": picture(1), "Annotations/0.xml": b"<a>"}
    flags = [*small, "--out", tmp_path / "store", "--limit", 1, "--dry-run"]
    said = bare_orbit("lyapunov", written(tmp_path / "set", files), *flags).err
    assert said.count("No labels were found") == 1
    assert "Annotations/0.xml" in said


def test_a_file_servers_bin_is_no_part_of_a_cloud(tmp_path):
    (tmp_path / "#recycle").mkdir()
    for name in ("a.npy", "#recycle/b.npy"):
        np.save(tmp_path / name, np.random.default_rng(0).normal(size=(5, 3)))
    for source in (tmp_path, tmp_path / "**/*.npy", tmp_path / "*"):
        assert len(read_cloud(source).points) == 5
