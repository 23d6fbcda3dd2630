"""`orbit ensemble`: a sweep over random networks, its grid, and the work on each cell."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import asdict
from typing import Annotated, Any, Literal

import pyarrow as pa
from pydantic import BeforeValidator, Field
from threadpoolctl import threadpool_limits

from orbitlib.files.locations import Location
from orbitlib.lyapunov import METHOD_VERSION
from orbitlib.settings import Effect, fingerprint, setting
from orbitlib.store.layout import Run
from orbitlib.store.parts import read_part, write_part
from orbitlib.store.schemas import table_of
from tasks.cluster.context import Context
from tasks.cluster.policy import Sizing
from tasks.cluster.workload import Workload
from tasks.job import Inputs, Job
from tasks.runs import ActiveRun, RunRecord, stage
from tasks.settings import Positive, listed

_Widths = Annotated[tuple[Annotated[int, Field(ge=1, le=4096)], ...], BeforeValidator(listed)]
_Variances = Annotated[tuple[Positive, ...], BeforeValidator(listed)]
Cell = tuple[int, float]
"""A width and a variance."""


class EnsembleJob(Job):
    """Sweep random Gaussian networks over width and variance."""

    summary = "ensemble"

    kind: Literal["ensemble"] = "ensemble"
    activation: Literal["tanh", "relu"] = setting(Effect.NUMBERS, "the nonlinearity", "tanh")
    widths: _Widths | None = setting(
        Effect.NUMBERS, "layer widths (default: a grid)", min_length=1, by_content=True
    )
    variances: _Variances | None = setting(
        Effect.NUMBERS,
        "width × the variance of one weight (default: a grid)",
        min_length=1,
        by_content=True,
    )
    depth: int = setting(Effect.NUMBERS, "layers measured in each network", 150, ge=1, le=100_000)
    networks: int = setting(Effect.NUMBERS, "networks in each cell", 8, ge=2, le=10_000)

    def _default_name(self) -> tuple[list[str], object]:
        return ["ensemble", self.activation], (self.widths, self.variances)


class Sweep(Inputs):
    def __init__(self, job: EnsembleJob, earlier: Sequence[Run]) -> None:
        from orbitlib.lyapunov.ensemble import DEFAULT_VARIANCES, DEFAULT_WIDTHS

        widths, variances = job.widths or DEFAULT_WIDTHS, job.variances or DEFAULT_VARIANCES
        self.cells = sorted({(int(width), float(v)) for width in widths for v in variances})
        self.options = job.model_dump(include={"activation", "depth", "networks", "seed"})
        self.fingerprint = fingerprint(job.fingerprinted(), self.cells, METHOD_VERSION)

    def describe(self) -> list[str]:
        networks = f"{self.options['networks']} {self.options['activation']} networks"
        return [f"would sweep {len(self.cells):,} cells of {networks}"]

    def is_unchanged_since(self, run: Run) -> bool:
        return run.fingerprint == self.fingerprint


@stage
def sweep_grid(active: ActiveRun, sweep: Sweep) -> RunRecord:
    folder, cells = active.draft.work / sweep.fingerprint, sweep.cells
    widest_first = [cell for cell in reversed(cells) if not _part(folder, cell).exists()]
    shared = (folder, sweep.options)
    work = Workload[Cell]("Sweeping", "cells", sweep_cells, shared, Sizing(largest=4))
    active.run(work, widest_first, "cpu")  # the matrices are too small for a GPU
    active.draft.write("ensemble", pa.concat_tables(read_part(_part(folder, c)) for c in cells))
    active.draft.expect("ensemble", len(cells))
    return RunRecord(len(cells), len(cells) - len(widest_first), 0, sweep.fingerprint)


def _part(folder: Location, cell: Cell) -> Location:
    return folder / f"{cell[0]}-{cell[1]!r}.parquet"


def sweep_cells(
    cells: Sequence[Cell], context: Context, folder: Location, options: dict[str, Any]
) -> list[None]:
    from orbitlib.lyapunov.ensemble import ensemble_cell

    with threadpool_limits(context.threads):
        for width, variance in cells:
            row = asdict(ensemble_cell(width=width, variance=variance, **options))
            write_part(_part(folder, (width, variance)), table_of("ensemble", [row]))
            context.alive()
    return [None] * len(cells)
