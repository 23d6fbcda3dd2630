"""SQL over the tables of one run."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pkgutil import resolve_name
from typing import Any

import duckdb
import pyarrow as pa

from orbitlib.kinds import KINDS
from orbitlib.report.allowance import Allowance
from orbitlib.store.comparison import run_rows
from orbitlib.store.layout import Run, Store

Row = dict[str, Any]


@dataclass(frozen=True)
class Tracking:
    """How the runs of a kind are compared, on one named `measure` of its `noun`s.

    `means` gives a run's `label`, `count` and `mean`. `shifts` tests two runs class by class, and
    `files` lists the inputs in which they differ.
    """

    measure: str
    noun: str
    means: Callable[[RunTables], pa.Table]
    shifts: Callable[[duckdb.DuckDBPyConnection, Store, Run, Run], Row]
    files: Callable[[RunTables, Run, int], Row]


@dataclass(frozen=True)
class Section:
    """A kind of job in the report: `describe` gathers its data, and `conclude` words the answers.

    `rival` holds the job against one of the others of its kind, and words that answer.
    """

    title: str
    describe: Callable[[RunTables, Allowance], Row]
    conclude: Callable[[Row], Iterable[Any]]
    tracking: Tracking | None = None
    rival: Callable[[RunTables, list[Run]], Iterable[Any]] | None = None


def section_of(run: Run) -> Section:
    return resolve_name(KINDS[run.kind].section)


class RunTables:
    def __init__(self, connection: duckdb.DuckDBPyConnection, store: Store, run: Run) -> None:
        self.connection, self.store, self.run = connection, store, run

    def of(self, run: Run) -> RunTables:
        return RunTables(self.connection, self.store, run)

    def use(self, *tables: str) -> RunTables:
        """Make these names mean this run's rows, until another run takes them."""
        for table in tables:
            self.connection.register(table, run_rows(self.store, table, self.run))
        return self

    def table(self, sql: str, **parameters: Any) -> pa.Table:
        return self.connection.sql(sql, params=parameters).to_arrow_table()

    def rows(self, sql: str, **parameters: Any) -> list[Row]:
        return self.table(sql, **parameters).to_pylist()

    def row(self, sql: str, **parameters: Any) -> Row:
        return self.rows(sql, **parameters)[0]

    def columns(self, sql: str, **parameters: Any) -> dict[str, list[Any]]:
        return self.table(sql, **parameters).to_pydict()
