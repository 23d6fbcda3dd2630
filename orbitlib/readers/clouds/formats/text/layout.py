"""The layout of a text file, from its first lines: separator, header, columns and decimal mark."""

from __future__ import annotations

import codecs
import re
from dataclasses import replace

from orbitlib.locations import Location
from orbitlib.readers.clouds.formats.text.cells import decimal_mark, is_number
from orbitlib.readers.clouds.formats.text.header import find_header
from orbitlib.readers.clouds.formats.text.sample import divide
from orbitlib.readers.clouds.formats.text.stream import TextTable
from orbitlib.readers.clouds.table import FormatError, Table
from orbitlib.readers.lines import LONGEST_LINE, LongLine

_SAMPLE_BYTES = 2**16


def inspect(location: Location) -> Table:
    raw = _first_lines(location)
    lines = [line.decode("utf-8-sig") for line in raw]
    if re.match(r"\s*ncols\s+\d+\s+nrows\s", "".join(lines[:4]), re.IGNORECASE):
        raise FormatError("is an Esri grid of heights, not a list of points. Convert it to XYZ.")
    sample = divide(lines)
    numeric = [i for i in range(sample.width) if sample.column(i).kind == "number"]
    is_scan = location.suffix in (".xyz", ".pts", ".asc")
    header, start = find_header(sample, numeric, lines, is_scan=is_scan)
    data = replace(sample, body=[row for row in sample.body if row.start >= start])
    if not data.body:
        raise FormatError("has a header but no data rows. Check how it was exported.")
    names = header or [str(i) for i in range(sample.width)]
    if is_scan and not header and len(numeric) >= 3:
        for position, axis in zip(numeric, "xyz", strict=False):
            names[position] = axis
    numbers = [row.cells[i] for row in data.body for i in numeric if is_number(row.cells[i])]
    counts = [line.strip() for line in lines[:start] if line.strip().isdecimal()]
    return TextTable(
        location=location,
        columns=tuple(data.column(i, name) for i, name in enumerate(names)),
        rows=None,
        numbered=not header,
        offset=sum(map(len, raw[:start])) or 3 * raw[0].startswith(codecs.BOM_UTF8),
        delimiter=sample.delimiter,
        decimal=decimal_mark(numbers, sample.delimiter),
        promised=int(counts[-1]) if is_scan and counts else None,
    )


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
