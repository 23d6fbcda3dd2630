"""Labels and first rows, as the command takes them."""

import zipfile

import numpy as np

from tests.pictures import picture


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
