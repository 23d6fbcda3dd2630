"""Planning: look at every file's header, choose the columns, and cut the reading into pieces."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace

import pyarrow as pa

from orbitlib.elevation import reprojection
from orbitlib.errors import InputError
from orbitlib.files.locations import Location
from orbitlib.readers.clouds.choice import Choice, agree, choose
from orbitlib.readers.clouds.formats import inspect_file
from orbitlib.readers.clouds.labels import Labels
from orbitlib.readers.clouds.sources import CloudFile, list_files
from orbitlib.readers.clouds.systems import Tile, systems_of
from orbitlib.readers.clouds.table import Request, Table, listing, naming
from orbitlib.readers.clouds.where import LONGEST_CONDITION, mentioned, satisfied
from orbitlib.settings import fingerprint

Source = str | os.PathLike[str] | Location

READING_VERSION = 1
"""Rises whenever the same files and settings may give other points."""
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
    where: str | None = None
    attributes: tuple[str, ...] = ()
    """The further columns that are read: for `where`, or to be exported."""
    system: str | None = None
    target: str | None = None
    """The file's reference system, and the one that its points are converted to."""
    shift: reprojection.DatumShift | None = None
    keeps_noise: bool = False

    @property
    def tile(self) -> Tile:
        return Tile(self.file, self.table, self.choice)

    @property
    def request(self) -> Request:
        chosen = self.choice.request
        attributes = tuple(dict.fromkeys(chosen.attributes + self.attributes))
        return Request(chosen.coordinates, attributes, self.dimension, self.keeps_noise)

    def with_all_attributes(self) -> Piece:
        """The same rows, unfiltered, with every column that can be exported."""
        columns = self.table.exportable()
        names = (c.name for c in columns if c.name not in self.choice.names)
        return replace(self, attributes=tuple(dict.fromkeys(names)), where=None, keeps_noise=True)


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
    crs: str | None = None
    """The reference system that the points are read in."""

    @property
    def input_crs(self) -> str | None:
        """That of the first file, if a map in it can show the cloud's heights, or else `crs`."""
        system = self.pieces[0].system
        return self.crs if reprojection.moves_heights(system, self.crs) else system

    def converted(self, target: str | None) -> CloudPlan:
        shifts = {}
        for file, piece in {piece.file: piece for piece in self.pieces}.items():
            if piece.system and target:
                reprojection.check(piece.system, target)
            shifts[file] = piece.tile.shift(piece.system, target)
        pieces = tuple(replace(p, target=target, shift=shifts[p.file]) for p in self.pieces)
        return replace(self, pieces=pieces, crs=target)

    def linear(self) -> CloudPlan:
        """The same cloud on a map that has one linear unit, and whose heights point up."""
        for piece in self.pieces if self.crs and self.pieces[0].choice.axes else ():
            if (place := (tile := piece.tile).place) is not None:
                tile.require_within(piece.system)
                place = reprojection.convert(place[None], piece.system, self.crs)[0]
                return self.converted(reprojection.linear(str(self.crs), place))
        return self


