"""Random nights of one job, held against a small model of its verdict, its exit status, its
messages and `latest/`. `ORBIT_TEST_SEEDS` deals more."""

import itertools
import json
import os
import random
import re
import shutil
import signal
import subprocess
import sys
from dataclasses import dataclass, field

import pandas as pd
import pytest
import torch

from orbitlib.files.locations import Location
from orbitlib.store.layout import Store
from orbitlib.verdict.night import read_verdicts
from tests import servers
from tests.flows.test_nights import COLOURS, NETWORK, paint, weigh

JOBS = """
out = "store"
[jobs.val]
kind = "lyapunov"
model = "net.py:build"
weights = "net.safetensors"
classes = "classes.txt"
images = "val"
image_size = 8
mean = 0
std = 1
top_k = 0
keep = {keep}
checks.no_worse = '''
    SELECT 1 WHERE (SELECT avg(accuracy) FROM lyapunov_classes)
                   < (SELECT avg(accuracy) FROM lyapunov_classes_previous) - {allowed}'''
"""
HEADS = {"good": 8 * torch.eye(3), "bad": torch.tensor([[8, 0, 8], [0, 8, 0], [6, 6, 0.0]])}
"""The bad one takes every blue image for red."""
MOVES = "weights", "images", "unchanged", "touched", "edited"
WAYS = "once", "twice at once", "killed", "accepted", "without images"
DECK = [*itertools.product(MOVES, WAYS), *[("weights", "killed"), ("unchanged", "once")] * 2]
SEEDS = range(int(os.environ.get("ORBIT_TEST_SEEDS", "2")))


@dataclass
class Model:
    """`runs` are the weights and the number of images of each. The rest is of the last."""

    runs: list = field(default_factory=list)
    is_news: bool = False
    accepted: set = field(default_factory=set)
    sent: set = field(default_factory=set)
    perhaps_sent: set = field(default_factory=set)

    def night(self, inputs):
        self.is_news = [inputs] != self.runs[-1:]
        if self.is_news:
            self.runs.append(inputs)
            self.accepted, self.sent, self.perhaps_sent = set(), set(), set()

    @property
    def has_regressed(self):
        return [weights for weights, _ in self.runs[-2:]] == ["good", "bad"]

    def fails_check(self, allowed):
        return self.has_regressed and allowed < 1 / 3

    def bad_news(self, allowed):
        news = {"regressed": self.has_regressed, "check_failed": self.fails_check(allowed)}
        return {level for level, stands in news.items() if stands} - self.accepted

    def level(self, allowed):
        quiet = "changed" if self.is_news and self.runs[1:] else "ok"
        return min(self.bad_news(allowed), default=quiet)


@pytest.fixture(scope="module")
def quick():
    """A function that runs commands at once, and the messages that they have sent."""
    with servers.inbox() as (url, messages):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        variables = os.environ | {"ORBIT_NOTIFY": url, "OMP_NUM_THREADS": "1"}
        command = sys.executable, "-m", "tests.flows.quick_orbit"
        with servers.started(*command, env=variables, cwd=servers.ROOT, **pipes) as server:

            def run(*commands):
                messages.clear()
                print(json.dumps(commands, default=str), file=server.stdin, flush=True)
                return json.loads(server.stdout.readline())

            yield run, messages


class Project:
    def __init__(self, folder, keep):
        self.folder, self.keep, self.store = folder, keep, Store(Location.of(folder / "store"))
        self.weights, self.images, self.allowed = "good", 24, 0.1
        (folder / "net.py").write_text(NETWORK)
        (folder / "classes.txt").write_text("\n".join(COLOURS))
        self.make("touched")

    @property
    def inputs(self):
        return self.weights, self.images

    def make(self, move):
        if move == "weights":
            self.weights = "bad" if self.weights == "good" else "good"
        self.images += 3 * (move == "images")
        self.allowed = round(1 - self.allowed, 1) if move == "edited" else self.allowed
        if move in ("weights", "touched"):
            weigh(self.folder, HEADS[self.weights])
        if move in ("images", "touched"):
            paint(self.folder, range(self.images))
        (self.folder / "jobs.toml").write_text(JOBS.format(keep=self.keep, allowed=self.allowed))

    def level(self):
        (verdict,) = read_verdicts(self.store)
        return verdict.level

    def shown(self):
        """The weights and the images that a plain reader finds in `latest/`, if there are any."""
        if not any((folder := self.folder / "store/latest/lyapunov").rglob("*.parquet")):
            return None
        rows = pd.read_parquet(folder)
        return {1: "good", 2 / 3: "bad"}[rows.correct.mean()], len(rows)

    def run_ids(self):
        snapshot = self.store.snapshot()
        return {run.run_id for run in (*snapshot.runs, *(run for run, _ in snapshot.pruned))}


