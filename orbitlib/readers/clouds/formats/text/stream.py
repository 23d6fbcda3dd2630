"""The data rows of a text file, a few megabytes at a time.

pyarrow parses each tidy block. A block with anything else in it (a comment, a row of another
width, a word among the numbers) goes through the `csv` module, which defines the result.
"""

from __future__ import annotations

import contextlib
import csv
import io
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv as arrow_csv

from orbitlib.readers.clouds.formats.text.lines import (
    divided,
    has_bare_separators,
    has_comment,
    row_end,
    single_spaced,
)
from orbitlib.readers.clouds.formats.text.spelling import (
    MISSING,
    is_missing,
    is_number,
    is_word,
    to_floats,
)
from orbitlib.readers.clouds.formats.text.totals import Tally, closing_totals
from orbitlib.readers.clouds.table import FormatError, RawChunk, Request, Table, as_text, truncated
from orbitlib.readers.lines import LONGEST_LINE, LongLine, csv_fault

SPACES = " "
"""As a delimiter: any run of spaces and tabs."""

BLOCK_BYTES = 4 * 2**20
_TRIAL_BYTES = 2**14
_COMMENT = re.compile(r"\s*(#|//|%\s|```)")


def records(lines: Iterable[str], delimiter: str, *, strict: bool = False) -> Any:
    if delimiter == SPACES:
        lines = (line.replace("\t", " ").strip() for line in lines)
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict)


@dataclass
class _Progress:
    rows: int = 0
    promised: int = 0
    tally: Tally = field(default_factory=Tally)


