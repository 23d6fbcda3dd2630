"""Nights of a jobs file, each with one verdict wherever it is read."""

import html
import json
import os
import re
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from prefect.client.orchestration import get_client
from prefect.client.schemas.filters import FlowRunFilter
from safetensors.torch import save_file

from tests import servers
from tests.flows.conftest import Night, copy_of
from tests.servers import SECRET

NETWORK = """
from torch import nn

def build():
    layers = nn.Conv2d(3, 3, 1, bias=False), nn.Tanh(), nn.AdaptiveAvgPool2d(1), nn.Flatten()
    return nn.Sequential(*layers, nn.Linear(3, 3, bias=False))
"""
JOBS = """
out = "store"
report = "morning.html"
model = "net.py:build"
weights = "net.safetensors"
classes = "classes.txt"
images = "val"
image_size = 8
mean = 0
std = 1
boundary = true

[jobs.val]
kind = "lyapunov"
keep = 1
grace = 0
[jobs.val.checks]
accurate = "SELECT label, accuracy FROM lyapunov_classes WHERE accuracy < 0.8"
no_worse = '''
    FROM lyapunov_classes JOIN lyapunov_classes_previous p USING (label)
    WHERE lyapunov_classes.accuracy < p.accuracy - 0.2'''

[jobs.gate]
kind = "lyapunov"
top_k = 0

[jobs.ground]
kind = "fit"
clouds = "ground.npy"
charts = 2
checks.close = "FROM fits WHERE p95_error > 0.5"

[jobs.sweep]
kind = "ensemble"
widths = [3]
variances = [2.0]
depth = 20
"""
COLOURS = ["red", "green", "@blue"]


def paint(folder, numbers):
    """Noise, in which one channel is bright."""
    for number in numbers:
        pixels = np.random.default_rng(number).integers(0, 90, (8, 8, 3), dtype=np.uint8)
        pixels[..., number % 3] += 150
        (file := folder / f"val/{COLOURS[number % 3]}/{number}.png").parent.mkdir(0o777, True, True)
        Image.fromarray(pixels).save(file)


def weigh(folder, head):
    save_file(
        {"0.weight": torch.eye(3)[..., None, None], "4.weight": head}, folder / "net.safetensors"
    )


def survey(folder, count):
    x, y, noise = np.random.default_rng(count).uniform(0, 1, (3, count))
    np.save(folder / "ground.npy", np.column_stack([x, y, x * y + noise / 50]))


def write_project(folder):
    for name, text in {
        "net.py": NETWORK,
        "jobs.toml": JOBS,
        "classes.txt": "\n".join(COLOURS),
    }.items():
        (folder / name).write_text(text)
    paint(folder, range(45))
    weigh(folder, 8 * torch.eye(3))
    survey(folder, 600)
    return folder


@pytest.fixture
def project(tmp_path):
    return write_project(tmp_path)


STATUS_AND_LEVELS = {
    "first": (0, {"gate": "ok", "ground": "ok", "sweep": "ok", "val": "ok"}),
    "new inputs": (0, {"gate": "changed", "ground": "changed", "val": "changed", "sweep": "ok"}),
    "unchanged": (0, {"gate": "ok", "ground": "ok", "sweep": "ok", "val": "ok"}),
    "bad weights": (3, {"val": "check_failed", "gate": "regressed", "ground": "ok", "sweep": "ok"}),
    "no images": (1, {"gate": "failed", "val": "failed", "ground": "ok", "sweep": "ok"}),
}
each_night = pytest.mark.parametrize("name", STATUS_AND_LEVELS)


@pytest.fixture(scope="module")
def nights(cluster, tmp_path_factory):
    """Five nights of the installed command, each with the messages that it sent."""
    project, found = write_project(tmp_path_factory.mktemp("project")), {}
    with servers.inbox() as (url, messages):
        variables = os.environ | {"ORBIT_NOTIFY": url, "RAY_ADDRESS": cluster.address}

        def night(name):
            messages.clear()
            command = [Path(sys.executable).with_name("orbit"), "run", project / "jobs.toml"]
            end = subprocess.run(command, env=variables, capture_output=True, text=True)
            found[name] = Night(end.returncode, end.stdout, end.stderr, copy_of(project) / "store")
            found[name].messages, found[name].project = list(messages), project

        night("first")
        paint(project, range(45, 51))
        (project / "val/red/0.png").rename(project / "val/green/0.png")
        (project / "val/red/cut.png").write_bytes(b"no picture")
        survey(project, 700)
        night("new inputs")
        night("unchanged")
        weigh(project, torch.tensor([[8, 0, 8], [0, 8, 0], [6, 6, 0.0]]))
        night("bad weights")
        shutil.rmtree(project / "val")
        night("no images")
    return found


@pytest.fixture
def night(nights, name):
    return nights[name]


