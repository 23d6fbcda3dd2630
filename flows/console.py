"""Tables on standard output: for people, for spreadsheets and for programs."""

from __future__ import annotations

import contextlib
import csv
import json
import logging
import math
import re
import sys
import textwrap
from collections.abc import Iterable, Sequence
from datetime import datetime
from decimal import Decimal
from types import SimpleNamespace
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from rich.box import Box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from orbitlib.errors import InputError
from orbitlib.report.verdicts import lines, title
from orbitlib.store.layout import Run, Store
from orbitlib.store.notes import is_old_news
from orbitlib.verdict.verdict import Finding, Verdict
from orbitlib.writers.csv import guarded

TABLE_ROWS = 2000
WIDTH = 100
PRINTED = {"is_printed": True}
"""Marks the record of a line that another process has printed."""
_CLOSING = {
    "lyapunov_classes": """
        SELECT label, count + excluded AS images, accuracy, median_boundary_distance,
               mean AS mean_exponent, ci_low, ci_high, mean_entropy FROM lyapunov_classes""",
    "point_classes": """
        SELECT label, count, max_error, test_error, test_p95_error, pca_error,
               uncovered, intrinsic_dimension AS intrinsic_dim
        FROM point_classes""",
    "fits": """
        SELECT label, status, test_points, dim, charts, test_error, p95_error AS test_p95_error,
               vertical_rmse, local_pca_error, unit FROM fits""",
}
"""What the terminal shows of a table after a run. Of any other, it shows all."""
_RULED = Box("    \n" * 2 + " -  \n" + "    \n" * 5, ascii=True)
_CONTROL = re.compile(
    r"[\x00-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff]"
)
_log = logging.getLogger("orbitlib")


def printable(text: str) -> str:
    """A label must not be able to move the cursor, recolour the terminal or reverse its text."""
    return _CONTROL.sub(lambda mark: mark[0].encode("unicode_escape").decode(), text)


def _shown(value: Any, digits: int = 6) -> str:
    if isinstance(value, float):
        return f"{value:.{digits + 4 * (1e3 <= abs(value) < 1e15)}g}"
    if isinstance(value, list):
        more = f", … {len(value)} in all" if len(value) > 8 else ""
        return f"[{', '.join(map(_shown, value[:8]))}{more}]"
    if isinstance(value, datetime):
        return value.isoformat(" ", "seconds")
    return "NULL" if value is None else printable(str(value))


def _rows(table: pa.Table) -> Iterable[Sequence[Any]]:
    return zip(*(column.to_pylist() for column in table.columns), strict=True)


def print_table(table: pa.Table, fitted: bool = False) -> None:
    """A `fitted` table has fewer digits, and folds its text to stay within `WIDTH`."""
    drawn = Table(box=_RULED, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0))
    for field in table.schema:
        is_number = pa.types.is_integer(field.type) or pa.types.is_floating(field.type)
        heading = Text(printable(field.name))
        if is_number:
            drawn.add_column(heading, justify="right", no_wrap=True)
        else:
            drawn.add_column(heading, overflow="fold")
    for row in _rows(table[:TABLE_ROWS]):
        drawn.add_row(*(Text(_shown(value, 4 if fitted else 6)) for value in row))
    Console(width=WIDTH if fitted else 2**20).print(drawn)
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


def to_json(value: Any) -> str:
    text = json.dumps(_plain(value), ensure_ascii=False, default=str)
    return _CONTROL.sub(lambda mark: f"\\u{ord(mark[0]):04x}", text)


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
                print(opening, to_json(row), sep="\n", end="")
                opening = ","
        print("[]" if opening == "[" else "\n]")
    else:
        _print_csv(head.column_names, pieces, verbatim)


def _print_csv(names: list[str], pieces: Iterable[pa.Table], verbatim: bool) -> None:
    marked, is_terminal = 0, sys.stdout.isatty()

    def cell(value: Any) -> Any:
        nonlocal marked
        if isinstance(value, list | dict):
            return to_json(value)
        if isinstance(value, str) and not verbatim:
            marked += (safe := guarded(value)) != value
            value = safe
        return printable(value) if isinstance(value, str) and is_terminal else value

    # The writer quotes a cell only for the characters of its own line ending, so that has both.
    output = SimpleNamespace(write=lambda line: sys.stdout.write(f"{line[:-2]}\n"))
    writer = csv.writer(output, lineterminator="\r\n")
    writer.writerow(map(cell, names))
    for piece in pieces:
        writer.writerows(map(cell, row) for row in _rows(piece))
    if marked:
        _log.warning(
            "%d cells got a leading ' so that a spreadsheet will not run them as formulas. "
            "--verbatim leaves them as they are.",
            marked,
        )


def print_run(store: Store, summary: str, run: Run) -> None:
    """A run's closing tables, without the columns that it left empty, and its counts."""
    from orbitlib.store.query import select
    from orbitlib.store.summaries import run_rows, summary_table

    for name in (summary, "fits") if run.kind == "fit" else (summary,):
        if name in _CLOSING:
            table = select(_CLOSING[name], {name: run_rows(store, name, run)})
        else:
            table = summary_table(store, name, run)
        filled = [each for each in table.column_names if table[each].null_count < len(table)]
        print_table(table.select(filled), fitted=True)
        print()
    left_out = f", {run.left_out:,} left out" if run.left_out else ""
    who = f"Job {run.job}, run {run.run_id}:"
    work = f"{run.computed:,} computed, {run.reused:,} reused"
    work = "unchanged" if is_old_news(store, run) else work
    counts = f"{run.rows:,} rows ({work}), {run.rejected:,} rejected{left_out}."
    print(who, counts, sep=" " if len(who + counts) < WIDTH else "\n  ")


def print_findings(heading: str, findings: Iterable[Finding]) -> None:
    print(f"\n{heading}")
    for line in lines(findings):
        print(_wrapped(line, "- "), flush=True)


def print_verdicts(verdicts: Iterable[Verdict]) -> None:
    """The worst news of each job, the worst job first."""
    print()
    for verdict in sorted(verdicts, key=lambda verdict: verdict.level.rank):
        worst, *rest = verdict.findings
        rest = [each for each in rest if each.level.is_bad or each.topic == "overall_accuracy"]
        news = [title(verdict), *(each.headline for each in (worst, *rest))]
        print(_wrapped(f"{'. '.join(news)}.", ""), flush=True)


def _wrapped(text: str, start: str) -> str:
    wrapper = textwrap.TextWrapper(WIDTH, start, "  ", break_long_words=False)
    return wrapper.fill(printable(text))


class _StandardError(logging.Handler):
    """Looks the stream up each time, so that lines appear above a progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        line = self.format(record) if record.exc_info else printable(record.getMessage())
        if not PRINTED.keys() & vars(record):
            with contextlib.suppress(OSError):  # a log whose reader has died must not end the run
                print(line, file=sys.stderr)


def is_logging() -> bool:
    return any(isinstance(handler, _StandardError) for handler in _log.handlers)


def log_to_stderr() -> None:
    if not is_logging():
        _log.addHandler(_StandardError())
    _log.setLevel(logging.INFO)
