"""Single Parquet files, written atomically and with checksums."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence

import pyarrow as pa
import pyarrow.parquet as pq

from orbitlib.errors import DamagedFile
from orbitlib.files.locations import Location, is_storage_error


def write_part(file: Location, table: pa.Table) -> None:
    text = [field.name for field in table.schema if pa.types.is_string(field.type)]
    with file.writing() as stream:
        pq.write_table(
            table, stream, compression="zstd", use_dictionary=text, write_page_checksum=True
        )


@contextlib.contextmanager
def opened(file: Location) -> Iterator[pq.ParquetFile]:
    """A fault in the content is raised as `DamagedFile`, and one of the storage as it is."""
    with file.open() as source:
        try:
            yield pq.ParquetFile(source, page_checksum_verification=True)
        except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
            if is_storage_error(error) or isinstance(error, MemoryError):
                raise
            raise DamagedFile(f"{file} is damaged. Run its job again with --recompute.") from error


def read_part(file: Location, columns: Sequence[str] | None = None) -> pa.Table:
    """The part, or those of `columns` that it has."""
    with opened(file) as parquet:
        return parquet.read(columns and list(columns), use_threads=False)


def count_rows(file: Location) -> int | None:
    """None if the file is gone, or is no whole Parquet file."""
    with contextlib.suppress(DamagedFile, FileNotFoundError), opened(file) as parquet:
        return int(parquet.metadata.num_rows)
    return None


def parse_part(content: bytes) -> pa.Table:
    parquet = pq.ParquetFile(pa.BufferReader(content), page_checksum_verification=True)
    return parquet.read(use_threads=False)


def list_parts(folder: Location) -> list[Location]:
    return [folder.at(entry.path) for entry in folder.entries() if entry.extension == "parquet"]
