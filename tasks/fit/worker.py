"""Fit manifolds to segments, and encode segments with them."""

from __future__ import annotations

import json
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from orbitlib.errors import InputError
from orbitlib.files.columns import list_column
from orbitlib.files.locations import Location
from orbitlib.manifold import OrbitManifold, load_manifold
from orbitlib.manifold.estimator import ManifoldEstimator
from orbitlib.manifold.splits import SPLITS, point_hashes
from orbitlib.store.parts import read_part, write_part
from orbitlib.store.schemas import SCHEMAS, conform
from tasks.cluster.context import Context
from tasks.fit.segments import Group, Segments, SegmentStream


@dataclass(frozen=True)
class Naming:
    """What a saved fit keeps of its cloud, so that it is applied only to the like."""

    columns: Sequence[str]
    crs: str | None
    input_crs: str | None
    unit: str | None

    def named(self, fit: ManifoldEstimator) -> ManifoldEstimator:
        fit.crs_, fit.input_crs_ = self.crs, self.input_crs
        if len(self.columns) == fit.n_features_in_:
            fit.feature_names_in_ = np.array(self.columns, dtype=object)
        return fit


@dataclass(frozen=True)
class Start:
    """One independent attempt at one manifold."""

    fit_id: str
    number: int
    groups: Sequence[Group]
    folder: Location

    def __str__(self) -> str:
        return f"{self.fit_id}, start {self.number}"

    def file(self, suffix: str) -> Location:
        return self.folder / f"{self.fit_id}-{self.number}.{suffix}"


@dataclass(frozen=True)
class _SavedState:
    file: Location
    context: Context

    def load(self) -> bytes | None:
        return self.file.read() if self.file.exists() else None

    def save(self, content: bytes, /) -> None:
        self.file.write(content)
        self.context.alive()


def fit_starts(
    starts: Sequence[Start],
    context: Context,
    segments: Segments,
    orbit: OrbitManifold,
    naming: Naming,
) -> list[None]:
    """Each start leaves its model, and then a JSON description of how it did."""
    orbit.set_params(device=str(context.torch_device()))
    for start in starts:
        cloud = SegmentStream(segments, start.groups, context)
        with noting_unfit(start.file("json"), segments):
            with warnings.catch_warnings(), context.computing():
                warnings.simplefilter("ignore")  # the job reads `status_`, and warns the user
                orbit.fit_stream(cloud, start.number, _SavedState(start.file("state"), context))
            naming.named(orbit).save(start.file("safetensors"))
            start.file("json").write(json.dumps(describe(orbit)).encode())
    return [None] * len(starts)


@contextmanager
def noting_unfit(note: Location, segments: Segments) -> Iterator[None]:
    """Write down why one class cannot be fitted, so that the others go on."""
    try:
        yield
    except InputError as error:
        if not segments.per_class:
            raise
        note.write(json.dumps({"unfit": str(error)}).encode())


def describe(fit: ManifoldEstimator) -> dict[str, Any]:
    """What the `fits` table takes from a model."""
    row = {
        "status": fit.status_,
        "dim": int(fit.dim_),
        "fields": fit.fields_,
        "charts": fit.n_charts_,
        "radius": fit.radius_,
        "validation_error": fit.validation_error_,
        "flow_error": fit.flow_error_,
        "history": [
            dict(zip(("step", "train", "validation"), r, strict=True)) for r in fit.history_
        ],
    }
    if isinstance(fit, OrbitManifold) and np.isfinite(fit.periods_).any():
        row["periods"] = [None if np.isnan(each) else each for each in fit.periods_.tolist()]
    return row if fit.is_terrain else row | {"vertical_rmse": None}


@dataclass(frozen=True)
class ClassModel:
    """`model` is None for a class that was too small to fit."""

    fit_id: str
    label: str | None
    model: Location | None
    description: dict[str, Any]
    cross_fitted: Location | None = None
    """A file of each point's `hash` and cross-fitted `error`."""


