"""Fit manifolds to blocks, and encode blocks with them."""

from __future__ import annotations

import json
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
import pyarrow as pa
from threadpoolctl import threadpool_limits

from orbitlib.errors import InputError
from orbitlib.locations import Location
from orbitlib.manifold import OrbitManifold
from orbitlib.manifold.splits import SPLITS
from orbitlib.store.parts import list_column, read_part, write_part
from orbitlib.store.schemas import SCHEMAS, conform
from tasks.workers.clouds import Blocks, BlockStream, Group
from tasks.workers.runtime import Context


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
class _Checkpoint:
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
    blocks: Blocks,
    orbit: OrbitManifold,
    columns: Sequence[str],
) -> list[None]:
    """Each start leaves its model, and then a JSON note of how it did."""
    orbit.set_params(device=str(context.torch_device()))
    for start in starts:
        cloud = BlockStream(blocks, start.groups, context)
        try:
            with warnings.catch_warnings(), threadpool_limits(context.threads):
                warnings.simplefilter("ignore")  # the driver reads `status_`, and warns the user
                orbit.fit_stream(
                    cloud, start.number, _Checkpoint(start.file("checkpoint"), context)
                )
        except InputError as error:
            if not blocks.per_class:
                raise
            start.file("json").write(json.dumps({"unfit": str(error)}).encode())
            continue
        if len(columns) == blocks.dimension:
            orbit.feature_names_in_ = np.array(columns, dtype=object)
        orbit.save(start.file("safetensors"))
        start.file("json").write(json.dumps(describe(orbit)).encode())
    return [None] * len(starts)


def describe(orbit: OrbitManifold) -> dict[str, Any]:
    """What the `fits` table takes from a model."""
    return {
        "status": orbit.status_,
        "dim": int(orbit.dim_),
        "fields": orbit.fields,
        "radius": orbit.radius_,
        "validation_error": orbit.validation_error_,
        "flow_error": orbit.flow_error_,
        "history": [
            dict(zip(("step", "train", "validation"), row, strict=True)) for row in orbit.history_
        ],
    }


@dataclass(frozen=True)
class Fit:
    """`model` is None for a class that was too small to fit."""

    fit_id: str
    label: str | None
    model: Location | None
    description: dict[str, Any]


@dataclass(frozen=True)
class Encoding:
    """`applied` manifolds were fitted to other points, and each point takes the nearest."""

    fits: Sequence[Fit]
    applied: bool
    by_class: bool
    full: bool
    refine: bool

    @staticmethod
    def part(blocks: Blocks, block: str) -> Location:
        return blocks.folder / "points" / f"part-{block}.parquet"


@lru_cache(maxsize=64)
def _load(model: Location, device: str, refine: bool) -> OrbitManifold:
    return OrbitManifold.load(model, device).set_params(refine=refine)


def encode_blocks(
    shard: Sequence[Sequence[Group]], context: Context, blocks: Blocks, encoding: Encoding
) -> list[None]:
    """Each item is all the groups of one block, and becomes one part of `points`."""
    device = str(context.torch_device())
    for groups in shard:
        block = groups[0].block
        details = read_part(blocks.details(block))
        points = blocks.coordinates(block, 0, len(details))
        if encoding.applied:
            owners = _nearest(points, encoding, device, context)
        else:
            numbers = {fit.label: number for number, fit in enumerate(encoding.fits)}
            owners = np.repeat([numbers[g.label] for g in groups], [g.size for g in groups])
        tables = []
        for number in np.unique(owners):
            rows = np.flatnonzero(owners == number)
            with threadpool_limits(context.threads):
                tables.append(
                    _encode(
                        details.take(rows), points[rows], encoding.fits[number], encoding, device
                    )
                )
            context.alive()
        write_part(encoding.part(blocks, block), pa.concat_tables(tables).sort_by("row"))
    return [None] * len(shard)


def _nearest(points: np.ndarray, encoding: Encoding, device: str, context: Context) -> np.ndarray:
    owners, least = np.zeros(len(points), dtype=int), np.full(len(points), np.inf)
    for number, fit in enumerate(encoding.fits if encoding.fits[1:] else []):
        errors = _load(fit.model, device, encoding.refine).reconstruction_error(points)
        owners[errors < least] = number
        least = np.minimum(least, errors)
        context.alive()
    return owners


def _encode(
    details: pa.Table, points: np.ndarray, fit: Fit, encoding: Encoding, device: str
) -> pa.Table:
    columns = {name: details[name] for name in details.column_names}
    columns["fit_id"] = pa.repeat(fit.fit_id, len(points))
    names = ["applied"] * len(SPLITS) if encoding.applied else list(SPLITS)
    columns["split"] = pa.array(names).take(details["split"])
    if encoding.applied and encoding.by_class:
        columns["nearest_class"] = pa.repeat(pa.scalar(fit.label, pa.string()), len(points))
    matrices = {"coordinates": points}
    if fit.model is not None:
        orbit = _load(fit.model, device, encoding.refine)
        matrices["times"] = orbit.transform(points)
        matrices["reconstruction"] = orbit.inverse_transform(matrices["times"])
        columns["error"] = np.linalg.norm(points - matrices["reconstruction"], axis=1)
        columns["pca_error"] = orbit.pca_reconstruction_error(points)
    if encoding.full:
        columns |= {name: list_column(matrix) for name, matrix in matrices.items()}
    return conform(columns, SCHEMAS["points"])
