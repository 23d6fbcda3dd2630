"""Reading: a planned piece as a stream of chunks, or a whole cloud at once."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from orbitlib.errors import InputError
from orbitlib.readers.clouds.labels import LabelStream
from orbitlib.readers.clouds.plan import Piece, Source, plan_cloud
from orbitlib.readers.clouds.table import Block, naming

_REJECTS = pa.schema([("row", pa.int64()), ("reason", pa.string())])


@dataclass(frozen=True)
class Chunk:
    """Consecutive rows of one file, each either among `rows` or among `rejects`."""

    source: str
    rows: NDArray[np.int64]
    points: NDArray[np.float64]
    labels: pa.Array | None
    ids: pa.Array | None
    rejects: pa.Table


@dataclass(frozen=True)
class Cloud:
    """Finite points of shape (n, d). Labels and ids are arrays of `str` or `None`."""

    points: NDArray[np.float64]
    labels: NDArray[np.object_] | None
    ids: NDArray[np.object_] | None
    columns: tuple[str, ...]
    rejected: int


def read_piece(piece: Piece) -> Iterator[Chunk]:
    """Stream one piece of a plan. A chunk whose rows are all rejected has no points."""
    piece.file.require_unchanged()
    request = replace(piece.choice.request, dimension=piece.dimension)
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
                labels = None if piece.choice.label is None else block.texts[piece.choice.label]
            ids = None if piece.choice.id is None else block.texts[piece.choice.id]
            yield _sift(piece.file.name, start, block, labels, ids)
            start += count


def _sift(
    source: str, start: int, block: Block, labels: pa.Array | None, ids: pa.Array | None
) -> Chunk:
    finite = np.isfinite(block.points).all(axis=1)
    bad = np.flatnonzero(~finite)
    gaps = np.isnan(block.points[bad]).sum(axis=1)
    reasons = [
        block.faults.get(row, "missing coordinate" if gap else "infinite coordinate")
        for row, gap in zip(bad.tolist(), gaps.tolist(), strict=True)
    ]
    return Chunk(
        source=source,
        rows=start + np.flatnonzero(finite).astype(np.int64),
        points=np.ascontiguousarray(block.points[finite]),
        labels=None if labels is None else labels.filter(finite),
        ids=None if ids is None else ids.filter(finite),
        rejects=pa.table([start + bad, reasons], schema=_REJECTS),
    )


def read_cloud(
    path: Source | Sequence[Source],
    columns: str | Sequence[str | int] | None = None,
    label: str | None = None,
    *,
    id: str | None = None,
    labels: Source | None = None,
) -> Cloud:
    """Read files, folders or glob patterns into memory. The arguments are those of `plan_cloud`."""
    plan = plan_cloud(path, columns, label, id, labels)
    chunks = [chunk for piece in plan.pieces for chunk in read_piece(piece)]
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
    )


def _joined(texts: list[pa.Array | None]) -> NDArray[np.object_] | None:
    return None if texts[0] is None else pa.chunked_array(texts).to_numpy()
