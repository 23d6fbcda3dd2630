"""The stages of a manifold run."""

from __future__ import annotations

import json
import logging
from collections.abc import Sequence
from typing import Any

from orbitlib.elevation import crs
from orbitlib.elevation.change import compare_grounds, in_one_system
from orbitlib.elevation.coverage import Coverage, compare_coverage
from orbitlib.elevation.ground import Ground
from orbitlib.errors import DamagedFile, InputError
from orbitlib.files.locations import Location
from orbitlib.manifold import OrbitAtlas, OrbitManifold, load_manifold
from orbitlib.manifold.splits import status_of
from orbitlib.readers.clouds.plan import stamp_of
from orbitlib.readers.clouds.table import NO_DATA, NOISE
from orbitlib.settings import fingerprint
from orbitlib.store.fits import SavedManifold, change_rows, models_of, write_index
from orbitlib.store.layout import Run
from orbitlib.store.missing import AREA, InputCount, MissingInputs
from orbitlib.store.parts import list_parts, read_part
from orbitlib.store.publishing import Draft
from orbitlib.store.reuse.clouds import Reuse
from orbitlib.store.schemas import table_of
from orbitlib.store.summaries import run_rows, summarise_fits, summarise_points
from tasks.cluster.context import Context
from tasks.cluster.placement import place
from tasks.cluster.workload import Workload
from tasks.fit.advice import advise
from tasks.fit.atlases import fit_atlases
from tasks.fit.cloud import ClassGroups, ReadCloud, count_of, grouped, read_sources
from tasks.fit.inputs import CloudInputs
from tasks.fit.measures import measure_classes, measure_fits
from tasks.fit.segments import Group, Segments
from tasks.fit.settings import FitJob
from tasks.fit.worker import (
    ClassModel,
    Encoding,
    Start,
    describe,
    encode_segments,
    fit_starts,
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
    # Scans of one site differ in density, so a survey is measured by its area, once it is fitted.
    saved = [each.orbit.has_heights for each in inputs.saved]
    is_survey = any(saved) if applied else job.is_atlas and inputs.plan.dimension == 3
    _missing(draft, inputs, None if is_survey else cloud.rows_read)
    earlier = _fits_of(active, last) if last and reuse >= Reuse.CHARTS else []
    if estimator is None:
        fits = copy_manifolds(cloud, inputs.saved)
    elif reuse is Reuse.MODELS:
        fits = earlier
    elif isinstance(estimator, OrbitAtlas):
        atlases = {fit.label: fit.model for fit in earlier if fit.model}
        fits = fit_atlases(active, cloud, estimator, atlases)
    else:
        fits = fit_manifolds(active, cloud, estimator, job.starts)
    fits = measure_fits(active, cloud, fits, job)
    encoding = Encoding(fits, applied, inputs.by_class, job.points == "full", job.refine)
    reused = encode_points(active, cloud, encoding)
    rows = summarise_errors(active, cloud, encoding, job)
    coverage, has_heights = None, any(fit.description.get("fields") == "spline" for fit in fits)
    for before in draft.earlier[-1:] if has_heights and not applied else ():
        if _is_new_scan(inputs, before) and _is_read_alike(inputs, cloud, before):
            coverage = measure_change(active, before, fits)
    draft.missing = _missing(draft, inputs, None if has_heights else cloud.rows_read, coverage)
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


def _missing(
    draft: Draft, inputs: CloudInputs, points: int | None, coverage: Coverage | None = None
) -> tuple[MissingInputs, ...]:
    """Of the tiles, and of the `points` and the area if they are given. Raises if too much is."""
    if not draft.earlier:
        return ()
    last = draft.earlier[-1]
    counts = {"tile": InputCount(last.tiles or 0, inputs.tiles)} if inputs.tiles else {}
    if points is not None:
        counts["point"] = InputCount(last.rows + last.rejected + (last.left_out or 0), points)
    if coverage:  # the week's losses are all held against one scan's area
        had = next((each.has for each in draft.missing if each.unit == AREA), coverage.area)
        counts[AREA] = InputCount(had, had + coverage.gain)
    return inputs.job.check_vanished(draft, counts)


def _is_new_scan(inputs: CloudInputs, last: Run) -> bool:
    """Nothing can have moved between two fits of the same files, by other settings or releases."""
    if inputs.key.settings_stamp == last.settings_stamp:
        return inputs.key.fingerprint != last.fingerprint
    return inputs.input_stamp != last.input_stamp


def _is_read_alike(inputs: CloudInputs, cloud: ReadCloud, last: Run) -> bool:
    """Whether the last run would have taken the same points from tonight's files. Releases before
    0.4 fitted noise and no-data values, and took no notice of headings."""
    plan, job = inputs.plan, inputs.job
    (fit,) = run_rows(job.store, "fits", last).head(1).to_pylist()
    is_alike = fit["columns"] == [*plan.columns] or set(fit["columns"] or ()) != set(plan.columns)
    if (last.release or "0.1.").startswith(("0.1.", "0.2.", "0.3.")):
        is_filtered = "classification" in (job.where or "").lower()
        is_alike &= not cloud.disowned[NO_DATA] and (is_filtered or not cloud.disowned[NOISE])
        if fit["input_crs"] and plan.input_crs and plan.pieces[0].table.crs is None:
            is_alike &= crs.rise_of(fit["input_crs"]) == crs.rise_of(plan.input_crs)
    if not is_alike:
        _log.warning(
            "The change since run %s was not measured. That run read such files differently, "
            "which would pass for movement.",
            last.run_id,
        )
    return is_alike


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
    active: ActiveRun, cloud: ReadCloud, encoding: Encoding, job: FitJob
) -> list[dict[str, Any]]:
    """Write every table of the run, and return the rows of `fits`."""
    draft, keep_points = active.draft, job.points != "none"
    parts = list_parts(cloud.segments.folder / "points")
    classes = summarise_points(parts, cloud.points).to_pylist()
    measured = summarise_fits(parts, cloud.points)
    rows, index = [], {}
    for fit in encoding.fits:
        row: dict[str, Any] = {"fit_id": fit.fit_id, "label": fit.label, "points": 0}
        row |= vars(cloud.naming) | fit.description | measured.get(fit.fit_id, {})
        if fit.description.get("vertical_rmse", 0) is None:  # it is no terrain
            row["vertical_rmse"] = None
        if fit.model is not None:
            errors = (row.get("test_error"), row.get("pca_error"))
            tested = row.get("test_points", 0)
            row["status"] = status_of(row["status"], *errors, row["radius"], tested)
            name = f"{fit.fit_id}.safetensors"
            (draft.pending("models") / name).write(fit.model.read())
            row["model_path"], index[name] = f"models/{draft.job}/{draft.run_id}/{name}", fit.label
        rows.append(row)
    if encoding.by_class:
        write_index(draft.pending("models"), index)
    draft.write("fits", table_of("fits", rows))
    if cloud.segments.per_class:
        dimensions = {row["label"]: row["intrinsic_dimension"] for row in rows}
    elif len(classes) == len(rows) == 1:
        dimensions = {classes[0]["label"]: rows[0]["intrinsic_dimension"]}
    else:
        counts = {each["label"]: each["count"] for each in classes}
        dimensions = measure_classes(active, cloud, counts, job.standardize)
    classes = [each | {"intrinsic_dimension": dimensions.get(each["label"])} for each in classes]
    draft.write("point_classes", table_of("point_classes", classes))
    for segment in cloud.rejected:
        draft.write("rejects", read_part(cloud.segments.rejects(segment)))
    if not cloud.rejected:
        draft.write("rejects", table_of("rejects", []))
    for part in parts if keep_points else []:
        draft.adopt("points", part)
    draft.expect("points", cloud.points if keep_points else 0)
    return rows


