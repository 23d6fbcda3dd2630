"""Nights that lose inputs, fail or hang, through the installed command and the real scheduler."""

import os
import re
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import ray
import torch
from PIL import Image
from prefect.client.orchestration import get_client
from prefect.client.schemas.filters import DeploymentFilter, FlowRunFilter
from prefect.settings import PREFECT_API_URL, temporary_settings
from safetensors.torch import save_file

from flows.watchdog import SHORTEST_SECONDS
from orbitlib.files.locations import Location
from orbitlib.store.layout import Store
from orbitlib.store.locks import JobLock
from orbitlib.store.publishing import unfinished_runs
from orbitlib.store.query import connect
from orbitlib.verdict.night import read_verdicts
from tests import servers
from tests.flows.conftest import copy_of
from tests.servers import is_running, started, wait_for

ORBIT = Path(sys.executable).with_name("orbit")
NETWORK = """
import pathlib, time
import ray
from torch import nn

class Net(nn.Sequential):
    def forward(self, images):
        on_worker = ray.is_initialized() and ray.get_runtime_context().get_task_id()
        if on_worker and self.fault == "raises":
            raise KeyError("no such head")
        while self.fault == "spins":
            pass
        has_begun = any(pathlib.Path(self.folder).glob(f"store/_work/{self.fault}/*/shard-*"))
        if on_worker and has_begun and not pathlib.Path(self.folder, "mended").exists():
            time.sleep(3600)
        return super().forward(images)

def build(fault="none"):
    model = Net(nn.Flatten(), nn.Linear(192, 2, bias=False), nn.Tanh())
    model.fault, model.folder = fault, str(pathlib.Path(__file__).parent)
    return model
"""
TOP = """
out = "store"
model = "net.py:build"
weights = "ckpt/1.safetensors"
images = "val"
image_size = 8
at = "logits"
batch_size = 1
workers = 1
"""
CLOUD = "SELECT sum(coordinates[1]) FROM points"
SWEEP = '[jobs.sweep]\nkind = "ensemble"\nwidths = 2\nvariances = 1\ndepth = 5\n'


def paint(file, seed):
    """Bitmaps all have one size."""
    Image.fromarray(np.random.default_rng(seed).integers(0, 255, (8, 8, 3), np.uint8)).save(file)


def weigh(file, seed):
    weights = np.random.default_rng(seed).normal(0, 0.05, (2, 192))
    save_file({"1.weight": torch.tensor(weights).float()}, file)


def survey(file, seed, count=20):
    x, y = np.random.default_rng(seed).uniform(0, 1, (2, count))
    np.save(file, np.column_stack([x, y, x * y]))


def replace_unseen(file, write):
    """As `cp -p` does."""
    before = file.stat()
    write(file, 99)
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert file.stat().st_size == before.st_size


@dataclass
class Night:
    """The `titles` of the messages that it sent, and a copy of the store as it left that."""

    status: int
    log: str
    titles: list
    store: Store

    def check(self, status):
        assert (self.status, "Traceback" in self.log) == (status, False), self.log
        bad = (each for each in read_verdicts(self.store) if each.level.is_bad)
        assert sorted(self.titles) == sorted(f"{each.job}: {each.level.words}" for each in bad)

    @property
    def news(self):
        worst = {verdict.job: verdict.findings[0] for verdict in read_verdicts(self.store)}
        return {job: f"{each.level}: {each.headline}. {each.detail}" for job, each in worst.items()}

    def counts(self, job):
        run = self.store.latest(job)
        return run.rows, run.computed

    def query(self, sql):
        with connect(self.store) as views:
            return views.sql(sql).fetchall()


