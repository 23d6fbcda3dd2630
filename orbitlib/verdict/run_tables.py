"""One run as it is compared: SQL over its tables, and the settings that decide its numbers."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import duckdb
import pyarrow as pa

from orbitlib.settings import Effect
from orbitlib.store.layout import Run, Store
from orbitlib.store.summaries import run_rows

Row = dict[str, Any]
Differences = dict[str, tuple[Any, Any]]
"""By setting, its value in the first run and in the second."""

_UNRECORDED_NOT_NUMBERS = {
    *("out", "job", "device", "workers", "ray_address", "node_wait", "shard_timeout", "backend"),
    *("batch_size", "readers", "decoders", "keep", "grace", "recompute", "report", "dry_run"),
    *("max_rejected", "max_vanished", "model_folder", "features", "boundary", "classes", "points"),
}
"""For runs that record no `effects`. It never grows."""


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


def changes_numbers(run: Run, setting: str) -> bool:
    """What the inputs decided, such as the weights' hash, has no declaration, and does."""
    if run.effects is None:
        return setting not in _UNRECORDED_NOT_NUMBERS
    return run.effects.get(setting, Effect.NUMBERS) == Effect.NUMBERS


def numerical_settings(run: Run) -> dict[str, Any]:
    """Those that change the numbers. A series is represented by the checkpoint that is meant."""
    settings = {name: value for name, value in run.settings.items() if changes_numbers(run, name)}
    settings.pop("checkpoints", None)
    if run.kind == "lyapunov":
        settings.setdefault("resize", "stretch")  # what a run that records none did
    return settings | ({"checkpoint": run.checkpoint} if run.checkpoint else {})


def changed_settings(first: Run, second: Run) -> Differences:
    old, new = numerical_settings(first), numerical_settings(second)
    names = {*old, *new} - (set() if old.get("recipe") and new.get("recipe") else {"recipe"})
    pairs = {name: (old.get(name), new.get(name)) for name in sorted(names)}
    return {name: pair for name, pair in pairs.items() if pair[0] != pair[1]}
