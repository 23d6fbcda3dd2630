"""A fit's inputs: its cloud, in the reference system to work in, and any saved manifolds."""

from __future__ import annotations

import contextlib
import hashlib
import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from orbitlib.elevation import crs
from orbitlib.errors import InputError
from orbitlib.files.locations import Location
from orbitlib.manifold.splits import METHOD_VERSION, SURFACE_VERSION, minimum_points
from orbitlib.readers.clouds import CloudPlan, plan_cloud, read_piece
from orbitlib.readers.clouds.headings import has_letters, in_map_order, meaning_of
from orbitlib.readers.clouds.plan import READING_VERSION, stamp_of
from orbitlib.readers.clouds.table import listing
from orbitlib.settings import fingerprint
from orbitlib.store.fits import SavedManifold, list_manifolds
from orbitlib.store.layout import Run, Store
from orbitlib.store.parts import read_part
from orbitlib.store.reuse.clouds import CloudDigests, FitKey, Reuse
from tasks.fit.settings import FitJob
from tasks.job import Inputs

if TYPE_CHECKING:
    from orbitlib.manifold import OrbitAtlas, OrbitManifold

_MAP_COORDINATE = 10_000
_log = logging.getLogger("orbitlib")


class CloudInputs(Inputs):
    """Either the `estimator` is to be fitted, or the `saved` manifolds are to be applied."""

    def __init__(self, job: FitJob, earlier: Sequence[Run]) -> None:
        _log.info("Looking at %s.", job.features_from or ", ".join(job.clouds[:3]))
        saved, by_class = _saved(Location.of(job.manifold)) if job.manifold else ([], job.per_class)
        if job.features_from:
            plan, content = _features(job, job.features_from)
        else:
            plan = _in_working_system(_plan(job, saved), job, saved)
        _log.info("Columns: %s.", plan.description)
        _check(job, plan, saved)
        self.job, self.plan, self.saved, self.by_class = job, plan, saved, by_class
        if job.features_from:  # their files are the store's own, and are new with each run
            self._digests, self.tiles, files = None, None, content
        else:
            self._digests = CloudDigests(job.store.root / "_index" / job.name / "clouds.json", plan)
            content, self.tiles, files = self._digests.content, len(plan.files), stamp_of(plan)
        settings = _settings_stamp(job, plan, saved)
        self.key = FitKey(settings, fingerprint(settings, content), job.points)
        self.input_stamp = files

    def is_unchanged_since(self, run: Run) -> bool:
        return self.key.reuse_of(run) is Reuse.RUN

    def restamped(self, run: Run) -> Run:
        """`orbit export` reads the files again, wherever they lie now."""
        places = self.job.model_dump(mode="json", include={"clouds", "labels", "manifold"})
        return replace(run, settings=run.settings | places, input_stamp=self.input_stamp)

    def save_index(self) -> None:
        if self._digests:
            self._digests.save()

    def estimator(self) -> OrbitManifold | OrbitAtlas | None:
        """Unfitted, and with its options checked. This loads torch."""
        if self.saved:
            return None
        from orbitlib.manifold import OrbitAtlas, OrbitManifold
        from orbitlib.manifold.charts.plan import AtlasOptions
        from orbitlib.manifold.options import FitOptions

        job = self.job
        kind, options = (OrbitAtlas, AtlasOptions) if job.is_atlas else (OrbitManifold, FitOptions)
        given = job.model_dump(include=set(kind().get_params()) - {"device"}, exclude_none=True)
        unfitted = kind(**given, random_state=job.seed)
        options.of(unfitted.get_params())
        return unfitted

    def describe(self) -> list[str]:
        job, plan = self.job, self.plan
        rows = "" if plan.rows is None else f" with {plan.rows:,} rows"
        model = "an atlas" if job.is_atlas else f"{job.fields} fields"
        action = f"fit {model}, dim {job.dim or 2}" + (", to each class" if job.per_class else "")
        action = f"apply {len(self.saved)} saved manifolds" if self.estimator() is None else action
        found = f"found {len(plan.files):,} files{rows}"
        return [found, f"columns {plan.description}", f"would {action}"]


