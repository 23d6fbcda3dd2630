"""LAS and LAZ: scaled x, y, z, and every other attribute by laspy's name."""

from __future__ import annotations

import io
import struct
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import IO, Any

import numpy as np

from orbitlib.files.locations import Location
from orbitlib.readers.clouds.formats.las_records import (
    LASZIP,
    Extra,
    Records,
    extras_of,
    read_records,
    system_of,
)
from orbitlib.readers.clouds.table import (
    NOISE,
    WITHHELD,
    Column,
    FormatError,
    RawChunk,
    Request,
    Table,
    block_rows,
    cut,
    damaged,
    truncated,
)

_HEADER = struct.Struct("<4s2xH17xB68xHIIBHI20x3d3d48x")
_HEADER_1_4 = struct.Struct("<235xQIQ")
_NOISE_CLASSES = (7, 18)


@dataclass(frozen=True, kw_only=True)
class LasTable(Table):
    """A LAS or LAZ file. `laszip` is the record that describes its compression, if it has any.

    LAS 1.0 has no flags, and so no withheld points.
    """

    rows: int
    start: int
    point_format: int
    point_size: int
    scales: tuple[float, ...]
    offsets: tuple[float, ...]
    global_encoding: int
    has_flags: bool
    records: Records
    extras: tuple[Extra, ...]
    laszip: bytes | None
    seekable: bool

    def spans(self, rows_per_span: int) -> list[range | None]:
        return list(cut(range(self.rows), rows_per_span)) if self.seekable else [None]

    def blocks(self, request: Request, span: range | None) -> Iterator[RawChunk]:
        import laspy
        import lazrs

        span, layout = span or range(self.rows), laspy.PointFormat(self.point_format)
        extras = {extra.name: extra for extra in self.extras}
        try:
            with io.BufferedReader(self.location.open(), 2**20) as file:
                fill = self._filler(file, span)
                for rows in cut(span, block_rows(max(self.point_size, 8 * request.dimension))):
                    fill(content := bytearray(len(rows) * self.point_size))
                    raw = np.frombuffer(content, np.uint8).reshape(len(rows), -1)
                    standard = np.ascontiguousarray(raw[:, : layout.size]).view(layout.dtype())
                    points = laspy.ScaleAwarePointRecord(
                        standard[:, 0], layout, self.scales, self.offsets
                    )
                    block = RawChunk.of(
                        {n: extras[n].of(raw) if n in extras else points[n] for n in request.names},
                        request,
                    )
                    if not request.keeps_noise:
                        is_noise = np.isin(points["classification"], _NOISE_CLASSES)
                        block = block.without(np.flatnonzero(is_noise), NOISE)
                    withheld = np.flatnonzero(self.has_flags and np.asarray(points["withheld"]))
                    yield block.without(withheld, WITHHELD)
        except lazrs.LazrsError as error:
            raise damaged(error) from error

    def _filler(self, file: Any, span: range) -> Callable[[bytearray], object]:
        """A function that reads the next points into a buffer."""
        import lazrs

        if self.laszip and self.point_format >= 6 and self._has_table(file):
            self._check_layers(file, span)
        file.seek(self.start + (0 if self.laszip else span.start * self.point_size))
        if not self.laszip:
            return file.readinto
        # One thread: it is the pieces that are read in parallel.
        decompressor = lazrs.LasZipDecompressor(file, self.laszip)
        if span.start:
            decompressor.seek(span.start)
        return decompressor.decompress_many

    def _has_table(self, file: Any) -> bool:
        """Whether the chunks have a table. Without one, as a stopped writer leaves them, they
        can still be read in order."""
        file.seek(self.start)
        return int.from_bytes(file.read(8), "little") > self.start

    def _check_layers(self, file: Any, span: range) -> None:
        """Refuse a chunk whose layers claim too many bytes, which lazrs would reserve."""
        import laspy
        import lazrs

        extra_bytes = self.point_size - laspy.PointFormat(self.point_format).size
        layers = (9, 10, 11, 10, 12)[self.point_format - 6] + extra_bytes
        file.seek(self.start)
        row, place = 0, self.start + 8
        for count, size in lazrs.read_chunk_table(file, lazrs.LazVlr(self.laszip)):
            if row < span.stop and span.start < row + count:
                file.seek(place + self.point_size + 4)
                if sum(np.frombuffer(file.read(4 * layers), "<u4").tolist()) > size:
                    raise damaged(ValueError(f"the chunk at point {row} is smaller than it says"))
            row, place = row + count, place + size


