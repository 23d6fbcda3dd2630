"""Which of the lines above the data, if any, names the columns."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import replace

from orbitlib.readers.clouds.formats.text.first_row import names_columns
from orbitlib.readers.clouds.formats.text.sample import COMMENT, Row, Sample, is_row
from orbitlib.readers.clouds.formats.text.spelling import is_missing, is_number, is_word
from orbitlib.readers.clouds.formats.text.stream import SPACES, records
from orbitlib.readers.clouds.table import FormatError

_UNIT = re.compile(r"[(\[].*[)\]]|.+/.+|[kcmµun]?[mgs][23²³]?|ft|in|deg|rad|px|[°%].?|units?")


def find_header(
    sample: Sample,
    numeric: list[int],
    lines: list[str],
    *,
    is_scan: bool,
    header: bool | None = None,
) -> tuple[list[str] | None, int]:
    """The column names, if the file has any, and the line at which the data starts.

    In a scan (XYZ or PTS), a comment names the columns only if it says x, y and z. `header`
    is the user's word on whether the first row of numbers is their names.
    """

    def count(row: Row, test: Callable[[str], bool]) -> int:
        return sum(test(row.cells[i]) for i in numeric)

    first = next((r for r in sample.body if 2 * count(r, is_number) > len(numeric)), sample.body[0])
    above = [_fitted(row, sample) for row in sample.rows if row.start < first.start]
    full = [row for row in above if len(row.cells) == sample.width]
    if not full and (names_columns(first, sample, numeric) if header is None else header):
        return first.cells, first.stop
    wordy = [row for row in full if 2 * count(row, is_word) >= max(1, len(numeric))]
    if wordy:
        best = max(reversed(wordy), key=_header_merit)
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
    misfits = [row for row in above if row.start < start and len(row.cells) != sample.width]
    if misfits:
        _refuse_misfit(misfits[-1], sample)
    return None, start


def _has_axes(cells: list[str]) -> bool:
    return {"x", "y", "z"} <= {re.split(r"[\s(\[]", c.casefold().lstrip("#"))[0] for c in cells}


def _fitted(row: Row, sample: Sample) -> Row:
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


def _header_merit(row: Row) -> tuple[bool, int]:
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


def _refuse_misfit(row: Row, sample: Sample) -> None:
    """Refuse a line of another width that looks like a header or like data, and not a title."""
    filled = [cell for cell in row.cells if cell]
    like_header = _has_axes(filled) or (sample.delimiter != SPACES and len(filled) > 2)
    if like_header or (len(filled) > 1 and all(map(is_number, filled))):
        raise FormatError(
            f"line {row.start + 1} has {len(row.cells)} fields, but the rows below it have "
            f"{sample.width}. Make them agree; with decimal commas, separate fields by semicolons."
        )
