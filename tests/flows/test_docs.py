"""The examples in the README and in docs/ run, and their links lead somewhere."""

import json
import re
import shlex
import shutil
import tomllib
from importlib.resources import files
from pathlib import Path

import laspy
import numpy as np
import pyarrow as pa
import pytest
from PIL import Image
from safetensors.torch import load_file, save_file

from flows.cli.arguments import build_parser
from flows.jobs_file import read_jobs
from orbitlib.files.locations import Location
from orbitlib.store.layout import Store
from orbitlib.store.publishing import open_run
from orbitlib.store.schemas import COLUMNS
from tasks.kinds import KINDS
from tests.pictures import samples, write_folders
from tests.servers import ROOT

PAGES = {page.name: page for page in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])}


def text(name):
    return PAGES[name].read_text("utf-8")


def blocks(name, language):
    return re.findall(rf"^```{language}\n(.*?)^```", text(name), re.DOTALL | re.MULTILINE)


def run_python(name):
    scope = {}
    for block in blocks(name, "python"):
        exec(compile(block, name, "exec"), scope)
    return scope


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture
def scan(folder):
    (folder / "tiles").mkdir()
    angle, tile = np.random.default_rng(0).uniform(0, 3, 600), laspy.create()
    tile.x, tile.y, tile.z = 30 * np.cos(angle), 30 * np.sin(angle), angle
    tile.classification = np.arange(600) % 2
    tile.write(folder / "tiles/a.laz")


@pytest.mark.parametrize("name", [n for n in PAGES if blocks(n, "python") and n != "recipes.md"])
def test_python_examples(name, scan):
    shutil.copy(files("sklearn") / "datasets/images/flower.jpg", "photo.jpg")
    run_python(name)


def test_recipes(orbit, small, weights, scan, folder):
    (write_folders(folder / "photos", samples(6)) / "notes.txt").write_text("no image")
    with Image.open("photos/ant/000.png") as original:
        original.save("photos/ant/copy.jpg", quality=98, subsampling=0)
    Image.new("RGB", (16, 12), "white").save("photos/bee/blank.png")
    Path("classes.txt").write_text("ant\nbee\nc\nd\ne")
    command = ["lyapunov", "photos", *small, "--features", "--classes", "classes.txt"]
    command += ["--out", "store", "--job", "photos"]
    for _ in range(2):
        orbit(*command, "--recompute")
    flags = ["--dim", 1, "--max-steps", 40, "--label", "classification"]
    orbit("fit", "tiles", *flags, "--out", "store", "--job", "scan")
    counts = [len(orbit.query("store", sql)) for sql in blocks("recipes.md", "sql")]
    assert counts == [2, 6, 4, 8, 5, 1, 20]
    single = run_python("recipes.md")

    tensors = load_file(weights)
    for step in (1, 2):
        save_file(tensors | {"conv1.weight": step * tensors["conv1.weight"]}, f"{step}.safetensors")
    shutil.copytree(ROOT / "tests/released/store", "store", dirs_exist_ok=True)
    orbit(*command, "--weights", "*.safetensors")
    of_series = [orbit.query("store", sql) for sql in blocks("recipes.md", "sql")]
    orbit(*command, "--weights", "2.safetensors")
    of_last = [orbit.query("store", sql) for sql in blocks("recipes.md", "sql")]
    assert (len(of_series.pop(2)), len(of_last.pop(2))) == (6, 8)  # two classes of each run
    for rows, wanted in zip(of_series, of_last, strict=True):
        assert sorted(rows) == [pytest.approx(row) for row in sorted(wanted)]
    orbit(*command, "--weights", "*.safetensors")
    series = run_python("recipes.md")
    assert (len(single["both"]), len(series["both"])) == (2, 4)
    for found in (single, series):
        assert list(found["duplicates"].iloc[0])[:2] == ["ant/000.png", "ant/copy.jpg"]
        assert found["outliers"].path.iloc[0] == "bee/blank.png"


def test_the_checks_take_a_series_by_its_last_checkpoint(bare_orbit):
    def failing(*accuracies):
        names = [f"{step}.pt" for step in range(len(accuracies))]
        rows = {"label": ["ant"] * len(names), "checkpoint": names, "accuracy": accuracies}
        with open_run(Store(Location.of("store")), "val", "lyapunov") as draft:
            draft.write("lyapunov_classes", pa.table(rows))
            draft.publish(settings=json.dumps({"checkpoints": [{"name": name} for name in names]}))
        return [name for name, sql in checks.items() if bare_orbit.query("store", sql)]

    checks = tomllib.loads(*blocks("verdict.md", "toml"))["jobs"]["val"]["checks"]
    assert [failing(0.2, 0.9), failing(0.2, 0.9), failing(0.2, 0.9, 1.0)] == [[], [], []]
    assert failing(0.2, 0.9, 1.0, 0.85) == ["no_worse"]
    assert failing(0.2, 0.9, 1.0, 0.85, 0.7) == ["accurate", "no_worse"]


def test_the_jobs_file_and_every_command_parse(folder):
    (folder / "jobs.toml").write_text(*blocks("jobs.md", "toml"))
    assert [job.kind for job in read_jobs("jobs.toml").jobs] == ["lyapunov", "fit"]
    (folder / "jobs.toml").write_text(*blocks("verdict.md", "toml"))
    assert len(read_jobs("jobs.toml").jobs[0].checks) == 3
    scripts = [block for name in PAGES for block in blocks(name, "sh")]
    flags = (("".join(re.findall(r'^flags="(.*)"', script)), script) for script in scripts)
    lines = [line for own, script in flags for line in script.replace("$flags", own).splitlines()]
    commands = [line.partition(" > ")[0] for line in lines if line.startswith("orbit ")]
    assert len(commands) > 10
    for command in commands:
        build_parser().parse_args(shlex.split(command, comments=True)[1:])


@pytest.mark.parametrize("table", COLUMNS)
def test_a_tables_columns_are_described_as_they_are_declared(table):
    section = text("store.md").partition(f"### `{table}`\n")[2].partition("\n#")[0]
    assert re.findall(r"^\| `(\w+)` \| (\w+) \| (.*) \|$", section, re.MULTILINE) == [
        (column.name, re.match(r"\w+", str(column.type))[0], column.meaning)
        for column in COLUMNS[table]
    ]


def test_the_architecture_names_files_that_exist():
    paths = re.findall(r"`((?:orbitlib|tasks|flows|tests)/[\w/.]*)`", text("architecture.md"))
    assert len(paths) > 20
    assert [path for path in paths if not (ROOT / path).exists()] == []


def test_every_setting_is_described():
    manual = "".join(map(text, PAGES)).replace("-", "_")
    settings = {key for model in KINDS.values() for key in model.model_fields}
    assert [key for key in settings if not re.search(rf"(`|__|\n){key}\b", manual)] == []


@pytest.mark.parametrize("name", PAGES)
def test_links(name):
    for path, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", text(name)):
        target = PAGES[name].parent / path if path else PAGES[name]
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", text(target.name), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
