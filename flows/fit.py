"""The manifold flow."""

import logging
from statistics import fmean
from typing import Any

from prefect import flow

from flows import lifecycle
from flows.jobs.clouds import CloudInputs
from flows.jobs.settings import FitJob
from orbitlib.locations import Location
from orbitlib.manifold.orbit_atlas import OrbitAtlas, shortfall
from orbitlib.store.layout import Run
from orbitlib.store.summaries import run_rows
from tasks import fit as stages
from tasks.atlas import fit_atlases
from tasks.runs import ActiveRun, Tally, publish
from tasks.workers.clouds import Blocks
from tasks.workers.manifolds import Encoding

_log = logging.getLogger("orbitlib")


@flow(name="orbit-fit", flow_run_name="{job.name}", persist_result=False)
def fit_flow(job: FitJob, inspected: Any = None) -> Run:
    """Fit an orbit manifold or an atlas to a point cloud, or apply a saved one."""
    with lifecycle.running(job, inspected) as (active, inputs):
        run = lifecycle.unchanged(active, job, inputs.fingerprint) or _fit(active, job, inputs)
    return lifecycle.finish(job, run)


def _fit(active: ActiveRun, job: FitJob, inputs: CloudInputs) -> Run:
    # No GPU has been measured on a fit, whose small float64 steps probably run faster on a CPU.
    compute, applied = lifecycle.compute_of(job).on_cpus_unless_asked(), inputs.orbit is None
    folder = active.draft.work / f"{inputs.fingerprint}-{inputs.files}"
    blocks = Blocks(folder, inputs.plan.dimension, job.per_class and not applied, job.seed)
    cloud = stages.read_sources(active, inputs.plan, blocks, lifecycle.guards_of(job), compute)
    if inputs.orbit is None:
        fits = stages.copy_manifolds(cloud, inputs.saved)
    elif isinstance(inputs.orbit, OrbitAtlas):
        earlier = {} if job.recompute else _earlier_atlases(active, inputs)
        fits = fit_atlases(active, cloud, inputs.orbit, earlier, compute)
    else:
        fits = stages.fit_manifolds(active, cloud, inputs.orbit, job.starts, compute)
    fits = fits if applied else stages.measure_local_pca(active, cloud, fits, compute)
    encoding = Encoding(fits, applied, inputs.by_class, job.points == "full", job.refine)
    reused = stages.encode_points(active, cloud, encoding, compute)
    rows = stages.summarise_errors(active, cloud, encoding, job.points != "none")
    _advise(job, [row for row in rows if row.get("local_pca_error") is not None])
    rejected = sum(cloud.rejected.values())
    tally = Tally(
        cloud.points,
        reused,
        rejected,
        inputs.fingerprint,
        cloud.left_out,
        inputs.method,
        inputs.files,
    )
    return publish(active, tally, lifecycle.recorded(job))


def _earlier_atlases(active: ActiveRun, inputs: CloudInputs) -> dict[str | None, Location]:
    """The last run's, if it had these settings and is whole."""
    draft, last = active.draft, next(reversed(active.draft.earlier), None)
    if not last or draft.follows_damage or last.settings_stamp != inputs.method:
        return {}
    rows = run_rows(draft.store, "fits", last).to_table(["label", "model_path"]).to_pylist()
    return {row["label"]: draft.store.root / row["model_path"] for row in rows if row["model_path"]}


def _advise(job: FitJob, fits: list[dict[str, Any]]) -> None:
    if job.is_atlas:
        charts, reused = (sum(fit[name] for fit in fits) for name in ("charts", "charts_reused"))
        _log.info("Charts: %s fitted, %s reused.", f"{charts - reused:,}", f"{reused:,}")
        for fit in fits:
            if advice := shortfall(job.tolerance, job.charts, fit["charts"], fit["p95_error"]):
                _log.warning("%s%s", f"{fit['label']}: " * job.per_class, advice)
    elif fits:
        orbit, planes = (fmean(f[name] for f in fits) for name in ("test_error", "local_pca_error"))
        _log.info(
            "One orbit's held-out error is %.3g, and local PCA's is %.3g. For a closer fit, try an "
            "atlas: --charts 128, or --tolerance DISTANCE.",
            *(orbit, planes),
        )
