"""Whole nights in Google Cloud Storage, and two jobs files that share a store."""

import io

import numpy as np

from orbitlib.files.locations import Location
from tests.pictures import picture
from tests.store.readers import read_latest

SWEEP = 'out = "store"\nkeep = 1\ngrace = 0\n[jobs.sweep]\nkind = "ensemble"\nvariances = [1]\n'


def test_whole_nights_in_google_cloud_storage(orbit, gcs, weights, tmp_path):
    def add_image(number):
        Location.of(gcs(f"photos/{'ab'[number % 2]}/{number}.png")).write(picture(number))

    for number in range(4):
        add_image(number)
    for tile in range(2):
        angle = np.random.default_rng(tile).uniform(0, 3, 100)
        np.save(content := io.BytesIO(), np.column_stack([np.cos(angle), np.sin(angle)]))
        Location.of(gcs(f"tiles/{tile}/points.npy")).write(content.getvalue())
    (jobs := tmp_path / "jobs.toml").write_text(
        f"""
        out = "{(store := gcs("store"))}"
        keep = 1
        grace = 0
        [jobs.photos]
        kind = "lyapunov"
        images = "{gcs("photos")}"
        model = "resnet18"
        weights = "{weights}"
        image_size = 16
        [jobs.scan]
        kind = "fit"
        clouds = "{gcs("tiles/*/points.npy")}"
        dim = 1
        starts = 1
        max_steps = 10
        """
    )
    orbit("run", jobs)
    add_image(4)
    assert orbit("run", jobs).err.count("Nothing has changed") == 1
    sql = "SELECT job, rows, computed FROM runs ORDER BY job"
    assert orbit.query(store, sql) == [("photos", 5, 1), ("scan", 200, 200)]
    for table, column, count in (("lyapunov", "exponent", 5), ("points", "error", 200)):
        rows = sorted(orbit.query(store, f"SELECT {column} FROM {table}"), key=repr)
        assert (len(rows), rows) == (count, read_latest("pandas", store, table, column))
    assert len(Location.of(gcs("store/lyapunov/job=photos")).entries()) == 1
    orbit("verify", store)


def test_a_job_belongs_to_the_jobs_file_that_made_it(orbit, tmp_path):
    def run(file, widths, *flags, top="", status=0):
        (tmp_path / file).write_text(f"{top}\n{SWEEP}widths = [{widths}]")
        return orbit("run", tmp_path / file, *flags, status=status).err

    store, widths = tmp_path / "store", "SELECT width FROM ensemble_history"
    run("ours.toml", 2)
    refusal = 'belongs to the jobs file "ours", and this is "theirs"'
    assert refusal in run("theirs.toml", 3, status=1)
    assert refusal in run("theirs.toml", 3, "--dry-run", status=2)
    assert refusal in run("ours.toml", 3, top='name = "theirs"', status=1)
    assert orbit.query(store, widths) == [(2,)]
    assert "failed" not in orbit("runs", store).out
    assert "Nothing has changed" in run("renamed.toml", 2, top='name = "ours"')

    (store / "_jobs/sweep/owner").unlink()
    assert "Nothing has changed" in run("theirs.toml", 2)
    assert 'belongs to the jobs file "theirs"' in run("ours.toml", 2, status=1)
    orbit("forget", store, "--job", "sweep", "--yes")
    run("ours.toml", 3)
    assert orbit.query(store, widths) == [(3,)]