@stage
def measure_change(active: ActiveRun, last: Run, fits: Sequence[ClassModel]) -> Coverage | None:
    """Write `volumes` and `regions` of tonight's surface and the last, or why there are none."""
    draft = active.draft
    work = Workload[_Pair](
        "Comparing", "surfaces", _compare, (last.run_id,), name_of=lambda _: "scans"
    )
    try:
        pair = (models_of(draft.store, last), [fit.model for fit in fits if fit.model])
        ((_, (tables, coverage)),) = active.run(work, [pair], "cpu").results
    except DamagedFile as error:
        tables, coverage = _unmeasured(last.run_id, error), None
    for name, rows in tables.items():
        draft.write(name, table_of(name, rows))
    return coverage


def _compare(
    pairs: Sequence[_Pair], context: Context, since: str
) -> list[tuple[dict[str, Any], Coverage | None]]:
    coverage, names = None, ("The run before", "This fit")
    try:
        with context.computing():
            loaded = ([load_manifold(file) for file in files] for files in pairs[0])
            grounds = in_one_system(*map(Ground.of, loaded, names))
            coverage = compare_coverage(*grounds)
            return [(change_rows(compare_grounds(*grounds), since), coverage)]
    except InputError as error:
        return [(_unmeasured(since, error), coverage)]


def _unmeasured(since: str, error: Exception) -> dict[str, Any]:
    return {"volumes": [{"since": since, "unmeasured": str(error)}]}
