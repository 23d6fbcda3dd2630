"""A sweep over random networks: its grid, and the work on each cell."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

import pyarrow as pa
from threadpoolctl import threadpool_limits

from orbitlib.files.locations import Location
from orbitlib.lyapunov import METHOD_VERSION
from orbitlib.lyapunov.ensemble import DEFAULT_VARIANCES, DEFAULT_WIDTHS, ensemble_cell
from orbitlib.settings import fingerprint
from orbitlib.store.layout import Run
from orbitlib.store.parts import read_part, write_part
from orbitlib.store.schemas import table_of
from tasks.cluster.context import Context
from tasks.cluster.policy import Sizing
from tasks.cluster.workload import Workload
from tasks.runs import ActiveRun, Tally, stage

if TYPE_CHECKING:
    from tasks.ensemble.settings import EnsembleJob

Cell = tuple[int, float]
"""A width and a variance."""


class Sweep:
    def __init__(self, job: EnsembleJob) -> None:
        widths, variances = job.widths or DEFAULT_WIDTHS, job.variances or DEFAULT_VARIANCES
        self.cells = sorted({(int(width), float(v)) for width in widths for v in variances})
        self.options = job.fingerprinted(always=("activation", "depth", "networks", "seed"))
        for name in ("widths", "variances"):
            self.options.pop(name, None)
        self.fingerprint = fingerprint(*self.options.values(), self.cells, METHOD_VERSION)

    def describe(self) -> list[str]:
        networks = f"{self.options['networks']} {self.options['activation']} networks"
        return [f"would sweep {len(self.cells):,} cells of {networks}"]

    def are_those_of(self, run: Run) -> bool:
        return run.fingerprint == self.fingerprint

    def run(self, active: ActiveRun) -> Tally:
        return sweep_grid(active, self)


@stage
def sweep_grid(active: ActiveRun, sweep: Sweep) -> Tally:
    folder, cells = active.draft.work / sweep.fingerprint, sweep.cells
    widest_first = [cell for cell in reversed(cells) if not _part(folder, cell).exists()]
    shared = (folder, sweep.options)
    work = Workload[Cell]("Sweeping", "cells", sweep_cells, shared, Sizing(largest=4))
    active.run(work, widest_first, "cpu")  # the matrices are too small for a GPU
    active.draft.write("ensemble", pa.concat_tables(read_part(_part(folder, c)) for c in cells))
    return Tally(len(cells), len(cells) - len(widest_first), 0, sweep.fingerprint)


def _part(folder: Location, cell: Cell) -> Location:
    return folder / f"{cell[0]}-{cell[1]!r}.parquet"


def sweep_cells(
    cells: Sequence[Cell], context: Context, folder: Location, options: dict[str, Any]
) -> list[None]:
    with threadpool_limits(context.threads):
        for width, variance in cells:
            row = asdict(ensemble_cell(width=width, variance=variance, **options))
            write_part(_part(folder, (width, variance)), table_of("ensemble", [row]))
            context.alive()
    return [None] * len(cells)