@dataclass(frozen=True)
class Encoding:
    """`applied` manifolds were fitted to other points, and each point takes the nearest."""

    fits: Sequence[ClassModel]
    applied: bool
    by_class: bool
    full: bool
    refine: bool | None

    def model(self, fit: ClassModel, context: Context) -> ManifoldEstimator:
        return _load(fit.model, str(context.torch_device()), self.refine, str(context.attempt))

    @staticmethod
    def part(segments: Segments, segment: str) -> Location:
        return segments.folder / "points" / f"part-{segment}.parquet"


@lru_cache(maxsize=64)
def _load(model: Location, device: str, refine: bool | None, attempt: str) -> ManifoldEstimator:
    """`attempt` keeps a worker from serving a model that another run wrote to the same place."""
    fit = load_manifold(model, device)
    # A fit that was saved without landmarks is applied unrefined, unless that is asked for.
    saved = fit.get_params(deep=False)
    if "refine" in saved and (refine is not None or saved["refine"]):
        fit.set_params(refine=refine)
    return fit


def encode_segments(
    shard: Sequence[Sequence[Group]], context: Context, segments: Segments, encoding: Encoding
) -> list[None]:
    """Each item is all the groups of one segment, and becomes one part of `points`."""
    for groups in shard:
        segment = groups[0].segment
        details = read_part(segments.details(segment))
        points = segments.coordinates(segment, 0, len(details))
        if encoding.applied:
            owners = _nearest(points, encoding, context)
        else:
            numbers = {fit.label: number for number, fit in enumerate(encoding.fits)}
            owners = np.repeat([numbers[g.label] for g in groups], [g.size for g in groups])
        tables = []
        for number in np.unique(owners):
            own = np.flatnonzero(owners == number)
            for rows in np.array_split(own, 1 + len(own) // 2**16):
                with context.computing():
                    fit = encoding.fits[number]
                    tables.append(_encode(details.take(rows), points[rows], fit, encoding, context))
                context.alive()
        write_part(encoding.part(segments, segment), pa.concat_tables(tables).sort_by("row"))
    return [None] * len(shard)


def _nearest(points: np.ndarray, encoding: Encoding, context: Context) -> np.ndarray:
    owners, least = np.zeros(len(points), dtype=int), np.full(len(points), np.inf)
    for number, fit in enumerate(encoding.fits if encoding.fits[1:] else []):
        errors = encoding.model(fit, context).reconstruction_error(points)
        owners[errors < least] = number
        least = np.minimum(least, errors)
        context.alive()
    return owners


def _encode(
    details: pa.Table, points: np.ndarray, fit: ClassModel, encoding: Encoding, context: Context
) -> pa.Table:
    columns = {name: details[name] for name in details.column_names}
    columns["fit_id"] = pa.repeat(fit.fit_id, len(points))
    names = ["applied"] * len(SPLITS) if encoding.applied else list(SPLITS)
    columns["split"] = pa.array(names).take(details["split"])
    if encoding.applied and encoding.by_class:
        columns["nearest_class"] = pa.repeat(pa.scalar(fit.label, pa.string()), len(points))
    matrices = {"coordinates": points}
    if fit.model is not None:
        found = (model := encoding.model(fit, context)).project(points)
        matrices |= {"times": found.times, "reconstruction": found.nearest}
        columns |= {"error": found.errors, "pca_error": model.pca_reconstruction_error(points)}
        optional = {"chart": found.charts, "covered": found.covered}
        optional |= {"signed_error": found.signed_errors, "dz": found.dz}
        columns |= {n: pa.array(v, from_pandas=True) for n, v in optional.items() if v is not None}
    if fit.cross_fitted:
        known = read_part(fit.cross_fitted)
        rows = pc.index_in(pa.array(point_hashes(points, 0)), known["hash"])
        columns["cross_fitted_error"] = known["error"].take(rows)
    if encoding.full:
        columns |= {name: list_column(matrix) for name, matrix in matrices.items()}
    return conform(columns, SCHEMAS["points"])
