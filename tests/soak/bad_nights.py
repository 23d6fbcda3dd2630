"""Faults that are set up before a run, since they last for all of it or need a scheduler."""

import contextlib
import os
import random
import time

import psutil
from prefect.client.orchestration import SyncPrefectClient
from prefect.exceptions import ObjectNotFound

from orbitlib.files.locations import Location
from orbitlib.store.layout import Store
from orbitlib.store.publishing import unfinished_runs
from tests.servers import is_running, wait_for
from tests.soak import nights

_DEADLINE = 40
_ORPHAN_SECONDS = 90


def stage(session, fault, jobs):
    """One run under the fault, which must fail aloud and leave each job's results as they were."""
    if fault in ("scheduler", "power cut"):
        return _kill_scheduler(session, jobs, fault == "power cut")
    victims = ["photos", "orbit"] if fault == "folder" else ["photos"]
    before = [nights.read_job(session.stores[job], job) for job in victims]
    if fault == "folder":
        gone = [name for name in session.files if name.startswith(("photos/bee", "cloud/"))][:-1]
        left = {name: file for name, file in session.files.items() if name not in gone}
        nights.replace_inputs(session.inputs, session.files, left)
        _fail(session, jobs, victims, "have vanished")
        nights.replace_inputs(session.inputs, left, session.files)
    else:
        (marker := session.folder / fault.replace("deadline", "hang on workers")).touch()
        cause = {"hang on trial": "did not end", "hang on workers": "keep dying"}.get(fault, fault)
        deadline = {"deadline": _DEADLINE} if fault == "deadline" else {}
        _fail(session, jobs, victims, cause, "--recompute", **deadline)
        marker.unlink()
    for job, rows in zip(victims, before, strict=True):
        if wrong := nights.difference(nights.read_job(session.stores[job], job), rows, job):
            session.find(f"{fault}: a good result was lost at {wrong}")
    return None


def _fail(session, jobs, victims, cause, *flags, **limits):
    night = session.run_jobs(jobs, victims, *flags, is_disturbed=False, **limits)
    causes = {job: session.verdict(job).findings[0].detail for job in victims}
    if night.status != 1 or not all(cause in detail for detail in causes.values()):
        session.find(f"exit status {night.status} and {causes}, not '{cause}'; see {night.log}")


def _kill_scheduler(session, jobs, is_power_cut):
    """In the middle of a night. After a power cut, the next scheduler must mark that night."""
    stores = [Store(Location.of(store)) for store in set(session.stores.values())]

    def is_working():
        return any(run.state == "running" for store in stores for run in unfinished_runs(store))

    def deployment():
        with contextlib.suppress(ObjectNotFound):
            found = client.read_deployment_by_name("orbit/soak")
            return found.updated.timestamp() > began and found

    with SyncPrefectClient(os.environ["PREFECT_API_URL"]) as client:
        began, (scheduler, log) = time.time(), session.start("schedule", jobs)
        run = client.create_flow_run_from_deployment(wait_for(deployment).id)
        wait_for(is_working)
        time.sleep(random.uniform(0, 3))
        family = psutil.Process(scheduler.pid).children(recursive=True)
        for process in [scheduler, *(family if is_power_cut else ())]:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        scheduler.join()
        successor = session.start("schedule", jobs)[0] if is_power_cut else None
        try:
            wait_for(lambda: not any(map(is_running, family)) and not is_working(), _ORPHAN_SECONDS)
            wait_for(lambda: client.read_flow_run(run.id).state.is_crashed(), _ORPHAN_SECONDS)
        except AssertionError:
            state, left = client.read_flow_run(run.id).state, list(filter(is_running, family))
            session.find(f"a killed scheduler left a run {state} and {left}; see {log}")
        if successor:
            successor.terminate()
            successor.join()
