"""The example jobs file, and the Prefect deployment that points at it."""

import shutil

import pytest
from prefect.cli.deploy._models import PrefectYamlModel
from prefect.flows import load_flow_from_entrypoint
from prefect.schedules import Cron
from prefect.utilities.schema_tools import validate

from flows.jobs_file import read_jobs
from flows.nightly import jobs_flow


@pytest.fixture
def deployment(load):
    given = load("prefect.yaml")
    parsed = PrefectYamlModel.model_validate(given)
    assert parsed.model_dump(exclude_unset=True) == given  # Prefect drops a misspelt key silently
    assert parsed.pull == []  # without this, Prefect would look for the code in the author's folder
    (only,) = parsed.deployments
    return only


def test_the_jobs_file_moves_with_its_data(root, tmp_path):
    images, manifolds = read_jobs(shutil.copy(root / "infra/jobs.toml", tmp_path)).jobs
    assert (images.images, images.out) == (str(tmp_path / "images"), str(tmp_path / "store"))
    assert manifolds.features_from == images.name


def test_the_entrypoint_is_our_flow_and_takes_the_parameters(deployment):
    flow = load_flow_from_entrypoint(deployment.entrypoint, use_placeholder_flow=False)
    assert flow is jobs_flow
    assert validate(deployment.parameters, flow.parameters.model_dump_for_openapi()) == []
    assert flow.validate_parameters(deployment.parameters) == deployment.parameters


def test_the_files_agree_on_the_schedule_the_jobs_and_the_pool(root, load, deployment):
    (schedule,) = deployment.schedules
    ours = read_jobs(root / "infra/jobs.toml").schedule
    assert Cron(schedule.cron, timezone=schedule.timezone).cron == ours.cron
    assert schedule.timezone == ours.timezone
    entrypoint = load("kubernetes/ray-job.yaml")["spec"]["entrypoint"]
    assert entrypoint == f"orbit run {deployment.parameters['jobs']}"
    (keeper,) = load("kubernetes/prefect-worker.yaml")["spec"]["template"]["spec"]["containers"]
    assert f"--pool {deployment.work_pool.name} " in keeper["args"][0]
