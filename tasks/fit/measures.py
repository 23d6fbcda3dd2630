"""What is measured beside a fit: its yardsticks, its cross-fitted errors, and its cloud's
intrinsic dimension."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from orbitlib.files.locations import Location
from orbitlib.manifold import load_manifold
from orbitlib.manifold.cross_fitting import MOST_POINTS, cross_fitted_errors
from orbitlib.manifold.dimension import FEWEST_POINTS, SAMPLE, intrinsic_dimension
from orbitlib.manifold.estimator import ManifoldEstimator
from orbitlib.manifold.local_pca import PLANES, local_pca_errors
from orbitlib.manifold.splits import BEHIND_LOCAL_PCA, SPLITS, point_hashes
from orbitlib.manifold.stream import Moments
from orbitlib.manifold.yardsticks import beats_pca, is_behind_local_pca
from orbitlib.store.parts import read_part, write_part
from tasks.cluster.context import Context
from tasks.cluster.policy import Sizing
from tasks.cluster.workload import Workload
from tasks.fit.cloud import ReadCloud, count_of, grouped
from tasks.fit.segments import Group, Segments, SegmentStream
from tasks.fit.settings import FitJob
from tasks.fit.worker import ClassModel
from tasks.runs import ActiveRun, stage

_PLANE_POINTS = 131_072
_SAMPLE_VALUES = 2**23
_MOST_CLASSES = 1024
_VALUES_A_READ = 2**15
"""Reading a row by itself takes about as long as reading this many more values with it."""

_Fit = tuple[ClassModel, Sequence[Group]]
_Class = tuple[str | None, int]


@stage
def measure_fits(
    active: ActiveRun, cloud: ReadCloud, fits: Sequence[ClassModel], job: FitJob
) -> list[ClassModel]:
    """The fits, described further. Saved fits by class have no points of their own yet."""
    if job.manifold:
        items = [] if fits[1:] else [(fits[0], cloud.groups)]
    else:
        groups = grouped(cloud.groups, lambda group: group.label)
        items = [(fit, groups[fit.label]) for fit in fits]
    work = Workload[_Fit](
        "Measuring",
        "fits",
        _measure_fits,
        (cloud.segments, job),
        Sizing(largest=64),
        name_of=lambda item: item[0].fit_id,
    )
    outcome = active.run(work, items, "cpu", share_cores=True)
    measured = {fit.fit_id: fit for _, fit in outcome.results}
    return [measured.get(fit.fit_id, fit) for fit in fits]


def _measure_fits(
    items: Sequence[_Fit], context: Context, segments: Segments, job: FitJob
) -> list[ClassModel]:
    fits = []
    for fit, groups in items:
        cloud, most = SegmentStream(segments, groups, context), _most(segments, _PLANE_POINTS)
        splits = [cloud.sample(split, most) for split in range(len(SPLITS))]
        points, errors = np.concatenate([each[:SAMPLE] for each in splits]), None
        with context.computing():
            row = fit.description | {"intrinsic_dimension": _dimension(points, job.standardize)}
            if fit.model and not job.manifold:
                model = load_manifold(fit.model)
                row |= _yardsticks(model, splits[0], splits[2], fit.description["status"])
                if job.points != "none" and len(points) == count_of(groups) <= MOST_POINTS:
                    file = segments.folder / "cross-fitted" / f"{fit.fit_id}.parquet"
                    errors = file if file.exists() else _cross_fit(model, points, file, context)
        fits.append(replace(fit, description=row, cross_fitted=errors))
    return fits


def _most(segments: Segments, points: int) -> int:
    return max(1, min(points, _SAMPLE_VALUES // segments.dimension))


def _dimension(points: np.ndarray, standardize: bool) -> float | None:
    return intrinsic_dimension(points / Moments.of(points).units(True) if standardize else points)


def _yardsticks(
    model: ManifoldEstimator, train: np.ndarray, test: np.ndarray, status: str
) -> dict[str, Any]:
    if not len(test):
        return {"beats_pca": False, "behind_local_pca": False}
    is_behind = is_behind_local_pca(model, train, test)
    # An atlas is as coarse as it was asked to be, so its status is against as many planes.
    cells = model.n_charts_ or PLANES
    is_poor = is_behind and (cells >= PLANES or is_behind_local_pca(model, train, test, cells))
    return {
        "status": BEHIND_LOCAL_PCA if is_poor and status == "fitted" else status,
        "local_pca_error": float(local_pca_errors(train, test, model.dim_).mean()),
        "beats_pca": beats_pca(model, test),
        "behind_local_pca": is_behind,
    }


def _cross_fit(
    model: ManifoldEstimator, points: np.ndarray, file: Location, context: Context
) -> Location | None:
    hashes = point_hashes(points, 0)
    order = np.argsort(hashes)  # so that the order of the cloud's rows changes nothing
    if (errors := cross_fitted_errors(model, points[order], context.alive)) is None:
        return None
    write_part(file, pa.table({"hash": hashes[order], "error": errors}))
    return file


def measure_classes(
    active: ActiveRun, cloud: ReadCloud, counts: dict[str | None, int], standardize: bool
) -> dict[str | None, float | None]:
    """The intrinsic dimension of each class of a cloud that was read without regard to them."""
    segments = cloud.segments
    values = min(max(counts.values()), _most(segments, SAMPLE)) * segments.dimension
    together = int(np.clip(4 * _SAMPLE_VALUES // values, 1, _MOST_CLASSES))
    work = Workload[_Class](
        "Measuring",
        "classes",
        _measure_classes,
        (segments, sorted({group.segment for group in cloud.groups}), standardize),
        Sizing(first=together, smallest=together, largest=together),
        name_of=lambda item: f"class {item[0]}",
    )
    items = [(label, count) for label, count in counts.items() if count >= FEWEST_POINTS]
    outcome = active.run(work, items, "cpu", share_cores=True)
    return {label: dimension for (label, _), dimension in outcome.results}


def _measure_classes(
    classes: Sequence[_Class],
    context: Context,
    segments: Segments,
    names: Sequence[str],
    standardize: bool,
) -> list[float | None]:
    """One pass over the segments draws a uniform sample of each of the classes."""
    labels, counts = zip(*classes, strict=True)
    rates = np.append(_most(segments, SAMPLE) / np.array(counts), 0)
    samples, owners = [], []
    for number, segment in enumerate(names):
        found = read_part(segments.details(segment), ["label"])["label"]
        own = pc.index_in(found, pa.array(labels, found.type)).fill_null(-1).to_numpy()
        draws = np.random.default_rng([segments.seed, number]).random(len(own))
        rows = np.flatnonzero(draws < rates[own])
        if len(rows) * _VALUES_A_READ < len(own) * segments.dimension:
            samples += [segments.coordinates(segment, row, 1) for row in rows.tolist()]
        else:
            samples.append(segments.coordinates(segment, 0, len(own))[rows])
        owners.append(own[rows])
        context.alive()
    points, owner, dimensions = np.concatenate(samples), np.concatenate(owners), []
    with context.computing():
        for number in range(len(classes)):
            dimensions.append(_dimension(points[owner == number], standardize))
            context.alive()
    return dimensions
