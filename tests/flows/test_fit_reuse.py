"""What a fit's next night takes over, after each kind of change to what it reads."""

import json
import os
import re
import time

import numpy as np
import pyproj
import pytest

from orbitlib.files.locations import Location
from tests.flows.test_cli import in_new_process


@pytest.fixture
def tiles(tmp_path):
    """Three tiles of ground, which state their system in .prj files."""
    (folder := tmp_path / "tiles").mkdir()
    for number in range(3):
        x, y, noise = np.random.default_rng(number).uniform(0, [20, 20, 0.02], (200, 3)).T
        points = np.column_stack([500_000 + x, 4_000_000 + y, np.sin(x / 6) + noise])
        np.savetxt(folder / f"{number}.csv", points, "%.3f", ",", header="x,y,z", comments="")
    state_system(folder, 32610)
    return folder


def state_system(folder, code):
    for tile in folder.glob("*.csv"):
        tile.with_suffix(".prj").write_text(pyproj.CRS(code).to_wkt())


@pytest.fixture
def command(orbit, tiles, tmp_path):
    """That of a job which has had its first night."""
    words = ["fit", tiles, "--out", tmp_path / "out", "--job", "site", "--crs", "EPSG:32610"]
    orbit(*words, "--charts", 1)
    return [*words, "--charts", 1]


def test_a_corrected_prj_file_is_a_change(orbit, command, tiles, tmp_path):
    state_system(tiles, 32611)
    ending = orbit(*command)
    assert "Nothing has changed" not in ending.out + ending.err
    truth = pyproj.Transformer.from_crs(32611, 32610, always_xy=True).transform(500_010, 4_000_010)
    sql = "SELECT avg(coordinates[1]), avg(coordinates[2]) FROM points"
    assert orbit.query(tmp_path / "out", sql) == [pytest.approx(truth, abs=2)]


def test_an_unchanged_night_needs_no_torch_and_a_dry_run_writes_nothing(
    orbit, command, tiles, tmp_path
):
    index = tmp_path / "out/_index/site/clouds.json"
    before = index.read_text()
    (tiles / "0.csv").chmod(0o600)
    assert "would do nothing" in orbit(*command, "--dry-run").out
    assert index.read_text() == before
    ending = in_new_process(*command).stderr
    assert b"Nothing has changed" in ending
    assert ending.endswith(b"\n0\n['prefect']\n")
    assert index.read_text() != before


def test_files_with_new_dates_publish_nothing_and_can_still_be_exported(
    orbit, command, tiles, tmp_path
):
    command += ["--points", "errors"]
    orbit(*command)
    os.utime(tiles / "0.csv", (0, 0))
    command[1] = tiles.rename(tmp_path / "moved")
    ending = orbit(*command)
    assert ("Reading" in ending.err, "Nothing has changed" in ending.out) == (False, True)
    assert orbit.query(tmp_path / "out", "SELECT count(*) FROM runs") == [(2,)]
    assert "600 points" in orbit("export", tmp_path / "out", "--output", tmp_path / "a.csv").out


def test_a_scan_that_was_uploaded_again_publishes_nothing(orbit, tiles, bucket, tmp_path):
    for _ in range(2):
        Location.of(f"{bucket}/a.csv").write((tiles / "0.csv").read_bytes())
        ending = orbit("fit", f"{bucket}/a.csv", "--out", tmp_path / "out", "--charts", 1)
        time.sleep(1)  # an object's date is in whole seconds
    assert ("Reading" in ending.err, "Nothing has changed" in ending.out) == (True, True)


def test_nothing_moves_between_two_fits_of_one_scan(orbit, command, tmp_path):
    orbit(*command, "--where", "x < 500015")
    assert orbit.query(tmp_path / "out", "FROM volumes") == []


def test_vanished_tiles_end_a_night_before_it_fits(orbit, command, tiles, tmp_path):
    for name in ("0.csv", "1.csv"):
        (tiles / name).unlink()
    said = orbit(*command, status=1).err
    assert "2 of the 3 tiles of the last run have vanished" in said
    assert "Fitting" not in said
    orbit(*command, "--accept-loss")
    missing = json.loads(orbit.last_run(tmp_path / "out", "losses")[0])
    assert {each["unit"]: each["had"] - each["has"] for each in missing}["tile"] == 2


def test_a_survey_is_counted_by_its_area_and_not_by_its_points(orbit, tmp_path):
    def night(count, west, east, status=0):
        x, y, noise = np.random.default_rng(count).uniform(0, [1, 100, 0.02], (count, 3)).T
        np.save(tmp_path / "a.npy", np.column_stack([west + x * (east - west), y, noise]))
        flags = ["--out", tmp_path / "out", "--charts", 1]
        ending = orbit("fit", tmp_path / "a.npy", *flags, status=status)
        return ending.err if status else ending.out

    night(400, 0, 100)
    assert "lost" not in night(4000, 0, 100) + night(1000, 0, 100)
    (lost,) = re.findall(r"Regressed\n- The job has lost (\d+)% of its area", night(4001, 0, 70))
    assert 20 < int(lost) <= 30  # less the rim that a scan may differ by
    assert "covered has vanished" in night(4002, 0, 40, status=1)
    elsewhere = night(1001, 500, 620)
    assert "The volumes could not be measured. The two scans have no ground" in elsewhere
    assert "lost" not in elsewhere
