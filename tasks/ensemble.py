"""The stages of a sweep over random networks."""

from __future__ import annotations

import pyarrow as pa

from orbitlib.store.parts import read_part
from tasks.placement import Compute, place
from tasks.runs import ActiveRun, stage
from tasks.shards import Stage
from tasks.workers.ensembles import Sweep, sweep_cells

Cell = tuple[int, float]


@stage
def sweep_grid(active: ActiveRun, sweep: Sweep, cells: list[Cell], compute: Compute) -> int:
    """Returns how many cells an interrupted run had finished. The matrices are small: no GPU."""
    if pending := [cell for cell in cells if not sweep.part(*cell).exists()]:
        widest_first = sorted(pending, reverse=True)
        work = Stage[Cell]("Sweeping", "cells", sweep_cells, (sweep,), largest_size=4)
        active.run(work, widest_first, place(compute.on_cpus()))
    return len(cells) - len(pending)


@stage
def gather_cells(active: ActiveRun, sweep: Sweep, cells: list[Cell]) -> None:
    table = pa.concat_tables(read_part(sweep.part(*cell)) for cell in cells)
    active.draft.write("ensemble", table)
