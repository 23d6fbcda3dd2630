"""Reading: a planned piece as a stream of chunks, or a whole cloud at once."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from orbitlib.elevation import reprojection
from orbitlib.errors import InputError
from orbitlib.readers.clouds.labels import LabelStream
from orbitlib.readers.clouds.no_data import without_no_data
from orbitlib.readers.clouds.plan import Piece, Source, plan_cloud
from orbitlib.readers.clouds.table import RawChunk, as_text, naming
from orbitlib.readers.clouds.where import satisfied

_REJECTS = pa.schema([("row", pa.int64()), ("reason", pa.string())])


@dataclass(frozen=True)
class Chunk:
    """Consecutive rows of one file: each is among `rows` or `rejects`, or `where` left it out."""

    source: str
    rows: NDArray[np.int64]
    points: NDArray[np.float64]
    labels: pa.Array | None
    ids: pa.Array | None
    rejects: pa.Table
    left_out: int = 0
    attributes: Mapping[str, pa.Array] = field(default_factory=dict)


@dataclass(frozen=True)
class Cloud:
    """Finite points of shape (n, d). Labels and ids are arrays of `str` or `None`."""

    points: NDArray[np.float64]
    labels: NDArray[np.object_] | None
    ids: NDArray[np.object_] | None
    columns: tuple[str, ...]
    rejected: int
    left_out: int = 0
    crs: str | None = None


def read_piece(piece: Piece) -> Iterator[Chunk]:
    """Stream one piece of a plan. A chunk whose rows are all rejected has no points."""
    piece.file.require_unchanged()
    if piece.shift:  # this node may lack a grid that the planning one has
        piece.shift.check()
    request, choice = piece.request, piece.choice
    axes = _axes_among(piece)
    request = replace(request, attributes=tuple(n for n in request.attributes if n not in axes))
    stream = LabelStream(piece.labels) if piece.labels else None
    start = piece.span.start if piece.span else 0
    with naming(piece.file.location):
        for block in piece.table.blocks(request, piece.span):
            count = len(block.points)
            if stream is not None:
                labels = stream.take(count)
            elif piece.label_by_file:
                labels = pa.repeat(piece.file.name, count)
            else:
                labels = None if choice.label is None else as_text(block.attributes[choice.label])
            ids = None if choice.id is None else as_text(block.attributes[choice.id])
            values = {
                name: pa.array(block.points[:, axes[name]])
                if name in axes
                else piece.table.typed(name, block.attributes[name])
                for name in piece.attributes
            }
            if not request.keeps_noise:
                block = without_no_data(block, choice.axes)
            points = reprojection.convert(block.points, piece.system, piece.target, choice.axes)
            block = replace(block, points=points)
            yield _sift(piece, start, block, labels, ids, values)
            start += count


def _axes_among(piece: Piece) -> dict[str, int]:
    """The attributes that are coordinates too, which need not be parsed twice."""
    starts = accumulate((column.width for column in piece.choice.coordinates), initial=0)
    return {
        column.name: start
        for column, start in zip(piece.choice.coordinates, starts, strict=False)
        if not column.is_vector and column.name not in piece.choice.request.attributes
    }


def _sift(
    piece: Piece,
    start: int,
    block: RawChunk,
    labels: pa.Array | None,
    ids: pa.Array | None,
    values: dict[str, pa.Array],
) -> Chunk:
    """Sort a block into points, rejects and rows left out. `where` never hides a reject."""
    kept = np.asarray(np.isfinite(block.points).all(axis=1))
    bad = np.flatnonzero(~kept)
    gaps = np.isnan(block.points[bad]).sum(axis=1)
    reasons = [
        block.faults.get(row, "missing coordinate" if gap else "infinite coordinate")
        for row, gap in zip(bad.tolist(), gaps.tolist(), strict=True)
    ]
    if piece.where:
        kept &= satisfied(piece.where, values, len(kept), piece.table.columns)
    return Chunk(
        source=piece.file.name,
        rows=start + np.flatnonzero(kept).astype(np.int64),
        points=np.ascontiguousarray(block.points[kept]),
        labels=None if labels is None else labels.filter(kept),
        ids=None if ids is None else ids.filter(kept),
        rejects=pa.table([start + bad, reasons], schema=_REJECTS),
        left_out=len(kept) - int(kept.sum()) - len(bad),
        attributes={name: column.filter(kept) for name, column in values.items()},
    )


def read_cloud(
    path: Source | Sequence[Source],
    columns: str | Sequence[str | int] | None = None,
    label: str | None = None,
    *,
    id: str | None = None,
    labels: Source | None = None,
    where: str | None = None,
    header: bool | None = None,
    crs: str | None = None,
    linear: bool = False,
) -> Cloud:
    """Read files, folders or glob patterns into memory. `linear` converts degrees and mixed units
    to one linear unit, as `orbit fit` does. The other arguments are those of `plan_cloud`."""
    plan = plan_cloud(path, columns, label, id, labels, where, header, crs)
    plan = plan.linear() if linear else plan
    chunks = [chunk for piece in plan.pieces for chunk in read_piece(piece)]
    left_out = sum(chunk.left_out for chunk in chunks)
    if left_out and not any(len(chunk.rows) for chunk in chunks):
        raise InputError(f"--where leaves out all {left_out:,} points. Check the condition.")
    if not any(len(chunk.rows) for chunk in chunks):
        raise InputError(
            f"{plan.files[0].location}: no row has finite numbers in {plan.description}. "
            "Choose other columns with --columns."
        )
    return Cloud(
        points=np.concatenate([chunk.points for chunk in chunks]),
        labels=_joined([chunk.labels for chunk in chunks]),
        ids=_joined([chunk.ids for chunk in chunks]),
        columns=plan.columns,
        rejected=sum(len(chunk.rejects) for chunk in chunks),
        left_out=left_out,
        crs=plan.crs,
    )


def _joined(texts: list[pa.Array | None]) -> NDArray[np.object_] | None:
    return None if texts[0] is None else pa.chunked_array(texts).to_numpy()
