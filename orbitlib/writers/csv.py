"""CSV, with every number in as many digits as it takes to read it back."""

from __future__ import annotations

from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv as arrow_csv

from orbitlib.writers.points import Points
from orbitlib.writers.spreadsheets import guarded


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
