"""What a job has lost, against each of the past week's fuller runs.

Every run records this list and hands it to the next. So small losses add up although `keep` has
deleted the runs between, and no earlier rows need be read to see that.
"""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from datetime import datetime, timedelta

WEEK = timedelta(days=7)
SERIOUS = 0.05
"""A loss of more than this share is bad news, and pruning spares the run before it."""


@dataclass(frozen=True)
class Census:
    """Of one kind of input: how many the last run `had` results for, and how many tonight `has`.

    `gone` are those of the last run that are known to have vanished, whatever came in their place.
    `rejected` are there tonight, but unusable.
    """

    had: int
    has: int
    gone: int = 0
    rejected: int = 0


@dataclass(frozen=True)
class Loss:
    """Run `run_id` `had` so many of `unit`, such as "image", and the run that records this `has`.

    It counts `until` a week after that run was replaced, or not at all once it is `accepted`.
    """

    unit: str
    run_id: str
    had: int
    has: int
    until: datetime
    gone: int = 0
    spares: bool = False
    accepted: bool = False

    @property
    def lost(self) -> int:
        return max(self.had - self.has, self.gone, 0)

    @property
    def share(self) -> float:
        return self.lost / self.had


def standing(losses: Iterable[Loss], now: datetime) -> tuple[Loss, ...]:
    """Those that the next run takes over. A clock that was fast must not prolong one."""
    return tuple(
        replace(loss, gone=0, until=min(loss.until, now + WEEK))
        for loss in losses
        if loss.until > now and not loss.accepted
    )


def recounted(
    earlier: Sequence[Loss], last_id: str, counts: Mapping[str, Census], now: datetime
) -> tuple[Loss, ...]:
    """The `earlier` losses against tonight's counts, and any against the last run."""
    losses = [replace(loss, has=counts[loss.unit].has) for loss in earlier if loss.unit in counts]
    losses += [
        Loss(unit, last_id, count.had, count.has, now + WEEK, count.gone)
        for unit, count in counts.items()
        if count.had
    ]
    serious = {loss.unit for loss in losses if loss.share > SERIOUS}
    return tuple(
        replace(loss, spares=loss.spares or loss.unit in serious)
        for loss in losses
        if loss.lost or loss.spares
    )


def losses_to_json(losses: Iterable[Loss]) -> str:
    return json.dumps([asdict(loss) | {"until": loss.until.isoformat()} for loss in losses])


def losses_from_json(text: str | None) -> tuple[Loss, ...]:
    rows = json.loads(text or "[]")
    return tuple(Loss(**row | {"until": datetime.fromisoformat(row["until"])}) for row in rows)
