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
from numpy.typing import NDArray

from orbitlib.readers.clouds.formats.text.spelling import (
    MISSING,
    is_missing,
    is_number,
    is_word,
    to_floats,
)
from orbitlib.readers.clouds.formats.vectors import as_matrix
from orbitlib.readers.clouds.table import (
    Column,
    FormatError,
    RawChunk,
    Request,
    Table,
    as_text,
    truncated,
)
from orbitlib.readers.lines import LONGEST_LINE, LongLine, csv_fault

SPACES = " "
"""As a delimiter: any run of spaces and tabs."""
BLOCK_BYTES = 4 * 2**20
_TRIAL_BYTES = 2**14
_COMMENT = re.compile(r"\s*(#|//|%\s|```)")
_SMALL_BYTES = 2**15
_QUOTE_REACH = 2**16
_TOTAL_NAME = re.compile(r"(grand |sub)?totals?:?|sum|summe|gesamt|mean|average", re.IGNORECASE)
_MOST_TOTALS = 3
_ROWS_WITHOUT_CHANCE = 8
"""In a shorter table, a point may be the sum of the others by chance."""


def records(lines: Iterable[str], delimiter: str, *, strict: bool = False) -> Any:
    if delimiter == SPACES:
        lines = (line.replace("\t", " ").strip() for line in lines)
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict)


@dataclass(frozen=True)
class _RunningSums:
    """The count and the sums of the complete rows so far, and the latest of those rows."""

    count: int = 0
    sums: NDArray[np.float64] | float = 0.0
    recent: NDArray[np.float64] | None = None

    def plus(self, points: NDArray[np.float64]) -> _RunningSums:
        if not np.isfinite(points).all():
            points = points[np.isfinite(points).all(axis=1)]
        recent = points[-200:] if self.recent is None else np.vstack([self.recent, points[-200:]])
        sums = self.sums + np.einsum("ij->j", points)
        return _RunningSums(self.count + len(points), sums, recent[-200:])

    def is_summed_up_by(self, point: NDArray[np.float64], is_named: bool) -> bool:
        """A sum needs no name. A mean lies among the points, so it must also be called one."""
        if self.recent is None or self.count < 2:
            return False
        low, high = self.recent.min(axis=0), self.recent.max(axis=0)
        beyond = np.maximum(low - point, point - high)
        is_sum = np.allclose(point, self.sums, 1e-5, (high - low) / 100)
        if not is_named:
            is_far = bool((beyond > high - low).any())
            return is_sum and is_far and self.count >= _ROWS_WITHOUT_CHANCE
        is_mean = np.allclose(point, self.sums / self.count, 0, (high - low) / 100)
        # A spreadsheet also adds up the rows that are incomplete, or have since been removed.
        is_large = self.count >= _ROWS_WITHOUT_CHANCE and (beyond > 2 * (high - low)).all()
        return is_sum or is_mean or bool(is_large)


@dataclass
class _Progress:
    rows: int = 0
    promised: int = 0
    running: _RunningSums = field(default_factory=_RunningSums)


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
        content = content[: _row_end(content, len(content))]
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
                end = _row_end(held, len(held.rstrip()) - 4096)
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
        if block is None and not is_last and len(parts := _divided(content)) > 1:
            return RawChunk.joined([self._parse(part, request, progress) for part in parts])
        block = block or self._parse_any(text, request, progress, is_last=is_last)
        progress.rows += len(block.points)
        progress.running = progress.running.plus(block.points)
        return block

    def _positions(self, names: Iterable[str]) -> list[int]:
        position = {column.name: i for i, column in enumerate(self.columns)}
        return [position[name] for name in names]

    def _parse_tidy(self, content: bytes, request: Request) -> RawChunk | None:
        quoted = b'"' in content
        if self.delimiter == SPACES:
            if quoted:
                return None
            content = _single_spaced(content)
        if _has_comment(content) or set(request.coordinates) & set(request.attributes):
            return None
        if quoted and (self.delimiter.encode() + b' "' in content or b'\n "' in b"\n" + content):
            return None
        if any(self.columns[i].holds_vectors for i in self._positions(request.coordinates)):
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
        if table[numbers[0]].null_count and _has_bare_separators(content, self.delimiter):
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
            self._numbers(self.columns[i], [row[i] for row in rows], progress.rows, faults)
            for i in self._positions(request.coordinates)
        ]
        texts = {
            names[i]: as_text(pa.array([row[i] for row in rows], pa.string()))
            for i in self._positions(request.attributes)
        }
        block = RawChunk(np.column_stack(numbers), texts, faults)
        totals = _closing_totals(progress.running, block.points, rows) if is_last else ()
        return block.without(np.array(totals, np.intp), "a row of totals")

    def _numbers(
        self, column: Column, cells: list[str], first_row: int, faults: dict[int, str]
    ) -> NDArray[np.float64]:
        if column.holds_vectors:
            return as_matrix(pa.array(cells, pa.string()), column.name, column.width, faults)
        return to_floats(cells, self.decimal, column.name, first_row, faults)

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


def _row_end(content: bytes, limit: int) -> int:
    """The end of the last row before `limit`, which a line break within quotes is not."""

    def line_end(before: int) -> int:
        before = max(0, before)
        newline = content.rfind(b"\n", 0, before)
        return (newline if newline >= 0 else content.rfind(b"\r", 0, before)) + 1

    end = last = line_end(limit)
    quotes = content.count(b'"', 0, end)
    while quotes % 2 and end > last - _QUOTE_REACH:
        earlier = line_end(end - 1)
        quotes -= content.count(b'"', earlier, end)
        end = earlier
    # A quote that is open for so long is an inch mark.
    return last if quotes % 2 else end


def _divided(content: bytes) -> list[bytes]:
    """Smaller blocks, so that one stray line does not slow down a hundred thousand tidy ones."""
    size = max(_SMALL_BYTES, len(content) // 16)
    parts = []
    while len(content) > 2 * size and (end := _row_end(content, size)):
        parts.append(content[:end])
        content = content[end:]
    return [*parts, content]


def _single_spaced(content: bytes) -> bytes:
    """The same lines with one space between fields and none around them."""
    codes = np.frombuffer(content.translate(bytes.maketrans(b"\t\r", b" \n")), np.uint8)
    space, newline = ord(" "), ord("\n")
    after_gap = np.concatenate([[True], (codes[:-1] == space) | (codes[:-1] == newline)])
    return codes[~(after_gap & (codes == space))].tobytes().replace(b" \n", b"\n")


def _has_comment(content: bytes) -> bool:
    if not any(mark in content for mark in (b"#", b"//", b"%")):
        return False
    return re.search(rb"[\r\n][ \t]*(#|//|%\s)", b"\n" + content) is not None


def _has_bare_separators(content: bytes, delimiter: str) -> bool:
    gaps = b' \t"' + re.escape(delimiter).encode()
    return re.search(rb"[\r\n][" + gaps + rb"]+[\r\n]", b"\n" + content) is not None


def _closing_totals(
    above: _RunningSums, points: NDArray[np.float64], rows: list[list[str]]
) -> range:
    """Which of a file's last rows are a spreadsheet's sums or means of the rows above."""
    for start in range(max(len(rows) - _MOST_TOTALS, 0), len(rows)):
        running = above.plus(points[:start])
        earlier = {cell for row in rows[:start] for cell in row}
        is_named = [any(map(_TOTAL_NAME.fullmatch, set(row) - earlier)) for row in rows[start:]]
        with np.errstate(all="ignore"):
            if all(map(running.is_summed_up_by, points[start:], is_named)):
                return range(start, len(rows))
    return range(0)
