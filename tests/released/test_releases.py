"""What each release since 0.2 documented and stored still works, and takes a next night.

A release's `night.tar.xz` holds synthetic inputs, and the store that its own command wrote from its
`jobs.toml`. `recorded.json` holds its jobs, default job names, flags and signatures. Neither is
ever rewritten. The tests use only the command and the documented names.
"""

import contextlib
import fcntl
import inspect
import json
import re
import shutil
import tarfile
from pathlib import Path
from pkgutil import resolve_name

import laspy
import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest

import orbitlib
from orbitlib.manifold import load_manifold
from orbitlib.store.layout import Store
from orbitlib.store.publishing import open_run
from orbitlib.store.query import connect
from orbitlib.store.schemas import SCHEMAS
from tests.pictures import picture
from tests.store.readers import READERS, read_latest

HERE = Path(__file__).parent
UPGRADE_STEPS = {"0.2": 'resize = "stretch"\n', "0.3": ""}
"""By release, what the changelog says to put at the top of its jobs file."""
RECORDED = {name: json.loads((HERE / name / "recorded.json").read_text()) for name in UPGRADE_STEPS}
EXAMPLES = {
    (name, page.partition("\n")[0]): page
    for name in UPGRADE_STEPS
    for page in (HERE / name / "examples.md").read_text("utf-8").split("\n## ")[1:]
}
each_release = pytest.mark.parametrize("release", UPGRADE_STEPS)


def unpack(release, folder):
    with tarfile.open(HERE / release / "night.tar.xz") as archive:
        archive.extractall(folder, filter="data")


@pytest.fixture
def store(release, tmp_path, monkeypatch):
    unpack(release, tmp_path)
    monkeypatch.chdir(tmp_path)
    return tmp_path / "store"


@pytest.fixture
def in_place(release):
    """The inputs and the store, in the folder where the release had them.

    Stamps and default names depend on absolute paths and modification times, so no other folder
    will do. A lock makes test runs on one machine take turns.
    """
    folder = Path(f"/tmp/orbitlib-release-{release}")
    with contextlib.suppress(FileExistsError):
        (lock := Path(f"{folder}.lock")).touch(exist_ok=False)
    with lock.open() as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(mode=0o700)
        try:
            unpack(release, folder)
            jobs = folder / "jobs.toml"
            jobs.write_text(UPGRADE_STEPS[release] + jobs.read_text())
            with contextlib.chdir(folder):
                yield
        finally:
            shutil.rmtree(folder)


def blocks(release, page, language):
    text = EXAMPLES[release, page]
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.DOTALL | re.MULTILINE)


@each_release
def test_every_stored_value_is_read(release, store):
    folders = sorted(store.glob("*/job=*/run_id=*"))
    jobs = {folder.parent.name.removeprefix("job=") for folder in folders}
    assert jobs == RECORDED[release]["fingerprints"].keys()
    with connect(store) as views:
        for folder in folders:
            table, run_id = folder.parts[-3], folder.name.removeprefix("run_id=")
            read = views.sql(f"FROM {table}_history WHERE run_id = '{run_id}'").to_arrow_table()
            parts = [pq.ParquetFile(file).read() for file in folder.iterdir()]
            assert len(read) == sum(map(len, parts))
            for part in parts:
                rows = set(map(repr, read.select(part.column_names).to_pylist()))
                assert set(map(repr, part.to_pylist())) <= rows, folder


def assert_latest_is_shown(store):
    """By each table's newest plain column, which an earlier release may lack."""
    for table in ("lyapunov", "lyapunov_classes", "fits", "points", "ensemble"):
        with connect(store, sql=table) as views:
            last = [f.name for f in SCHEMAS[table] if f.type in ("double", "string")][-1]
            wanted = views.sql(f"SELECT job, run_id, {last} FROM {table}").fetchall()
        for reader in READERS:
            shown = read_latest(reader, store, table, "job", "run_id", last)
            assert shown == sorted(wanted, key=repr) != [], (table, reader)


@each_release
def test_a_night_of_any_job_shows_all_the_old_ones_in_latest(store):
    with open_run(Store.existing(store), "another", "lyapunov"):
        assert_latest_is_shown(store)


@each_release
def test_the_store_is_verified_compared_and_reported_on(release, bare_orbit, store):
    bare_orbit("verify", store)
    bare_orbit("compare", store, "photos", "tuned")
    bare_orbit("compare", store, "series@1", "series@2")
    bare_orbit("report", store)
    page = (store / "report.html").read_text()
    assert page.count('<section id="job-') == len(RECORDED[release]["fingerprints"])


@pytest.mark.parametrize("release", ["0.3"])
def test_stored_volumes_are_measured_again_from_the_saved_surfaces(bare_orbit, store):
    ((fill, regions),) = bare_orbit.query(store, "SELECT fill, regions FROM volumes")
    said = json.loads(
        bare_orbit("compare", store, "atlas@previous", "atlas", "--format", "json").out
    )
    assert (said["fill"], len(said["regions"])) == (pytest.approx(fill, rel=0.02), regions)