class Project:
    """25 images in five classes, three checkpoints, and three tiles, of which two are small."""

    def __init__(self, folder, inbox):
        self.folder, self.store, self.messages = (
            folder,
            Store(Location.of(folder / "store")),
            inbox[1],
        )
        self.variables = os.environ | {"ORBIT_NOTIFY": inbox[0], "PREFECT_HOME": str(folder)}
        (folder / "net.py").write_text(NETWORK)
        for name in ("ckpt", "tiles", *(f"val/{label}" for label in "abcde")):
            (folder / name).mkdir(parents=True)
        for number in range(25):
            paint(folder / f"val/{'abcde'[number % 5]}/{number}.bmp", number)
        for number in (1, 2, 3):
            weigh(folder / f"ckpt/{number}.safetensors", number)
            survey(folder / f"tiles/{number}.npy", number, 20 if number > 1 else 400)

    def start(self, *words, **variables):
        self.messages.clear()
        # Root would read a closed folder.
        as_user = ["setpriv", "--bounding-set=-dac_override,-dac_read_search"] * (not os.geteuid())
        self.log = self.folder / f"{len(list(self.folder.glob('*.log')))}.log"
        output = {"stdout": self.log.open("w"), "stderr": subprocess.STDOUT}
        command = (*as_user, ORBIT, *words)
        return started(*command, cwd=self.folder, env=self.variables | variables, **output)

    def night(self, status, *flags, **variables):
        with self.start("run", "jobs.toml", *flags, **variables) as command:
            return self.ending(command, status)

    def record(self, *flags):
        with self.start("run", "jobs.toml", *flags) as command:
            return self._ended(command)

    def ending(self, command, status):
        """Each job's worst news, once the exit status and the messages have agreed with it."""
        (night := self._ended(command)).check(status)
        return night.news

    def _ended(self, command):
        status = command.wait(400)
        titles = [message["title"] for message in self.messages]
        store = Store(Location.of(copy_of(self.folder / "store")))
        return Night(status, self.log.read_text(), titles, store)

    def write(self, *tables):
        (self.folder / "jobs.toml").write_text("\n".join(tables))


@pytest.fixture
def project(tmp_path, inbox):
    return Project(tmp_path, inbox)


def images(job, *lines):
    return "\n".join([f"[jobs.{job}]", 'kind = "lyapunov"', *lines, ""])


@pytest.fixture(scope="module")
def losses(cluster, tmp_path_factory):
    """Six nights, whose inputs are replaced, vanish and come back."""
    with servers.inbox() as inbox:
        project, nights = Project(folder := tmp_path_factory.mktemp("losses"), inbox), {}
        project.variables["RAY_ADDRESS"] = cluster.address
        shutil.copytree(folder / "val", folder / "few", ignore=shutil.ignore_patterns("??.bmp"))
        project.write(
            f"{TOP}keep = 1\ngrace = 0",
            images("val"),
            images("series", 'images = "few"', 'weights = "ckpt/*.safetensors"', "grace = 0.001"),
            '[jobs.ground]\nkind = "fit"\nclouds = "tiles"\ncharts = 1',
        )
        nights["first"] = project.record()

        replace_unseen(folder / "val/a/0.bmp", paint)
        replace_unseen(folder / "ckpt/2.safetensors", weigh)
        replace_unseen(folder / "tiles/2.npy", survey)
        (folder / "val/a/5.bmp").chmod(0o600)
        nights["replaced"] = project.record()

        # That night's clock was a month fast.
        row = max(folder.glob("store/runs/job=series/*/*.parquet"))
        ahead, table = datetime.now(UTC) + timedelta(days=30), pq.ParquetFile(row).read()
        place = table.column_names.index("finished")
        pq.write_table(table.set_column(place, "finished", pa.array([ahead])), row)
        os.utime(row, (ahead.timestamp(),) * 2)

        saved = copy_of(folder)
        for name in ("ckpt/2.safetensors", "ckpt/3.safetensors", "tiles/2.npy", "tiles/3.npy"):
            (folder / name).unlink()
        for label in "ab":
            shutil.rmtree(folder / "val" / label)
        nights["vanished"] = project.record()

        shutil.rmtree(folder / "val/c")
        for name in ("ckpt", "tiles"):
            shutil.copytree(
                saved / name, folder / name, copy_function=shutil.copy, dirs_exist_ok=True
            )
        nights["restored"] = project.record()

        shutil.copytree(saved / "val", folder / "val", dirs_exist_ok=True)
        (folder / "val/a/0.bmp").unlink()
        (folder / "few/a").chmod(0)
        nights["closed"] = project.record()
        (folder / "few/a").chmod(0o700)
        replace_unseen(folder / "few/a/0.bmp", paint)

        for label in "abc":
            shutil.rmtree(folder / "val" / label)
        nights["accepted"] = project.record("--accept-loss")
    return nights


