"""SQL over a store, by DuckDB.

DuckDB is handed pyarrow datasets and never a path, so it needs no extension and no credentials
of its own, and sees only the files of finished runs.
"""

from __future__ import annotations

import os
import posixpath
import tempfile
from collections.abc import Iterator, Sequence

import duckdb
import pyarrow as pa
import pyarrow.dataset as ds

from orbitlib.errors import InputError
from orbitlib.locations import Location
from orbitlib.store.layout import Run, Store
from orbitlib.store.schemas import PARTITIONS, SCHEMAS


def database() -> duckdb.DuckDBPyConnection:
    """An empty database that downloads nothing and leaves no file in the working directory."""
    connection = duckdb.connect(
        config={
            "autoinstall_known_extensions": False,
            "python_enable_replacements": False,
            "temp_directory": posixpath.join(tempfile.gettempdir(), f"orbit-duckdb-{os.getpid()}"),
        }
    )
    connection.execute("SET TimeZone = 'UTC'; SET enable_progress_bar = false")
    return connection


def _dataset(store: Store, table: str, files: Sequence[str]) -> ds.Dataset:
    return ds.dataset(
        list(files),
        schema=pa.unify_schemas([SCHEMAS[table], PARTITIONS]),
        format="parquet",
        filesystem=store.root.filesystem,
        partitioning=ds.partitioning(PARTITIONS, flavor="hive"),
        partition_base_dir=(store.root / table).path,
    )


def connect(
    where: str | os.PathLike[str] | Location | Store, job: str | None = None
) -> duckdb.DuckDBPyConnection:
    """A connection where `<table>` is each job's latest run, and `<table>_history` every run."""
    store = where if isinstance(where, Store) else Store.existing(where)
    runs = store.runs(store.find(job).job if job else None)
    latest = list({run.job: run for run in runs}.values())
    connection = database()
    for table in SCHEMAS:
        listed = [e.path for e in (store.root / table).entries(True) if e.extension == "parquet"]

        def files(chosen: list[Run], table: str = table, listed: list[str] = listed) -> list[str]:
            folders = {store.folder(table, run.job, run.run_id).path for run in chosen}
            return [path for path in listed if posixpath.dirname(path) in folders]

        connection.register(f"{table}_history", _dataset(store, table, files(runs)))
        connection.register(
            table, _dataset(store, table, files(runs if table == "runs" else latest))
        )
    return connection


def run_query(store: Store, sql: str, job: str | None = None) -> Iterator[pa.Table]:
    """The result of `sql` in pieces, of which the first is empty and gives the columns."""
    if not sql.strip():
        raise InputError('The query is empty. Try "SELECT * FROM runs".')
    connection = connect(store, job)
    try:
        result = connection.sql(sql)
        if result is not None:  # a statement such as COPY has none
            reader = result.to_arrow_reader(65536)
            yield reader.schema.empty_table()
            yield from (pa.Table.from_batches([batch]) for batch in reader)
    except (duckdb.Error, pa.ArrowException, OSError) as error:
        lines = str(error).partition("\nLINE ")[0].split("\n")
        tables = f" Tables: {', '.join(SCHEMAS)}." if "Table with name" in lines[0] else ""
        raise InputError(" ".join(filter(None, lines)) + tables) from None
