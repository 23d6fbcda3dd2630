"""Answers about an ensemble run."""

from __future__ import annotations

from itertools import groupby

from orbitlib.report.answers import Answer
from orbitlib.verdict.chaos import GridCell, PhaseDiagram
from orbitlib.verdict.phrases import many, sentences


def chaos_answer(diagram: PhaseDiagram) -> Answer:
    cells, critical = diagram.cells, diagram.critical
    chaotic = [cell.width for cell in cells if cell.chaotic]
    unsure = sum(not cell.chaotic and (cell.exponent or 0) > 0 for cell in cells)
    answer, widest = f"Nowhere in this sweep{', beyond chance' * bool(unsure)}", ""
    if chaotic:
        answer = f"First at width {chaotic[0]}, {_variances(cells, chaotic[0])}"
        if (width := cells[-1].width) > chaotic[0]:
            widest = f"At width {width}, {_variances(cells, width)}"
    detail = sentences(
        widest,
        f"{len(chaotic):,} of {many(len(cells), 'cell')} are chaotic beyond chance",
        unsure
        and f"In {unsure:,} more the exponent is above zero, which more --networks may confirm",
        critical and f"Mean field puts the lower edge at variance {critical:.3g}",
    )
    return Answer(f"When is a random {diagram.activation} network chaotic?", answer, detail)


def _variances(cells: tuple[GridCell, ...], width: int) -> str:
    """The unbroken stretches of chaos at one width."""
    own = (cell for cell in cells if cell.width == width)
    stretches = [
        [f"{cell.variance:,.4g}" for cell in stretch]
        for is_chaotic, stretch in groupby(own, lambda cell: bool(cell.chaotic))
        if is_chaotic
    ]
    if not stretches:
        return "for no variance"
    ranges = [f"{values[0]} to {values[-1]}" if values[1:] else values[0] for values in stretches]
    return f"for variance{'s' * (sum(map(len, stretches)) > 1)} {' and '.join(ranges)}"
