"""Nights on a real Slurm. Two stories are played once, side by side, and the tests read them."""

import contextlib
import json
import re
import shlex
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
import torch
from PIL import Image
from safetensors.torch import save_file

from orbitlib.files.locations import Location
from orbitlib.store.layout import Store
from orbitlib.store.publishing import unfinished_runs
from orbitlib.store.query import connect
from tests.servers import ROOT, is_running, wait_for

pytestmark = pytest.mark.xdist_group("slurm")

IMAGES = 48
WEIGHTS = np.random.default_rng(0).normal(0, 0.05, (2, 192))
# While the file `hold` exists, a worker stops some way past its first shard, and says so.
NETWORK = """
import os, pathlib, socket, sys, time
from torch import nn

def wait(folder, name, note=""):
    if pathlib.Path(folder, name).exists():
        pathlib.Path(folder, f"held-{socket.gethostname()}").write_text(note)
    while pathlib.Path(folder, name).exists():
        time.sleep(0.2)

class Net(nn.Sequential):
    def forward(self, images):
        ray = sys.modules.get("ray")
        if ray and ray.is_initialized() and ray.get_runtime_context().get_task_id():
            self.seen.add(float(images.detach().sum()))
            if len(self.seen) > 8:
                wait(self.folder, "hold", os.environ["RAY_AUTH_TOKEN"])
        return super().forward(images)

def build():
    model = Net(nn.Flatten(), nn.Linear(192, 2, bias=False))
    model.folder, model.seen = str(pathlib.Path(__file__).parent), set()
    wait(model.folder, "hold-at-once")
    return model
"""
JOBS = """
name = "lab"
out = "store"
report = "report.html"
%s
[jobs.net]
kind = "lyapunov"
model = "net.py:build"
weights = "weights.safetensors"
images = "images"
image_size = 8
at = "logits"
batch_size = 1
"""
INBOX = """
import http.server
class Inbox(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        with open(f"{self.path.strip('/')}/messages", "ab") as file:
            file.write(self.rfile.read(int(self.headers["Content-Length"])) + b"\\n")
        self.send_response(200)
        self.end_headers()
http.server.HTTPServer(("login", 8025), Inbox).serve_forever()
"""
POST = """
import sys, urllib.request as web
request = web.Request(sys.argv[1], sys.argv[2].encode(), {"Content-Type": "application/json"})
try:
    print(web.urlopen(request).read().decode())
except web.HTTPError as error:
    assert error.code == 503, error  # its database is busy
    print("null")
"""
QUICK_TO_MISS_A_NODE = {
    "RAY_health_check_period_ms": "1000",
    "RAY_health_check_timeout_ms": "3000",
    "RAY_health_check_failure_threshold": "4",
}


class Project:
    def __init__(self, lab, name, top=""):
        self.lab, self.folder = lab, lab.folder / name
        (self.folder / "images").mkdir(parents=True)
        for number in range(IMAGES):
            pixels = np.random.default_rng(number).integers(0, 255, (8, 8, 3), np.uint8)
            Image.fromarray(pixels).save(self.folder / f"images/{number}.png")
        save_file({"1.weight": torch.tensor(WEIGHTS).float()}, self.folder / "weights.safetensors")
        for file, text in {"net.py": NETWORK, "jobs.toml": JOBS % top, "hold": ""}.items():
            (self.folder / file).write_text(text)
        self.store = Store(Location.of(self.folder / "store"))
        self.variables = {"ORBIT_NOTIFY": f"json://login:8025/{name}"}

    def start(self, script, **variables):
        with (self.folder / "log").open("a") as log:
            options = {"variables": self.variables | variables, "stdout": log}
            return self.lab.start(script, folder=self.folder, **options)

    def text(self, name="log"):
        return (self.folder / name).read_text() if (self.folder / name).exists() else ""

    def is_held(self, *hosts):
        assert not re.search("^orbit: |Traceback", self.text(), re.MULTILINE), self.text()
        return all((self.folder / f"held-{host}").exists() for host in hosts)

    def ending(self, **others):
        """What it has left. The next night starts with a clean slate."""
        messages = [json.loads(line) for line in self.text("messages").splitlines()]
        found = SimpleNamespace(
            log=self.text(),
            messages=[f"{each['title']}. {each['message']}" for each in messages],
            unfinished=[(run.state, run.error) for run in unfinished_runs(self.store)],
            report=self.text("report.html"),
            **others,
        )
        for pattern in ("log", "messages", "report.html", "held-*"):
            for file in self.folder.glob(pattern):
                file.write_text("") if pattern == "log" else file.unlink()
        return found