def inspect(location: Location) -> Table:
    import laspy

    with io.BufferedReader(location.open(), 2**16) as file:
        head, size = file.read(375), file.seek(0, io.SEEK_END)
        if len(head) < _HEADER.size or not head.startswith(b"LASF"):
            raise FormatError("is truncated, or not a LAS file. Copy or export it again.")
        _, encoding, minor, header_size, start, count, kind, point_size, rows, *grid = (
            _HEADER.unpack_from(head)
        )
        records = dict(read_records(file, header_size, min(start, size), count, False))
        if minor >= 4 and header_size >= 375:
            first, count, long_rows = _HEADER_1_4.unpack_from(head)
            records |= read_records(file, first, size, count if first else 0, True)
            rows = long_rows or rows
        if (point_format := kind & 63) > 10:
            raise FormatError(f"has point format {point_format}. Export it with one of 0 to 10.")
        layout = laspy.PointFormat(point_format)
        if point_size < layout.size or start < _HEADER.size or not all(grid[:3]):
            raise damaged(ValueError("its header's sizes or scales are impossible"))
        laszip = records.get(LASZIP, b"") if kind & 128 else None
        is_even = laszip is None or not rows or _check_chunks(file, start, size, laszip, point_size)
        # Even points that are all the same take more than a thousandth of a byte each.
        if size < (needed := start + (rows * point_size if laszip is None else rows // 1000)):
            raise truncated(f"its {rows} points need {needed} bytes, and it has {size}")
    names = ["x", "y", "z", *list(layout.dimension_names)[3:]]
    extras = tuple(extras_of(records, layout.size, point_size, set(names)))
    columns = [Column(name, "number") for name in names]
    columns += [Column(e.name, "list" if e.width > 1 else "number", e.width) for e in extras]
    return LasTable(
        location=location,
        columns=tuple(columns),
        rows=rows,
        crs=system_of(records),
        start=start,
        point_format=point_format,
        point_size=point_size,
        scales=tuple(grid[:3]),
        offsets=tuple(grid[3:]),
        global_encoding=encoding,
        has_flags=minor > 0,
        records=records,
        extras=extras,
        laszip=laszip,
        seekable=is_even,
    )


def _check_chunks(file: IO[bytes], start: int, size: int, laszip: bytes, point_size: int) -> bool:
    """Whether the chunks are of one length. In uneven ones, as COPC has, lazrs seeks wrongly."""
    import lazrs

    def number(at: int, length: int) -> int:
        file.seek(at)
        return int.from_bytes(file.read(length), "little", signed=length == 8)

    # Compressed points begin with the offset of the chunk table, which follows them. A writer
    # that cannot seek leaves -1 there, and puts the offset at the file's end.
    table = number(start, 8) if size >= start + 8 else size
    table = number(size - 8, 8) if table == -1 else table
    if size < table + 8:
        raise truncated(f"its points need at least {table + 8} bytes, and it has {size}")
    try:
        described = lazrs.LazVlr(laszip)
    except lazrs.LazrsError as error:
        raise damaged(error) from error
    # lazrs reserves memory for as many chunks as the table claims.
    if described.item_size() != point_size or (table > start and number(table + 4, 4) > size):
        raise damaged(ValueError("its compression's record does not describe its points"))
    return not described.uses_variable_size_chunks()
