"""Rows of one NumPy record type, in binary or as lines: the body of a PLY, PCD or NPY file."""

from __future__ import annotations

import contextlib
import io
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from orbitlib.files.locations import Location
from orbitlib.readers.clouds.table import (
    SAMPLE_ROWS,
    Column,
    FormatError,
    RawChunk,
    Request,
    Table,
    block_rows,
    cut,
    truncated,
)
from orbitlib.readers.lines import lines_of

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
        if line.lstrip().lower().startswith(last.lower()):
            return lines, offset
    raise FormatError(
        f'its header has no "{last.decode()}" line, so it is truncated or not a '
        f"{location.suffix[1:].upper()} file. Export it again."
    )


def distinct(names: Iterable[str]) -> list[str]:
    """The names, with a repeated one numbered: `red`, then `red (2)`."""
    seen: Counter[str] = Counter()
    numbered = []
    for name in names:
        seen[name] += 1
        numbered.append(name if seen[name] == 1 else f"{name} ({seen[name]})")
    return numbered


def without_copied_axes(table: Table) -> Table:
    """The table without a repeated x, y or z whose first block has the same values again."""
    copies = []
    for column in table.columns if table.rows else ():
        if found := re.fullmatch(r"([xyz]) \(\d+\)", column.name, re.IGNORECASE):
            block = next(table.blocks(Request((found[1], column.name), (), 2), None))
            if np.array_equal(block.points[:, 0], block.points[:, 1], equal_nan=True):
                copies.append(column)
    return replace(table, columns=tuple(c for c in table.columns if c not in copies))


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

    def blocks(self, request: Request, span: range | None) -> Iterator[RawChunk]:
        size = self.dtype.itemsize
        with self.location.open() as file:
            for rows in cut(span or range(self.rows), block_rows(max(size, 8 * request.dimension))):
                content = file.read_at(len(rows) * size, self.offset + rows.start * size)
                yield RawChunk.of(np.frombuffer(content, self.dtype, len(rows)), request)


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
    """A line to each point. `around` counts other lines, such as faces, before and after them."""

    rows: int
    dtype: np.dtype[Any]
    offset: int
    around: tuple[int, int]
    edit: Callable[[str], str] | None

    def blocks(self, request: Request, span: range | None) -> Iterator[RawChunk]:
        lines = self._lines()
        for rows in cut(range(self.rows), block_rows(32 * len(self.columns))):
            values = self._parse(lines, rows)
            yield RawChunk.of(
                {n: _as_declared(values[n], self.dtype[n]) for n in request.names}, request
            )
        if (held := sum(1 for _ in lines)) < (after := self.around[1]):
            raise truncated(f"it promises {after} lines after the points and holds {held}")

    def _lines(self) -> Iterator[str]:
        with io.BufferedReader(self.location.open(), 2**20) as file:
            file.seek(self.offset)
            text = lines_of(io.TextIOWrapper(file, "ascii", errors="replace"))
            yield from islice((line for line in text if not line.isspace()), self.around[0], None)

    def _parse(self, lines: Iterator[str], rows: range) -> NDArray[Any]:
        """Integers are read as floats, since exporters print 255.000000 in a column of bytes."""
        text = list(islice(lines, len(rows)))
        if len(text) < len(rows):
            raise truncated(f"it promises {self.rows} points and holds {rows.start + len(text)}")
        text = list(map(self.edit, text)) if self.edit else text
        names = self.dtype.names or ()
        longs = [n for n in names if self.dtype[n].kind != "f" and self.dtype[n].itemsize == 8]
        loose = np.dtype([(name, "U32" if name in longs else np.float64) for name in names])
        return np.loadtxt(text, loose, comments=None, ndmin=1) if text else np.empty(0, loose)


def lines(
    location: Location,
    dtype: np.dtype[Any],
    offset: int,
    rows: int,
    around: tuple[int, int] = (0, 0),
    edit: Callable[[str], str] | None = None,
) -> Table:
    table = AsciiRecords(
        location=location,
        columns=(),
        rows=rows,
        dtype=dtype,
        offset=offset,
        around=around,
        edit=edit,
    )
    first = table._parse(table._lines(), range(min(rows, SAMPLE_ROWS)))
    names = dtype.names or ()
    columns = [_as_declared(first[name], dtype[name]) for name in names]
    sample = np.rec.fromarrays(columns, [(n, c.dtype) for n, c in zip(names, columns, strict=True)])
    # Exporters declare survey coordinates as `float` and still print every digit.
    fields = [(n, np.float64 if _is_survey_scale(sample[n], dtype[n]) else dtype[n]) for n in names]
    return replace(table, columns=columns_of(sample), dtype=np.dtype(fields))


def _is_survey_scale(values: NDArray[Any], dtype: np.dtype[Any]) -> bool:
    return dtype.kind == "f" and bool((np.abs(values) >= _SURVEY_SCALE).any())


def _as_declared(values: NDArray[Any], dtype: np.dtype[Any]) -> NDArray[Any]:
    """The values in their declared type, unless that is an integer type and would change one."""
    if values.dtype.kind == "U":
        with contextlib.suppress(ValueError, OverflowError):
            return values.astype(dtype)
        values = values.astype(np.float64)
    with np.errstate(invalid="ignore", over="ignore"):
        declared = values.astype(dtype)
    return declared if dtype.kind == "f" or (declared == values).all() else values
