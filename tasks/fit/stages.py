"""The stages of a manifold run."""

from __future__ import annotations

import json
import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from orbitlib.elevation import crs
from orbitlib.elevation.change import compare_grounds
from orbitlib.elevation.ground import Ground
from orbitlib.errors import InputError
from orbitlib.files.locations import Location
from orbitlib.manifold import OrbitAtlas, OrbitManifold, load_manifold
from orbitlib.manifold.splits import status_of
from orbitlib.readers.clouds.plan import stamp_of
from orbitlib.settings import fingerprint
from orbitlib.store.fits import SavedManifold, change_rows, models_of, write_index
from orbitlib.store.layout import Run
from orbitlib.store.missing import InputCount
from orbitlib.store.parts import list_parts, read_part
from orbitlib.store.publishing import Draft
from orbitlib.store.reuse.clouds import Reuse
from orbitlib.store.schemas import table_of
from orbitlib.store.summaries import run_rows, summarise_fits, summarise_points
from tasks.cluster.context import Context
from tasks.cluster.placement import place
from tasks.cluster.policy import Sizing
from tasks.cluster.workload import Workload
from tasks.fit.advice import advise
from tasks.fit.atlases import fit_atlases
from tasks.fit.cloud import ClassGroups, ReadCloud, count_of, grouped, read_sources
from tasks.fit.inputs import CloudInputs
from tasks.fit.segments import Group, Segments
from tasks.fit.worker import (
    ClassModel,
    Encoding,
    Start,
    describe,
    encode_segments,
    fit_starts,
    measure_planes,
)
from tasks.runs import ActiveRun, RunRecord, stage

_Pair = tuple[list[Location], list[Location]]
_log = logging.getLogger("orbitlib")


def fit_cloud(active: ActiveRun, inputs: CloudInputs) -> RunRecord:
    job, key, draft, estimator = inputs.job, inputs.key, active.draft, inputs.estimator()
    last, reuse, applied = draft.reusable, key.reuse_of(draft.reusable), estimator is None
    inputs.save_index()

    # Equal features may come in new files, whose rows are in another order.
    folder = draft.work / fingerprint(key, stamp_of(inputs.plan))
    segments = Segments(folder, inputs.plan.dimension, job.per_class and not applied, job.seed)
    cloud = read_sources(active, inputs.plan, segments, job)
    _check_vanished(draft, inputs, cloud.rows_read)
    earlier = _fits_of(active, last) if last and reuse >= Reuse.CHARTS else []
    if estimator is None:
        fits = copy_manifolds(cloud, inputs.saved)
    elif reuse is Reuse.MODELS:
        fits = earlier
    elif isinstance(estimator, OrbitAtlas):
        atlases = {fit.label: fit.model for fit in earlier if fit.model}
        fits = measure_local_pca(active, cloud, fit_atlases(active, cloud, estimator, atlases))
    else:
        fits = measure_local_pca(active, cloud, fit_manifolds(active, cloud, estimator, job.starts))
    encoding = Encoding(fits, applied, inputs.by_class, job.points == "full", job.refine)
    reused = encode_points(active, cloud, encoding)
    rows = summarise_errors(active, cloud, encoding, job.points != "none")
    if last and not applied and _is_new_scan(inputs, last):
        measure_change(active, last, fits)
    advise(job, inputs.plan, rows)
    return RunRecord(
        cloud.points,
        reused,
        sum(cloud.rejected.values()),
        key.fingerprint,
        key.settings_stamp,
        inputs.input_stamp,
        cloud.left_out,
        inputs.tiles,
    )


def _rows_read(run: Run) -> int:
    return run.rows + run.rejected + (run.left_out or 0)


def _check_vanished(draft: Draft, inputs: CloudInputs, rows_read: int) -> None:
    for last in draft.earlier[-1:]:
        tiles = {"tile": InputCount(last.tiles or 0, inputs.tiles)} if inputs.tiles else {}
        points = {"point": InputCount(_rows_read(last), rows_read)}
        inputs.job.check_vanished(draft, tiles | points)


def _is_new_scan(inputs: CloudInputs, last: Run) -> bool:
    """Nothing can have moved between two fits of the same files, by other settings or releases."""
    if inputs.key.settings_stamp == last.settings_stamp:
        return inputs.key.fingerprint != last.fingerprint
    return inputs.input_stamp != last.input_stamp


def _fits_of(active: ActiveRun, run: Run) -> list[ClassModel]:
    """That run's manifolds, described as if tonight had taken them over whole."""
    store, fits = active.draft.store, []
    for row in run_rows(store, "fits", run).to_table().to_pylist():
        model = store.root / row["model_path"] if row["model_path"] else None
        row["charts_reused"] = row["charts"]
        fits.append(ClassModel(row["fit_id"], row["label"], model, row))
    return fits


@stage
def fit_manifolds(
    active: ActiveRun, cloud: ReadCloud, orbit: OrbitManifold, starts: int | None
) -> list[ClassModel]:
    """Independent starts for each class, of which the best on validation is kept."""
    classes, folder = ClassGroups.of(cloud, orbit.dim), cloud.segments.folder / "starts"
    # A rerun on a cluster of another size makes the same starts, and so finds the same manifold.
    if not (decided := folder / "count").exists():
        each = place(active.compute).capacity() // len(classes.fittable)
        decided.write(b"%d" % (starts or max(1, each)))
    attempts = {
        label: [Start(name, number, groups, folder) for number in range(int(decided.read()))]
        for label, (name, groups) in classes.fittable.items()
    }
    pending = [s for group in attempts.values() for s in group if not s.file("json").exists()]
    pending.sort(key=lambda start: -count_of(start.groups))
    shared = (cloud.segments, orbit, cloud.naming)
    active.run(Workload[Start]("Fitting", "starts", fit_starts, shared), pending)
    return classes.fits({label: best for label, own in attempts.items() if (best := _best(own))})


