"""What release 0.2.0 documented and stored still works, and its next night reuses it.

`0.2/night.tar.xz` holds synthetic inputs, and the store that the release's own command wrote from
`0.2/jobs.toml`. `0.2/recorded.json` holds its fingerprints, default job names, flags and
signatures. Neither is ever rewritten. The tests use only the command and the documented names.
"""

import contextlib
import fcntl
import inspect
import json
import os
import re
import shutil
import tarfile
from pathlib import Path
from pkgutil import resolve_name

import laspy
import numpy as np
import pyarrow.parquet as pq
import pytest

import orbitlib
from orbitlib.manifold import load_manifold
from orbitlib.store.query import connect
from tests.pictures import picture

HERE = Path(__file__).parent / "0.2"
RECORDED = json.loads((HERE / "recorded.json").read_text())
EXAMPLES = dict(
    page.split("\n", 1) for page in (HERE / "examples.md").read_text("utf-8").split("\n## ")[1:]
)
WRITTEN_IN = Path("/tmp/orbitlib-release-0.2")


def unpack(folder):
    with tarfile.open(HERE / "night.tar.xz") as archive:
        archive.extractall(folder, filter="data")


@pytest.fixture
def store(tmp_path, monkeypatch):
    unpack(tmp_path)
    monkeypatch.chdir(tmp_path)
    return tmp_path / "store"


@pytest.fixture
def in_place():
    """The inputs and the store, in the folder where the release had them.

    Stamps, fingerprints and default names depend on absolute paths and modification times, so no
    other folder will do. A lock makes test runs on one machine take turns.
    """
    lock = Path(f"{WRITTEN_IN}.lock")
    with contextlib.suppress(FileExistsError):
        lock.touch(exist_ok=False)
    with lock.open() as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        shutil.rmtree(WRITTEN_IN, ignore_errors=True)
        WRITTEN_IN.mkdir(mode=0o700)
        try:
            unpack(WRITTEN_IN)
            # The upgrade step, without which the jobs would take their models' own recipes.
            jobs = WRITTEN_IN / "jobs.toml"
            jobs.write_text(f'resize = "stretch"\n{jobs.read_text()}')
            with contextlib.chdir(WRITTEN_IN):
                yield
        finally:
            shutil.rmtree(WRITTEN_IN)


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", EXAMPLES[page], re.DOTALL | re.MULTILINE)


def test_every_stored_value_is_read(store):
    folders = sorted(store.glob("*/job=*/run_id=*"))
    assert len({folder.parent.name for folder in folders}) == len(RECORDED["fingerprints"]) == 17
    with connect(store) as views:
        for folder in folders:
            table, job = folder.parts[-3], folder.parts[-2].removeprefix("job=")
            read = views.sql(f"FROM {table} WHERE job = '{job}'").to_arrow_table()
            parts = [pq.ParquetFile(file).read() for file in folder.iterdir()]
            assert len(read) == sum(map(len, parts))
            for part in parts:
                rows = set(map(repr, read.select(part.column_names).to_pylist()))
                assert set(map(repr, part.to_pylist())) <= rows, folder


def test_the_store_is_verified_compared_and_reported_on(bare_orbit, store):
    bare_orbit("verify", store)
    bare_orbit("compare", store, "photos", "tuned")
    bare_orbit("compare", store, "series@1", "series@2")
    bare_orbit("report", store)
    page = (store / "report.html").read_text()
    assert page.count('<section id="job-') == len(RECORDED["fingerprints"])


@pytest.mark.parametrize(("job", "kind"), [("scan", "OrbitManifold"), ("atlas", "OrbitAtlas")])
def test_a_saved_fit_gives_its_stored_numbers(store, job, kind):
    (file,) = store.glob(f"models/{job}/*/*.safetensors")
    stored = pq.read_table(store / f"points/job={job}").to_pydict()
    fit, points = load_manifold(file), np.array(stored["coordinates"])
    assert type(fit) is type(getattr(orbitlib, kind).load(file))
    np.testing.assert_allclose(fit.transform(points), stored["times"], atol=1e-4)
    np.testing.assert_allclose(fit.reconstruction_error(points), stored["error"], atol=1e-4)
    attributes = "crs_ radius_ train_error_ validation_error_ test_error_ pca_error_ "
    if job == "atlas":
        assert fit.predict(points).tolist() == stored["chart"]
        np.testing.assert_allclose(fit.signed_error(points), stored["signed_error"], atol=1e-4)
        attributes += "n_charts_ p95_error_ p99_error_"
    else:
        attributes += "status_ flow_error_ dim_ dim_errors_ origin_ time_range_ history_"
    assert [name for name in attributes.split() if not hasattr(fit, name)] == []