@pytest.fixture
def jobs(night, bare_orbit):
    """The night's stored verdicts by job, the worst first."""
    data = json.loads(bare_orbit("report", night.store, "--format", "json").out)
    assert data["level"] == data["jobs"][0]["level"]
    return {job["job"]: job for job in data["jobs"]}


@pytest.fixture
def found(jobs):
    """Each job's findings by topic."""
    return {name: {f["topic"]: f for f in job["findings"][::-1]} for name, job in jobs.items()}


def page_of(night):
    return (night.store.parent / "morning.html").read_text("utf-8")


def headlines(*jobs):
    return [finding["headline"] for job in jobs for finding in job["findings"]]


def title(job):
    return f"{job['job']}: {job['level'].replace('_', ' ')}"


def on_night(name):
    return pytest.mark.parametrize("name", [name])


@each_night
def test_the_status_and_the_stored_levels(name, night, jobs):
    status, levels = STATUS_AND_LEVELS[name]
    assert (night.status, "Traceback" in night.err) == (status, False), night.err
    assert [(each, job["level"]) for each, job in jobs.items()] == list(levels.items())


@each_night
def test_the_page_shows_the_stored_verdicts(night, jobs):
    page, levels = page_of(night), [(name, job["level"]) for name, job in jobs.items()]
    assert re.findall(r'data-job="(\w+)" data-level="(\w+)"', page) == levels
    shown = list(map(html.unescape, re.findall(r'"headline">(.*?)<', page)))
    assert shown == headlines(*jobs.values())


@each_night
def test_the_page_is_written_once_after_the_last_job(night):
    assert night.err.count("Report: ") == 1
    assert re.search(r"Report: .*\n(orbit: .*\n)?$", night.err)


@each_night
def test_markdown_shows_the_stored_verdicts(night, jobs, bare_orbit):
    markdown = bare_orbit("report", night.store, "--format", "markdown").out
    assert re.findall(r"^### (\w+):", markdown, re.MULTILINE) == list(jobs)
    assert markdown.count("\n- ") == len(headlines(*jobs.values()))
    assert "@blue" not in markdown


@each_night
def test_the_terminal_ends_with_each_jobs_worst_news(night, jobs):
    last = " ".join(night.out.rpartition("\n\n")[2].split())
    for job in jobs.values():
        assert f"{title(job)}. {headlines(job)[0]}".lower() in last.lower()


@each_night
def test_the_terminals_lines_are_short(night):
    lines = (line for line in night.out.splitlines() if str(night.project) not in line)
    assert max(map(len, lines)) <= 100


@each_night
def test_each_job_with_bad_news_sends_one_message(night, jobs):
    bad = [job for job in jobs.values() if job["level"] not in ("ok", "changed")]
    told = {message["title"].lower(): message["message"] for message in night.messages}
    assert (len(night.messages), set(told)) == (len(bad), set(map(title, bad)))
    for job in bad:
        lines = told[title(job)].replace("\u2060", "").splitlines()  # which breaks up mentions
        assert [line.split(". ")[0].rstrip(".") for line in lines[:-1]] == headlines(job)
        assert "@blue" not in told[title(job)]


@each_night
def test_the_address_for_messages_is_neither_shown_nor_stored(night):
    assert SECRET not in night.out + night.err + page_of(night)
    files = filter(Path.is_file, night.store.rglob("*"))
    assert not [file for file in files if SECRET.encode() in file.read_bytes()]


@on_night("first")
def test_accuracy_and_passed_checks_are_told(found):
    assert found["val"]["overall_accuracy"]["numbers"] == {"accuracy": 1, "images": 45}
    assert found["val"]["check"]["headline"] == "2 checks passed"


@on_night("new inputs")
def test_new_images_and_new_rejects_are_told(found):
    assert found["val"]["inputs"]["numbers"] == {"new": 6, "gone": 0, "settings": []}
    assert found["val"]["rejects"]["detail"].startswith("red/cut.png (")


@on_night("new inputs")
def test_only_new_images_are_computed(night):
    sql = "SELECT job, computed FROM runs WHERE kind = 'lyapunov' AND rows = 51 ORDER BY job"
    assert night.query(sql) == [("gate", 6), ("val", 6)]


@on_night("new inputs")
def test_probabilities_are_the_networks_own(night):
    sql = "SELECT path, label, confidence, label_probability, exponent FROM lyapunov"
    rows = night.query(f"{sql} WHERE job = 'gate'")
    assert len(rows) == 51
    for path, label, *numbers, exponent in rows:
        pixels = np.asarray(Image.open(night.store.parent / "val" / path))
        logits = 8 * np.tanh(pixels / 255).mean((0, 1))
        truth = np.exp(logits) / np.exp(logits).sum()
        assert numbers == pytest.approx([truth.max(), truth[COLOURS.index(label)]], rel=1e-4)
        assert exponent is None


@on_night("new inputs")
def test_the_page_names_a_wrong_label(night):
    assert page_of(night).count("most likely to be wrong is that of green/0.png<") == 2