def state_of(lab, name):
    return lab.run(f"squeue --noheader --states=all --name={name} --sort=i --format=%T").split()


def leftovers(lab, *hosts):
    """Files and processes. The lab's own folders are mounted below /tmp."""
    search = "find /tmp /dev/shm $TMPDIR -xdev -mindepth 1 '(' -type f -o -name 'orbit*' ')'"
    found = [path for host in hosts for path in lab.run(search, host).split()]
    own = ("slurm", "munged", "sleep")
    processes = (each for host in hosts for each in lab.processes(host) if is_running(each))
    found += [each.name() for each in processes if not each.name().startswith(own)]
    return found + [file.name for file in lab.home.glob(".orbit*")]


def command_lines(lab):
    lines = []
    for process in [*lab.processes("n1"), *lab.processes("n3")]:
        with contextlib.suppress(psutil.Error):
            lines += process.cmdline()
    return " ".join(lines)


def batch_story(lab):
    """Two jobs share n1 and n3. One is cancelled. The other meets its time limit, is requeued, and
    then loses n3."""
    night, other, story = Project(lab, "night"), Project(lab, "other"), SimpleNamespace()
    flags = "--nodelist=n1,n3 --cpus-per-task=1 --mem=3G --time=1 --job-name=night --output=log"
    night.start(f"sbatch {flags} {ROOT}/infra/slurm/night.sbatch", **QUICK_TO_MISS_A_NODE).wait()
    srun = other.start("srun -N2 -n3 -w n1,n3 --mem=2G -J other orbit run jobs.toml")
    number = wait_for(lambda: lab.run("squeue --noheader --states=R --name=night --format=%i"))

    def postponed(condition):
        """However slow the machine is, the limit lies ahead until this has happened."""
        lab.run(f"scontrol update job={number} EndTime=now+30")
        time.sleep(1)
        return condition()

    wait_for(
        lambda: postponed(lambda: night.is_held("n1", "n3") and other.is_held("n1", "n3")), 600
    )
    story.tokens = [each.text(f"held-{host}") for each in (night, other) for host in ("n1", "n3")]
    story.visible = command_lines(lab) + lab.run("scontrol -d show job; scontrol show step")
    lab.run("scancel --name=other")
    story.cancelled = other.ending(status=srun.wait())
    wait_for(lambda: state_of(lab, "night") not in (["RUNNING"], ["COMPLETING"]))
    story.late = night.ending(state=state_of(lab, "night"))
    story.leftovers = leftovers(lab, "n1", "n3")

    lab.run(f"scontrol requeue {number}; scontrol update job={number} TimeLimit=20")
    wait_for(lambda: night.is_held("n1", "n3"), 600)
    lab.link("n3", is_up=False)
    (night.folder / "hold").unlink()
    wait_for(lambda: re.search("^Report: |^orbit: ", night.text(), re.MULTILINE))
    lab.link("n3", is_up=True)
    wait_for(lambda: state_of(lab, "night") not in (["RUNNING"], ["COMPLETING"]))
    story.resumed = night.ending(state=state_of(lab, "night"), store=night.store)
    return story


def scheduled_story(lab):
    """Two nights of a schedule, on a small share of n2. The first is cancelled in Prefect."""
    top = 'schedule = "0 2 29 2 *"\nslurm = "--nodelist=n2 -c1 --mem=2G"'
    project, story = Project(lab, "scheduled", top), SimpleNamespace()
    (project.folder / "hold").rename(project.folder / "hold-at-once")

    def post(path, **body):
        """Until the answer holds something."""
        words = [sys.executable, "-S", "-c", POST, f"http://127.0.0.1:4200/api/{path}"]
        command = shlex.join([*words, json.dumps(body)])
        return wait_for(lambda: time.sleep(1) or json.loads(lab.run(command)), 600)

    def ending(run, last_line):
        ended = {"type": {"any_": ["COMPLETED", "FAILED", "CANCELLED", "CRASHED"]}}
        which = {"id": {"any_": [run]}, "state": ended}
        state = post("flow_runs/filter", flow_runs=which)[0]["state"]["name"]
        wait_for(lambda: state_of(lab, "orbit-lab")[-1] not in ("RUNNING", "COMPLETING"))

        def shown():
            logs = post("logs/filter", logs={"flow_run_id": {"any_": [run]}})
            return "\n".join(each["message"] for each in logs)

        wait_for(lambda: last_line in shown())  # logs travel in the background
        return SimpleNamespace(state=state, shown=shown(), job=state_of(lab, "orbit-lab")[-1])

    quick = {"PREFECT_RUNNER_POLL_FREQUENCY": "2", "PREFECT_SERVER_UI_ENABLED": "false"}
    project.start("orbit schedule jobs.toml --port 4200", **quick)
    wait_for(lambda: project.is_held() and "Serving" in project.text(), 600)
    (deployment,) = post("deployments/filter")
    run = post(f"deployments/{deployment['id']}/create_flow_run")["id"]
    wait_for(lambda: project.is_held("n2"), 600)
    post(f"flow_runs/{run}/set_state", state={"type": "CANCELLING"})
    story.cancelled = project.ending(**vars(ending(run, "Loading ")))
    (project.folder / "hold-at-once").unlink()
    run = post(f"deployments/{deployment['id']}/create_flow_run")["id"]
    story.finished = project.ending(**vars(ending(run, "net: ")), store=project.store)
    story.leftovers = leftovers(lab, "n2")
    return story