def run_id(night, job):
    return night.store.latest(job).run_id


@pytest.mark.parametrize(
    ("name", "status"),
    {"first": 0, "replaced": 0, "vanished": 1, "restored": 1, "closed": 1, "accepted": 0}.items(),
)
def test_the_status_and_the_messages_agree_with_the_verdicts(losses, name, status):
    losses[name].check(status)


def test_files_that_keep_their_size_and_date_are_seen_to_change(losses):
    night = losses["replaced"]
    assert (night.counts("val"), night.counts("series")) == ((25, 1), (30, 10))
    assert night.query(CLOUD) != losses["first"].query(CLOUD)


@pytest.mark.parametrize(("job", "unit"), [("series", "checkpoints"), ("ground", "tiles")])
def test_a_large_loss_publishes_nothing(losses, job, unit):
    assert f"2 of the 3 {unit} of the last run have vanished" in losses["vanished"].news[job]
    assert run_id(losses["vanished"], job) == run_id(losses["replaced"], job)


def test_a_smaller_loss_is_a_regression_and_keeps_the_run_before(losses):
    night = losses["vanished"]
    assert night.news["val"].startswith("regressed: The job has lost 10 of 25 images")
    assert [run.rows for run in night.store.runs("val")] == [25, 15]


def test_losses_add_up(losses):
    whole = run_id(losses["replaced"], "val")
    assert f"15 of the 25 images of run {whole} have vanished" in losses["restored"].news["val"]


def test_restored_checkpoints_and_tiles_are_reused_without_ray(losses):
    night = losses["restored"]
    for job in ("series", "ground"):
        assert run_id(night, job) == run_id(losses["replaced"], job)
    assert "Ray" not in night.log.partition("Looking at")[2]
    assert night.query(CLOUD) == [pytest.approx(*losses["replaced"].query(CLOUD))]
    ((model,),) = night.query("SELECT model_path FROM fits")
    assert (night.store.root / model).exists()


def test_a_closed_folder_fails_its_job(losses):
    assert "few/a cannot be listed (Permission denied)" in losses["closed"].news["series"]


def test_restored_images_are_reused_and_a_small_loss_is_a_change(losses):
    assert losses["closed"].news["val"].startswith("changed: The job has lost 1 of 25 images")
    assert losses["closed"].counts("val") == (24, 0)


def test_an_accepted_loss_is_told_and_keeps_no_run(losses):
    night = losses["accepted"]
    assert re.match("changed: The job has lost 15 of 25 images.* accepted", night.news["val"])
    assert [run.rows for run in night.store.runs("val")] == [10]


def test_a_fast_clock_does_not_stop_pruning(losses):
    """Only the run that tonight's has hidden can still be within its grace."""
    entries = losses["accepted"].store.job_folder("lyapunov", "series").entries()
    assert len(entries) <= 2
    assert f"run_id={run_id(losses['replaced'], 'series')}" not in [e.base_name for e in entries]


@pytest.fixture(scope="module")
def failures(cluster, tmp_path_factory):
    """A night in which four jobs fail, one that meets its deadline, and one that mends a job."""
    with servers.inbox() as inbox:
        project, nights = Project(folder := tmp_path_factory.mktemp("failures"), inbox), {}
        project.variables["RAY_ADDRESS"] = cluster.address
        (page := folder / "morning.html").write_text("All is well.")
        project.write(
            f'{TOP}report = "morning.html"\nschedule = "0 2 * * *"',
            images("spins", 'model_args.fault = "spins"', "shard_timeout = 1"),
            images("absent", 'images = "nowhere"'),
            images("raises", 'model_args.fault = "raises"'),
            images("hangs", 'model_args.fault = "hangs"', "shard_timeout = 3"),
            SWEEP,
        )
        nights["first"] = project.record()
        project.write(TOP, images("hangs", 'model_args.fault = "hangs"'), SWEEP)
        nights["late"] = project.record("--deadline", 10)
        wait_for(lambda: not cluster.busy("compute_images"), 60)
        (folder / "mended").touch()
        nights["mended"] = project.record("--job", "hangs")
    return SimpleNamespace(**nights, page=page)


