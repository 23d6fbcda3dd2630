"""The layout of a text file, from its first lines: separator, header, columns and decimal mark."""

from __future__ import annotations

import codecs
import csv
import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from orbitlib.locations import Location
from orbitlib.readers.clouds.formats.text.cells import decimal_mark, is_missing, is_number, is_word
from orbitlib.readers.clouds.formats.text.stream import SPACES, TextTable, records
from orbitlib.readers.clouds.table import SAMPLE_ROWS, Column, FormatError, Kind, Table

_SAMPLE_BYTES = 2**17
_DELIMITERS = ("\t", ";", "|", ",", SPACES)
_SCANS = (".xyz", ".pts")
_COMMENT = re.compile(r"\s*(#(?![\w,;])|//|%\s)")
_UNIT = re.compile(r"[(\[].*[)\]]|[kcmµun]?[mgs]|ft|in|deg|rad|px|[°%].?|met(er|re)s?|feet|units?")
_TEXT_NAMES = {"id", "name", "label", "class", "sample", "target", "species", "category"}


@dataclass(frozen=True)
class _Row:
    cells: list[str]
    start: int
    stop: int
    """Its lines in the file."""


@dataclass(frozen=True)
class _Split:
    """The sample as one delimiter divides it. `body` has the rows of the usual width."""

    delimiter: str
    rows: list[_Row]
    body: list[_Row]
    width: int
    score: tuple[bool, int]


def inspect(location: Location) -> Table:
    raw = _sample(location)
    lines = [line.decode("utf-8-sig") for line in raw]
    splits = [split for delimiter in _DELIMITERS if (split := _split(lines, delimiter))]
    if not splits:
        raise FormatError("has no rows of numbers. Export the points as UTF-8 text, one per line.")
    split = max(splits, key=lambda split: split.score)
    numeric = [i for i in range(split.width) if _kind(split.body, i) == "number"]
    is_scan = location.suffix in _SCANS
    header, start = _header(split, numeric, lines, is_scan=is_scan)
    body = [row for row in split.body if row.start >= start]
    if not body:
        raise FormatError("has a header but no data rows. Check how it was exported.")
    names = header or [str(i) for i in range(split.width)]
    if is_scan and not header and len(numeric) >= 3:
        for position, axis in zip(numeric, "xyz", strict=False):
            names[position] = axis
    columns = tuple(_column(name, body, i) for i, name in enumerate(names))
    numbers = [row.cells[i] for row in body for i in numeric if is_number(row.cells[i])]
    counts = [line.strip() for line in lines[:start] if line.strip().isdecimal()]
    return TextTable(
        location=location,
        columns=columns,
        rows=None,
        numbered=not header,
        offset=sum(map(len, raw[:start])) or 3 * raw[0].startswith(codecs.BOM_UTF8),
        delimiter=split.delimiter,
        decimal=decimal_mark(numbers, split.delimiter),
        promised=int(counts[-1]) if is_scan and counts else None,
    )


def _sample(location: Location) -> list[bytes]:
    """Whole lines from the start of the file; more bytes where lines are long."""
    with location.open() as file:
        for size in (_SAMPLE_BYTES, 8 * _SAMPLE_BYTES, 64 * _SAMPLE_BYTES):
            lines = file.read_at(min(size, file.size()), 0).splitlines(keepends=True)
            if size >= file.size():
                return lines
            if len(lines) > 12:
                break
    return lines[:-1]


