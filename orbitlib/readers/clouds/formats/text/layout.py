"""The layout of a text file, from its first lines: separator, header, columns and decimal mark."""

from __future__ import annotations

import codecs
import re
from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from orbitlib.files.locations import Location
from orbitlib.readers.clouds.formats.text.sample import COMMENT, Row, Sample, divide, is_row
from orbitlib.readers.clouds.formats.text.spelling import (
    decimal_mark,
    is_missing,
    is_number,
    is_whole,
    is_word,
    value_of,
)
from orbitlib.readers.clouds.formats.text.stream import SPACES, TextTable, records
from orbitlib.readers.clouds.formats.vectors import length_of
from orbitlib.readers.clouds.headings import headed_axes
from orbitlib.readers.clouds.table import Column, FormatError, Table
from orbitlib.readers.lines import LONGEST_LINE, LongLine

_SAMPLE_BYTES = 2**16
_POINT_NUMBER = re.compile(r"(?i)((point|punkt|pt|p)[ _]?)?(number|nummer|no|nr|id|#)?\.?")
_UNIT = re.compile(r"[(\[].*[)\]]|.+/.+|[kcmµun]?[mgs][23²³]?|ft|in|deg|rad|px|[°%].?|units?")
_TEXT_NAMES = {"id", "name", "label", "class", "sample", "target", "species", "category"}


def inspect(location: Location, header: bool | None = None) -> Table:
    raw = _first_lines(location)
    lines = [line.decode("utf-8-sig") for line in raw]
    if re.match(r"\s*ncols\s+\d+\s+nrows\s", "".join(lines[:4]), re.IGNORECASE):
        raise FormatError("is an Esri grid of heights, not a list of points. Convert it to XYZ.")
    sample = divide(lines)
    numeric = [i for i in range(sample.width) if sample.column(i).kind == "number"]
    is_scan = location.suffix in (".xyz", ".pts", ".asc")
    given, start = _find_header(sample, numeric, lines, is_scan=is_scan, header=header)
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


def _find_header(
    sample: Sample,
    numeric: list[int],
    lines: list[str],
    *,
    is_scan: bool,
    header: bool | None = None,
) -> tuple[list[str] | None, int]:
    """The column names, if the file has any, and the line at which the data starts.

    In a scan (XYZ or PTS), a comment names the columns only if it names three axes. `header`
    is the user's setting: whether a first row of numbers names the columns.
    """

    valued = numeric + [i for i in range(sample.width) if sample.column(i).holds_vectors]

    def count(row: Row, test: Callable[[str], bool]) -> int:
        return sum(test(row.cells[i]) for i in valued)

    def is_value(cell: str) -> bool:
        return is_number(cell) or length_of(cell) > 1

    first = next((r for r in sample.body if 2 * count(r, is_value) > len(valued)), sample.body[0])
    above = [_at_data_width(row, sample) for row in sample.rows if row.start < first.start]
    full = [row for row in above if len(row.cells) == sample.width]
    if not full and (_names_columns(first, sample, numeric) if header is None else header):
        return first.cells, first.stop
    wordy = [row for row in full if 2 * count(row, is_word) >= max(1, len(valued))]
    if wordy:
        best = max(reversed(wordy), key=_header_score)
        start = max(r.stop for r in full if r is best or (r.start > best.start and _is_units(r)))
        if is_scan and best.cells[0].startswith("#") and not _has_axes(best.cells):
            return None, start
        return [best.cells[0].lstrip("#") or best.cells[0], *best.cells[1:]], start
    # A spreadsheet pads a title to the full width: it has words, and nothing else.
    start = next((row for row in full if count(row, bool) > count(row, is_word)), first).start
    if sample.column(0).kind == "text":  # rows above may only look like comments
        start = next((number for number in range(start) if is_row(lines[number], sample)), start)
    for line in filter(COMMENT.match, reversed(lines[:start])):
        cells = _comment_cells(line, sample)
        if cells and (_has_axes(cells) or not is_scan):
            return cells, start
    uneven = [row for row in above if row.start < start and len(row.cells) != sample.width]
    if uneven:
        _refuse_other_width(uneven[-1], sample)
    return None, start


def _has_axes(cells: list[str]) -> bool:
    return len(headed_axes([re.split(r"[\s(\[]", cell.lstrip("#"))[0] for cell in cells])) == 3


def _at_data_width(row: Row, sample: Sample) -> Row:
    """A header as wide as the data, where a known habit made it wider or narrower."""
    cells = row.cells
    if sample.delimiter == SPACES and len(cells) > sample.width:
        cells = [cell for cell in cells if not re.fullmatch(r"\(.*\)|\[.*\]", cell)]
    while len(cells) > sample.width and not cells[-1]:
        cells = cells[:-1]
    if len(cells) == sample.width - 1 and len(cells) > 1:
        if sample.column(len(cells)).kind == "empty":
            cells = [*cells, ""]
        elif sample.column(0).counter:
            # R writes no name above its row names.
            cells = ["", *cells]
    return replace(row, cells=cells)


