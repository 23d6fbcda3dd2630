"""The findings of one sweep over random networks: where they are chaotic."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import groupby

from orbitlib.findings.run_tables import RunTables
from orbitlib.lyapunov.mean_field import ACTIVATIONS, critical_variance


@dataclass(frozen=True)
class GridCell:
    """The networks of one width and variance. A `dead` cell has the exponent −inf."""

    width: int
    variance: float
    exponent: float
    standard_error: float
    mean_field: float
    dead: bool
    chaotic: bool


@dataclass(frozen=True)
class PhaseDiagram:
    """`cells` are by width and then variance. `critical` is mean field's variance for chaos."""

    activation: str
    critical: float | None
    cells: tuple[GridCell, ...]


def find_chaos(tables: RunTables) -> list[PhaseDiagram]:
    rows = tables.use("ensemble").rows(
        """
        SELECT activation, width, variance, exponent, standard_error, mean_field,
               exponent = '-inf'::DOUBLE AS dead, isfinite(exponent) AND exponent > 0 AS chaotic
        FROM ensemble ORDER BY activation, width, variance
        """
    )
    return [
        PhaseDiagram(
            activation,
            critical_variance(activation) if activation in ACTIVATIONS else None,
            tuple(GridCell(**row) for row in own),
        )
        for activation, own in groupby(rows, lambda row: row.pop("activation"))
    ]
