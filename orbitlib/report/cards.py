"""What the page is made of. Each piece is plain data, which `assets/page.js` shows.

All text here is plain: the page escapes it for Plotly, which would otherwise render its markup.
"""

from __future__ import annotations

import re
import shlex
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from orbitlib.store.layout import Run, Store
from orbitlib.verdict.phrases import name
from orbitlib.verdict.run_tables import Row
from orbitlib.verdict.verdict import Finding

BLUE, ORANGE, GREEN, GREY = "#3f76dd", "#e5702a", "#2a9d6a", "#8b94a6"
"""Each can be seen on a light page and on a dark one."""
CLASS = "coalesce(label, '(no label)') AS Class"
_CHARTED_CLASSES = 20
_LONGEST_TICK = 20


@dataclass(frozen=True)
class Limits:
    """How much of a job goes into the page, so that its size does not follow the store's."""

    rows: int
    dots: int
    lines: int
    thumbnails: int
    points: int
    fits: int

    @classmethod
    def among(cls, jobs: int) -> Limits:
        """Up to three jobs get the full limits each; more of them share three jobs' worth."""
        share = min(1.0, 3 / max(jobs, 1))
        return cls(
            rows=max(20, int(2000 * share)),
            dots=max(100, int(2500 * share)),
            lines=max(10, int(120 * share)),
            thumbnails=max(1, min(8, int(32 * share))),
            points=max(300, int(20_000 * share)),
            fits=max(1, int(8 * share)),
        )


def card(title: str, caption: str, *blocks: Row | None, wide: bool = False) -> Row:
    return {"title": title, "caption": caption, "wide": wide, "blocks": [b for b in blocks if b]}


def key_figures(values: Row) -> Row:
    """A card of numbers by name. Those that are None are left out."""
    known = [[title, value] for title, value in values.items() if value is not None]
    return card("", "", {"figures": known}, wide=True)


def table(rows: Sequence[Row], total: int | None = None) -> Row:
    """The rows' keys are the headings, and an empty column is left out. `total` counts the rows
    before any were cut."""
    titles = [key for key in (rows[0] if rows else ()) if any(r[key] is not None for r in rows)]
    cells = [[row[title] for title in titles] for row in rows]
    return {"table": {"titles": titles, "rows": cells, "total": total}}


def note(text: str) -> Row:
    return {"note": text}


def views(title: str, named: Sequence[tuple[str, Sequence[Row]]]) -> Row:
    """Named lists of blocks, of which the reader picks one."""
    return {"views": {"title": title, "named": named}}


def chart(traces: Iterable[Row | None], x: str | Row, y: str | Row, **layout: Any) -> Row:
    """A Plotly figure. An axis is given by its title, or by `axis`."""
    xaxis, yaxis = (axis(each) if isinstance(each, str) else each for each in (x, y))
    data = [trace for trace in traces if trace]
    return {"chart": {"data": data, "layout": {"xaxis": xaxis, "yaxis": yaxis, **layout}}}


def axis(title: str, **options: Any) -> Row:
    return {"title": {"text": title}, **options}


def label_axis(title: str, labels: Sequence[str], **options: Any) -> Row:
    """Its type is given, since Plotly would take `007` for a number and `1-2` for a date."""
    short = [text if len(text) <= _LONGEST_TICK else f"{text[:_LONGEST_TICK]}…" for text in labels]
    return axis(title, type="category", tickvals=labels, ticktext=short, **options)


def dots(title: str, x: Any, y: Any, colour: Any = BLUE, size: int = 7, **options: Any) -> Row:
    marker = {"color": colour, "size": size, "opacity": 0.8}
    return {"name": title, "x": x, "y": y, "mode": "markers", "marker": marker, **options}


def line(title: str, x: Any, y: Any, colour: str | None, width: float = 2, **options: Any) -> Row:
    style = {"color": colour, "width": width}
    return {"name": title, "x": x, "y": y, "mode": "lines", "line": style, **options}


def rule(colour: str = GREY, *, x: float | None = None, y: float | None = None) -> Row:
    """A dashed line across a chart, for its `shapes`."""
    ends: Row = {"x0": x, "x1": x, "yref": "paper", "y0": 0, "y1": 1}
    if x is None:
        ends = {"y0": y, "y1": y, "xref": "paper", "x0": 0, "x1": 1}
    return {"type": "line", "line": {"color": colour, "width": 1.5, "dash": "dash"}, **ends}


def both_ends(rows: list[Row], most: int) -> list[Row]:
    half = most // 2
    return rows if len(rows) <= most else rows[:half] + rows[-half:]


def class_intervals(rows: Sequence[Row], measure: str, overall: float) -> Row:
    """Each row's `measure` with its 95% interval. Of many classes, both ends are drawn."""
    rows = both_ends([row for row in rows if row[measure] is not None], _CHARTED_CLASSES)
    values, labels = [row[measure] for row in rows], [row["Class"] for row in rows]
    below, above = (
        [None if row[end] is None else abs(row[end] - row[measure]) for row in rows]
        for end in ("95% from", "95% to")
    )
    bars = {"array": above, "arrayminus": below, "color": BLUE, "width": 0}
    trace = dots(measure, values, labels, error_x=bars)
    upward = label_axis("", labels, autorange="reversed")
    height = 110 + 20 * len(rows)
    return chart([trace], measure, upward, shapes=[rule(x=overall)], height=height)


def class_lines(
    steps: Sequence[Any],
    means: Sequence[Mapping[str | None, float | None]],
    overall: Sequence[float | None],
    labels: Sequence[str | None],
) -> list[Row]:
    """A grey line for each of `labels`, through its `means` at the `steps`, and a blue one."""
    style: Row = {"opacity": 0.5, "showlegend": False, "meta": "class"}
    lines = [
        line(name(label), steps, [each.get(label) for each in means], GREY, 1, **style)
        for label in labels
    ]
    return [*lines, line("all classes", steps, overall, BLUE, 3, mode="lines+markers")]


def numbers_of(findings: Iterable[Finding], topic: str) -> Row:
    return next((each.numbers for each in findings if each.topic == topic), {})


def mark_standouts(rows: list[Row], numbers: Row) -> list[Row]:
    """With a column for the classes that a finding names as `above` or `below` the rest."""
    sides = {name(label): "higher" for label in numbers.get("above", ())}
    sides |= {name(label): "lower" for label in numbers.get("below", ())}
    return [row | {"Beyond chance": sides.get(row["Class"])} for row in rows]


def command(store: Store, sql: str) -> Row:
    """A query to paste into a shell, with a user's text safely quoted."""
    # Double quotes read best, unless the shell would expand what is within them.
    argument = shlex.quote(sql) if re.search(r'["$`\\!]', sql) else f'"{sql}"'
    return {"command": f"orbit query {shlex.quote(str(store.root))} --format csv {argument}"}


def run_table(table: str, run: Run) -> str:
    """`TABLE WHERE …` for the rows that the page shows, which still holds after later runs."""
    rows = f"{table}_history WHERE run_id = {literal(run.run_id)}"
    if run.checkpoint is None:
        return rows
    return f"{rows} AND (checkpoint IS NULL OR checkpoint = {literal(run.checkpoint)})"


def literal(text: str) -> str:
    """Text as a SQL literal. A control character would not survive copying, so it becomes chr()."""
    quoted = text.replace("'", "''")
    return "'" + re.sub(r"[\x00-\x1f\x7f]", lambda m: f"' || chr({ord(m[0])}) || '", quoted) + "'"
