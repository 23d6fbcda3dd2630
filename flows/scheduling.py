"""`orbit schedule`: a Prefect deployment of a jobs file."""

from __future__ import annotations

import contextlib
import os
import socket
from typing import Any, cast
from uuid import UUID

import prefect
import prefect.settings
from prefect.deployments.runner import DeploymentApplyError, RunnerDeployment
from prefect.schedules import Cron
from prefect.types.entrypoint import EntrypointType

from flows import recovery
from flows.jobs_file import JobsFile, Schedule
from flows.nightly import jobs_flow
from flows.prefect_server import has_server, local_server
from orbitlib.errors import InputError, OrbitError, first_line
from orbitlib.files.scratch import scratch_folder

_USUAL_PORT = 4200


def _deployment(file: JobsFile, schedule: Schedule, **options: Any) -> RunnerDeployment:
    """The settings travel as parameters, so workers need the package but not the file.

    There is no concurrency limit: the store's lock keeps a job's runs apart, and unlike a slot on
    Prefect's server it is freed by a crash.
    """
    try:
        cron = Cron(schedule.cron, timezone=schedule.timezone)
    except ValueError:
        raise InputError(
            f'schedule: "{schedule.cron}" is no cron expression. 02:00 each day is "0 2 * * *".'
        ) from None
    try:
        return RunnerDeployment.from_flow(
            jobs_flow,
            name=file.name,
            schedule=cron,
            parameters={"jobs": file.model_dump(mode="json")},
            entrypoint_type=EntrypointType.MODULE_PATH,
            **options,
        )
    except ValueError:
        raise InputError(f'"{file.name}" cannot name a deployment. Set name in the file.') from None


def register(file: JobsFile, schedule: Schedule, work_pool: str) -> None:
    # A worker's own working directory must not hide the package.
    variables = {"env": {"PYTHONSAFEPATH": "1"}}
    deployment = _deployment(file, schedule, work_pool_name=work_pool, job_variables=variables)
    if not has_server():
        raise InputError("--work-pool needs a Prefect server. Set PREFECT_API_URL.")
    try:
        registered = deployment.apply()
    except (DeploymentApplyError, prefect.exceptions.PrefectException) as error:
        cause = first_line(error) if str(error) else "it does not exist"
        raise OrbitError(
            f'Work pool "{work_pool}" did not take the deployment ({cause}). '
            "prefect work-pool create makes a pool."
        ) from None
    recovery.watch_heartbeats(cast(UUID, registered))
    print(f"Deployment {jobs_flow.name}/{file.name} is registered in work pool {work_pool}.")


def serve(file: JobsFile, schedule: Schedule, port: int | None) -> None:
    """Start each scheduled run in a process of its own, until interrupted."""
    deployment = _deployment(file, schedule)
    with contextlib.ExitStack() as stack:
        if not has_server():
            address = stack.enter_context(local_server(_free_port() if port is None else port))
            print(f"Prefect's UI is at {address}", flush=True)
        # Each run is a new Python, which would look for the package in the working directory.
        os.environ["PYTHONSAFEPATH"] = "1"
        os.environ[recovery.SCHEDULER] = str(os.getpid())
        recovery.crash_dead_runs(file, jobs_flow.name)
        stack.enter_context(contextlib.chdir(stack.enter_context(scratch_folder())))
        print(
            f"Serving {jobs_flow.name}/{file.name} at {schedule.cron} ({schedule.timezone}). "
            "Ctrl-C stops it.",
            flush=True,
        )
        prefect.serve(deployment, limit=1, print_starting_message=False)


def _free_port() -> int:
    try:
        socket.create_server(("127.0.0.1", _USUAL_PORT)).close()
    except OSError:
        return 0
    return _USUAL_PORT
