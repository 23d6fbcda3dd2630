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


@pytest.fixture
def project(tmp_path):
    for name, text in {
        "net.py": NETWORK,
        "jobs.toml": JOBS,
        "classes.txt": "\n".join(COLOURS),
    }.items():
        (tmp_path / name).write_text(text)
    paint(tmp_path, range(45))
    weigh(tmp_path, 8 * torch.eye(3))
    survey(tmp_path, 600)
    return tmp_path


def test_five_nights(bare_orbit, cluster, project, inbox):
    store, (url, messages) = project / "store", inbox
    variables = os.environ | {"ORBIT_NOTIFY": url, "RAY_ADDRESS": cluster.address}

    def night(status, **levels):
        """Each job's findings by topic, once all that tell of the night have agreed."""
        messages.clear()
        command = [Path(sys.executable).with_name("orbit"), "run", project / "jobs.toml"]
        ending = subprocess.run(command, env=variables, capture_output=True, text=True)
        assert ending.returncode == status, ending.stderr
        assert "Traceback" not in ending.stderr
        data = json.loads(bare_orbit("report", store, "--format", "json").out)
        jobs = {job["job"]: job for job in data["jobs"]}
        assert [(name, job["level"]) for name, job in jobs.items()] == list(levels.items())
        assert data["level"] == next(iter(levels.values()))

        page = (project / "morning.html").read_text("utf-8")
        assert re.findall(r'data-job="(\w+)" data-level="(\w+)"', page) == list(levels.items())
        headlines = [finding["headline"] for job in jobs.values() for finding in job["findings"]]
        assert list(map(html.unescape, re.findall(r'"headline">(.*?)<', page))) == headlines
        markdown = bare_orbit("report", store, "--format", "markdown").out
        assert re.findall(r"^### (\w+):", markdown, re.MULTILINE) == list(levels)
        assert markdown.count("\n- ") == len(headlines)

        last = " ".join(ending.stdout.rpartition("\n\n")[2].split())
        titles = {name: f"{name}: {level.replace('_', ' ')}" for name, level in levels.items()}
        for name, job in jobs.items():
            assert f"{titles[name]}. {job['findings'][0]['headline']}".lower() in last.lower()
        assert (
            max(len(line) for line in ending.stdout.splitlines() if str(project) not in line) <= 100
        )
        bad = [name for name, level in levels.items() if level not in ("ok", "changed")]
        told = {message["title"].lower(): message["message"] for message in messages}
        assert (len(messages), set(told)) == (len(bad), {titles[name] for name in bad})
        for name in bad:
            first_sentences = [
                line.split(". ")[0].rstrip(".") for line in told[titles[name]].splitlines()
            ]
            assert first_sentences[:-1] == [f["headline"] for f in jobs[name]["findings"]]
            assert "@blue" not in told[titles[name]] + markdown
        assert SECRET not in ending.stdout + ending.stderr + page
        return {name: {f["topic"]: f for f in job["findings"][::-1]} for name, job in jobs.items()}

    found = night(0, gate="ok", ground="ok", sweep="ok", val="ok")
    assert found["val"]["overall_accuracy"]["numbers"] == {"accuracy": 1, "images": 45}
    assert found["val"]["check"]["headline"] == "2 checks passed"

    paint(project, range(45, 51))
    (project / "val/red/0.png").rename(project / "val/green/0.png")
    (project / "val/red/cut.png").write_bytes(b"no picture")
    survey(project, 700)
    found = night(0, gate="changed", ground="changed", val="changed", sweep="ok")
    assert found["val"]["inputs"]["numbers"] == {"new": 6, "gone": 0, "settings": []}
    assert found["val"]["rejects"]["detail"].startswith("red/cut.png (")
    sql = "SELECT job, computed FROM runs WHERE kind = 'lyapunov' AND rows = 51 ORDER BY job"
    assert bare_orbit.query(store, sql) == [("gate", 6), ("val", 6)]
    sql = "SELECT path, label, confidence, label_probability, exponent FROM lyapunov"
    for path, label, *numbers, exponent in bare_orbit.query(store, f"{sql} WHERE job = 'gate'"):
        logits = 8 * np.tanh(np.asarray(Image.open(project / "val" / path)) / 255).mean((0, 1))
        truth = np.exp(logits) / np.exp(logits).sum()
        assert numbers == pytest.approx([truth.max(), truth[COLOURS.index(label)]], rel=1e-4)
        assert exponent is None
    page = (project / "morning.html").read_text("utf-8")
    assert page.count('likely wrong?</p>\n          <p class="answer">green/0.png<') == 2

    found = night(0, gate="ok", ground="ok", sweep="ok", val="ok")
    assert {job["inputs"]["headline"] for job in found.values()} == {"Nothing has changed"}
    assert found["ground"]["check"]["headline"] == "1 check passed"
    bare_orbit("compare", store, "gate@previous", "gate", "--check")

    weigh(project, torch.tensor([[8, 0, 8], [0, 8, 0], [6, 6, 0.0]]))
    found = night(3, val="check_failed", gate="regressed", ground="ok", sweep="ok")
    for job in ("val", "gate"):
        assert found[job]["accuracy"]["headline"] == "Accuracy fell from 98.0% to 64.7%"
        assert found[job]["class_accuracy"]["numbers"] == {"labels": ["@blue"]}
        assert found[job]["boundary_distance"]["level"] == "regressed"
    sql = "SELECT name, passed, rows FROM checks ORDER BY ALL"
    assert bare_orbit.query(store, sql) == [
        ("accurate", False, 1),
        ("close", True, 0),
        ("no_worse", False, 1),
    ]
    assert found["val"]["check"]["detail"].endswith("label = @blue, accuracy = 0")
    command = ["compare", store, "gate@previous", "gate", "--check", "--format", "json"]
    said = bare_orbit(*command, status=3).out
    # Sums differ in their last digits with the order of the rows.
    compared = json.loads(said, parse_float=lambda t: pytest.approx(float(t), rel=1e-9))["findings"]
    assert compared == [found["gate"][finding["topic"]] for finding in compared] != []

    shutil.rmtree(project / "val")
    found = night(1, gate="failed", val="failed", ground="ok", sweep="ok")
    assert "no such file or folder" in found["val"]["failure"]["detail"]
    assert not [f for f in store.rglob("*") if f.is_file() and SECRET.encode() in f.read_bytes()]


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


def test_a_failed_check_has_its_own_state_and_survives_a_dead_endpoint(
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
        own = FlowRunFilter(state={"name": {"any_": ["CheckFailed"]}})
        runs = client.read_flow_runs(flow_run_filter=own)
    assert ['doubted: Check "wide" failed' in run.state.message for run in runs] == [True, True]

    monkeypatch.delenv("ORBIT_NOTIFY")
    same = ["ensemble", "--widths", 3, "--variances", 2, "--depth", 9, "--job", "doubted"]
    same += ["--out", tmp_path / "store"]
    orbit(*same, "--checks", "deep=FROM ensemble WHERE width = 3", status=3)
    orbit(*same)
    sql = "SELECT (SELECT count(*) FROM runs), count(*) FROM checks"
    assert orbit.query(tmp_path / "store", sql) == [(1, 0)]