@dataclass(frozen=True, kw_only=True)
class TextTable(Table):
    offset: int
    delimiter: str
    decimal: str
    promised: int | None
    """The count that a PTS file gives above its points."""

    def narrowed(self, request: Request) -> Table:
        """The table itself, once its first rows parse: a faulty number then shows in the plan."""
        with self.location.open() as file:
            content = file.read_at(_TRIAL_BYTES, self.offset)
        content = content[: row_end(content, len(content))]
        self._parse(content, request, _Progress())
        return self

    def blocks(self, request: Request, span: range | None) -> Iterator[RawChunk]:
        progress = _Progress(promised=self.promised or 0)
        for content, is_last in self._contents():
            block = self._parse(content, request, progress, is_last=is_last)
            if len(block.points):
                yield block
        if progress.rows < progress.promised:
            raise truncated(f"it promises {progress.promised} points and holds {progress.rows}")

    def typed(self, name: str, values: pa.Array) -> pa.Array:
        (position,) = self._positions([name])
        if self.columns[position].kind == "text":
            return values
        with contextlib.suppress(pa.ArrowInvalid):
            return values.cast(pa.int64())
        cells = values.fill_null("")
        return pa.array(to_floats(cells, self.decimal, name, None, {}), from_pandas=True)

    def _contents(self) -> Iterator[tuple[bytes, bool]]:
        """Blocks of whole rows, each with whether it ends the file.

        The last few rows are a block of their own, which is checked for a cut and for totals.
        """
        with self.location.open() as file:
            file.seek(self.offset)
            held = b""
            while more := file.read(BLOCK_BYTES):
                held += more
                end = row_end(held, len(held.rstrip()) - 4096)
                if end:
                    yield held[:end], False
                    held = held[end:]
                if len(held) > LONGEST_LINE + BLOCK_BYTES:
                    held = _without_blank_end(held)
            yield held, True

    def _parse(
        self, content: bytes, request: Request, progress: _Progress, *, is_last: bool = False
    ) -> RawChunk:
        text = content.decode()
        block = None if is_last else self._parse_tidy(content, request)
        if block is None and not is_last and len(parts := divided(content)) > 1:
            return RawChunk.joined([self._parse(part, request, progress) for part in parts])
        block = block or self._parse_any(text, request, progress, is_last=is_last)
        progress.rows += len(block.points)
        progress.tally = progress.tally.plus(block.points)
        return block

    def _positions(self, names: Iterable[str]) -> list[int]:
        position = {column.name: i for i, column in enumerate(self.columns)}
        return [position[name] for name in names]

    def _parse_tidy(self, content: bytes, request: Request) -> RawChunk | None:
        quoted = b'"' in content
        if self.delimiter == SPACES:
            if quoted:
                return None
            content = single_spaced(content)
        if has_comment(content) or set(request.coordinates) & set(request.attributes):
            return None
        if quoted and (self.delimiter.encode() + b' "' in content or b'\n "' in b"\n" + content):
            return None
        numbers = [str(i) for i in self._positions(request.coordinates)]
        texts = dict(
            zip(request.attributes, map(str, self._positions(request.attributes)), strict=True)
        )
        types = dict.fromkeys(numbers, pa.float64()) | dict.fromkeys(texts.values(), pa.string())
        try:
            table = arrow_csv.read_csv(
                pa.BufferReader(content),
                arrow_csv.ReadOptions(
                    column_names=[str(i) for i in range(len(self.columns))],
                    use_threads=False,
                    block_size=len(content) + 1,
                ),
                arrow_csv.ParseOptions(delimiter=self.delimiter),
                arrow_csv.ConvertOptions(
                    column_types=types,
                    include_columns=list(types),
                    null_values=MISSING,
                    decimal_point=self.decimal,
                ),
            )
        except pa.ArrowInvalid:
            return None
        # An unclosed quote swallows the rows after it without any error.
        if quoted and len(table) != content.count(b"\n"):
            return None
        if table[numbers[0]].null_count and has_bare_separators(content, self.delimiter):
            return None
        return RawChunk(
            np.column_stack([table[name].to_numpy() for name in numbers]),
            {
                name: as_text(pc.utf8_trim_whitespace(table[position].combine_chunks()))
                for name, position in texts.items()
            },
        )

    def _parse_any(
        self, content: str, request: Request, progress: _Progress, *, is_last: bool
    ) -> RawChunk:
        width = len(self.columns)
        names = [column.name for column in self.columns]
        # Files joined with `cat` repeat their header.
        header = None if self.numbered or not any(map(is_word, names)) else names
        rows: list[list[str]] = []
        faults: dict[int, str] = {}
        short = False
        for cells in self._rows(content, request, progress):
            if self.promised is not None and len(cells) == 1 < width and cells[0].isdecimal():
                progress.promised += int(cells[0])
            elif cells != header:
                short = any(column.kind != "empty" for column in self.columns[len(cells) :])
                if short or any(cells[width:]):
                    faults[len(rows)] = f"has {len(cells)} fields, not {width}"
                    cells = []
                rows.append(cells if len(cells) == width else (cells + [""] * width)[:width])
        if is_last and short and not content.rstrip(" \t").endswith(("\n", "\r")):
            raise truncated(f"its last line {faults[len(rows) - 1]}")
        numbers = [
            to_floats([row[i] for row in rows], self.decimal, names[i], progress.rows, faults)
            for i in self._positions(request.coordinates)
        ]
        texts = {
            names[i]: as_text(pa.array([row[i] for row in rows], pa.string()))
            for i in self._positions(request.attributes)
        }
        block = RawChunk(np.column_stack(numbers), texts, faults)
        totals = closing_totals(progress.tally, block.points, rows) if is_last else ()
        return block.without(np.array(totals, np.intp), "a row of totals")

    def _rows(self, content: str, request: Request, progress: _Progress) -> Iterator[list[str]]:
        """The cells of every line that is neither blank nor a comment."""
        between_rows = True

        def lines() -> Iterator[str]:
            nonlocal between_rows
            for line in io.StringIO(content, newline=""):
                if not (between_rows and _COMMENT.match(line) and not self._is_data(line, request)):
                    between_rows = False
                    yield line

        count = 0
        try:
            for cells in records(lines(), self.delimiter, strict=True):
                between_rows = True
                if any(cells := [cell.strip() for cell in cells]):
                    count += 1
                    yield cells
        except csv.Error as error:
            row = progress.rows + count + 1
            raise FormatError(f"data row {row} has {csv_fault(error, content)}.") from None

    def _is_data(self, line: str, request: Request) -> bool:
        """Whether a line that starts like a comment is a row, as `% cover,1` and `#N/A,1` are."""
        first, cells = self.columns[0], next(records([line[:100_000]], self.delimiter))
        if len(cells) != len(self.columns):
            return False
        if is_missing(cells[0].strip()):
            return True
        is_name = first.kind == "text" or first.name in set(request.names) - {*request.coordinates}
        numeric = [
            c.strip() for c, k in zip(cells, self.columns, strict=True) if k.kind == "number"
        ]
        return is_name and bool(re.match(r"#\w|//\w", cells[0]) or any(map(is_number, numeric)))


def _without_blank_end(content: bytes) -> bytes:
    if len(filled := content.rstrip()) > LONGEST_LINE:
        raise LongLine
    return filled + b"\n"
