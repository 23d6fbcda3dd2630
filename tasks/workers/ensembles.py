"""Cells of a sweep over random networks."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import asdict, dataclass

from threadpoolctl import threadpool_limits

from orbitlib.locations import Location
from orbitlib.lyapunov.ensemble import ensemble_cell
from orbitlib.store.parts import write_part
from orbitlib.store.schemas import table_of
from tasks.workers.runtime import Context


@dataclass(frozen=True)
class Sweep:
    activation: str
    depth: int
    networks: int
    seed: int
    folder: Location

    def part(self, width: int, variance: float) -> Location:
        return self.folder / f"{width}-{variance!r}.parquet"


def sweep_cells(cells: Sequence[tuple[int, float]], context: Context, sweep: Sweep) -> list[None]:
    with threadpool_limits(context.threads):
        for width, variance in cells:
            cell = ensemble_cell(
                sweep.activation,
                width,
                variance,
                depth=sweep.depth,
                networks=sweep.networks,
                seed=sweep.seed,
            )
            write_part(sweep.part(width, variance), table_of("ensemble", [asdict(cell)]))
            context.alive()
    return [None] * len(cells)