def test_the_next_night_computes_nothing_but_its_surfaces(orbit, in_place):
    sql = "SELECT run_id, job, kind, rows, computed, fingerprint FROM runs ORDER BY finished"
    before = orbit.query("store", sql)
    assert {run[1]: run[-1] for run in before} == RECORDED["fingerprints"]
    orbit("run", "jobs.toml")
    compared = orbit("compare", "store", before[0][0], before[0][1], "--format", "json").out
    assert not json.loads(compared)["settings"]
    published = [run[1:] for run in orbit.query("store", sql) if run not in before]
    assert sorted(run for run in published if run[1] == "lyapunov") == sorted(
        (job, kind, rows, 0, fingerprint)
        for _, job, kind, rows, _, fingerprint in before
        if kind == "lyapunov"
    )
    surfaces = ["applied", "atlas", "atlas-errors", "atlas-none", "auto-orbit"]
    assert sorted(run[0] for run in published if run[1] != "lyapunov") == surfaces
    jobs = json.loads(orbit("report", "store", "--format", "json").out)["jobs"]
    assert {job["job"]: job["level"] for job in jobs if job["level"] not in ("ok", "changed")} == {}


def test_its_rows_are_reused_when_only_modification_times_change(orbit, in_place):
    for file in Path("photos").rglob("*.png"):
        os.utime(file)
    orbit("run", "jobs.toml", "--job", "tuned")
    sql = "SELECT rows, computed FROM runs WHERE job = 'tuned' ORDER BY finished"
    assert orbit.query("store", sql) == [(16, 16), (16, 0)]


def test_the_default_recipe_reuses_nothing_and_is_a_change_of_method(orbit, in_place):
    shutil.copy(HERE / "jobs.toml", "jobs.toml")
    ((before,),) = orbit.query("store", "SELECT run_id FROM runs WHERE job = 'resnet'")
    assert "Input: timm's recipe" in orbit("run", "jobs.toml", "--job", "resnet").err
    assert orbit.last_run("store", "reused") == (0,)
    compared = json.loads(orbit("compare", "store", before, "resnet", "--format", "json").out)
    assert list(compared["settings"]) == ["resize"]


def test_default_job_names(bare_orbit, in_place):
    for command, name in RECORDED["default_names"].items():
        size = ["--image-size", 8] if ":build" in command else []  # a factory must state one
        said = bare_orbit(*command.split(), *size, "--out", "store", "--dry-run").out
        assert name in said.split(), command


@pytest.mark.parametrize("command", RECORDED["flags"])
def test_every_flag_is_taken(command, bare_orbit, capsys):
    try:
        usage = bare_orbit(command, "--help").out
    except SystemExit:
        usage = capsys.readouterr().out
    options = " ".join(re.findall(r"^  (-\S+(?: \S+)*)", usage, re.MULTILINE))
    assert set(RECORDED["flags"][command].split()) <= set(re.findall(r"-[\w-]+", options))


def test_documented_functions_take_their_arguments():
    for name, recorded in RECORDED["signatures"].items():
        positional, keywords = (names.split() for names in recorded.split("*"))
        signature = inspect.signature(resolve_name(name))
        assert list(signature.parameters)[: len(positional)] == positional, name
        signature.bind(*positional, **dict.fromkeys(keywords))


def test_other_documented_names():
    assert issubclass(orbitlib.InputError, Exception)
    assert issubclass(orbitlib.manifold.ToleranceWarning, Warning)
    assert issubclass(orbitlib.manifold.PcaFallbackWarning, Warning)
    assert inspect.isclass(orbitlib.manifold.PointStream)


@pytest.mark.parametrize("page", EXAMPLES)
def test_python_examples(page, store, weights):
    Path("photo.jpg").write_bytes(picture(0))
    Path("weights.safetensors").symlink_to(weights)
    Path("tiles").mkdir()
    tile = laspy.create()
    tile.x, tile.y, tile.z = np.load("arc.npy").T
    tile.write("tiles/a.laz")
    scope = {}
    for block in blocks(page, "python"):
        exec(compile(block, page, "exec"), scope)
    if page == "lyapunov":
        columns = "log_growth relative_log_growth layer_growth predicted margin residual iterations"
        assert [name for name in columns.split() if not hasattr(scope["result"], name)] == []


def test_sql_examples(bare_orbit, store):
    assert all(bare_orbit.query(store, sql) for sql in blocks("recipes", "sql"))


def test_a_text_cloud_is_fitted_again_only_if_its_rows_now_differ(bare_orbit, in_place):
    """The stamp is of size and time, so a row that turns into a comment passes for one misread."""
    command = ["run", "jobs.toml", "--job", "scan", "--dry-run"]
    assert "would do nothing" in bare_orbit(*command).out
    file = Path("arc.csv")
    before, (*rows, last) = file.stat(), file.read_bytes().splitlines(keepends=True)
    file.write_bytes(b"".join([*rows, b"#", last[1:]]))
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert "would fit" in bare_orbit(*command).out
