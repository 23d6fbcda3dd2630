"""SQL over the tables of one run."""

from __future__ import annotations

from typing import Any

import duckdb

from orbitlib.store.comparison import run_rows
from orbitlib.store.layout import Run, Store

Row = dict[str, Any]


class RunTables:
    def __init__(self, connection: duckdb.DuckDBPyConnection, store: Store, run: Run) -> None:
        self.connection, self.store, self.run = connection, store, run

    def use(self, *tables: str) -> RunTables:
        """Make these names mean this run's rows, until another run takes them."""
        for table in tables:
            self.connection.register(table, run_rows(self.store, table, self.run))
        return self

    def rows(self, sql: str, **parameters: Any) -> list[Row]:
        return self.connection.sql(sql, params=parameters).to_arrow_table().to_pylist()

    def row(self, sql: str, **parameters: Any) -> Row:
        return self.rows(sql, **parameters)[0]

    def columns(self, sql: str, **parameters: Any) -> dict[str, list[Any]]:
        return self.connection.sql(sql, params=parameters).to_arrow_table().to_pydict()
