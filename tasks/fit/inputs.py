"""Look at a fit's inputs: its cloud, and any saved manifolds."""

from __future__ import annotations

import contextlib
import hashlib
import logging
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from orbitlib.errors import InputError
from orbitlib.files.locations import Location
from orbitlib.manifold.splits import METHOD_VERSION, SURFACE_VERSION, minimum_points
from orbitlib.readers.clouds import CloudPlan, plan_cloud, read_piece
from orbitlib.readers.clouds.formats.text.stream import TextTable
from orbitlib.readers.clouds.plan import stamp_of
from orbitlib.readers.clouds.table import listing
from orbitlib.settings import fingerprint
from orbitlib.store.fits import SavedManifold, list_manifolds
from orbitlib.store.layout import Run, Store
from orbitlib.store.missing import InputCount
from orbitlib.store.parts import read_part
from orbitlib.store.reuse.cloud_content import CloudContent
from orbitlib.store.takeover import take_over_fit
from tasks.fit.systems import in_working_system
from tasks.runs import ActiveRun, Tally

if TYPE_CHECKING:
    from orbitlib.manifold import OrbitAtlas, OrbitManifold
    from tasks.fit.settings import FitJob

_ALWAYS_HASHED = (
    *("seed", "features_from", "dim", "charts", "tolerance", "where", "fields", "encoder"),
    *("columns", "label", "labels", "id", "per_class", "standardize", "stable", "bounded"),
    *("refine", "integrator", "threshold", "max_steps", "starts"),
)
_log = logging.getLogger("orbitlib")


