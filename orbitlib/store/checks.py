"""Checks: named queries of a job's tables, each of which must return no rows."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Mapping
from datetime import UTC, datetime
from typing import Any

import duckdb
import pyarrow as pa

from orbitlib.errors import InputError, first_line
from orbitlib.store.layout import Run, Store
from orbitlib.store.query import connect, database, views_of
from orbitlib.store.schemas import PARTITIONS, SCHEMAS

_TABLES = {
    "lyapunov": ("lyapunov", "lyapunov_classes", "rejects"),
    "fit": ("fits", "points", "point_classes", "volumes", "regions", "rejects"),
    "ensemble": ("ensemble",),
}
"""By kind of job, the tables that it fills."""
_LONGEST_EXAMPLE = 300


def validate_check(name: str, sql: str, kind: str, unfilled: Mapping[str, Collection[str]]) -> None:
    """Refuse a query that cannot run, or that could not fail because it reads what stays empty.

    `unfilled` has the columns that the job leaves null, by the setting that would fill them.
    """
    tables = (*_TABLES.get(kind, ()), "runs", "findings")
    with database() as connection:

        def fault(without: Collection[str]) -> str | None:
            for table in tables:
                fields = (field for field in SCHEMAS[table] if field.name not in without)
                empty = pa.schema([*fields, *PARTITIONS]).empty_table()
                for view in views_of(table):
                    connection.register(view, empty)
            try:
                kinds = [statement.type for statement in connection.extract_statements(sql)]
                if kinds == [duckdb.StatementType.MULTI]:
                    # A PIVOT's columns come from the rows, so it binds only once there are some.
                    with contextlib.suppress(duckdb.BinderException):
                        connection.sql(f"FROM ({sql.strip().removesuffix(';')}\n)")
                elif kinds == [duckdb.StatementType.SELECT]:
                    connection.sql(sql).to_arrow_table()
                else:
                    return "it must be one query, which changes nothing"
            except duckdb.Error as error:
                return " ".join(str(error).partition("\nLINE ")[0].split())
            return None

        if found := fault(()):
            if "Table with name" in found:
                found = f"{found.rstrip('.?')}. Its job's tables are {', '.join(tables)}"
            raise InputError(f'"{name}": {found}')
        for setting, columns in unfilled.items():
            if fault(columns):
                raise InputError(f'"{name}" reads a column that is null without {setting}')


def run_checks(
    store: Store, run: Run, before: Run | None, checks: Mapping[str, str]
) -> list[dict[str, Any]]:
    """The rows of `checks`, for a job's latest run. A query that raises an error has failed."""
    if not checks:
        return []
    with connect(store, run.job, before, " ".join(checks.values())) as connection:
        return [
            {"name": name, "query": sql, "ran": datetime.now(UTC)} | _result(connection, sql)
            for name, sql in checks.items()
        ]


def _result(connection: duckdb.DuckDBPyConnection, sql: str) -> dict[str, Any]:
    count, first = 0, None
    try:
        for batch in connection.sql(sql).to_arrow_reader(4096):
            first = first if count else batch[:1]
            count += len(batch)
        example = _described(connection, first) if count else None
    except (duckdb.Error, pa.ArrowException, OSError) as error:
        return {"passed": False, "rows": None, "example": first_line(error)[:_LONGEST_EXAMPLE]}
    return {"passed": not count, "rows": count, "example": example}


def _described(connection: duckdb.DuckDBPyConnection, row: pa.RecordBatch) -> str:
    """DuckDB makes the text, since Python cannot hold all its values, such as an infinite date."""
    words = []
    for name, column in zip(row.schema.names, row.columns, strict=True):
        if name not in PARTITIONS.names and not column.null_count:
            text = "format('{:.6g}', x)" if pa.types.is_floating(column.type) else "x::TEXT"
            ((value,),) = connection.from_arrow(pa.table({"x": column})).select(text).fetchall()
            words.append(f"{name} = {value}")
    return ", ".join(words)[:_LONGEST_EXAMPLE]