@pytest.fixture(scope="module")
def stories(lab):
    before = set(lab.processes("login"))
    lab.start(shlex.join(["python", "-c", INBOX]))
    with ThreadPoolExecutor() as pool:
        stories = pool.submit(batch_story, lab), pool.submit(scheduled_story, lab)
    for process in set(lab.processes("login")) - before:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
    return stories


@pytest.fixture
def batch(stories):
    return stories[0].result()


@pytest.fixture
def scheduled(stories):
    return stories[1].result()


def query(store, sql):
    with connect(store) as views:
        return views.sql(sql).fetchall()


def assert_rows_are_right(store):
    """The network is linear, so its Jacobian is its weights."""
    growths = [row[0] for row in query(store, "SELECT log_growth FROM lyapunov")]
    assert growths == pytest.approx([np.log(np.linalg.norm(WEIGHTS, 2))] * IMAGES, abs=5e-3)


def test_two_jobs_on_the_same_two_nodes_each_have_a_cluster_and_a_secret_token(batch):
    night, same, other, same_again = batch.tokens
    assert (night, other) == (same, same_again)
    assert night != other
    assert "Slurm gives Ray 2 nodes, with 2 CPUs, 0 GPUs and 6.0 GiB." in batch.late.log
    assert re.search(r"2 nodes, with [23] CPUs, 0 GPUs and 4.0 GiB", batch.cancelled.log)
    assert "raylet" in batch.visible
    shown = batch.visible + batch.late.log + batch.cancelled.log
    assert (night in shown, other in shown) == (False, False)


def test_scancel_is_recorded_and_told_within_slurms_grace(batch):
    ending = batch.cancelled
    assert (ending.status, ending.log.count("orbit: Stopped.")) == (143, 1), ending.log
    assert [state for state, _ in ending.unfinished] == ["interrupted"]
    assert (len(ending.messages), "net" in ending.report) == (1, True)


def test_a_night_stops_itself_before_the_time_limit(batch):
    ending, cause = batch.late, "Slurm's time limit is near"
    assert (ending.state, "CANCELLED" in ending.log) == (["FAILED"], False), ending.log
    assert [(state, cause in error) for state, error in ending.unfinished] == [("failed", True)]
    assert [cause in message for message in ending.messages] == [True]
    assert "time limit is near" in ending.report


def test_nothing_is_left_on_the_nodes(batch, scheduled):
    assert batch.leftovers + scheduled.leftovers == []


def test_a_requeued_job_resumes_and_makes_one_run_on_two_nodes(batch):
    ending = batch.resumed
    ((nodes, computed),) = query(ending.store, "SELECT nodes, computed FROM runs")
    assert (nodes, 0 < computed < IMAGES) == (2, True)
    assert (ending.state, ending.log.count("Job net, run")) == (["COMPLETED"], 1), ending.log
    assert_rows_are_right(ending.store)


def test_the_verdict_names_a_node_whose_link_was_cut(batch):
    assert re.search(r"\bn3\b", batch.resumed.log.partition("\nnet: ")[2]), batch.resumed.log


def test_a_cancelled_flow_run_cancels_its_job(scheduled):
    ending = scheduled.cancelled
    assert (ending.state, ending.job) == ("Cancelled", "CANCELLED"), ending.log
    assert (len(ending.messages), len(ending.unfinished)) == (1, 1)


def test_a_scheduled_night_shows_its_log_and_keeps_to_its_share(scheduled):
    ending = scheduled.finished
    assert (ending.state, ending.job, ending.messages) == ("Completed", "COMPLETED", []), ending.log
    assert "Slurm gives Ray 1 node, with 1 CPU, 0 GPUs and 2.0 GiB." in ending.shown
    assert "net: OK" in ending.shown
    assert_rows_are_right(ending.store)
