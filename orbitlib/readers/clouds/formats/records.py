"""Rows of one NumPy record type, in binary or as lines: the body of a PLY, PCD or NPY file."""

from __future__ import annotations

import io
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from orbitlib.locations import Location
from orbitlib.readers.clouds.table import (
    SAMPLE_ROWS,
    Block,
    Column,
    FormatError,
    Request,
    Table,
    block_rows,
    cut,
    truncated,
)

# From here on float32 has steps of 2 mm and more, if the unit is the metre.
_SURVEY_SCALE = 2**14
_HEADER_BYTES = 2**17


def header_lines(location: Location, last: bytes) -> tuple[list[str], int]:
    """The lines up to the one that starts with `last`, and the offset of what follows them."""
    with location.open() as file:
        head = file.read(_HEADER_BYTES)
    lines, offset = [], 0
    for line in head.splitlines(keepends=True):
        offset += len(line)
        # Only comments may hold anything but ASCII, and they are not used.
        lines.append(line.decode("utf-8-sig", errors="replace").strip())
        if line.lstrip().startswith(last):
            return lines, offset
    raise FormatError(
        f'its header has no "{last.decode()}" line, so it is truncated or not a '
        f"{location.suffix[1:].upper()} file. Export it again."
    )


def columns_of(sample: NDArray[Any]) -> tuple[Column, ...]:
    columns = []
    for position, name in enumerate(sample.dtype.names or ()):
        values = sample[name]
        kind = values.dtype.kind
        if kind in "iuf" and values.ndim == 1:
            columns.append(Column.of_numbers(name, values, whole=kind != "f", first=position == 0))
        elif kind in "iuf" and values.ndim == 2:
            columns.append(Column(name, "list", values.shape[1]))
        else:
            columns.append(Column(name, "text" if kind in "USbM" and values.ndim == 1 else "other"))
    return tuple(columns)


@dataclass(frozen=True, kw_only=True)
class BinaryRecords(Table):
    rows: int
    dtype: np.dtype[Any]
    offset: int

    def spans(self, rows_per_span: int) -> list[range | None]:
        return list(cut(range(self.rows), rows_per_span))

    def blocks(self, request: Request, span: range | None) -> Iterator[Block]:
        size = self.dtype.itemsize
        with self.location.open() as file:
            for rows in cut(span or range(self.rows), block_rows(max(size, 8 * request.dimension))):
                content = file.read_at(len(rows) * size, self.offset + rows.start * size)
                yield Block.of(np.frombuffer(content, self.dtype, len(rows)), request)


def binary(location: Location, dtype: np.dtype[Any], offset: int, rows: int) -> Table:
    with location.open() as file:
        held = max(0, file.size() - offset) // dtype.itemsize
        if held < rows:
            raise truncated(f"it promises {rows} points and holds {held}")
        sample = np.frombuffer(file.read_at(min(rows, SAMPLE_ROWS) * dtype.itemsize, offset), dtype)
    return BinaryRecords(
        location=location, columns=columns_of(sample), rows=rows, dtype=dtype, offset=offset
    )


@dataclass(frozen=True, kw_only=True)
class AsciiRecords(Table):
    rows: int
    dtype: np.dtype[Any]
    offset: int
    before: int
    after: int
    """Lines of other things, such as faces, that the header promises around the points."""

    def blocks(self, request: Request, span: range | None) -> Iterator[Block]:
        lines = _lines(self.location, self.offset, self.before)
        size = block_rows(32 * len(self.columns))
        for rows in cut(range(self.rows), size):
            yield Block.of(_parse(lines, self.dtype, rows, self.rows), request)
        if (held := sum(1 for _ in lines)) < self.after:
            raise truncated(f"it promises {self.after} lines after the points and holds {held}")


def lines(
    location: Location,
    dtype: np.dtype[Any],
    offset: int,
    rows: int,
    *,
    before: int = 0,
    after: int = 0,
) -> Table:
    first = range(min(rows, SAMPLE_ROWS))
    sample = _parse(_lines(location, offset, before), dtype, first, rows)
    # Exporters declare survey coordinates as `float` and still print every digit.
    fields = [
        (name, np.float64 if _is_survey_scale(sample[name]) else dtype[name])
        for name in dtype.names or ()
    ]
    return AsciiRecords(
        location=location,
        columns=columns_of(sample),
        rows=rows,
        dtype=np.dtype(fields),
        offset=offset,
        before=before,
        after=after,
    )


def _is_survey_scale(values: NDArray[Any]) -> bool:
    return values.dtype.kind == "f" and bool((np.abs(values) >= _SURVEY_SCALE).any())


def _lines(location: Location, offset: int, skip: int) -> Iterator[str]:
    with io.BufferedReader(location.open(), 2**20) as file:
        file.seek(offset)
        text = io.TextIOWrapper(file, "ascii", errors="replace")
        yield from islice((line for line in text if not line.isspace()), skip, None)


def _parse(lines: Iterator[str], dtype: np.dtype[Any], rows: range, total: int) -> NDArray[Any]:
    text = list(islice(lines, len(rows)))
    if len(text) < len(rows):
        raise truncated(f"it promises {total} points and holds {rows.start + len(text)}")
    return np.loadtxt(text, dtype, comments=None, ndmin=1) if text else np.empty(0, dtype)
