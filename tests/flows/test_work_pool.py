"""Nights under a real Prefect worker, with the jobs file and its model's code in a bucket."""

import os
import subprocess
import sys
import time
import uuid
from datetime import UTC, datetime, timedelta

from prefect.client.orchestration import get_client
from prefect.client.schemas.actions import WorkPoolCreate
from prefect.client.schemas.filters import FlowRunFilter, LogFilter
from prefect.events import AutomationCore, DoNothing, Event, EventTrigger

from orbitlib.files.locations import Location
from tests.pictures import samples, write_folders
from tests.servers import started, wait_for

NETWORK = """
import pathlib, time
from torch import nn

def build(hold):
    while pathlib.Path(hold).exists():
        time.sleep(0.1)
    return nn.Sequential(nn.Flatten(), nn.Linear(192, 2), nn.Tanh())
"""
JOBS = """
name = "headless"
out = "{folder}/store"
schedule = "0 2 29 2 *"

[jobs.held]
kind = "lyapunov"
images = "{folder}/in"
model = "net.py:build"
model_args.hold = "{folder}/hold"
weights = "random"
image_size = 8
at = "logits"
workers = 1
device = "cpu"
checks.empty = "FROM lyapunov"
"""


def patiently(condition):
    return wait_for(lambda: time.sleep(0.5) or condition())


def test_a_lost_head_is_told_and_the_server_has_the_log_and_the_failed_check(
    orbit, cluster, prefect_api, bucket, inbox, tmp_path
):
    write_folders(tmp_path / "in", samples(2))
    Location.of(f"{bucket}/net.py").write(NETWORK.encode())
    Location.of(f"{bucket}/jobs.toml").write(JOBS.format(folder=tmp_path).encode())
    variables = {"PREFECT_API_URL": prefect_api, "RAY_ADDRESS": cluster.address}
    variables |= {"ORBIT_NOTIFY": inbox[0]}

    def worker():
        command = ["prefect", "worker", "start", "--pool", "head", "--run-once"]
        options = {"env": os.environ | variables, "cwd": tmp_path, "stdout": subprocess.DEVNULL}
        return started(sys.executable, "-m", *command, **options)

    def state(night):
        return client.read_flow_run(night.id).state

    def jobs_of(night):
        below = FlowRunFilter(parent_flow_run_id={"any_": [night.id]})
        return client.read_flow_runs(flow_run_filter=below)

    def log_of(*runs):
        own = LogFilter(flow_run_id={"any_": [run.id for run in runs]})
        return "\n".join(line.message for line in client.read_logs(own)) if runs else ""

    def events(name, resource):
        which = {"event": {"name": [name]}, "resource": {"id": [resource]}}
        return client.request("POST", "/events/filter", json={"filter": which}).json()["events"]

    with get_client(sync_client=True) as client:
        client.create_work_pool(WorkPoolCreate(name="head", type="process"))
        orbit("schedule", f"{bucket}/jobs.toml", "--work-pool", "head")
        deployment = client.read_deployment_by_name("orbit/headless").id
        own = f"prefect.deployment.{deployment}"
        (watch,) = client.read_resource_related_automations(own)
        failed = EventTrigger(
            expect={"prefect.flow-run.Failed"}, match_related={"prefect.resource.id": own}
        )
        users = client.create_automation(
            AutomationCore(name="a user's", trigger=failed, actions=[DoNothing()])
        )

        (tmp_path / "hold").touch()
        lost = client.create_flow_run_from_deployment(deployment)
        with worker():
            patiently(lambda: "Loading" in log_of(*jobs_of(lost)))
        assert state(lost).is_running()

        # Its heartbeat is sent again, and awaited for ten seconds instead of nine minutes.
        assert watch.trigger.within == timedelta(minutes=9)
        watch.trigger.within = timedelta(seconds=10)
        client.update_automation(
            watch.id, AutomationCore(name=watch.name, trigger=watch.trigger, actions=watch.actions)
        )
        run = f"prefect.flow-run.{lost.id}"
        beat, *_ = patiently(lambda: events("prefect.flow-run.heartbeat", run))
        time.sleep(3)  # the server loads a changed automation in the background
        again = Event(**beat | {"id": uuid.uuid4(), "occurred": datetime.now(UTC)})
        client.request("POST", "/events", json=[again.model_dump(mode="json")])
        patiently(lambda: state(lost).is_crashed())

        (tmp_path / "hold").unlink()
        night = client.create_flow_run_from_deployment(deployment)
        with worker():
            patiently(lambda: state(night).is_final())
            patiently(lambda: 'held: Check failed\n- Check "empty" failed' in log_of(night))
        assert log_of(*jobs_of(night)).count("Computing on cpu: 2 images.") == 1
        assert "held: Check failed" in log_of(*jobs_of(night))
        assert [run.state.name for run in jobs_of(lost)] == ["Crashed"]
        assert [each["title"] for each in inbox[1]] == ["headless: Failed", "held: Check failed"]
        assert "never ended. Its heartbeats stopped" in inbox[1][0]["message"]
        assert client.read_automation(watch.id).trigger.within == timedelta(minutes=9)
        patiently(lambda: events("prefect.automation.triggered", f"prefect.automation.{users}"))
        client.delete_deployment(deployment)
