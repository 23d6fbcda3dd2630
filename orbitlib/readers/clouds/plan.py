"""Planning: look at every file's header, choose the columns, and cut the reading into pieces."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass

from orbitlib.errors import InputError
from orbitlib.locations import Location
from orbitlib.readers.clouds.choice import Choice, agree, choose, listing
from orbitlib.readers.clouds.formats import FORMATS
from orbitlib.readers.clouds.labels import Labels
from orbitlib.readers.clouds.sources import CloudFile, list_files
from orbitlib.readers.clouds.table import Table, naming

Source = str | os.PathLike[str] | Location

PIECE_ROWS = 1_000_000
PIECE_BYTES = 128 * 2**20


@dataclass(frozen=True)
class Piece:
    """Rows of one file, which any process can read with `read_piece`."""

    file: CloudFile
    table: Table
    choice: Choice
    dimension: int
    span: range | None
    labels: Labels | None
    label_by_file: bool


@dataclass(frozen=True)
class CloudPlan:
    columns: tuple[str, ...]
    dimension: int
    description: str
    files: tuple[CloudFile, ...]
    labels_file: CloudFile | None
    rows: int | None
    """Rows in all files, rejects included; `None` where only reading them would tell."""
    pieces: tuple[Piece, ...]


@dataclass(frozen=True)
class _Part:
    file: CloudFile
    table: Table
    choice: Choice

    def count_rows(self) -> int:
        if self.table.rows is not None:
            return self.table.rows
        with naming(self.file.location):
            return sum(len(block.points) for block in self.table.blocks(self.choice.request, None))


def plan_cloud(
    sources: Source | Sequence[Source],
    columns: str | Sequence[str | int] | None = None,
    label: str | None = None,
    id: str | None = None,
    labels: Source | None = None,
) -> CloudPlan:
    """Check files, folders or glob patterns as one cloud, from their headers and first rows.

    `columns` names the coordinates, as a sequence or as "a,b,c". `label` is a column, or "source"
    for the file's name; `labels` is instead a file with one label per row, which is counted
    here. Raises `InputError` for whatever is unusable.
    """
    if label is not None and labels is not None:
        raise InputError("--label and --labels both give the classes. Pass only one of them.")
    if isinstance(sources, str | os.PathLike | Location):
        sources = [sources]
    labels_file = None if labels is None else CloudFile.at(Location.of(labels))
    files = list_files(
        [Location.of(source) for source in sources], labels_file.location if labels_file else None
    )
    parts = _inspect(files, _names(columns), label, id)
    dimension = _dimension(parts)
    first = parts[0].choice
    counts = [part.table.rows for part in parts]
    starts: list[Labels | None] = [None] * len(parts)
    if labels_file is not None:
        exact = [part.count_rows() for part in parts]
        aligned = Labels.aligned(labels_file, sum(exact))
        counts, starts = list(exact), [aligned.after(sum(exact[:i])) for i in range(len(parts))]
    rows_per_piece = max(1, min(PIECE_ROWS, PIECE_BYTES // (8 * dimension)))
    pieces = [
        Piece(
            part.file,
            part.table,
            part.choice,
            dimension,
            span,
            start.after(span.start) if start and span else start,
            label_by_file=label is not None and part.choice.label is None,
        )
        for part, start in zip(parts, starts, strict=True)
        for span in part.table.spans(rows_per_piece)
    ]
    size = "" if dimension == len(first.names) else f", {dimension} numbers per row"
    return CloudPlan(
        columns=first.names,
        dimension=dimension,
        description=f"{listing(first.names)}{size} ({first.reason})",
        files=files,
        labels_file=labels_file,
        rows=None if None in counts else sum(filter(None, counts)),
        pieces=tuple(pieces),
    )


def _names(columns: str | Sequence[str | int] | None) -> list[str] | None:
    if columns is None:
        return None
    names = columns.split(",") if isinstance(columns, str) else [str(name) for name in columns]
    if not any(names):
        raise InputError("--columns is empty. Name the coordinates, or leave it out.")
    return names


def _inspect(
    files: Sequence[CloudFile], names: list[str] | None, label: str | None, id: str | None
) -> list[_Part]:
    parts: list[_Part] = []
    for file in files:
        file.require_content()
        with naming(file.location):
            table = FORMATS[file.location.suffix](file.location)
            # Spark and tiling tools write valid parts without rows.
            if table.rows == 0:
                continue
            if parts and names is None:
                choice = agree(table, parts[0].choice, label, id)
            else:
                choice = choose(table, names, label, id)
            parts.append(_Part(file, table.narrowed(choice.request), choice))
    if not parts:
        raise InputError(f"{files[0].location}: holds no points. Check how it was exported.")
    return parts


def _dimension(parts: list[_Part]) -> int:
    """The number of coordinates, on which the files that have any must agree."""
    filled = [part for part in parts if all(column.width for column in part.choice.coordinates)]
    if not filled:
        empty = [column.name for column in parts[0].choice.coordinates if not column.width]
        raise InputError(
            f'{parts[0].file.location}: column "{empty[0]}" is empty in every row. '
            "Fill it, or choose others with --columns."
        )
    dimension = filled[0].choice.request.dimension
    for part in filled:
        if part.choice.request.dimension != dimension:
            raise InputError(
                f"{part.file.location}: has {part.choice.request.dimension} coordinates per row, "
                f"but {filled[0].file.name} has {dimension}. Fit them separately."
            )
    return dimension
