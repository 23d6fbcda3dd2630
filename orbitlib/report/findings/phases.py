"""Answers about an ensemble run."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import groupby

from orbitlib.report.findings.words import Finding, many, sentences
from orbitlib.report.tables import Row


def phase_findings(data: Row) -> Iterator[Finding]:
    for diagram in data["diagrams"]:
        question = f"When is a random {diagram['activation']} network chaotic?"
        cells, critical = diagram["cells"], diagram["critical"]
        chaotic = [cell["width"] for cell in cells if cell["chaotic"]]
        answer, widest = "Nowhere in this sweep", ""
        if chaotic:
            width = max(cell["width"] for cell in cells)
            answer = f"First at width {min(chaotic)}, {_variances(cells, min(chaotic))}"
            widest = f"At width {width}, {_variances(cells, width)}" * (width > min(chaotic))
        detail = sentences(
            widest,
            f"{len(chaotic):,} of {many(len(cells), 'cell')} are chaotic",
            critical and f"Mean field puts the lower edge at variance {critical:.3g}",
        )
        yield Finding(question, answer, detail)


def _variances(cells: list[Row], width: int) -> str:
    """The unbroken stretches of chaos at one width."""
    own = (cell for cell in cells if cell["width"] == width)
    stretches = [
        [f"{cell['variance']:,.4g}" for cell in stretch]
        for is_chaotic, stretch in groupby(own, lambda cell: bool(cell["chaotic"]))
        if is_chaotic
    ]
    if not stretches:
        return "for no variance"
    ranges = [f"{values[0]} to {values[-1]}" if values[1:] else values[0] for values in stretches]
    return f"for variance{'s' * (sum(map(len, stretches)) > 1)} {' and '.join(ranges)}"