@pytest.mark.parametrize("release", ["0.3"])
def test_a_run_is_still_kept_for_the_inputs_that_have_gone_since(bare_orbit, store):
    sql = "SELECT rows, keep FROM runs WHERE job = 'dwindling' ORDER BY finished"
    assert bare_orbit.query(store, sql) == [(4, 1), (3, 1)]


@pytest.mark.parametrize(("release", "job"), [("0.2", "atlas-errors"), ("0.3", "curve")])
def test_errors_are_exported_beside_the_input(job, bare_orbit, in_place):
    bare_orbit("export", "store", "--job", job, "--output", "points.csv")
    stored = bare_orbit.query("store", f"SELECT error FROM points WHERE job = '{job}' ORDER BY row")
    assert pd.read_csv("points.csv").error.tolist() == pytest.approx(np.ravel(stored))


@each_release
@pytest.mark.parametrize(("job", "kind"), [("scan", "OrbitManifold"), ("atlas", "OrbitAtlas")])
def test_a_saved_fit_gives_its_stored_numbers(store, job, kind):
    file = max(store.glob(f"models/{job}/*/*.safetensors"))
    stored = pq.read_table(store / f"points/job={job}/run_id={file.parent.name}").to_pydict()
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


@each_release
def test_the_next_night_computes_everything_once_and_tells_of_no_false_change(orbit, in_place):
    sql = "SELECT job, arg_max(rows, finished), arg_max(computed, finished) FROM runs GROUP BY job"
    before = orbit.query("store", sql)
    orbit("run", "jobs.toml")
    assert sorted(orbit.query("store", sql)) == sorted((job, n, n) for job, n, _ in before)
    assert orbit.query("store", "FROM volumes") == []
    assert_latest_is_shown("store")
    news = {
        (job["job"], finding["topic"]): finding
        for job in json.loads(orbit("report", "store", "--format", "json").out)["jobs"]
        for finding in job["findings"]
        if finding["level"] != "ok"
    }
    news.pop(("dwindling", "loss"), None)  # which is true, and stands for a week after the release
    news.pop(("of-features", "inputs"), None)  # its input is a run of images, and so is new
    if poor := news.pop(("tuned-orbit", "status"), None):  # it was as poor, but 0.2 did not say so
        assert poor["level"] == "changed"
    for job, kind in orbit.query("store", "SELECT DISTINCT job, kind FROM runs"):
        if kind == "lyapunov":
            numbers = news.pop((job, "inputs"))["numbers"]
            assert numbers == {"new": 0, "gone": 0, "settings": ["method_version"]}
    assert {key: finding["headline"] for key, finding in news.items()} == {}
    again = orbit("run", "jobs.toml", "--job", "scan", "--job", "sweep")
    assert again.err.count("Nothing has changed") == 2


@each_release
def test_default_job_names(release, bare_orbit, in_place):
    for command, name in RECORDED[release]["default_names"].items():
        size = ["--image-size", 8] if ":build" in command else []  # a factory must state one
        said = bare_orbit(*command.split(), *size, "--out", "store", "--dry-run").out
        assert name in said.split(), command


@each_release
def test_every_flag_is_taken(release, bare_orbit, capsys):
    for command, flags in RECORDED[release]["flags"].items():
        with pytest.raises(SystemExit):
            bare_orbit(command, "--help")
        options = " ".join(re.findall(r"^  (-\S+(?: \S+)*)", capsys.readouterr().out, re.MULTILINE))
        assert set(flags.split()) <= set(re.findall(r"-[\w-]+", options)), command


@each_release
def test_documented_functions_take_their_arguments(release):
    for name, recorded in RECORDED[release]["signatures"].items():
        positional, keywords = (names.split() for names in recorded.split("*"))
        signature = inspect.signature(resolve_name(name))
        assert list(signature.parameters)[: len(positional)] == positional, name
        signature.bind(*positional, **dict.fromkeys(keywords))


def test_other_documented_names():
    assert issubclass(orbitlib.InputError, Exception)
    assert issubclass(orbitlib.manifold.ToleranceWarning, Warning)
    assert issubclass(orbitlib.manifold.PcaFallbackWarning, Warning)
    assert inspect.isclass(orbitlib.manifold.PointStream)


@pytest.mark.parametrize(("release", "page"), EXAMPLES)
def test_python_examples(release, page, store, weights):
    Path("photo.jpg").write_bytes(picture(0))
    Path("weights.safetensors").symlink_to(weights)
    Path("tiles").mkdir()
    tile = laspy.create()
    tile.x, tile.y, tile.z = np.load("arc.npy").T
    tile.write("tiles/a.laz")
    scope = {}
    for block in blocks(release, page, "python"):
        exec(compile(block, page, "exec"), scope)
    if page == "lyapunov":
        columns = "log_growth relative_log_growth layer_growth predicted margin residual iterations"
        assert [name for name in columns.split() if not hasattr(scope["result"], name)] == []


@each_release
def test_sql_examples(release, bare_orbit, store):
    assert all(bare_orbit.query(store, sql) for sql in blocks(release, "recipes", "sql"))
