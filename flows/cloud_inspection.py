"""Look at a fit's inputs, so that what is wrong with them shows before Ray or Prefect start."""

from __future__ import annotations

import contextlib
import hashlib
import logging
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from flows.inspection import check_destination
from flows.settings import FitJob, GuardedJob
from orbitlib.errors import InputError
from orbitlib.locations import Location
from orbitlib.manifold.splits import METHOD_VERSION, minimum_points
from orbitlib.readers.clouds import CloudPlan, plan_cloud, read_piece
from orbitlib.store.fingerprints import fingerprint
from orbitlib.store.layout import Store
from orbitlib.store.manifold_sets import SavedManifold, list_manifolds
from orbitlib.store.parts import read_part

if TYPE_CHECKING:
    from orbitlib.manifold import OrbitManifold

_log = logging.getLogger("orbitlib")


@dataclass(frozen=True)
class CloudInputs:
    """Either `orbit` is to be fitted, or the `saved` manifolds are to be applied.

    `fingerprint` is equal for equal content and settings. `files` also changes when equal
    features come in new files, whose rows may be in another order.
    """

    plan: CloudPlan
    orbit: OrbitManifold | None
    saved: list[SavedManifold]
    by_class: bool
    fingerprint: str
    files: str


def inspect_cloud(job: FitJob) -> CloudInputs:
    check_destination(job)
    saved, by_class = _saved(Location.of(job.manifold)) if job.manifold else ([], job.per_class)
    content = None
    if job.features_from:
        plan, content = _features(job, job.features_from)
    else:
        plan = _plan(job, saved)
    _log.info("Columns: %s.", plan.description)
    for manifold in saved:
        if manifold.orbit.n_features_in_ != plan.dimension:
            raise InputError(
                f"{manifold.file} was fitted to {manifold.orbit.n_features_in_} coordinates, but "
                f"the cloud has {plan.dimension}. Choose the same ones with --columns."
            )
    dim = job.dim if isinstance(job.dim, int) else 1
    if not saved and dim >= plan.dimension:
        raise InputError(
            f"--dim {job.dim} must be below the number of coordinates, which is {plan.dimension}."
        )
    _require_points(plan, 1 if saved else minimum_points(dim))

    files = fingerprint(
        [(f.location, f.size, f.mtime_ns) for f in (*plan.files, plan.labels_file) if f]
    )
    settings = job.model_dump(exclude={*GuardedJob.model_fields, "clouds", "manifold"} - {"seed"})
    models = [(hashlib.sha256(m.file.read()).hexdigest(), m.label) for m in saved]
    whole = fingerprint(content or files, settings, models, METHOD_VERSION)
    return CloudInputs(plan, None if saved else _unfitted(job), saved, by_class, whole, files)


def _saved(path: Location) -> tuple[list[SavedManifold], bool]:
    from orbitlib.manifold import OrbitManifold

    labels, by_class = list_manifolds(path)
    return [
        SavedManifold(file, label, OrbitManifold.load(file)) for file, label in labels.items()
    ], by_class


def _unfitted(job: FitJob) -> OrbitManifold:
    from orbitlib.manifold import OrbitManifold
    from orbitlib.manifold.settings import Settings

    names = set(OrbitManifold().get_params()) - {"device"}
    given: dict[str, Any] = job.model_dump(include=names, exclude_none=True)
    orbit = OrbitManifold(**given, random_state=job.seed)
    Settings.of(orbit.get_params())
    return orbit


def _plan(job: FitJob, saved: list[SavedManifold]) -> CloudPlan:
    def plan(columns: Any) -> CloudPlan:
        return plan_cloud(job.clouds, columns, job.label, job.id, job.labels)

    names = list(getattr(saved[0].orbit, "feature_names_in_", [])) if saved else []
    if names and not job.columns:
        with contextlib.suppress(InputError):
            return plan(names)
        _log.warning("The manifold's columns (%s) are not in the cloud.", ", ".join(names[:10]))
    return plan(job.columns)


def _features(job: FitJob, source: str) -> tuple[CloudPlan, str]:
    """The latest features, and a name for their content that a night without changes keeps."""
    store = Store.existing(job.out)
    run = store.find(source)
    if not run.settings.get("features"):
        raise InputError(f'Job "{source}" stored no features. Run it with --features.')
    parts = store.parts("lyapunov", run)
    tables = (read_part(part, ["path", "label", "sha256"]) for part in parts)
    images = sorted(fingerprint(row) for table in tables for row in table.to_pylist())
    plan = plan_cloud(parts, ["features"], job.label or "label", job.id or "path")
    return plan, fingerprint(run.fingerprint, images)


def _require_points(plan: CloudPlan, fewest: int) -> None:
    found = 0
    for piece in plan.pieces:
        for chunk in read_piece(piece):
            found += len(chunk.rows)
            if found >= fewest:
                return
    raise InputError(
        f"{plan.files[0].location}: too few points: {found} have finite coordinates, and at least "
        f"{fewest} are needed. Give more points, or lower --dim."
    )
