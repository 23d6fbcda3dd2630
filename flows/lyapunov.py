"""The Lyapunov flow."""

import logging
from typing import Any

from prefect import flow

from flows import lifecycle
from flows.jobs.images import index_of
from flows.jobs.models import CheckpointChanged
from flows.jobs.settings import LyapunovJob
from orbitlib.store.layout import Run
from tasks import lyapunov as stages
from tasks.runs import Tally, publish

_log = logging.getLogger("orbitlib")


@flow(name="orbit-lyapunov", flow_run_name="{job.name}", persist_result=False)
def lyapunov_flow(job: LyapunovJob, inspected: Any = None) -> Run:
    """Compute each image's Lyapunov exponents, and summarise them by class."""
    compute, guards = lifecycle.compute_of(job), lifecycle.guards_of(job)
    with lifecycle.running(job, inspected) as (active, inputs):
        models, rows, reused = inputs.models, 0, 0
        done: list[Any] = []
        parts = stages.list_inputs(
            active, inputs.listing, index_of(job), job.limit, job.seed, compute
        )
        for weights in models.weights:
            plan = stages.plan_shards(active, parts, weights.recipe, job.recompute)
            try:
                late = stages.compute_exponents(active, plan, weights.method, weights.load, compute)
            except CheckpointChanged as change:
                _log.warning("%s", change)
                continue
            counts = stages.gather_rows(active, plan, late)
            done, rows, reused = [*done, weights], rows + counts[0], reused + counts[1]
        rejected = stages.check_guards(active, parts, rows // max(len(done), 1), guards, job.limit)
        stages.summarise_classes(active, job.classes is not None)
        tally = Tally(rows, reused, rejected, models.fingerprint(done))
        run = publish(active, tally, lifecycle.recorded(job) | models.resolved(done))
    return lifecycle.finish(job, run)
