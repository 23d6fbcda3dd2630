"""The inputs that a job is missing, against each of the past week's fuller runs.

Every run records this list, in its column `losses`, and hands it to the next. So small losses add
up although `keep` has deleted the runs between, and no earlier rows need be read to see that.
"""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from datetime import datetime, timedelta

WEEK = timedelta(days=7)
SERIOUS = 0.05
"""If more than this share is missing, that is bad news, and the fuller run is not pruned."""
AREA = "area"
"""The unit of a survey's covered ground. The others are things to count, such as "image"."""


@dataclass(frozen=True)
class InputCount:
    """Of one kind of input: how many the last run `had` results for, and how many tonight `has`.

    `gone` are those of the last run that are known to have vanished, whatever came in their place.
    `rejected` are there tonight, but unusable.
    """

    had: float
    has: float
    gone: int = 0
    rejected: int = 0


@dataclass(frozen=True)
class MissingInputs:
    """Run `run_id` `had` so many of `unit`, such as "image", and the run that records this `has`.

    It counts `until` a week after that run was replaced, or not at all once it is `accepted`.
    While it `keeps_run`, that run is not pruned, so that inputs which come back are reused.
    """

    unit: str
    run_id: str
    had: float
    has: float
    until: datetime
    gone: int = 0
    keeps_run: bool = False
    accepted: bool = False

    @property
    def lost(self) -> float:
        return max(self.had - self.has, self.gone, 0)

    @property
    def share(self) -> float:
        return self.lost / self.had


def unexpired(missing: Iterable[MissingInputs], now: datetime) -> tuple[MissingInputs, ...]:
    """Those that the next run takes over. A clock that was fast must not prolong one."""
    return tuple(
        replace(each, gone=0, until=min(each.until, now + WEEK))
        for each in missing
        if each.until > now and not each.accepted
    )


def recounted(
    earlier: Sequence[MissingInputs], last_id: str, counts: Mapping[str, InputCount], now: datetime
) -> tuple[MissingInputs, ...]:
    """What tonight's `counts` lack of the `earlier` runs, and of the last one."""
    missing = [replace(each, has=counts[each.unit].has) for each in earlier if each.unit in counts]
    missing += [
        MissingInputs(unit, last_id, count.had, count.has, now + WEEK, count.gone)
        for unit, count in counts.items()
        if count.had
    ]
    serious = {each.unit for each in missing if each.share > SERIOUS}
    return tuple(
        replace(each, keeps_run=each.keeps_run or each.unit in serious)
        for each in missing
        if each.lost or each.keeps_run
    )


def missing_to_json(missing: Iterable[MissingInputs]) -> str:
    """A store's word for `keeps_run` is "spares"."""
    rows = [asdict(each) | {"until": each.until.isoformat()} for each in missing]
    for row in rows:
        row["spares"] = row.pop("keeps_run")
    return json.dumps(rows)


def missing_from_json(text: str | None) -> tuple[MissingInputs, ...]:
    rows = json.loads(text or "[]")
    for row in rows:
        row["keeps_run"], row["until"] = row.pop("spares"), datetime.fromisoformat(row["until"])
    return tuple(MissingInputs(**row) for row in rows)