@dataclass(frozen=True)
class _InspectedTile(Tile):
    """`tested` are the columns that --where mentions."""

    tested: tuple[str, ...]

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
    where: str | None = None,
    header: bool | None = None,
    crs: str | None = None,
) -> CloudPlan:
    """Check files, folders or glob patterns as one cloud, from their headers and first rows.

    `columns` names the coordinates, as a sequence or as "a,b,c". `label` is a column, or "source"
    for the file's name; `labels` is instead a file with one label per row, which is counted
    here. `where` is a SQL condition on the columns. `header` says whether a text file's first
    row of numbers names the columns. `crs` is the reference system of files that state none, and
    the others are converted to it. Raises `InputError` for whatever is unusable.
    """
    if label is not None and labels is not None:
        raise InputError("--label and --labels both give the classes. Pass only one of them.")
    if where is not None and not 0 < len(where.strip()) <= LONGEST_CONDITION:
        raise InputError(
            f"--where must be a SQL condition of 1 to {LONGEST_CONDITION:,} characters."
        )
    if isinstance(sources, str | os.PathLike | Location):
        sources = [sources]
    labels_file = None if labels is None else CloudFile.at(Location.of(labels))
    files = list_files(
        [Location.of(source) for source in sources], labels_file.location if labels_file else None
    )
    tiles = _inspect(files, _names(columns), label, id, where, header)
    dimension = _dimension(tiles)
    first = tiles[0].choice
    counts = [tile.table.rows for tile in tiles]
    starts: list[Labels | None] = [None] * len(tiles)
    if labels_file is not None:
        exact = [tile.count_rows() for tile in tiles]
        aligned = Labels.aligned(labels_file, sum(exact))
        counts, starts = list(exact), [aligned.after(sum(exact[:i])) for i in range(len(tiles))]
    systems, common = systems_of(tiles, crs)
    rows_per_piece = max(1, min(PIECE_ROWS, PIECE_BYTES // (8 * dimension)))
    pieces = [
        Piece(
            tile.file,
            tile.table,
            tile.choice,
            dimension,
            span,
            start.after(span.start) if start and span else start,
            label_by_file=label is not None and tile.choice.label is None,
            where=where,
            attributes=tile.tested,
            system=system,
        )
        for tile, start, system in zip(tiles, starts, systems, strict=True)
        for span in tile.table.spans(rows_per_piece)
    ]
    size = "" if dimension == len(first.names) else f", {dimension} numbers per row"
    plan = CloudPlan(
        columns=first.names,
        dimension=dimension,
        description=f"{listing(first.names)}{size} ({first.reason})",
        files=files,
        labels_file=labels_file,
        rows=None if None in counts else sum(filter(None, counts)),
        pieces=tuple(pieces),
    )
    return plan.converted(common)


def stamp_of(plan: CloudPlan) -> str:
    """A hash that changes when a file's place, size or modification time does."""
    files = filter(None, (*plan.files, plan.labels_file))
    return fingerprint([(file.location, file.size, file.mtime_ns) for file in files])


def _names(columns: str | Sequence[str | int] | None) -> list[str] | None:
    if columns is None:
        return None
    names = columns.split(",") if isinstance(columns, str) else [str(name) for name in columns]
    if not any(names):
        raise InputError("--columns is empty. Name the coordinates, or leave it out.")
    return names


def _inspect(
    files: Sequence[CloudFile],
    names: list[str] | None,
    label: str | None,
    id: str | None,
    where: str | None,
    header: bool | None,
) -> list[_InspectedTile]:
    tiles: list[_InspectedTile] = []
    for file in files:
        file.require_content()
        with naming(file.location):
            table = inspect_file(file.location, header)
            # Spark and tiling tools write valid parts without rows.
            if table.rows == 0:
                continue
            if tiles and names is None:
                choice = agree(table, tiles[0].choice, label, id)
            else:
                choice = choose(table, names, label, id)
            tested = tuple(mentioned(where, table.columns)) if where else ()
            request = replace(choice.request, attributes=choice.request.attributes + tested)
            table = table.narrowed(request)
            if where and (not tiles or table.columns != tiles[-1].table.columns):
                _try_condition(where, table, tested)
            tiles.append(_InspectedTile(file, table, choice, tested))
    if not tiles:
        raise InputError(f"{files[0].location}: holds no points. Check how it was exported.")
    return tiles


def _try_condition(where: str, table: Table, tested: tuple[str, ...]) -> None:
    """Run the condition on no rows, to find wrong syntax and unknown names early."""
    satisfied(where, dict.fromkeys(tested, pa.nulls(0)), 0, table.columns)


def _dimension(tiles: list[_InspectedTile]) -> int:
    """The number of coordinates, on which the files that have any must agree."""
    filled = [tile for tile in tiles if all(column.width for column in tile.choice.coordinates)]
    if not filled:
        empty = [column.name for column in tiles[0].choice.coordinates if not column.width]
        raise InputError(
            f'{tiles[0].file.location}: column "{empty[0]}" is empty in every row. '
            "Fill it, or choose others with --columns."
        )
    dimension = filled[0].choice.request.dimension
    for tile in filled:
        if tile.choice.request.dimension != dimension:
            raise InputError(
                f"{tile.file.location}: has {tile.choice.request.dimension} coordinates per row, "
                f"but {filled[0].file.name} has {dimension}. Fit them separately."
            )
    return dimension
