"""Single Parquet files, written atomically."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from orbitlib.locations import Location


def write_part(file: Location, table: pa.Table) -> None:
    text = [field.name for field in table.schema if pa.types.is_string(field.type)]
    with file.writing() as stream:
        pq.write_table(table, stream, compression="zstd", use_dictionary=text)


def read_part(file: Location, columns: Sequence[str] | None = None) -> pa.Table:
    """The part, or those of `columns` that it has."""
    with file.open() as source:
        return pq.ParquetFile(source).read(columns and list(columns), use_threads=False)


def parse_part(content: bytes) -> pa.Table:
    return pq.ParquetFile(pa.BufferReader(content)).read(use_threads=False)


def list_parts(folder: Location) -> list[Location]:
    return [folder.at(entry.path) for entry in folder.entries() if entry.extension == "parquet"]


def list_column(matrix: np.ndarray) -> pa.Array:
    """The rows of a matrix as variable-length lists, which every Parquet reader understands."""
    offsets = np.arange(len(matrix) + 1, dtype=np.int32) * matrix.shape[1]
    return pa.ListArray.from_arrays(offsets, pa.array(matrix.ravel()))
