"""The Lyapunov flow."""

from prefect import flow

from flows import lifecycle
from flows.inspection import inspect_images
from flows.settings import LyapunovJob
from orbitlib.store.layout import Run
from tasks import lyapunov as stages
from tasks.runs import publish


@flow(name="orbit-lyapunov", flow_run_name="{job.name}", persist_result=False)
def lyapunov_flow(job: LyapunovJob) -> Run:
    """Compute each image's Lyapunov exponents, and summarise them by class."""
    inputs, compute = lifecycle.inputs_of(job, inspect_images), lifecycle.compute_of(job)
    with lifecycle.running(job, job.kind) as effort:
        listing = stages.list_inputs(effort, inputs.listing, job.limit, job.seed, compute)
        plan = stages.plan_shards(effort, listing, inputs.method, job.recompute)
        rejects = stages.compute_exponents(effort, plan, inputs.network, compute)
        tally = stages.gather_rows(effort, plan, rejects, lifecycle.guards_of(job), job.limit)
        stages.summarise_classes(effort)
        run = publish(effort, tally, lifecycle.recorded(job) | inputs.method.resolved)
    return lifecycle.finish(job, run)
