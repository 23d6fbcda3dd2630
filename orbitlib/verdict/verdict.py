"""The verdict on a job's night, from which the terminal, the exit status, the report and the
message are all made."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any


class Level(StrEnum):
    """How bad a piece of news is, the worst first."""

    FAILED = "failed"
    CHECK_FAILED = "check_failed"
    REGRESSED = "regressed"
    CHANGED = "changed"
    OK = "ok"

    @property
    def rank(self) -> int:
        return list(Level).index(self)

    @property
    def is_bad(self) -> bool:
        return self.rank <= Level.REGRESSED.rank

    @property
    def words(self) -> str:
        return "OK" if self is Level.OK else self.replace("_", " ").capitalize()


@dataclass(frozen=True)
class Finding:
    """One piece of news. Its `headline` and `detail` are plain text, which may hold a user's own,
    and `numbers` has their figures for a script."""

    topic: str
    level: Level
    headline: str
    detail: str = ""
    numbers: dict[str, Any] = field(default_factory=dict)

    @property
    def key(self) -> str:
        """Names it among its run's bad news, which is sent and accepted piece by piece."""
        if self.topic != "check":
            return self.topic
        return f"check {self.numbers.get('name')}: {self.numbers.get('query')}"


def worst_first(findings: Iterable[Finding]) -> tuple[Finding, ...]:
    return tuple(sorted(findings, key=lambda finding: finding.level.rank))


@dataclass(frozen=True)
class Verdict:
    """At least one finding, the worst first. A night that failed has no `run_id`."""

    job: str
    run_id: str | None
    findings: tuple[Finding, ...]

    @classmethod
    def of_failure(cls, job: str, cause: str) -> Verdict:
        """A run without a `cause` was interrupted."""
        headline = "The run failed" if cause else "The run was interrupted"
        return cls(job, None, (Finding("failure", Level.FAILED, headline, cause),))

    @property
    def level(self) -> Level:
        return self.findings[0].level

    @property
    def bad_news(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.level.is_bad]
