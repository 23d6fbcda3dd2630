"""The flow that sweeps random networks."""

from typing import Any

from prefect import flow

from flows import lifecycle
from flows.jobs.settings import EnsembleJob
from orbitlib.fingerprints import fingerprint
from orbitlib.lyapunov import METHOD_VERSION
from orbitlib.store.layout import Run
from tasks import ensemble as stages
from tasks.runs import Tally, publish
from tasks.workers.ensembles import Sweep


@flow(name="orbit-ensemble", flow_run_name="{job.name}", persist_result=False)
def ensemble_flow(job: EnsembleJob, inspected: Any = None) -> Run:
    """Sweep random Gaussian networks over width and variance."""
    cells = job.cells
    name = fingerprint(job.activation, job.depth, job.networks, job.seed, cells, METHOD_VERSION)
    with lifecycle.running(job, inspected) as (active, _):
        if not (run := lifecycle.unchanged(active, job, name)):
            sweep = Sweep(
                job.activation, job.depth, job.networks, job.seed, active.draft.work / name
            )
            reused = stages.sweep_grid(active, sweep, cells, lifecycle.compute_of(job))
            stages.gather_cells(active, sweep, cells)
            run = publish(active, Tally(len(cells), reused, 0, name), lifecycle.recorded(job))
    return lifecycle.finish(job, run)
