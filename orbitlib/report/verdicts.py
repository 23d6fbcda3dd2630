"""Verdicts as plain text, as Markdown for a pull request, and as data for a script."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from dataclasses import asdict
from typing import Any

from orbitlib.verdict.verdict import Finding, Level, Verdict


def title(verdict: Verdict) -> str:
    return f"{verdict.job}: {verdict.level.words}"


def lines(findings: Iterable[Finding]) -> list[str]:
    """One to a finding. Good news goes without its evidence."""
    return [
        f"{each.headline}. {'' if each.level is Level.OK else each.detail}".strip()
        for each in findings
    ]


def overall_level(verdicts: Sequence[Verdict]) -> Level:
    return min((each.level for each in verdicts), key=lambda level: level.rank, default=Level.OK)


def as_data(verdicts: Sequence[Verdict]) -> dict[str, Any]:
    jobs = [{"job": each.job, "level": each.level} | asdict(each) for each in verdicts]
    return {"level": overall_level(verdicts), "jobs": jobs}


def as_markdown(verdicts: Sequence[Verdict]) -> str:
    sections = []
    for verdict in verdicts:
        items = [
            f"- {'**' * each.level.is_bad}{escaped(each.headline)}.{'**' * each.level.is_bad} "
            + escaped(each.detail)
            for each in verdict.findings
        ]
        sections.append("\n".join([f"### {escaped(title(verdict))}", "", *map(str.rstrip, items)]))
    return "\n\n".join(sections) or "No run has finished yet."


def escaped(text: str) -> str:
    """One line that Markdown shows as it is."""
    line = without_mentions(" ".join(text.split()))
    return re.sub(r"[\\`*\[\]<>|~&$#]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", line)


def without_mentions(text: str) -> str:
    """A label such as `@everyone`, `<!channel>` or `#1` must not summon anyone or become a link,
    which no escape prevents. An invisible word joiner does."""
    return re.sub(r"[@#](?=\w)|<(?=[!@#])|(?<=\w):(?=//)|www(?=\.)", "\\g<0>\u2060", text)
