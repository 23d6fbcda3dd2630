"""Which of a run's GPUs have failed, and which of those get no more work."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field

FAULTS_TO_RETIRE = 3

Card = tuple[str, str]
"""A node's id, and a GPU's id on that node."""


@dataclass
class GpuFaults:
    """`last` describes the latest fault, for the user."""

    counts: Counter[Card] = field(default_factory=Counter)
    last: str | None = None

    def add(self, card: Card, description: str, is_permanent: bool) -> None:
        self.counts[card] += FAULTS_TO_RETIRE if is_permanent else 1
        self.last = description

    @property
    def retired(self) -> set[Card]:
        return {card for card, count in self.counts.items() if count >= FAULTS_TO_RETIRE}
