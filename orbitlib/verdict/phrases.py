"""Counts and lists of classes, in words."""

from __future__ import annotations

from collections.abc import Sequence
from datetime import datetime
from typing import Protocol

NAMED = 3


class Labelled(Protocol):
    @property
    def label(self) -> str | None: ...


def name(label: str | None) -> str:
    return "(no label)" if label is None else label


def labels_of(classes: Sequence[Labelled]) -> list[str | None]:
    return [each.label for each in classes]


def names(classes: Sequence[Labelled]) -> str:
    return few([name(each.label) for each in classes])


def few(words: Sequence[str], total: int | None = None) -> str:
    """The first few, and how many more there are."""
    more = (total or len(words)) - len(words[:NAMED])
    return ", ".join(words[:NAMED]) + (f" and {more:,} more" if more else "")


def many(count: float, noun: str) -> str:
    return f"{count:,} {noun}" + ("" if count == 1 else "es" if noun.endswith("s") else "s")


def dated(time: datetime) -> str:
    return f"{time:%Y-%m-%d %H:%M} UTC"


def sentences(*parts: object) -> str:
    """Those parts that are not empty, each with a full stop."""
    return " ".join(str(part).removesuffix(".") + "." for part in parts if part)
