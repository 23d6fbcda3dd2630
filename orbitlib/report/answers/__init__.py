"""The findings in words: the answers at the top of the page."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from orbitlib.verdict.phrases import sentences

Tone = Literal["bad", "warn", "plain", "good"]


@dataclass(frozen=True)
class Answer:
    """A `detail` of several lines is shown as a list."""

    question: str
    answer: str
    detail: str
    tone: Tone = "plain"


def listed(parts: Iterable[object]) -> str:
    """A line for each part that is not empty."""
    return "\n".join(sentences(part).replace("\n", " ") for part in parts if part)