@pytest.mark.parametrize("seed", SEEDS)
def test_random_nights_agree_with_the_model(quick, tmp_path, seed):
    (run, messages), chance, model = quick, random.Random(seed), Model()
    project = Project(tmp_path, keep=1 if seed % 2 else 99)
    night, findings = {"words": ["run", tmp_path / "jobs.toml"]}, {}

    for move, way in [("unchanged", "once"), *chance.sample(DECK, len(DECK))]:
        print(f"{move}, {way}:")
        project.make(move)
        if way == "without images":
            (tmp_path / "val").rename(tmp_path / "away")
            ((status, log),) = run(night)
            (tmp_path / "away").rename(tmp_path / "val")
            assert (status, project.level()) == (1, "failed"), log
            assert [message["title"] for message in messages] == ["val: Failed"]
            continue
        commands = [night] * (2 if way == "twice at once" else 1)
        if way == "killed":
            commands = [night | {"kill_at": chance.randrange(60 if move == "weights" else 20)}]
        statuses, logs = zip(*run(*commands), strict=True)
        print(*logs, sep="\n")
        if statuses == (-signal.SIGKILL,):
            if len(project.run_ids()) > len(model.runs):
                model.night(project.inputs)
            assert project.shown() in [None, *model.runs][-2:]
            if messages:  # it may have died before it could note that
                model.perhaps_sent |= model.bad_news(project.allowed)
            assert "regressed" not in model.bad_news(project.allowed) or project.level().is_bad
            continue

        for _ in commands:
            model.night(project.inputs)
        bad, level = model.bad_news(project.allowed), model.level(project.allowed)
        assert set(statuses) == {3 if level == "check_failed" else 0}
        assert (project.level(), len(project.run_ids())) == (level, len(model.runs))
        assert project.shown() == project.inputs
        checks = pd.read_parquet(tmp_path / "store/latest/checks")
        assert list(checks.passed) == [not model.fails_check(project.allowed)]
        assert any(f"\nval: {project.level().words}\n" in log for log in logs)
        told = [f"val: {project.level().words}"] * bool(bad - model.sent)
        is_optional = bad - model.sent <= model.perhaps_sent
        assert [message["title"] for message in messages] in ([told, []] if is_optional else [told])
        model.sent |= bad
        for file in tmp_path.glob("store/findings/*/*/*.parquet"):
            assert findings.setdefault(file, file.stat().st_mtime_ns) == file.stat().st_mtime_ns

        if way == "accepted":
            ((status, log),) = run({"words": ["accept", tmp_path / "store", "--job", "val"]})
            model.accepted |= bad
            assert (status, "No bad news" not in log, messages) == (0, bool(bad), []), log
            assert project.level() == model.level(project.allowed)


def test_computing_the_same_inputs_again_clears_no_bad_news(quick, tmp_path):
    project, night = Project(tmp_path, keep=99), ["run", tmp_path / "jobs.toml"]
    quick[0]({"words": night})
    project.make("weights")
    again, accept = [*night, "--recompute"], ["accept", tmp_path / "store", "--job", "val"]
    statuses = [quick[0]({"words": words})[0][0] for words in (night, again, accept, again)]
    assert (statuses, project.level()) == ([3, 3, 0, 0], "ok")


def test_a_sample_that_is_drawn_anew_has_lost_nothing_but_a_smaller_set_has(quick, tmp_path):
    Project(tmp_path, keep=1)
    file = tmp_path / "jobs.toml"
    file.write_text(file.read_text().partition("checks.")[0] + "limit = 6")

    def night(*words):
        ((status, log),) = quick[0]({"words": words or ["run", file]})
        assert status == 0, log
        return log

    night()
    for image in (tmp_path / "val/green").iterdir():
        image.rename(tmp_path / "val/red" / image.name)
    said = night()
    assert ("1 class vanished: green" in said, "lost" in said) == (True, False)
    shutil.rmtree(tmp_path / "val/@blue")
    assert "Regressed\n- The job has lost 8 of 24 images" in night()
    assert re.search(r"Regressed\n- The job has lost 8 of 24 images \(on 20.* UTC\)", night())
    night("accept", tmp_path / "store", "--job", "val")
    paint(tmp_path, [30])
    assert "lost" not in night("run", file, "--seed", "1")