def _split(lines: list[str], delimiter: str) -> _Split | None:
    reader = records(("" if _COMMENT.match(line) else line for line in lines), delimiter)
    rows: list[_Row] = []
    counts: list[int] = []
    start = 0
    try:
        for cells in reader:
            if any(cells := [cell.strip() for cell in cells]):
                rows.append(_Row(cells, start, reader.line_num))
                counts.append(sum(map(is_number, cells)))
            start = reader.line_num
            if len(rows) > SAMPLE_ROWS and counts[-SAMPLE_ROWS // 2]:
                break
    except csv.Error:
        return None
    numbers: Counter[int] = Counter()
    for row, count in zip(rows, counts, strict=True):
        numbers[len(row.cells)] += count
    if not numbers.total():
        return None
    width, total = numbers.most_common(1)[0]
    body = [r for r, n in zip(rows, counts, strict=True) if n and len(r.cells) == width]
    # A header of the same width settles it, even if spaces would find more numbers in the labels.
    above = [row for row in rows if row.start < body[0].start and len(row.cells) == width]
    headed = delimiter != SPACES and width > 1 and bool(above) and 2 * len(body) >= len(rows) - 8
    return _Split(delimiter, rows, body, width, (headed, total))


def _kind(body: list[_Row], position: int) -> Kind:
    cells = [row.cells[position] for row in body if not is_missing(row.cells[position])]
    if not cells:
        return "empty"
    return "number" if 2 * sum(map(is_number, cells)) >= len(cells) else "text"


def _column(name: str, body: list[_Row], position: int) -> Column:
    kind = _kind(body, position)
    if kind != "number":
        return Column(name, kind)
    cells = [row.cells[position] for row in body if is_number(row.cells[position])]
    try:
        sample = np.array([float(cell) for cell in cells])
    except ValueError:
        return Column(name, kind)
    whole = all(cell.lstrip("-").isdecimal() for cell in cells)
    return Column.of_numbers(name, sample, whole=whole, first=position == 0)


def _has_axes(cells: list[str]) -> bool:
    return {"x", "y", "z"} <= {re.split(r"[\s(\[]", cell.casefold())[0] for cell in cells}


def _header(
    split: _Split, numeric: list[int], lines: list[str], *, is_scan: bool
) -> tuple[list[str] | None, int]:
    """The column names, if the file has any, and the line at which the data starts."""

    def count(row: _Row, test: Callable[[str], bool]) -> int:
        return sum(test(row.cells[i]) for i in numeric)

    first = next((r for r in split.body if 2 * count(r, is_number) > len(numeric)), split.body[0])
    if _is_numeric_header(first, split, numeric):
        return first.cells, first.stop
    above = [row for row in split.rows if row.start < first.start]
    above = [_fitted(row, split) for row in above]
    full = [row for row in above if len(row.cells) == split.width]
    wordy = [row for row in full if 2 * count(row, is_word) >= max(1, len(numeric))]
    if wordy:
        best = max(reversed(wordy), key=_header_merit)
        in_comment = best.cells[0].startswith("#") and best.cells[0] != "#"
        if not (in_comment and is_scan and not _has_axes(best.cells)):
            names = [best.cells[0].lstrip("#") or best.cells[0], *best.cells[1:]]
            units = [row for row in full if row.start > best.start and _is_units(row)]
            return names, max(row.stop for row in wordy + units)
        return None, wordy[-1].stop
    start = next((row for row in full if count(row, bool)), first).start
    for number in reversed(range(start)):
        if _COMMENT.match(lines[number]):
            cells = _comment_cells(lines[number], split)
            if len(cells) == split.width and (_has_axes(cells) or not is_scan):
                return cells, start
    misfits = [row for row in above if row.start < start and len(row.cells) != split.width]
    if misfits:
        _refuse_misfit(misfits[-1], split)
    return None, start


def _is_numeric_header(row: _Row, split: _Split, numeric: list[int]) -> bool:
    """pandas' `0,1,2`, or names such as wavelengths beside a name such as `label`."""
    others = [cell for i, cell in enumerate(row.cells) if i not in numeric]
    below = [other for other in split.body if other.start > row.start]
    if any(other.start < row.start and len(other.cells) == split.width for other in split.rows):
        return False
    for name in others:
        if name.casefold() in _TEXT_NAMES and not any(name in other.cells for other in below):
            return True
    numbers = [cell for cell in row.cells if is_number(cell)]
    if split.delimiter == SPACES or len(numbers) < 2:
        return False
    if numbers != [str(i) for i in range(len(numbers))]:
        return False
    fractions = any("." in other.cells[i] for other in below for i in numeric)
    return fractions or len(numbers) > 4 or row.cells[0] == ""


def _fitted(row: _Row, split: _Split) -> _Row:
    """A header as wide as the data, where a known habit made it wider or narrower."""
    cells = row.cells
    if split.delimiter == SPACES and len(cells) > split.width:
        cells = [cell for cell in cells if not re.fullmatch(r"\(.*\)|\[.*\]", cell)]
    while len(cells) > split.width and not cells[-1]:
        cells = cells[:-1]
    if len(cells) == split.width - 1 and len(cells) > 1:
        if _kind(split.body, len(cells)) == "empty":
            cells = [*cells, ""]
        elif _column("a", split.body, 0).counter:
            # R writes no name above its row names.
            cells = ["", *cells]
    return replace(row, cells=cells)


def _is_units(row: _Row) -> bool:
    named = [cell for cell in row.cells if not is_missing(cell)]
    return bool(named) and all(_UNIT.fullmatch(cell) for cell in named)


def _header_merit(row: _Row) -> tuple[bool, int]:
    """Rows of units and of group names repeat themselves and leave gaps; a header does not."""
    return _has_axes(row.cells), len({c for c in row.cells if c and not _UNIT.fullmatch(c)})


def _comment_cells(line: str, split: _Split) -> list[str]:
    """The names in `# x y z`, as NumPy writes it, or in CloudCompare's `//X,Y,Z`."""
    text = line.strip().lstrip("#/% ")
    for delimiter in (split.delimiter, ",", SPACES):
        cells = [cell.strip() for cell in next(records([text], delimiter), [])]
        distinct = len(set(cells)) == len(cells) == split.width and not any(map(is_number, cells))
        if distinct and (delimiter == split.delimiter or _has_axes(cells)):
            return cells
    return []


def _refuse_misfit(row: _Row, split: _Split) -> None:
    """A line of another width is a title, unless it looks like a header or like data."""
    filled = [cell for cell in row.cells if cell]
    like_header = _has_axes(filled) or (split.delimiter != SPACES and len(filled) > 2)
    if like_header or (len(filled) > 1 and all(map(is_number, filled))):
        raise FormatError(
            f"line {row.start + 1} has {len(row.cells)} fields, but the rows below it have "
            f"{split.width}. Make them agree; with decimal commas, separate fields by semicolons."
        )
