"""SQL over the tables of one run."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import duckdb
import pyarrow as pa

from orbitlib.store.layout import Run, Store
from orbitlib.store.summaries import run_rows

Row = dict[str, Any]


@dataclass(frozen=True)
class RunTables:
    connection: duckdb.DuckDBPyConnection
    store: Store
    run: Run

    def of(self, run: Run) -> RunTables:
        return replace(self, run=run)

    def use(self, *tables: str) -> RunTables:
        """Make these names mean this run's rows, until another run takes them."""
        for table in tables:
            self.connection.register(table, run_rows(self.store, table, self.run))
        return self

    def create(self, name: str, sql: str) -> None:
        """Keep a query's result as a temporary table."""
        self.connection.execute(f"CREATE OR REPLACE TEMP TABLE {name} AS {sql}")

    def table(self, sql: str, **parameters: Any) -> pa.Table:
        return self.connection.sql(sql, params=parameters).to_arrow_table()

    def rows(self, sql: str, **parameters: Any) -> list[Row]:
        return self.table(sql, **parameters).to_pylist()

    def row(self, sql: str, **parameters: Any) -> Row:
        return self.rows(sql, **parameters)[0]

    def columns(self, sql: str, **parameters: Any) -> dict[str, list[Any]]:
        return self.table(sql, **parameters).to_pydict()