def test_four_failures_are_sent_and_stop_no_other_job(failures):
    failures.first.check(1)
    assert failures.first.news["sweep"].startswith("ok")


@pytest.mark.parametrize(
    ("job", "cause"),
    [
        ("spins", "net.py:build did not end in 10 s"),
        ("absent", "nowhere: no such file or folder"),
        ("raises", "{folder}/net.py, line {line}: KeyError: 'no such head'"),
        ("hangs", "keep dying or timing out, whichever images they get"),
    ],
)
def test_every_failure_is_named(failures, job, cause):
    line = NETWORK.splitlines().index('            raise KeyError("no such head")') + 1
    assert cause.format(folder=failures.page.parent, line=line) in failures.first.news[job]


def test_failures_are_listed_without_colours(failures, bare_orbit):
    listed = bare_orbit("runs", failures.first.store.root).out
    assert (listed.count(" failed: "), "\\x1b" in listed) == (4, False)


def test_the_page_shows_failures_and_when_the_next_night_is_due(failures):
    page = failures.page.read_text("utf-8")
    assert re.findall(r'data-level="(\w+)"', page) == ["failed"] * 4 + ["ok"]
    assert re.search(r'data-due="[\d-]+T03:00:00\+00:00" hidden', page)


def test_a_deadline_ends_one_job_and_skips_the_next(failures):
    unfinished = sorted(unfinished_runs(failures.late.store), key=lambda run: run.started)
    causes = {run.job: run.error for run in unfinished}
    assert causes["hangs"].startswith("The deadline of 10 s has passed")
    assert causes["sweep"].startswith("skipped, because the deadline")
    assert (failures.late.status, failures.late.titles) == (1, ["hangs: Failed", "sweep: Failed"])


def test_a_failed_nights_work_is_kept(failures):
    shards = Path(failures.first.store.work("hangs").path).glob("*/shard-*")
    finished = sum(pq.read_metadata(shard).num_rows for shard in shards)
    assert finished > 0
    assert (failures.mended.status, failures.mended.counts("hangs")) == (0, (25, 25 - finished))


def test_a_cluster_that_others_hold_is_awaited_aloud_and_not_for_ever(project, cluster):
    project.write('out = "store"\nnode_wait = 10', SWEEP)
    others = [ray.util.placement_group([{"CPU": 1}]) for _ in range(2)]
    try:
        assert all(group.wait(60) for group in others)
        news = project.night(1, RAY_ADDRESS=cluster.address)
    finally:
        for group in others:
            ray.util.remove_placement_group(group)
    assert "Ray gave this job no CPU in 10 s" in news["sweep"]
    assert "10 s for Ray to give this job a CPU; other work holds 2." in project.log.read_text()


def family_of(process, name=""):
    found = []
    for member in process.children(recursive=True):
        try:
            found += [member] * (name in member.name())
        except psutil.NoSuchProcess:
            continue
    return found


def test_a_lost_head_and_a_signal_while_ray_starts(project):
    endless = SWEEP.replace("sweep", "endless").replace(
        "depth = 5", "depth = 100000\nnetworks = 900"
    )
    project.write('out = "store"', endless, SWEEP)
    with project.start("run", "jobs.toml") as command:
        family = wait_for(lambda: family_of(command, "gcs_server"))
        command.terminate()
        news = project.ending(command, 128 + signal.SIGTERM)
    assert news["endless"].startswith("failed: The run was interrupted")
    assert news["sweep"].endswith("skipped, because the night was stopped.")
    wait_for(lambda: not any(map(is_running, family)), 30)

    with project.start("run", "jobs.toml", RAY_gcs_rpc_server_reconnect_timeout_s="5") as command:
        wait_for(lambda: family_of(command, "ray::sweep"))
        family = family_of(command)
        family_of(command, "gcs_server")[0].kill()
        news = project.ending(command, 1)
    assert re.search(r"Ray's head at 127\.0\.0\.1:\d+ was lost", news["endless"])
    assert news["sweep"].startswith("ok")
    assert not list(filter(is_running, family))