def _settings_stamp(job: FitJob, plan: CloudPlan, saved: list[SavedManifold]) -> str:
    models = [(hashlib.sha256(each.file.read()).hexdigest(), each.label) for each in saved]
    is_surface = plan.dimension == 3 and job.dim in (2, "auto", None)
    version = SURFACE_VERSION if is_surface or job.is_atlas else METHOD_VERSION
    return fingerprint(
        job.fingerprinted(), models, plan.columns, plan.crs, version, READING_VERSION
    )


def _check(job: FitJob, plan: CloudPlan, saved: list[SavedManifold]) -> None:
    for manifold in saved:
        if manifold.orbit.n_features_in_ != plan.dimension:
            raise InputError(
                f"{manifold.file} was fitted to {manifold.orbit.n_features_in_} coordinates, but "
                f"the cloud has {plan.dimension}. Choose the same ones with --columns."
            )
    if not (job.dim or saved) and plan.dimension != 3:
        raise InputError(
            f"The cloud has {plan.dimension} coordinates, so give --dim, the manifold's dimension. "
            "Or choose the x, y and z of a surface with --columns."
        )
    dim = job.dim if isinstance(job.dim, int) else 2 if job.is_atlas else 1
    if not saved and dim >= plan.dimension:
        raise InputError(
            f"--dim {job.dim} must be below the number of coordinates, which is {plan.dimension}."
        )
    _require_points(plan, 1 if saved else minimum_points(dim))


def _saved(path: Location) -> tuple[list[SavedManifold], bool]:
    from orbitlib.manifold import load_manifold

    labels, by_class = list_manifolds(path)
    return [
        SavedManifold(file, label, load_manifold(file)) for file, label in labels.items()
    ], by_class


def _plan(job: FitJob, saved: list[SavedManifold]) -> CloudPlan:
    def plan(columns: Any) -> CloudPlan:
        choices = (job.label, job.id, job.labels, job.where, job.header, job.crs)
        return plan_cloud(job.clouds, columns, *choices)

    names = list(getattr(saved[0].orbit, "feature_names_in_", [])) if saved else []
    if names and not job.columns:
        with contextlib.suppress(InputError):
            return plan(names)
        # Numbered columns have only their order, in which x, y and z come by custom.
        found = plan(None)
        if _are_in_order(names) and _are_in_order(found.columns):
            return found
        raise InputError(
            f"{saved[0].file} was fitted to the columns {listing(names)}, but the cloud has "
            f"{listing(found.columns)}. Name those that correspond, in order, with --columns."
        )
    found = plan(job.columns)
    # A surface is fitted as east, north and up. Only x, y and z are taken in the order asked for.
    order = in_map_order(found.columns)
    is_settled = has_letters(order) or order == [*found.columns] or names != in_map_order(names)
    return found if is_settled else plan(order)


def _are_in_order(columns: Sequence[str]) -> bool:
    """Whether they are x, y and z, columns without names, or one column of whole vectors."""
    names = [name.lower() for name in columns]
    return len(names) == 1 or names in (
        ["x", "y", "z"][: len(names)],
        [*map(str, range(len(names)))],
    )


def _features(job: FitJob, source: str) -> tuple[CloudPlan, str]:
    """The latest features, and a name for their content that a night without changes keeps."""
    store = Store.existing(job.out)
    run = store.find(source)
    if not run.settings.get("features"):
        raise InputError(f'Job "{source}" stored no features. Run it with --features.')
    parts = store.parts("lyapunov", run)
    if run.checkpoint:  # each part is of one checkpoint, by default the last
        _log.info("Taking the features under checkpoint %s.", run.checkpoint)
        named = (read_part(part, ["checkpoint"])["checkpoint"][0].as_py() for part in parts)
        parts = [part for part, name in zip(parts, named, strict=True) if name == run.checkpoint]
    tables = (read_part(part, ["path", "label", "sha256"]) for part in parts)
    images = sorted(fingerprint(row) for table in tables for row in table.to_pylist())
    plan = plan_cloud(parts, ["features"], job.label or "label", job.id or "path", where=job.where)
    chosen = [run.checkpoint] if "@" in source else []
    return plan, fingerprint(run.fingerprint, images, *chosen)


