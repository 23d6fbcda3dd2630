import os
import re
import signal
import socket
import urllib.request

import pytest
from prefect.client.orchestration import get_client
from prefect.client.schemas.actions import WorkPoolCreate
from prefect.client.schemas.filters import FlowRunFilter

from orbitlib.files.locations import Location
from orbitlib.lyapunov.ensemble import ensemble_cell
from orbitlib.store.layout import Store
from tests.pictures import samples, write_folders
from tests.servers import wait_for

IMAGES = """
[jobs.{name}]
kind = "lyapunov"
images = "{name}"
model = "resnet18"
weights = "{weights}"
image-size = 16
features = true
"""
MANIFOLDS = """
[jobs.{name}-manifolds]
kind = "fit"
features_from = "{name}"
dim = 2
fields = "constant"
per_class = true
max_steps = 10
"""
SWEEP = """
[jobs.sweep]
kind = "ensemble"
widths = [1, 3]
variances = [2.0]
depth = 20
"""


def jobs_file(folder, *tables, top=""):
    (folder / "jobs.toml").write_text(f'out = "store"\n{top}\n{"".join(tables)}')
    return folder / "jobs.toml"


def test_a_failure_stops_only_the_jobs_that_depend_on_it(orbit, weights, tmp_path):
    write_folders(tmp_path / "insects", samples(80))
    tables = [
        table.format(name=name, weights=weights)
        for name in ("absent", "insects")
        for table in (MANIFOLDS, IMAGES)
    ]
    file, store = jobs_file(tmp_path, *tables, SWEEP), tmp_path / "store"
    assert "absent-manifolds: skipped, because absent failed" in orbit("run", file, status=1).err
    finished = orbit.query(store, "SELECT job, rows FROM runs ORDER BY job")
    assert finished == [("insects", 80), ("insects-manifolds", 80), ("sweep", 2)]
    assert orbit.query(store, "SELECT label, points FROM fits") == [("ant", 40), ("bee", 40)]
    joined = """SELECT count(*) FROM points JOIN lyapunov ON id = path
                WHERE coordinates = features::DOUBLE[] AND points.label = lyapunov.label"""
    assert orbit.query(store, joined) == [(80,)]
    truth = ensemble_cell("tanh", 3, 2.0, depth=20, networks=8, seed=0).exponent
    sweep = orbit.query(store, "SELECT exponent FROM ensemble WHERE width = 3")
    assert sweep == [(pytest.approx(truth),)]
    with get_client(sync_client=True) as client:
        failed = FlowRunFilter(state={"type": {"any_": ["FAILED"]}})
        runs = client.read_flow_runs(flow_run_filter=failed)
    assert any("2 of 5 jobs did not finish" in run.state.message for run in runs)

    orbit("run", file, "--job", "insects", "--job", "insects-manifolds", "--job", "sweep")
    assert orbit.query(store, "SELECT count(*) FROM runs") == [(3,)]


def test_a_cron_schedule_fires_twice_by_itself(spawn, cluster, prefect_api, weights, tmp_path):
    write_folders(tmp_path / "insects", samples(4))
    top = 'report = "morning.html"\nschedule = { cron = "* * * * * */20", timezone = "Asia/Tokyo" }'
    file = jobs_file(tmp_path, IMAGES.format(name="insects", weights=weights), top=top)
    servers = {"PREFECT_API_URL": prefect_api, "RAY_ADDRESS": cluster.address}
    scheduler = spawn("schedule", file, PREFECT_RUNNER_POLL_FREQUENCY="1", **servers)
    store = Store(Location.of(tmp_path / "store"))
    wait_for(lambda: "(unchanged)" in scheduler.log.read_text() or scheduler.poll() is not None)
    assert [run.computed for run in store.runs()] == [4], scheduler.log.read_text()
    assert (tmp_path / "morning.html").exists()


@pytest.fixture
def refusing_port():
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield held.getsockname()[1]


def test_the_schedule_starts_a_server_with_a_ui_and_needs_no_proxy(spawn, tmp_path, refusing_port):
    file = jobs_file(tmp_path, SWEEP, top='schedule = { cron = "0 2 29 2 *" }')
    home = str(tmp_path / "prefect")
    proxy = {"http_proxy": f"http://127.0.0.1:{refusing_port}", "no_proxy": "lab.internal"}
    scheduler = spawn("schedule", file, "--port", "0", PREFECT_HOME=home, **proxy)
    wait_for(lambda: "Serving" in scheduler.log.read_text() or scheduler.poll() is not None)
    (address,) = re.findall(r"UI is at (http://127\.0\.0\.1:\d+)", scheduler.log.read_text())

    def fetch(path, body=None):
        request = urllib.request.Request(address + path, body, {"Content-Type": "application/json"})
        with urllib.request.urlopen(request) as response:
            return response.read().decode()

    assert "<html" in fetch("/")
    wait_for(lambda: "0 2 29 2 *" in fetch("/api/deployments/filter", b"{}"))
    os.kill(scheduler.pid, signal.SIGTERM)
    scheduler.wait(120)
    assert "Traceback" not in scheduler.log.read_text()


def test_a_work_pool_gets_the_deployment(orbit, tmp_path):
    top = 'name = "pooled"\nschedule = { cron = "0 2 29 2 *", timezone = "Europe/Berlin" }'
    file = jobs_file(tmp_path, SWEEP, top=top)
    assert "work-pool create" in orbit("schedule", file, "--work-pool", "gpus", status=1).err
    with get_client(sync_client=True) as client:
        client.create_work_pool(WorkPoolCreate(name="gpus", type="process"))
        orbit("schedule", file, "--work-pool", "gpus")
        deployment = client.read_deployment_by_name("orbit/pooled")
    assert deployment.work_pool_name == "gpus"
    assert deployment.schedules[0].schedule.timezone == "Europe/Berlin"
    assert deployment.parameters["jobs"]["jobs"][0]["out"] == str(tmp_path / "store")
