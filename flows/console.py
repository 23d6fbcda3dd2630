"""Tables on standard output: for people, for spreadsheets and for programs."""

from __future__ import annotations

import csv
import json
import logging
import math
import re
import sys
from collections.abc import Iterable, Sequence
from datetime import datetime
from decimal import Decimal
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from rich.cells import cell_len

from orbitlib.errors import InputError
from orbitlib.locations import Location
from orbitlib.store.layout import Run, Store
from orbitlib.store.parts import read_part

TABLE_ROWS = 2000
_FORMULA = re.compile(r"[=+\-@\t\r]")
_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?")
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f]")
_log = logging.getLogger("orbitlib")


def printable(text: str) -> str:
    """A label must not be able to move the cursor or recolour the terminal."""
    return _CONTROL.sub(lambda mark: mark[0].encode("unicode_escape").decode(), text)


def _shown(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.6g}" if abs(value) < 1e3 or abs(value) >= 1e15 else f"{value:.10g}"
    if isinstance(value, list):
        more = f", … {len(value)} in all" if len(value) > 8 else ""
        return f"[{', '.join(map(_shown, value[:8]))}{more}]"
    if isinstance(value, datetime):
        return value.isoformat(" ", "seconds")
    return "NULL" if value is None else printable(str(value))


def _rows(table: pa.Table) -> Iterable[Sequence[Any]]:
    return zip(*(column.to_pylist() for column in table.columns), strict=True)


def print_table(table: pa.Table) -> None:
    lines = [[printable(name) for name in table.column_names]]
    lines += [[_shown(value) for value in row] for row in _rows(table[:TABLE_ROWS])]
    widths = [max(cell_len(line[i]) for line in lines) for i in range(table.num_columns)]
    lines.insert(1, ["-" * width for width in widths])
    numeric = [pa.types.is_integer(t) or pa.types.is_floating(t) for t in table.schema.types]
    for line in lines:
        gaps = [" " * (width - cell_len(cell)) for cell, width in zip(line, widths, strict=True)]
        cells = zip(line, gaps, numeric, strict=True)
        print("  ".join(gap + cell if right else cell + gap for cell, gap, right in cells).rstrip())
    if len(table) > TABLE_ROWS:
        _log.warning("Only %d rows are shown. orbit query --format csv gives all.", TABLE_ROWS)


def _plain(value: Any) -> Any:
    """JSON has no infinity or NaN, so those become text."""
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, Decimal):
        return int(value) if value == int(value) else float(value)
    return value.isoformat() if isinstance(value, datetime) else value


def _json(value: Any) -> str:
    return json.dumps(_plain(value), ensure_ascii=False, default=str)


def print_result(pieces: Iterable[pa.Table], form: str, verbatim: bool = False) -> None:
    """Write a query's result as it arrives. The first piece gives the columns."""
    pieces = iter(pieces)
    if (head := next(pieces, None)) is None:
        return
    if form == "table":
        for piece in pieces:
            if len(head := pa.concat_tables([head, piece])) > TABLE_ROWS:
                break
        print_table(head)
    elif form == "parquet":
        if sys.stdout.isatty():
            raise InputError(
                "Parquet is binary. Send it to a file: … --format parquet > out.parquet"
            )
        with pq.ParquetWriter(sys.stdout.buffer, head.schema) as parquet:
            for piece in pieces:
                parquet.write_table(piece)
    elif form == "json":
        opening = "["
        for piece in pieces:
            for row in piece.to_pylist():
                print(opening, _json(row), sep="\n", end="")
                opening = ","
        print("[]" if opening == "[" else "\n]")
    else:
        _print_csv(head.column_names, pieces, verbatim)


def _print_csv(names: list[str], pieces: Iterable[pa.Table], verbatim: bool) -> None:
    guarded = 0

    def cell(value: Any) -> Any:
        nonlocal guarded
        if isinstance(value, list | dict):
            return _json(value)
        if (
            isinstance(value, str)
            and not verbatim
            and _FORMULA.match(value)
            and not _NUMBER.fullmatch(value)
        ):
            guarded += 1
            return f"'{value}"
        return value

    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow(map(cell, names))
    for piece in pieces:
        writer.writerows(map(cell, row) for row in _rows(piece))
    if guarded:
        _log.warning(
            "%d cells got a leading ' so that a spreadsheet will not run them as formulas. "
            "--verbatim leaves them as they are.",
            guarded,
        )


def print_run(out: str, run: Run) -> None:
    """A run's closing summary."""
    from orbitlib.store.summaries import class_table

    store = Store(Location.of(out))
    print_table(class_table(store, run))
    columns = ["fit_id", "label", "status", "points", "dim", "radius", "test_error", "pca_error"]
    for part in store.parts("fits", run):
        print()
        print_table(read_part(part, columns))
    print(
        f"\nJob {run.job}, run {run.run_id}: {run.rows:,} rows ({run.computed:,} computed, "
        f"{run.reused:,} reused), {run.rejected:,} rejected.",
        flush=True,
    )


class _StandardError(logging.Handler):
    """Looks the stream up each time, so that lines appear above a progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        print(
            self.format(record) if record.exc_info else printable(record.getMessage()),
            file=sys.stderr,
        )


def log_to_stderr() -> None:
    if not any(isinstance(handler, _StandardError) for handler in _log.handlers):
        _log.addHandler(_StandardError())
    _log.setLevel(logging.INFO)
