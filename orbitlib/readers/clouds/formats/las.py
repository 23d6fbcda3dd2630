"""LAS and LAZ, through laspy: scaled x, y, z, and every other attribute by laspy's name."""

from __future__ import annotations

import contextlib
import io
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from orbitlib.locations import Location
from orbitlib.readers.clouds.table import (
    Block,
    Column,
    Request,
    Table,
    block_rows,
    cut,
    damaged,
    truncated,
)


@dataclass(frozen=True, kw_only=True)
class LasTable(Table):
    rows: int
    seekable: bool

    def spans(self, rows_per_span: int) -> list[range | None]:
        return list(cut(range(self.rows), rows_per_span)) if self.seekable else [None]

    def blocks(self, request: Request, span: range | None) -> Iterator[Block]:
        span = span or range(self.rows)
        with _open(self.location) as reader:
            if span.start:
                reader.seek(span.start)
            size = block_rows(max(reader.header.point_format.size, 8 * request.dimension))
            for rows in cut(span, size):
                yield Block.of(reader.read_points(len(rows)), request)


@contextlib.contextmanager
def _open(location: Location) -> Iterator[Any]:
    import laspy
    import lazrs

    try:
        with io.BufferedReader(location.open(), 2**20) as file:
            # One thread: it is the pieces that are read in parallel.
            yield laspy.open(file, laz_backend=laspy.LazBackend.Lazrs, read_evlrs=False)
    except (laspy.LaspyException, lazrs.LazrsError) as error:
        raise damaged(error) from error


def inspect(location: Location) -> Table:
    with _open(location) as reader:
        header = reader.header
    _require_complete(location, header)
    columns = [Column(axis, "number") for axis in "xyz"]
    for attribute in header.point_format.dimensions:
        if attribute.name not in ("X", "Y", "Z"):
            width = attribute.num_elements
            columns.append(Column(attribute.name, "list" if width > 1 else "number", width))
    return LasTable(
        location=location,
        columns=tuple(columns),
        rows=header.point_count,
        seekable=not _has_uneven_chunks(header),
    )


def _require_complete(location: Location, header: Any) -> None:
    start = header.offset_to_point_data
    with location.open() as file:
        size = file.size()
        if not header.are_points_compressed:
            needed = start + header.point_count * header.point_format.size
        elif size < start + 8:
            needed = start + 8
        else:
            # Compressed points begin with the offset of the chunk table, which follows them.
            needed = int.from_bytes(file.read_at(8, start), "little", signed=True) + 8
    if header.point_count and size < needed:
        raise truncated(f"its {header.point_count} points need {needed} bytes, and it has {size}")


def _has_uneven_chunks(header: Any) -> bool:
    """As in COPC files. Seeking in those, lazrs can land on the wrong point."""
    import lazrs

    return any(
        lazrs.LazVlr(record.record_data).uses_variable_size_chunks()
        for record in header.vlrs.get("LasZipVlr")
    )