class CloudInputs:
    """Either `orbit` is to be fitted, or the `saved` manifolds are to be applied.

    `settings_stamp` is equal for equal settings, and `fingerprint` for equal content too. `files`
    also changes when equal features come in new files, whose rows may be in another order.
    """

    def __init__(self, job: FitJob) -> None:
        _log.info("Looking at %s.", job.features_from or ", ".join(job.clouds[:3]))
        self.job, content = job, None
        saved, by_class = _saved(Location.of(job.manifold)) if job.manifold else ([], job.per_class)
        if job.features_from:
            plan, content = _features(job, job.features_from)
        else:
            plan = in_working_system(_plan(job, saved), job, saved)
        _log.info("Columns: %s.", plan.description)
        _check(job, plan, saved)
        self.plan, self.saved, self.by_class, self.files = plan, saved, by_class, stamp_of(plan)
        self.orbit = None if saved else _unfitted(job)
        self._models = [(hashlib.sha256(m.file.read()).hexdigest(), m.label) for m in saved]
        self._tiles: CloudContent | None = None
        if content is None:
            self._tiles = CloudContent(job.store, job.name, plan, job.store.latest(job.name))
            content = self._tiles.tonight.digest
            if self._tiles.last and not job.dry_run:
                self._tiles.save()
        self._content = content
        self.settings_stamp = self._settings_stamp(job.points)
        self.fingerprint = fingerprint(self._content, self.settings_stamp)

    def _settings_stamp(self, points: str) -> str:
        settings = self.job.fingerprinted(_ALWAYS_HASHED) | {"points": points}
        is_surface = self.plan.dimension == 3 and self.job.dim in (2, "auto", None)
        version = SURFACE_VERSION if is_surface or self.job.is_atlas else METHOD_VERSION
        return fingerprint(settings, self._models, self.plan.columns, self.plan.crs, version)

    def is_fitted_like(self, run: Run) -> bool:
        """Whether that run's settings gave the same numbers, whichever of them it stored."""
        return run.settings_stamp == self._settings_stamp(run.settings["points"])

    def has_content_of(self, run: Run) -> bool:
        """`run` is the job's latest."""
        if self._tiles:
            is_same = self._tiles.last == self._tiles.tonight
        else:
            is_same = run.fingerprint == fingerprint(self._content, run.settings_stamp)
        return is_same and self._was_read_alike(run)

    def are_those_of(self, run: Run) -> bool:
        """An export knows the files by their dates, so new dates need a run to record them."""
        return self._has_results_of(run) and (not self._tiles or run.input_stamp == self.files)

    def _has_results_of(self, run: Run) -> bool:
        return run.settings_stamp == self.settings_stamp and self.has_content_of(run)

    def _was_read_alike(self, run: Run) -> bool:
        """A run that records no `header` may have misjudged a text file's first or last row.

        Counting the rows again shows that, and a note saves doing so every night.
        """
        note, pieces = self.job.store.root / "_checked" / f"{run.job}.counted", self.plan.pieces
        if "header" in run.settings or not any(isinstance(p.table, TextTable) for p in pieces):
            return True
        if note.read_if_present() == run.run_id.encode():
            return True
        counts = [(len(c.rows), len(c.rejects)) for piece in pieces for c in read_piece(piece)]
        is_alike = tuple(map(sum, zip(*counts, strict=True))) == (run.rows, run.rejected)
        if is_alike and not self.job.dry_run:
            note.write(run.run_id.encode())
        return is_alike

    def run(self, active: ActiveRun) -> Tally:
        draft, tiles, counts = active.draft, self._tiles, {}
        if tiles:
            tiles.save(draft.run_id)
        if tiles and tiles.last:
            counts["tile"] = InputCount(tiles.last.tiles, tiles.tonight.tiles)
            gone = tiles.last.tiles - tiles.tonight.tiles
            self.job.guards.check_vanished(gone, tiles.last.tiles, "tile")  # before any work
        if (last := draft.reusable) and last.manifest and self._has_results_of(last):
            take_over_fit(draft, last)
            stamps = (self.fingerprint, last.left_out, self.settings_stamp, self.files)
            tally = Tally(last.rows, last.rows, last.rejected, *stamps)
        else:
            from tasks.fit.stages import fit_cloud

            tally = fit_cloud(active, self)
        if draft.earlier:
            counts["point"] = InputCount(_points_read(draft.earlier[-1]), _points_read(tally))
            self.job.guards.check_losses(draft, counts)
        return tally

    def describe(self) -> list[str]:
        job, plan = self.job, self.plan
        rows = "" if plan.rows is None else f" with {plan.rows:,} rows"
        model = "an atlas" if job.is_atlas else f"{job.fields} fields"
        action = f"fit {model}, dim {job.dim or 2}" + (", to each class" if job.per_class else "")
        action = f"apply {len(self.saved)} saved manifolds" if self.saved else action
        found = f"found {len(plan.files):,} files{rows}"
        return [found, f"columns {plan.description}", f"would {action}"]


def _points_read(run: Run | Tally) -> int:
    return run.rows + run.rejected + (run.left_out or 0)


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


def _unfitted(job: FitJob) -> OrbitManifold | OrbitAtlas:
    from orbitlib.manifold import OrbitAtlas, OrbitManifold
    from orbitlib.manifold.charts.plan import AtlasOptions
    from orbitlib.manifold.options import FitOptions

    kind, options = (OrbitAtlas, AtlasOptions) if job.is_atlas else (OrbitManifold, FitOptions)
    given = job.model_dump(include=set(kind().get_params()) - {"device"}, exclude_none=True)
    orbit = kind(**given, random_state=job.seed)
    options.of(orbit.get_params())
    return orbit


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
    return plan(job.columns)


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
    if run.checkpoint:  # each part is of one checkpoint, and the last one's features are meant
        named = (read_part(part, ["checkpoint"])["checkpoint"][0].as_py() for part in parts)
        parts = [part for part, name in zip(parts, named, strict=True) if name == run.checkpoint]
    tables = (read_part(part, ["path", "label", "sha256"]) for part in parts)
    images = sorted(fingerprint(row) for table in tables for row in table.to_pylist())
    plan = plan_cloud(parts, ["features"], job.label or "label", job.id or "path", where=job.where)
    return plan, fingerprint(run.fingerprint, images)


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
