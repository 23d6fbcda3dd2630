"""CSV, with every number in as many digits as it takes to read it back."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv as arrow_csv

if TYPE_CHECKING:
    from orbitlib.writers.points import Points

import re

_FORMULA = re.compile(r"[\t\r]|\s*[=+\-@＝＋－＠]")
_NUMBER = re.compile(r"[+-]?(\d++\.?\d*+|\.\d+)([eE][+-]?\d+)?")


def write(path: Path, points: Points) -> None:
    schema = pa.schema(field.with_name(guarded(field.name)) for field in points.statistics.schema)
    with arrow_csv.CSVWriter(str(path), schema) as writer:
        for table in points:
            writer.write_table(pa.table(list(map(_guarded, table.columns)), schema=schema))


def _guarded(column: pa.ChunkedArray) -> pa.ChunkedArray:
    if not pa.types.is_string(column.type):
        return column
    texts = pc.unique(column)
    safe = pa.array([text and guarded(text) for text in texts.to_pylist()], pa.string())
    return safe.take(pc.index_in(column, texts))


def guarded(text: str) -> str:
    """With a leading apostrophe, if it needs one."""
    return f"'{text}" if _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text