def _is_units(row: Row) -> bool:
    named = [cell for cell in row.cells if not is_missing(cell)]
    return bool(named) and all(_UNIT.fullmatch(cell) for cell in named)


def _header_score(row: Row) -> tuple[bool, int]:
    """How like a header a row is. Rows of units and of group names have repeats and gaps."""
    return _has_axes(row.cells), len({c for c in row.cells if c and not _UNIT.fullmatch(c)})


def _comment_cells(line: str, sample: Sample) -> list[str]:
    """The names in `# x y z`, as NumPy writes it, or in CloudCompare's `//X,Y,Z`."""
    text = line.strip().lstrip("#/% ")
    for delimiter in (sample.delimiter, ",", SPACES):
        cells = [cell.strip() for cell in next(records([text], delimiter), [])]
        distinct = len(set(cells)) == len(cells) == sample.width and not any(map(is_number, cells))
        if distinct and (delimiter == sample.delimiter or _has_axes(cells)):
            return cells
    return []


def _refuse_other_width(row: Row, sample: Sample) -> None:
    """Refuse a line of another width that looks like a header or like data, and not a title."""
    filled = [cell for cell in row.cells if cell]
    like_header = _has_axes(filled) or (sample.delimiter != SPACES and len(filled) > 2)
    if like_header or (len(filled) > 1 and all(map(is_number, filled))):
        raise FormatError(
            f"line {row.start + 1} has {len(row.cells)} fields, but the rows below it have "
            f"{sample.width}. Make them agree; with decimal commas, separate fields by semicolons."
        )


def _names_columns(first: Row, sample: Sample, numeric: list[int]) -> bool:
    """Judge the row by the numbers below it, and refuse where those leave it open."""
    held = [i for i in numeric if is_number(first.cells[i])]
    below = [row.cells for row in sample.body if row.start > first.start]
    complete = [row for row in below if all(np.isfinite(value_of(row[i])) for i in held)]
    if len(held) < 2 or not complete:
        return False
    spelt = [[row[i] for i in held] for row in (first.cells, *complete)]
    values = np.array([list(map(value_of, row)) for row in spelt])
    wholes = np.array([list(map(is_whole, row)) for row in spelt])
    if sample.delimiter != SPACES and spelt[0] == [str(n) for n in range(len(held))]:
        is_rounded = all(len(cell.lstrip("-0.")) <= 7 for row in spelt for cell in row)
        is_header = not first.cells[0] or _are_positions(values, wholes, is_rounded)
    else:
        words = {cell for cell in first.cells if cell.casefold() in _TEXT_NAMES}
        is_header = _are_names(values, wholes, bool(words.difference(*below)))
    if is_header is None:
        raise FormatError(
            f'line {first.start + 1}, "{" ".join(",".join(first.cells).split())[:40]}", may name '
            "the columns or be a point. Pass --header or --no-header."
        )
    return is_header


def _is_outlying(values: np.ndarray, spreads: float) -> np.ndarray:
    """For each column, whether the first row lies that many spreads beyond the others."""
    low, high = values[1:].min(axis=0), values[1:].max(axis=0)
    return np.maximum(low - values[0], values[0] - high) > spreads * (high - low)


def _are_positions(values: np.ndarray, wholes: np.ndarray, is_rounded: bool) -> bool | None:
    """Whether a first row 0, 1, 2, … is pandas' header; None if it may as well be a point."""
    with_points = ~wholes[1:].any(axis=0)
    # A writer that spells seven as 7.0 would not have begun with 0, and one that mixes 7 with 7.5
    # in a column is not pandas.
    if values.shape[1] > 4 or (values[1:, with_points] % 1 == 0).any():
        return True
    if (~with_points & ~wholes[1:].all(axis=0)).any():
        return False
    step = np.abs(np.diff(values[1:], axis=0)).max(axis=0, initial=0)
    is_ordered = (4 * step < np.ptp(values[1:], axis=0)).any()
    if is_ordered and (np.abs(values[1] - values[0]) <= 2 * step).all():
        return False if is_rounded else None
    is_unlike = with_points.any() and (values.shape[1] > 2 or not is_rounded)
    return True if is_unlike or (len(values) > 8 and _is_outlying(values, 1).any()) else None


def _are_names(values: np.ndarray, wholes: np.ndarray, has_heading: bool) -> bool | None:
    """Whether numbers such as wavelengths or years are names; None if they may be a point.

    `has_heading` says that a word such as `sample` stands beside them, and in no other row.
    """
    steps = np.diff(values[0])
    is_ordered = (steps > 0).all() or (steps < 0).all()
    is_apart = len(values) > 2 and _is_outlying(values, 10).all()
    is_unlike = wholes[0].all() and not wholes[1:].all(axis=0).any()
    if not has_heading:
        return None if is_ordered and is_apart and (is_unlike or len(steps) > 6) else False
    if is_apart or is_unlike or (is_ordered and len(steps) > 6):
        return True
    return None if is_ordered else False
