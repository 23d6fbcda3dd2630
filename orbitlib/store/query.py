"""SQL over a store, by DuckDB.

DuckDB is handed pyarrow datasets and never a path, so it needs no extension and no credentials
of its own, and sees only the files of the runs that were finished when it connected.
"""

from __future__ import annotations

import atexit
import contextlib
import os
import re
import uuid
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import duckdb
import pyarrow as pa
import pyarrow.dataset as ds

from orbitlib.errors import DamagedFile, InputError, first_line
from orbitlib.files.locations import Location, is_storage_error
from orbitlib.files.scratch import scratch_folder
from orbitlib.store.layout import JOB_NAME, Run, Store, damaged
from orbitlib.store.parts import opened
from orbitlib.store.schemas import PARTITIONS, SCHEMAS, UNLISTED
from orbitlib.store.upkeep import tables_of, verify

_FORMAT = ds.ParquetFileFormat(page_checksum_verification=True)
_UNUSABLE = ".damaged"
_SCANS = 3
_RUNS = ("", "_previous", "_history")
_READS_CATALOGUE = re.compile(
    r"\b(show|describe\W*$|query|information_schema|duckdb_|pragma|sqlite_|pg_)"
)
_FAULTS_OF_A_QUERY = (
    *(duckdb.ParserException, duckdb.BinderException, duckdb.CatalogException),
    *(duckdb.DataError, duckdb.OutOfMemoryException, duckdb.NotSupportedError),
)


@cache
def _spill_folder() -> str:
    stack = contextlib.ExitStack()
    atexit.register(stack.close)
    return stack.enter_context(scratch_folder())


def database(memory_limit: str | None = None) -> duckdb.DuckDBPyConnection:
    """An empty database that downloads nothing and leaves no file in the working directory."""
    connection = duckdb.connect(
        config={
            "autoinstall_known_extensions": False,
            "python_enable_replacements": False,
            "temp_directory": f"{_spill_folder()}/{uuid.uuid4().hex}",
            **({"memory_limit": memory_limit} if memory_limit else {}),
        }
    )
    connection.execute("SET TimeZone = 'UTC'; SET enable_progress_bar = false")
    return connection


def dataset(table: str, parts: Sequence[Location]) -> ds.Dataset:
    """Parts of a table, with null for the columns that older ones lack."""
    filesystem = (parts[0] if parts else Location("")).filesystem
    paths = [part.path for part in parts]
    return ds.FileSystemDataset.from_paths(paths, _schema(table, parts), _FORMAT, filesystem)


def _schema(table: str, parts: Sequence[Location]) -> pa.Schema:
    """A table that is not declared here has the schema of its last part."""
    if table in SCHEMAS:
        return SCHEMAS[table]
    with contextlib.suppress(IndexError, FileNotFoundError), opened(parts[-1]) as last:
        return last.schema_arrow
    return pa.schema([])


def select(sql: str, tables: dict[str, ds.Dataset], memory_limit: str | None = None) -> pa.Table:
    """A small result. The scan is repeated after a storage error, since pyarrow gives up on a
    reply that breaks off, and DuckDB would report it as a fault of the query."""
    for _ in range(_SCANS):
        try:
            with database(memory_limit) as connection:
                for name, rows in tables.items():
                    connection.register(name, rows)
                return connection.sql(sql).to_arrow_table()
        except (duckdb.Error, OSError) as error:
            if not is_storage_error(error):
                raise
            failure = OSError(first_line(error))
    raise failure


