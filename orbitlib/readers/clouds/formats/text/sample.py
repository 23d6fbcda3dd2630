"""The first rows of a text file, divided by the separator that fits them best."""

from __future__ import annotations

import csv
import re
from collections import Counter
from dataclasses import dataclass

import numpy as np

from orbitlib.readers.clouds.formats.text.spelling import is_missing, is_number, is_whole, value_of
from orbitlib.readers.clouds.formats.text.stream import SPACES, records
from orbitlib.readers.clouds.formats.vectors import is_bracketed, length_of, usual_length
from orbitlib.readers.clouds.table import SAMPLE_ROWS, Column, FormatError

COMMENT = re.compile(r"\s*(#(?![\w,;])|//|%\s)")

_DELIMITERS = ("\t", ";", "|", ",", SPACES)
_SEVERAL_NUMBERS = re.compile(r"[-+.\de]+([\s;|,]+[-+.\de]+)+")


@dataclass(frozen=True)
class Row:
    cells: list[str]
    start: int
    stop: int
    """Its lines in the file."""


@dataclass(frozen=True)
class Sample:
    delimiter: str
    rows: list[Row]
    """All but blank lines and comments."""
    body: list[Row]
    """Those of the usual width that hold a number."""
    numbers: int

    @property
    def width(self) -> int:
        return len(self.body[0].cells)

    def column(self, position: int, name: str = "a") -> Column:
        cells = [row.cells[position] for row in self.body if not is_missing(row.cells[position])]
        numbers = list(filter(is_number, cells))
        if not cells:
            return Column(name, "empty")
        if 2 * len(numbers) < len(cells):
            return Column.of_vectors(name, "text", usual_length(cells))
        values, whole = np.array(list(map(value_of, numbers))), all(map(is_whole, numbers))
        return Column.of_numbers(name, values, whole=whole, first=position == 0)


def divide(lines: list[str]) -> Sample:
    """The lines as rows. Those that begin like comments are left out, unless all rows do."""
    bare = ["" if COMMENT.match(line) else line for line in lines]
    samples = [sample for delimiter in _DELIMITERS if (sample := _divide(bare, delimiter))]
    if not samples:
        whole = (_divide(lines, delimiter) for delimiter in _DELIMITERS[:-1])
        samples = [sample for sample in whole if sample and _is_clean_table(sample)]
    if not samples:
        if any(len(line) > csv.field_size_limit() for line in lines[:SAMPLE_ROWS]):
            raise FormatError("has a field of more than 131,072 characters. Shorten it.")
        raise FormatError("has no rows of numbers. Export the points as UTF-8 text, one per line.")
    return max(samples, key=lambda sample: (_is_clean_table(sample), sample.numbers))


def is_row(line: str, sample: Sample) -> bool:
    """Whether a line is as wide as the rows, and has numbers where they have."""
    found = _divide([line], sample.delimiter)
    shapes = [[is_number(cell) for cell in each.body[0].cells] for each in (found, sample) if each]
    return len(shapes) == 2 and shapes[0] == shapes[1]


def _divide(lines: list[str], delimiter: str) -> Sample | None:
    reader = records(lines, delimiter)
    rows: list[Row] = []
    numeric: list[Row] = []
    numbers: Counter[int] = Counter()
    start = 0
    try:
        for cells in reader:
            if any(cells := [cell.strip() for cell in cells]):
                rows.append(Row(cells, start, reader.line_num))
                if count := _count_numbers(cells):
                    numeric.append(rows[-1])
                    numbers[len(cells)] += count
            start = reader.line_num
            if len(numeric) == SAMPLE_ROWS:
                break
    except csv.Error:
        return None
    if not numeric:
        return None
    width, total = numbers.most_common(1)[0]
    return Sample(delimiter, rows, [row for row in numeric if len(row.cells) == width], total)


def _count_numbers(cells: list[str]) -> int:
    """A vector without brackets may be a row that this separator fails to divide. So it counts
    only beside other fields, and as one number if spaces would divide it."""
    count, is_divided = 0, sum(map(bool, cells)) > 1
    for cell in cells:
        if is_number(cell):
            count += 1
        elif is_bracketed(cell):
            count += length_of(cell)
        elif is_divided and (length := length_of(cell)):
            count += 1 if " " in cell else length
    return count


def _is_clean_table(sample: Sample) -> bool:
    """Whether this separator divides the rows evenly.

    It is then preferred to spaces, though those would find more numbers in labels like `plot 7`.
    """
    first = sample.body[0].start
    below = [row for row in sample.rows if row.start >= first]
    fitting = sum(len(row.cells) == sample.width for row in below)
    if sample.delimiter == SPACES or 4 * fitting < 3 * len(below):
        return False
    if sample.width == 1:
        return is_bracketed(sample.body[0].cells[0]) and sample.column(0).holds_vectors
    if any(row.start < first and len(row.cells) == sample.width for row in sample.rows):
        return True
    words = (cell for row in sample.body for cell in row.cells if not is_number(cell))
    undivided = any(_SEVERAL_NUMBERS.fullmatch(cell) for cell in words)
    return not undivided and sample.numbers >= 2 * len(sample.body)