@pytest.mark.parametrize("killed", ["driver", "supervisor"])
def test_a_stopped_night_is_told_once_whichever_process_is_left(project, killed):
    """`scancel` signals every process at once, and Ray may then end the driver."""
    project.write('out = "store"', SWEEP)
    lock = JobLock(project.store.work("sweep") / "lock", "rival")
    with lock, project.start("run", "jobs.toml") as supervisor:
        wait_for(lambda: "Waiting for run rival" in project.log.read_text())
        (driver,) = supervisor.children()
        supervisor.suspend()
        supervisor.terminate()
        (driver if killed == "driver" else supervisor).kill()
        supervisor.resume()
        supervisor.wait(120)
        wait_for(lambda: not is_running(driver))
    assert ["was interrupted" in each["message"] for each in project.messages] == [True]


def test_a_driver_that_stands_still_is_ended(project, bare_orbit, monkeypatch, caplog):
    """It waits at the lock for longer than the limit, which is no standstill, and then freezes."""
    monkeypatch.setitem(SHORTEST_SECONDS, "stall", 3)
    project.write('out = "store"\nshard_timeout = 1\ndeadline = 400', SWEEP)

    def freeze():
        wait_for(lambda: "Waiting for run rival" in caplog.text)
        children = psutil.Process().children()  # some may have ended, and have no command line
        (driver,) = (p for p in children if "flows.driver" in str(p.as_dict(["cmdline"])))
        time.sleep(5)
        driver.suspend()

    with JobLock(project.store.work("sweep") / "lock", "rival"), ThreadPoolExecutor(1) as pool:
        frozen = pool.submit(freeze)
        ending = bare_orbit("run", project.folder / "jobs.toml", status=1)
    frozen.result()
    assert 'Nothing happened for 3 s after "Waiting for run rival' in ending.err
    assert [run.state for run in unfinished_runs(project.store)] == ["failed"]


def test_a_scheduler_tells_of_failure_and_leaves_nothing_running(project, cluster, prefect_api):
    """It has its own job fail, and is killed. The next one's machine loses power."""
    endless = SWEEP.replace("depth = 5", "depth = 100000\nnetworks = 900")
    absent = '[jobs.absent]\nkind = "fit"\ndim = 1\nclouds = "nowhere.npy"'
    project.write('out = "store"\nname = "frail"\nschedule = "* * * * * */3"', absent, endless)
    project.variables |= {"PREFECT_API_URL": prefect_api, "RAY_ADDRESS": cluster.address}
    project.variables |= {"PREFECT_RUNNER_POLL_FREQUENCY": "1"}

    def nights(*states):
        due = {"before_": datetime.now(UTC)}
        which = FlowRunFilter(state={"name": {"any_": states}}, expected_start_time=due)
        own = DeploymentFilter(name={"any_": ["frail"]})
        time.sleep(0.2)
        return {
            run.id for run in client.read_flow_runs(flow_run_filter=which, deployment_filter=own)
        }

    def is_working():
        return any((r.job, r.state) == ("sweep", "running") for r in unfinished_runs(project.store))

    with temporary_settings({PREFECT_API_URL: prefect_api}), get_client(sync_client=True) as client:
        with project.start("schedule", "jobs.toml") as scheduler:
            wait_for(is_working)
            family = family_of(scheduler)
            scheduler.kill()
            wait_for(lambda: not any(map(is_running, family)), 90)
        assert "nowhere.npy: no such file" in project.log.read_text()
        assert (is_working(), len(nights("Crashed")), nights("Running")) == (False, 1, set())
        assert [message["title"] for message in project.messages] == [
            "absent: Failed",
            "sweep: Failed",
        ]

        overdue = wait_for(lambda: len(due := nights("Scheduled", "Late")) > 1 and due)
        with project.start("schedule", "jobs.toml"):
            wait_for(is_working)
            (cut,) = nights("Running")
        assert overdue - {cut} <= nights("Missed")

        with project.start("schedule", "jobs.toml"):
            wait_for(lambda: cut in nights("Crashed"))
            wait_for(lambda: any("power cut" in message["message"] for message in project.messages))
        jobs = client.read_flow_runs(
            flow_run_filter=FlowRunFilter(parent_flow_run_id={"any_": [cut]})
        )
        assert sorted(run.state.name for run in jobs) == ["Crashed", "Failed"]
        client.delete_deployment(client.read_deployment_by_name("orbit/frail").id)
