"""An answer, and the phrases that answers share."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from orbitlib.report.tables import Row

Tone = Literal["plain", "good", "warn", "bad"]
NAMED = 3


@dataclass(frozen=True)
class Finding:
    question: str
    answer: str
    detail: str
    tone: Tone = "plain"


def name(row: Row) -> str:
    return "(no label)" if row["label"] is None else row["label"]


def names(rows: Sequence[Row], total: int | None = None) -> str:
    """The first few classes, and how many more there are."""
    return few([name(row) for row in rows], total)


def few(words: Sequence[str], total: int | None = None) -> str:
    more = (total or len(words)) - len(words[:NAMED])
    return ", ".join(words[:NAMED]) + (f" and {more:,} more" if more else "")


def many(count: int, noun: str) -> str:
    return f"{count:,} {noun}" + ("" if count == 1 else "es" if noun.endswith("s") else "s")


def sentences(*parts: str | Literal[False] | None) -> str:
    return " ".join(part.removesuffix(".") + "." for part in parts if part)
