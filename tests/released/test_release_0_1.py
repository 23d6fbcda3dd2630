"""What release 0.1.0 offered, and what it stored, still works. These files are never rewritten.

Commit a8534ff wrote `store`, from synthetic pictures and an arc, and `flags.txt` lists its
commands' flags.
"""

import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
import timm
from safetensors.torch import save_file

from flows.cli import main
from flows.cli.arguments import build_parser
from orbitlib import OrbitManifold
from orbitlib.lyapunov.measure.method import Method
from orbitlib.lyapunov.models.preprocessing import Preprocessing
from orbitlib.store.layout import Store
from orbitlib.store.query import connect
from tasks.lyapunov.models import _fingerprints, open_models
from tasks.lyapunov.settings import LyapunovJob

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


def test_its_exponents_would_be_reused():
    run = Store.existing(STORE).find("images")
    settings = run.settings
    preprocessing = Preprocessing(settings["image_size"], settings["mean"], settings["std"])
    job = LyapunovJob(**{name: settings[name] for name in settings.keys() & LyapunovJob.effects()})
    method = Method(job.model, settings["weights_sha256"], preprocessing, job.depth, job.options)
    assert _fingerprints(job, method)[0] == run.fingerprint


@pytest.mark.parametrize(("model", "is_reused"), [("test_resnet", True), ("test_convnext", False)])
def test_its_rows_at_hidden_are_reused_only_for_a_resnet(model, is_reused, tmp_path):
    """For any other network, they were of the logits."""
    save_file(timm.create_model(model).state_dict(), file := tmp_path / "weights.safetensors")
    job = LyapunovJob(
        out="out", images="in", model=f"timm/{model}", weights=str(file), depth=9, resize="stretch"
    )
    (weights,) = open_models(job, None)
    released = _fingerprints(job, replace(weights.method, variant=None))[0]
    assert (released in weights.rows.fingerprints) == is_reused


def test_a_saved_manifold_gives_its_stored_numbers():
    (file,) = STORE.glob("models/arc/*/*.safetensors")
    orbit, points = OrbitManifold.load(file), pq.read_table(STORE / "points").to_pydict()
    np.testing.assert_allclose(orbit.transform(points["coordinates"]), points["times"], atol=1e-5)
    assert orbit.reconstruction_error(points["coordinates"]) == pytest.approx(
        points["error"], abs=1e-5
    )
