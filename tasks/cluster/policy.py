"""Which items each worker gets, and what a failure means. It knows nothing of Ray, or of a clock.

- A worker's shards grow until each takes about `seconds`, and shrink towards the end of the list,
  so that all workers finish together.
- The shards of a worker that dies are halved, until one item is left to blame.
- While workers do nothing but die, they get items that have not been tried. If those kill too, no
  item is to blame, and the work `is_hopeless`.
- A shard that met a storage error blames nothing. It goes again, after a growing pause.
"""

from __future__ import annotations

import bisect
import math
from collections import deque
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

STRIKES = 3
"""How often an item must kill its worker alone, before it is blamed."""

_FATAL_SHARDS = 4
_WORTH_A_NODE_SECONDS = 60
_MOST_WAITING_WORKERS = 1024


@dataclass(frozen=True)
class Sizing:
    """Sizes count items.

    `per_worker` items are taken to be worth starting a node for, until a rate has been measured.
    With `reads_ahead`, a worker holds its next shard too. `groups` are the sorted places where a
    shard may end, if reading any part of a group costs as much as reading all of it.
    """

    first: int = 1
    largest: int = 1
    smallest: int = 1
    per_worker: int = 1
    seconds: float = 20.0
    reads_ahead: bool = False
    groups: Sequence[int] | np.ndarray | None = None


@dataclass(frozen=True)
class Shard:
    """The items from `start` to before `stop`. A `suspect` was held by a worker that died."""

    start: int
    stop: int
    suspect: bool = False
    strikes: int = 0
    retries: int = 0
    not_before: float = -math.inf

    def __len__(self) -> int:
        return self.stop - self.start


@dataclass
class _Worker:
    size: int
    held: deque[Shard] = field(default_factory=deque)
    began_after: int = 0
    """So many deaths had been counted when it last began work."""


class Policy:
    def __init__(self, total: int, sizing: Sizing) -> None:
        self._total, self._sizing = total, sizing
        self._taken, self.remaining = 0, total
        self._again: list[Shard] = []
        self._workers: dict[Hashable, _Worker] = {}
        self._per_worker = float(sizing.per_worker)
        # Deaths in a row, of which those that came at once count as one, and their distinct shards.
        self._deaths = 0
        self._fatal: list[Shard] = []

    @property
    def is_hopeless(self) -> bool:
        return len(self._fatal) >= _FATAL_SHARDS

    def resize(self, sizing: Sizing) -> None:
        """The rest of the list is for workers of another kind."""
        self._sizing, self._per_worker = sizing, float(sizing.per_worker)
        self._again = [
            replace(shard, start=start, stop=min(start + sizing.first, shard.stop))
            for shard in self._again
            for start in range(shard.start, shard.stop, sizing.first)
        ]

    def holds(self, worker: Hashable) -> Sequence[Shard]:
        return self._workers[worker].held if worker in self._workers else ()

    def has_due(self, now: float) -> bool:
        """Whether a shard waits for a worker, and not for the end of a pause."""
        return self._taken < self._total or any(shard.not_before <= now for shard in self._again)

    def workers_wanted(self, capacity: int, now: float) -> int:
        """As many as there is room for, and beyond that as many as the backlog is worth."""
        busy = sum(bool(worker.held) for worker in self._workers.values())
        shards = math.ceil((self._total - self._taken) / self._sizing.smallest)
        shards += sum(shard.not_before <= now for shard in self._again)
        worth = min(math.ceil(self.remaining / self._per_worker), capacity + _MOST_WAITING_WORKERS)
        return busy + min(shards, max(capacity - busy, worth - busy, 0))

    def assign(self, worker: Hashable, capacity: int, now: float) -> Shard | None:
        """The next shard for this worker, if it should have another now."""
        state = self._workers.setdefault(worker, _Worker(self._sizing.first))
        if state.held:
            # A suspect runs alone, so that a death can be put down to it.
            if not self._sizing.reads_ahead or len(state.held) > 1 or state.held[0].suspect:
                return None
        else:
            state.began_after = self._deaths
            due = [shard for shard in self._again if shard.not_before <= now]
            if due and (self._deaths < 2 or self._taken == self._total):
                self._again.remove(due[0])
                state.held.append(due[0])
                return due[0]
        left, capacity = self._total - self._taken, max(capacity, 1)
        size = min(self._fresh_size(state.size, capacity), left)
        # A shard that is only read ahead must not leave another worker, or a retry, waiting.
        waits = self._again and self._again[0].not_before <= now
        if not size or (state.held and (left < size * capacity or waits)):
            return None
        state.held.append(Shard(self._taken, self._taken + size))
        self._taken += size
        return state.held[-1]

    def _fresh_size(self, fitting: int, capacity: int) -> int:
        sizing = self._sizing
        size = min(fitting, math.ceil((self._total - self._taken) / (2 * capacity)))
        if size > sizing.first:
            size -= size % sizing.first
        size = max(size, sizing.smallest)
        if sizing.groups is None or self._taken + size >= self._total:
            return size
        # A group is cut only if it is more than one worker's share of the whole list.
        after = bisect.bisect_left(sizing.groups, self._taken + size)
        end = int(sizing.groups[after]) if after < len(sizing.groups) else self._total
        return min(end - self._taken, max(size, math.ceil(self._total / capacity)))

    def finish(self, worker: Hashable, count: int, seconds: float) -> range:
        """The worker finished the first `count` items that it holds, all of one shard."""
        state, sizing = self._workers[worker], self._sizing
        shard = state.held.popleft()
        if count < len(shard):
            state.held.appendleft(replace(shard, start=shard.start + count))
        self.remaining -= count
        self._deaths, self._fatal = 0, []
        rate = count / max(seconds, 1e-6)
        state.size = max(1, int(min(rate * sizing.seconds, 8 * state.size, sizing.largest)))
        if count > sizing.first:  # a first shard's time is mostly the worker's start
            self._per_worker = max(rate * _WORTH_A_NODE_SECONDS, 1)
        return range(shard.start, shard.start + count)

    def release(self, worker: Hashable) -> None:
        """The worker is gone through no fault of its shards."""
        self._again += self._leave(worker)

    def retry(self, worker: Hashable, now: float) -> Shard | None:
        """The worker met an error. Returns the shard that it was on."""
        if not (held := self._leave(worker)):
            return None
        # An error in reading ahead surfaces in its turn, so it belongs to the first shard.
        retries = held[0].retries + 1
        again = replace(held[0], retries=retries, not_before=now + 2.0**retries - 1)
        self._again += [*held[1:], again]
        return again

    def crash(self, worker: Hashable) -> int | None:
        """The worker died. Returns an item that is now to blame, and will not be sent again."""
        if (held := self.holds(worker)) and self._workers[worker].began_after >= self._deaths:
            self._deaths, last = self._deaths + 1, held[0]
            others = (s for s in self._fatal if s.stop <= last.start or last.stop <= s.start)
            self._fatal = [*others, last]
        for shard in self._leave(worker):
            strikes = shard.strikes + shard.suspect
            if len(shard) > 1:
                middle = shard.start + len(shard) // 2
                self._again += [Shard(shard.start, middle, True), Shard(middle, shard.stop, True)]
            elif strikes < STRIKES:
                self._again.append(Shard(shard.start, shard.stop, True, strikes))
            else:
                self.remaining -= 1
                return shard.start
        return None

    def _leave(self, worker: Hashable) -> list[Shard]:
        return list(self._workers.pop(worker).held) if worker in self._workers else []