@on_night("unchanged")
def test_an_unchanged_night_publishes_nothing_and_recalls_the_last_change(night, found):
    for job in found.values():
        assert job["inputs"]["headline"].startswith("Nothing has changed since 20")
    assert "6 images new" in found["val"]["inputs"]["detail"]
    assert night.query("SELECT count(*) FROM runs WHERE job = 'gate'") == [(2,)]
    assert "Files that changed" in page_of(night)
    assert found["ground"]["check"]["headline"] == "1 check passed"


@on_night("bad weights")
@pytest.mark.parametrize("job", ["val", "gate"])
def test_worse_weights_are_a_regression(found, job):
    assert found[job]["accuracy"]["headline"] == "Accuracy fell by 33.3 points, from 98.0%"
    assert found[job]["class_accuracy"]["numbers"] == {"labels": ["@blue"]}
    assert found[job]["boundary_distance"]["level"] == "regressed"


@on_night("bad weights")
def test_failed_checks_are_stored_with_an_example(night, found, bare_orbit):
    assert bare_orbit.query(night.store, "SELECT name, passed, rows FROM checks ORDER BY ALL") == [
        ("accurate", False, 1),
        ("close", True, 0),
        ("no_worse", False, 1),
    ]
    assert found["val"]["check"]["detail"].endswith("label = @blue, accuracy = 0")


@on_night("bad weights")
def test_a_comparison_finds_what_the_night_did(night, found, bare_orbit):
    command = ["compare", night.store, "gate@previous", "gate", "--check", "--format", "json"]
    said = bare_orbit(*command, status=3).out
    # Sums differ in their last digits with the order of the rows.
    compared = json.loads(said, parse_float=lambda t: pytest.approx(float(t), rel=1e-9))["findings"]
    assert compared == [found["gate"][finding["topic"]] for finding in compared] != []


@on_night("no images")
def test_a_failure_gives_its_cause(found):
    assert "no such file or folder" in found["val"]["failure"]["detail"]


def test_columns_follow_the_classes_and_exponents_come_later(orbit, project, monkeypatch):
    monkeypatch.chdir(project)
    command = ["lyapunov", "val", "--model", "net.py:build", "--weights", "net.safetensors"]
    command += ["--image-size", 8, "--limit", 6, "--out", "store"]
    sql = "SELECT count(exponent), count(confidence), count(label_probability) FROM lyapunov"
    orbit(*command, "--top-k", 0)
    assert orbit.query("store", sql) == [(0, 6, 0)]
    orbit(*command)
    assert orbit.query("store", sql) == [(6, 6, 0)]
    sql = "SELECT label, label_probability > 0.5 FROM lyapunov GROUP BY ALL ORDER BY ALL"
    for classes, expected in (
        ("red green @blue", [True] * 3),
        ("green red x", [None, False, False]),
    ):
        Path("classes.txt").write_text(classes.replace(" ", "\n"))
        orbit(*command, "--classes", "classes.txt")
        assert [is_likely for _, is_likely in orbit.query("store", sql)] == expected
        assert orbit.last_run("store") == (6, 0, 6, 0)


def test_a_failed_check_fails_its_flow_runs_and_survives_a_dead_endpoint(
    orbit, tmp_path, monkeypatch
):
    (file := tmp_path / "jobs.toml").write_text(
        'out = "store"\n[jobs.doubted]\nkind = "ensemble"\nwidths = 3\nvariances = 2\ndepth = 9\n'
        "checks.wide = 'FROM ensemble WHERE width < 4'\n"
        "checks.broken = 'FROM ensemble WHERE activation::INT > 0'"
    )
    monkeypatch.setenv("ORBIT_NOTIFY", f"nonsense://{SECRET}")
    assert SECRET not in orbit.refuses("run", file)
    assert not (tmp_path / "store").exists()
    with socket.create_server(("127.0.0.1", 0)) as silent:
        port = silent.getsockname()[1]
        monkeypatch.setenv("ORBIT_NOTIFY", f"json://127.0.0.1:{port}/{SECRET}?rto=0.2")
        ending = orbit("run", file, status=3)
    assert "did not reach" in ending.err
    assert SECRET not in ending.err
    assert 'Check "broken" could not run. Conversion Error' in ending.out
    with get_client(sync_client=True) as client:
        own = FlowRunFilter(state={"name": {"any_": ["Failed"]}})
        runs = client.read_flow_runs(flow_run_filter=own)
    assert sum('doubted: Check "wide" failed' in run.state.message for run in runs) == 2

    monkeypatch.delenv("ORBIT_NOTIFY")
    same = ["ensemble", "--widths", 3, "--variances", 2, "--depth", 9, "--job", "doubted"]
    same += ["--out", tmp_path / "store"]
    orbit(*same, "--checks", "deep=FROM ensemble WHERE width = 3", status=3)
    orbit(*same)
    sql = "SELECT (SELECT count(*) FROM runs), count(*) FROM checks"
    assert orbit.query(tmp_path / "store", sql) == [(1, 0)]
