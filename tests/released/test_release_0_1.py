"""What release 0.1.0 offered, and what it stored, still works. These files are never rewritten.

Commit a8534ff wrote `store`, from synthetic pictures and an arc, and `flags.txt` lists its
commands' flags.
"""

import shutil
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest

from flows.cli import main
from flows.cli.arguments import build_parser
from orbitlib import OrbitManifold
from orbitlib.store.query import connect
from tests.pictures import samples, write_folders

HERE = Path(__file__).parent
STORE = HERE / "store"


def listed(name):
    return {first: rest for first, *rest in map(str.split, (HERE / name).read_text().splitlines())}


def test_every_command_takes_its_flags():
    commands = build_parser()._subparsers._group_actions[0].choices
    for command, flags in listed("flags.txt").items():
        assert set(flags) <= commands[command]._option_string_actions.keys()


def test_every_stored_value_is_read():
    files = sorted(STORE.glob("*/job=*/*/*.parquet"))
    assert len(files) == 15
    with connect(STORE) as store:
        for file in files:
            table, job = file.parts[-4], file.parts[-3].removeprefix("job=")
            written = pq.ParquetFile(file).read()
            read = store.sql(f"FROM {table} WHERE job = '{job}'").to_arrow_table()
            assert read.select(written.column_names).to_pylist() == written.to_pylist()


def test_the_store_is_reported_on(tmp_path):
    shutil.copytree(STORE, tmp_path / "store")
    assert main(["report", str(tmp_path / "store")]) == 0
    assert (tmp_path / "store/report.html").read_text().count('<section id="job-') == 4


def test_the_store_takes_a_next_night(orbit, small, tmp_path):
    """Its inputs were not kept, so the job gets other images."""
    store = shutil.copytree(STORE, tmp_path / "store")
    images = write_folders(tmp_path / "in", samples(4))
    orbit("lyapunov", images, *small, "--out", store, "--job", "images", "--accept-loss")
    assert orbit.last_run(store, "job, rows, computed") == ("images", 4, 4)
    assert "All 5 runs" in orbit("verify", store).out


def test_a_saved_manifold_gives_its_stored_numbers():
    (file,) = STORE.glob("models/arc/*/*.safetensors")
    orbit, points = OrbitManifold.load(file), pq.read_table(STORE / "points").to_pydict()
    np.testing.assert_allclose(orbit.transform(points["coordinates"]), points["times"], atol=1e-5)
    assert orbit.reconstruction_error(points["coordinates"]) == pytest.approx(
        points["error"], abs=1e-5
    )