def _require_points(plan: CloudPlan, fewest: int) -> None:
    found = left_out = 0
    for piece in plan.pieces:
        for chunk in read_piece(piece):
            found, left_out = found + len(chunk.rows), left_out + chunk.left_out
            if found >= fewest:
                return
    if left_out:
        raise InputError(
            f"--where leaves out {left_out:,} points and keeps {found}, but at least {fewest} are "
            "needed. Check the condition."
        )
    raise InputError(
        f"{plan.files[0].location}: too few points: {found} have finite coordinates, and at least "
        f"{fewest} are needed. Give more points, or lower --dim."
    )


def _in_working_system(plan: CloudPlan, job: FitJob, saved: list[SavedManifold]) -> CloudPlan:
    """The cloud in one linear unit, and in the system of any `saved` fits."""
    working = plan.linear()
    for manifold in saved:
        working = _as_fitted(plan, working, manifold, is_asked=bool(job.crs))
    if working.crs != plan.pieces[0].system:
        names = map(crs.name_of, (plan.pieces[0].system, working.crs))
        _log.info("Converting from %s to %s.", *names)
    if not (working.crs or saved or job.standardize):
        _refuse_degrees(plan)
        _refuse_depths(plan)
    return working


def _as_fitted(
    plan: CloudPlan, working: CloudPlan, saved: SavedManifold, is_asked: bool
) -> CloudPlan:
    system, source = saved.orbit.crs_, saved.orbit.input_crs_
    fitted = f"{saved.file} was fitted to {crs.name_of(source or system)}"
    if plan.crs is None and source and source != system:
        raise InputError(f"{fitted}, and the cloud states no system. State it with --crs.")
    if plan.crs is None or not crs.parsed(system):
        return working
    if source is None and working.crs != plan.crs and plan.dimension > 2:
        raise InputError(f"{fitted} without converting it to one linear unit. Fit it anew.")
    own = working.crs if crs.is_earth_centred(plan.crs) else plan.crs
    is_other = crs.differ(own, system) and crs.differ(own, source or system)
    if is_other and not is_asked:
        raise InputError(
            f"{fitted}, but the cloud is in {crs.name_of(plan.crs)}. Convert it by giving the "
            "fit's system to --crs, or fit it anew."
        )
    return plan.converted(system)


def _refuse_degrees(plan: CloudPlan) -> None:
    """No scan of a surface is a hundred times as high as it is wide, within one unit of plan."""
    if plan.dimension != 3 or (chunk := next(read_piece(plan.pieces[0]), None)) is None:
        return
    if len(chunk.points) < 20:
        return
    low, high = np.quantile(chunk.points, [0.05, 0.95], axis=0)
    width, height = (high - low)[:2].max(), (high - low)[2]
    is_headed = "longitude" in map(meaning_of, plan.pieces[0].choice.headings)
    is_tall = 0 < 100 * width < min(height, 100) and 10 * width < np.abs(low[:2]).max()
    if (is_headed or is_tall) and np.abs(low[:2]).max() <= (360 if is_headed else 180):
        raise InputError(
            f"{plan.files[0].location}: it is {width:.2g} wide and {height:.2g} high, so it seems "
            "to be in degrees. State its system, as in --crs EPSG:4326, with the longitude first. "
            "For columns of other kinds, pass --standardize."
        )


def _refuse_depths(plan: CloudPlan) -> None:
    """Soundings taken for heights turn cut into fill. A camera's x, y and depth are no survey."""
    tile = plan.pieces[0].tile
    if plan.dimension != 3 or not tile.holds_depths or tile.place is None:
        return
    if not has_letters(plan.columns) or np.abs(tile.place[:2]).max() > _MAP_COORDINATE:
        raise InputError(
            f'{tile.file.location}: "{tile.choice.headings[2]}" grows downwards, and becomes a '
            "height only in a reference system. State it with --crs, or write the depths as "
            "negative numbers. For columns of other kinds, pass --standardize."
        )
