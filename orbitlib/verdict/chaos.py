"""The findings of one sweep over random networks: where they are chaotic."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import groupby

from scipy.special import stdtrit

from orbitlib.lyapunov.mean_field import ACTIVATIONS, critical_variance
from orbitlib.verdict.run_tables import RunTables
from orbitlib.verdict.standouts import FALSE_ALARMS


@dataclass(frozen=True)
class GridCell:
    """The networks of one width and variance. A `dead` cell has the exponent −inf, and a `chaotic`
    one an exponent that is above zero beyond chance."""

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
    """Student's t-test of each cell's networks, with Bonferroni's correction: the onset of chaos is
    the first of many cells, so one false alarm would move it."""
    networks = tables.run.settings.get("networks", 2)
    rows = tables.use("ensemble").rows(
        """
        SELECT activation, width, variance, exponent, standard_error, mean_field,
               exponent = '-inf'::DOUBLE AS dead,
               coalesce(isfinite(exponent) AND exponent > $t * standard_error, false) AS chaotic
        FROM ensemble ORDER BY activation, width, variance
        """,
        t=-float(stdtrit(networks - 1, FALSE_ALARMS / (tables.run.rows or 1))),
    )
    return [
        PhaseDiagram(
            activation,
            critical_variance(activation) if activation in ACTIVATIONS else None,
            tuple(GridCell(**row) for row in own),
        )
        for activation, own in groupby(rows, lambda row: row.pop("activation"))
    ]