def connect(
    where: str | os.PathLike[str] | Location | Store,
    job: str | None = None,
    before: Run | None = None,
    sql: str = "",
) -> duckdb.DuckDBPyConnection:
    """A connection where `<table>` is each job's latest run, `<table>_previous` the run before,
    and `<table>_history` every run. `before` gives a previous run that `keep` may have hidden.

    A query that needs a missing or damaged file fails, and any other works. Given the `sql` that is
    to run, it makes only the views which that names, and reads no history that they do not need.
    """
    store = where if isinstance(where, Store) else Store.existing(where)
    named = set() if _READS_CATALOGUE.search(sql.lower()) else set(re.findall(r"\w+", sql.lower()))
    is_current = named and not any(name == "runs" or name.endswith(_RUNS[1:]) for name in named)
    read = store.current if is_current else store.snapshot
    snapshot = read(job if re.fullmatch(JOB_NAME, job or "") else None)
    if job and (snapshot.unreadable or {run.job for run in snapshot.runs} != {job}):
        snapshot = read(store.find(job).job)  # a run's id stands for its job
    latest = {run.job: run for run in snapshot.runs}
    previous = {run.job: run for run in snapshot.runs if run is not latest[run.job]}
    previous |= {before.job: before} if before else {}
    chosen = dict(
        zip(_RUNS, ([*latest.values()], [*previous.values()], snapshot.runs), strict=True)
    )
    checked: dict[tuple[str, str], list[tuple[str, str, str]]] = {}

    def files(table: str, run: Run) -> list[tuple[str, str, str]]:
        if (table, run.run_id) not in checked:
            # A name that no file has makes the scan fail, if it comes to this part.
            found = store.check(table, run) if _may_have(run, table) else ()
            paths = (file.path + _UNUSABLE if fault else file.path for file, fault in found)
            checked[table, run.run_id] = [(run.job, run.run_id, path) for path in paths]
        return checked[table, run.run_id]

    unreadable = [(*names, file.path + _UNUSABLE) for names, file in snapshot.unreadable.items()]
    connection = database()
    with ThreadPoolExecutor(16) as pool:
        for table in (table for table in tables_of(snapshot.runs) if table != "models"):
            for view, (choice, is_final) in views_of(table).items():
                if named and view not in named:
                    continue
                runs = snapshot.runs if view == "runs" else chosen[choice]
                own = [file for each in pool.map(files, [table] * len(runs), runs) for file in each]
                rows = _runs_of(store, table, unreadable + own)
                connection.register(
                    view, rows.filter(_last_checkpoints(runs)) if is_final else rows
                )
    return connection


def views_of(table: str) -> dict[str, tuple[str, bool]]:
    """Each view's choice of runs, and whether it has only the last checkpoint of a series."""
    finals = ("", "_final") if table in ("lyapunov", "lyapunov_classes") else ("",)
    return {table + final + runs: (runs, bool(final)) for final in finals for runs in _RUNS}


def _last_checkpoints(runs: Sequence[Run]) -> ds.Expression:
    last = ds.field("checkpoint").is_null()
    for name in {run.checkpoint for run in runs if run.checkpoint}:
        own = [run.run_id for run in runs if run.checkpoint == name]
        last |= ds.field("run_id").isin(own) & (ds.field("checkpoint") == name)
    return last


def _may_have(run: Run, table: str) -> bool:
    return table in UNLISTED or run.manifest is None or any(p.table == table for p in run.manifest)


def _runs_of(store: Store, table: str, files: list[tuple[str, str, str]]) -> ds.Dataset:
    return ds.FileSystemDataset.from_paths(
        [path for _, _, path in files],
        pa.unify_schemas([_schema(table, [store.root.at(f[2]) for f in files[-1:]]), PARTITIONS]),
        _FORMAT,
        store.root.filesystem,
        [(ds.field("job") == job) & (ds.field("run_id") == run_id) for job, run_id, _ in files],
    )


@contextlib.contextmanager
def naming_damage(store: Store, job: str | None = None) -> Iterator[None]:
    """Turn a scan's failure into the name of the file at fault, if one is."""
    try:
        yield
    except (duckdb.Error, pa.ArrowException, OSError) as error:
        if named := re.search(rf"'([^']*/job=([^/]+)/run_id=[^']+)\{_UNUSABLE}'", str(error)):
            file = store.root.at(named[1])
            raise damaged(file, named[2], "is damaged" if file.exists() else "is missing") from None
        if is_storage_error(error):
            raise OSError(first_line(error)) from None
        is_query = isinstance(error, _FAULTS_OF_A_QUERY)
        found: list[DamagedFile] = [] if is_query else verify(store, job)[1]
        if found:
            raise found[0] from None
        raise


def run_query(store: Store, sql: str, job: str | None = None) -> Iterator[pa.Table]:
    """The result of `sql` in pieces, of which the first is empty and gives the columns."""
    if not sql.strip():
        raise InputError('The query is empty. Try "SELECT * FROM runs".')
    connection = connect(store, job, sql=sql)
    try:
        with naming_damage(store):
            result = connection.sql(sql)
            if result is not None:  # a statement such as COPY has none
                reader = result.to_arrow_reader(65536)
                yield reader.schema.empty_table()
                yield from (pa.Table.from_batches([batch]) for batch in reader)
    except (duckdb.Error, pa.ArrowException, OSError) as error:
        if is_storage_error(error):
            raise
        lines = str(error).partition("\nLINE ")[0].split("\n")
        tables = (
            f" Tables: {', '.join(SCHEMAS)}." if isinstance(error, duckdb.CatalogException) else ""
        )
        raise InputError(" ".join(filter(None, lines)) + tables) from None