def _best(starts: list[Start]) -> tuple[Location, dict[str, Any]] | None:
    found = ((start.file("safetensors"), json.loads(start.file("json").read())) for start in starts)
    fitted = [(file, described) for file, described in found if "unfit" not in described]
    return min(fitted, key=lambda pair: pair[1]["validation_error"], default=None)


@stage
def measure_local_pca(
    active: ActiveRun, cloud: ReadCloud, fits: Sequence[ClassModel]
) -> list[ClassModel]:
    """The fits, each with the error of the yardstick on the same points."""
    groups = grouped(cloud.groups, lambda group: group.label)
    items = [(fit.description["dim"], groups[fit.label]) for fit in fits if fit.model]
    work = Workload[tuple[int, list[Group]]](
        "Measuring local PCA",
        "classes",
        measure_planes,
        (cloud.segments,),
        Sizing(largest=64),
        name_of=lambda item: f"class {item[1][0].label}",
    )
    outcome = active.run(work, items, "cpu", share_cores=True)
    errors = {own[0].label: error for (_, own), error in outcome.results}
    return [
        replace(fit, description=fit.description | {"local_pca_error": errors.get(fit.label)})
        for fit in fits
    ]


@stage
def copy_manifolds(cloud: ReadCloud, saved: Sequence[SavedManifold]) -> list[ClassModel]:
    """Put manifolds that are to be applied in the store, where every worker can see them."""
    fits = []
    for number, manifold in enumerate(saved):
        copy = cloud.segments.folder / "applied" / f"{number}.safetensors"
        copy.write(manifold.file.read())
        description = describe(manifold.orbit) | {"status": "applied"}
        if not cloud.naming.crs:
            system = manifold.orbit.crs_
            description |= {"crs": system, "input_crs": system, "unit": crs.unit_of(system)}
        fits.append(ClassModel(f"fit-{number:04d}", manifold.label, copy, description))
    return fits


@stage
def encode_points(active: ActiveRun, cloud: ReadCloud, encoding: Encoding) -> int:
    """Returns how many points an interrupted run had encoded."""
    segments = grouped(cloud.groups, lambda group: group.segment)
    pending = [
        g for segment, g in segments.items() if not encoding.part(cloud.segments, segment).exists()
    ]
    shared = (cloud.segments, encoding)
    work = Workload[list[Group]](
        "Encoding", "segments", encode_segments, shared, name_of=lambda g: f"segment {g[0].segment}"
    )
    active.run(work, pending)
    return cloud.points - sum(map(count_of, pending))


@stage
def summarise_errors(
    active: ActiveRun, cloud: ReadCloud, encoding: Encoding, keep_points: bool
) -> list[dict[str, Any]]:
    """Write every table of the run, and return the rows of `fits`."""
    draft = active.draft
    parts = list_parts(cloud.segments.folder / "points")
    classes, measured = summarise_points(parts, cloud.points), summarise_fits(parts, cloud.points)
    rows, index = [], {}
    for fit in encoding.fits:
        row: dict[str, Any] = {"fit_id": fit.fit_id, "label": fit.label, "points": 0}
        row |= vars(cloud.naming) | fit.description | measured.get(fit.fit_id, {})
        if fit.description.get("vertical_rmse", 0) is None:  # it is no terrain
            row["vertical_rmse"] = None
        if fit.model is not None:
            errors = (row.get("test_error"), row.get("pca_error"))
            row["status"] = status_of(row["status"], *errors, row["radius"], row["points"] / 10)
            name = f"{fit.fit_id}.safetensors"
            (draft.pending("models") / name).write(fit.model.read())
            row["model_path"], index[name] = f"models/{draft.job}/{draft.run_id}/{name}", fit.label
        rows.append(row)
    if encoding.by_class:
        write_index(draft.pending("models"), index)
    draft.write("fits", table_of("fits", rows))
    draft.write("point_classes", classes)
    for segment in cloud.rejected:
        draft.write("rejects", read_part(cloud.segments.rejects(segment)))
    if not cloud.rejected:
        draft.write("rejects", table_of("rejects", []))
    for part in parts if keep_points else []:
        draft.adopt("points", part)
    return rows


@stage
def measure_change(active: ActiveRun, last: Run, fits: Sequence[ClassModel]) -> None:
    """Write `volumes` and `regions`, if tonight's fit and the last are both blended surfaces."""
    draft, tonight = active.draft, [fit for fit in fits if fit.model]
    if any(f.description["fields"] != "spline" for f in tonight):
        return
    pair = (models_of(draft.store, last), [fit.model for fit in tonight if fit.model])
    work = Workload[_Pair](
        "Comparing", "surfaces", _compare, (last.run_id,), name_of=lambda _: "scans"
    )
    ((_, tables),) = active.run(work, [pair], "cpu").results
    if isinstance(tables, str):
        _log.warning("The change since run %s was not measured. %s", last.run_id, tables)
        return
    for name, rows in tables.items():
        draft.write(name, table_of(name, rows))


def _compare(pairs: Sequence[_Pair], context: Context, since: str) -> list[dict[str, Any] | str]:
    """The rows of each table, or why there are none."""
    try:
        with context.computing():
            before, after = (Ground.of(list(map(load_manifold, each)), "It") for each in pairs[0])
            return [change_rows(compare_grounds(before, after), since)]
    except InputError as error:
        return [str(error)]
