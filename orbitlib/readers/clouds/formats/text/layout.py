"""The layout of a text file, from its first lines: separator, header, columns and decimal mark."""

from __future__ import annotations

import codecs
import re
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from orbitlib.files.locations import Location
from orbitlib.readers.clouds.formats.text.header import find_header
from orbitlib.readers.clouds.formats.text.sample import Sample, divide
from orbitlib.readers.clouds.formats.text.spelling import (
    decimal_mark,
    is_number,
    is_whole,
    value_of,
)
from orbitlib.readers.clouds.formats.text.stream import TextTable
from orbitlib.readers.clouds.table import Column, FormatError, Table
from orbitlib.readers.lines import LONGEST_LINE, LongLine

_SAMPLE_BYTES = 2**16
_POINT_NUMBER = re.compile(r"(?i)((point|punkt|pt|p)[ _]?)?(number|nummer|no|nr|id|#)?\.?")


def inspect(location: Location, header: bool | None = None) -> Table:
    raw = _first_lines(location)
    lines = [line.decode("utf-8-sig") for line in raw]
    if re.match(r"\s*ncols\s+\d+\s+nrows\s", "".join(lines[:4]), re.IGNORECASE):
        raise FormatError("is an Esri grid of heights, not a list of points. Convert it to XYZ.")
    sample = divide(lines)
    numeric = [i for i in range(sample.width) if sample.column(i).kind == "number"]
    is_scan = location.suffix in (".xyz", ".pts", ".asc")
    given, start = find_header(sample, numeric, lines, is_scan=is_scan, header=header)
    data = replace(sample, body=[row for row in sample.body if row.start >= start])
    if not data.body:
        raise FormatError("has a header but no data rows. Check how it was exported.")
    names = given or [str(i) for i in range(sample.width)]
    columns = [data.column(i, name) for i, name in enumerate(names)]
    columns = list(_with_point_numbers(data, columns, is_named=bool(given)))
    if is_scan and not given and len(numeric) >= 3:
        axes = (
            numeric[1:] if columns[0].counter and _has_fractions(data, numeric[1:], 3) else numeric
        )
        for position, axis in zip(axes, "xyz", strict=False):
            columns[position] = replace(columns[position], name=axis)
    numbers = [row.cells[i] for row in data.body for i in numeric if is_number(row.cells[i])]
    counts = [line.strip() for line in lines[:start] if line.strip().isdecimal()]
    return TextTable(
        location=location,
        columns=tuple(columns),
        rows=None,
        numbered=not given,
        offset=sum(map(len, raw[:start])) or 3 * raw[0].startswith(codecs.BOM_UTF8),
        delimiter=sample.delimiter,
        decimal=decimal_mark(numbers, sample.delimiter),
        promised=int(counts[-1]) if is_scan and counts else None,
    )


def _has_fractions(data: Sample, positions: list[int], fewest: int) -> bool:
    """Whether there are that many columns, and the first two have fractions, as a survey's do."""
    fractions = (any(value_of(row.cells[i]) % 1 > 0 for row in data.body) for i in positions[:2])
    return len(positions) >= fewest and all(fractions)


def _with_point_numbers(data: Sample, columns: list[Column], *, is_named: bool) -> Iterator[Column]:
    """The columns, marked where they may hold point numbers: whole, distinct, and beside fractions.

    Those are a counter if most rise by one. Otherwise only the user can tell them from an axis.
    """
    numeric = [i for i, column in enumerate(columns) if column.kind == "number"]
    for position, column in enumerate(columns):
        cells = [row.cells[position] for row in data.body]
        values = np.array([value for value in map(value_of, cells) if np.isfinite(value)])
        is_distinct = len({*values}) == len(values) > 2 and all(map(float.is_integer, values))
        if column.counter or column.kind != "number" or not is_distinct:
            yield column
            continue
        others, steps = [i for i in numeric if i != position], np.diff(values)
        counts, is_spelt_whole = (
            np.mean(steps == 1) >= 0.75,
            all(map(is_whole, filter(is_number, cells))),
        )
        leads = position == 0 and is_spelt_whole
        if counts and is_spelt_whole and _has_fractions(data, others, 2 if leads else 3):
            yield replace(column, counter=True)
            continue
        is_likely = counts or (leads and (not is_named or (steps > 0).all()))
        is_likely = is_likely or _POINT_NUMBER.fullmatch(column.name)
        yield replace(column, may_count=bool(is_likely) and _has_fractions(data, others, 3))


def _first_lines(location: Location) -> list[bytes]:
    """Whole lines from the start of the file; more bytes where lines are long."""
    with location.open() as file:
        for size in (_SAMPLE_BYTES, 16 * _SAMPLE_BYTES, LONGEST_LINE):
            lines = file.read_at(min(size, file.size()), 0).splitlines(keepends=True)
            if size >= file.size():
                return lines
            if sum(not line.startswith(b"#") for line in lines) > 16:
                break
    if len(lines[-1]) > LONGEST_LINE / 2 and len(lines) < 3:
        raise LongLine
    return lines[:-1]
