"""The manifold flow."""

from prefect import flow

from flows import lifecycle
from flows.cloud_inspection import CloudInputs, inspect_cloud
from flows.settings import FitJob
from orbitlib.store.layout import Run
from tasks import fit as stages
from tasks.runs import Effort, Tally, publish
from tasks.workers.clouds import Blocks
from tasks.workers.manifolds import Encoding


@flow(name="orbit-fit", flow_run_name="{job.name}", persist_result=False)
def fit_flow(job: FitJob) -> Run:
    """Fit an orbit manifold to a point cloud, or apply a saved one."""
    inputs = lifecycle.inputs_of(job, inspect_cloud)
    with lifecycle.running(job, job.kind) as effort:
        run = lifecycle.unchanged(effort, job, inputs.fingerprint) or _fit(effort, job, inputs)
    return lifecycle.finish(job, run)


def _fit(effort: Effort, job: FitJob, inputs: CloudInputs) -> Run:
    compute, applied = lifecycle.compute_of(job), inputs.orbit is None
    folder = effort.draft.work / f"{inputs.fingerprint}-{inputs.files}"
    blocks = Blocks(folder, inputs.plan.dimension, job.per_class and not applied, job.seed)
    cloud = stages.read_sources(effort, inputs.plan, blocks, lifecycle.guards_of(job), compute)
    if inputs.orbit is None:
        fits = stages.copy_manifolds(cloud, inputs.saved)
    else:
        fits = stages.fit_manifolds(effort, cloud, inputs.orbit, job.starts, compute)
    encoding = Encoding(fits, applied, inputs.by_class, job.points == "full", job.refine)
    reused = stages.encode_points(effort, cloud, encoding, compute)
    stages.summarise_errors(effort, cloud, encoding, job.points != "none")
    tally = Tally(cloud.points, reused, sum(cloud.rejected.values()), inputs.fingerprint)
    return publish(effort, tally, lifecycle.recorded(job))
