"""The flow that sweeps random networks."""

from prefect import flow

from flows import lifecycle
from flows.inspection import check_destination
from flows.settings import EnsembleJob
from orbitlib.lyapunov import METHOD_VERSION
from orbitlib.store.fingerprints import fingerprint
from orbitlib.store.layout import Run
from tasks import ensemble as stages
from tasks.runs import Tally, publish
from tasks.workers.ensembles import Sweep


@flow(name="orbit-ensemble", flow_run_name="{job.name}", persist_result=False)
def ensemble_flow(job: EnsembleJob) -> Run:
    """Sweep random Gaussian networks over width and variance."""
    lifecycle.inputs_of(job, check_destination)
    cells = job.cells
    name = fingerprint(job.activation, job.depth, job.networks, job.seed, cells, METHOD_VERSION)
    with lifecycle.running(job, job.kind) as effort:
        if not (run := lifecycle.unchanged(effort, job, name)):
            sweep = Sweep(
                job.activation, job.depth, job.networks, job.seed, effort.draft.work / name
            )
            reused = stages.sweep_grid(effort, sweep, cells, lifecycle.compute_of(job))
            stages.gather_cells(effort, sweep, cells)
            run = publish(effort, Tally(len(cells), reused, 0, name), lifecycle.recorded(job))
    return lifecycle.finish(job, run)
