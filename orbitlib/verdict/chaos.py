"""What the verdict says of a sweep over random networks: where they are chaotic."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import groupby

from scipy.special import stdtrit

from orbitlib.lyapunov.mean_field import ACTIVATIONS, critical_variance
from orbitlib.verdict.phrases import many, sentences
from orbitlib.verdict.run_tables import Row, RunTables
from orbitlib.verdict.standouts import FALSE_ALARMS
from orbitlib.verdict.verdict import Finding, Level


def describe_sweep(tables: RunTables) -> Iterator[Finding]:
    """Student's t-test of each cell's networks, with Bonferroni's correction: the onset of chaos is
    the first of many cells, so one false alarm would move it."""
    networks = tables.run.settings.get("networks", 2)
    cells = tables.use("ensemble").rows(
        """
        SELECT activation, width, variance, coalesce(exponent > 0, false) AS is_positive,
               coalesce(isfinite(exponent) AND exponent > $t * standard_error, false) AS is_chaotic
        FROM ensemble ORDER BY activation, width, variance
        """,
        t=-float(stdtrit(networks - 1, FALSE_ALARMS / (tables.run.rows or 1))),
    )
    for activation, own in groupby(cells, lambda cell: cell["activation"]):
        yield _chaos(activation, list(own))


def _chaos(activation: str, cells: list[Row]) -> Finding:
    chaotic = [[cell["width"], cell["variance"]] for cell in cells if cell["is_chaotic"]]
    unsure = sum(cell["is_positive"] and not cell["is_chaotic"] for cell in cells)
    critical = critical_variance(activation) if activation in ACTIVATIONS else None
    headline, widest = f"No {activation} network of this sweep is clearly chaotic", ""
    if chaotic:
        first, last = chaotic[0][0], cells[-1]["width"]
        headline = f"Chaos begins at width {first}, {_variances(cells, first)}"
        widest = f"At width {last}, it is there {_variances(cells, last)}" if last > first else ""
    detail = sentences(
        widest,
        chaotic and f"It is beyond chance in {len(chaotic):,} of {many(len(cells), 'cell')}",
        unsure
        and f"More --networks may confirm {many(unsure, 'cell')} with an exponent just above zero",
        critical and f"Mean field puts the lower edge at variance {critical:.3g}",
    )
    return Finding("chaos", Level.OK, headline, detail, {"chaotic": chaotic, "critical": critical})


def _variances(cells: list[Row], width: int) -> str:
    """The unbroken stretches of chaos at one width."""
    own = (cell for cell in cells if cell["width"] == width)
    stretches = [
        [f"{cell['variance']:,.4g}" for cell in stretch]
        for is_chaotic, stretch in groupby(own, lambda cell: cell["is_chaotic"])
        if is_chaotic
    ]
    if not stretches:
        return "for no variance"
    ranges = [f"{values[0]} to {values[-1]}" if values[1:] else values[0] for values in stretches]
    return f"for variance{'s' * (sum(map(len, stretches)) > 1)} {' and '.join(ranges)}"
