"""Drive Ray through a list of items, in shards, whatever happens to workers and nodes.

Ray retries a lost shard by itself. What is left to the driver is to say what a failure means:

- a shard that keeps killing its worker is halved, until one item is left to blame;
- a lost node or a storage error blames nothing: the shard goes again, or the run fails;
- any other exception fails the run.
"""

from __future__ import annotations

import errno
import logging
import math
import time
import uuid
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Generic, TypeVar

import ray
from ray import exceptions

from orbitlib.errors import OrbitError
from orbitlib.locations import Location
from tasks.placement import NODE_WAIT_SECONDS, Placement
from tasks.progress import Meter
from tasks.workers.runtime import SHARD_SECONDS, Context, Receipt, execute

Item = TypeVar("Item")

_STRIKES = 3
_MISHAPS = 6
_log = logging.getLogger("orbitlib")
# Ray ends a GPU worker after each task unless told otherwise, and its model would go with it.
_execute = ray.remote(max_calls=0)(execute)


@ray.remote(max_calls=1)
def _execute_once(*arguments: Any) -> Receipt:
    return execute(*arguments)


@dataclass(frozen=True)
class Stage(Generic[Item]):
    """`work(items, context, *shared)` runs on a worker, and returns one result for each item
    that it finished. It may finish only the first few; the rest are sent again."""

    title: str
    unit: str
    work: Callable[..., Sequence[Any]]
    shared: tuple[Any, ...] = ()
    first_size: int = 1
    largest_size: int = 1
    name_of: Callable[[Item], str] = str
    review: Callable[[Item, Any], Any] = lambda item, result: result
    """Runs on the driver as each result arrives, and may end the stage by raising."""
    may_reject: bool = False


@dataclass
class Outcome(Generic[Item]):
    """`results` leaves out those that are None."""

    results: list[tuple[Item, Any]] = field(default_factory=list)
    killers: list[Item] = field(default_factory=list)
    workers: set[tuple[str, int]] = field(default_factory=set)


@dataclass(frozen=True)
class _Shard(Generic[Item]):
    items: Sequence[Item]
    suspect: bool = False
    strikes: int = 0
    mishaps: int = 0


def run_shards(
    stage: Stage[Item], items: Sequence[Item], placement: Placement, beacon: Location | None = None
) -> Outcome[Item]:
    """`beacon` is a file in the store that every worker must be able to see."""
    with Meter(stage.title, len(items), stage.unit) as meter:
        return _Driver(stage, items, placement, beacon, meter).run()


class _Driver(Generic[Item]):
    def __init__(
        self,
        stage: Stage[Item],
        items: Sequence[Item],
        placement: Placement,
        beacon: Location | None,
        meter: Meter,
    ) -> None:
        self._stage, self._placement, self._meter = stage, placement, meter
        self._items, self._taken, self._size = items, 0, stage.first_size
        self._again: deque[_Shard[Item]] = deque()
        self._flying: dict[Any, _Shard[Item]] = {}
        self._outcome: Outcome[Item] = Outcome()
        self._shared = [ray.put(value) for value in stage.shared]
        timeout = placement.compute.shard_timeout
        self._context = Context(placement.device, placement.threads, timeout, beacon)
        self._patience = 2 * timeout
        self._capacity, self._counted = 0, -math.inf
        self._last_news = time.monotonic()
        self._empty_since: float | None = None

    def run(self) -> Outcome[Item]:
        try:
            while self._flying or self._again or self._taken < len(self._items):
                self._watch_cluster()
                self._fill()
                for ready in ray.wait(list(self._flying), timeout=0.5)[0]:
                    self._last_news = time.monotonic()
                    self._collect(ready, self._flying.pop(ready))
        finally:
            self._cancel()
        return self._outcome

    def _cancel(self) -> None:
        for reference in self._flying:
            ray.cancel(reference, force=True)

    def _watch_cluster(self) -> None:
        now = time.monotonic()
        if now - self._counted > 2:
            self._capacity, self._counted = self._placement.capacity(), now
        if self._capacity:
            self._empty_since = None
        else:
            wait = self._placement.compute.node_wait or NODE_WAIT_SECONDS
            kind = "a GPU" if self._placement.device == "cuda" else "a CPU"
            if self._empty_since is None:
                self._empty_since = now
                _log.warning("Waiting up to %.0f s for a node with %s to join Ray.", wait, kind)
            elif now - self._empty_since > wait:
                raise OrbitError(
                    f"No node with {kind} joined Ray in {wait:.0f} s. Check the autoscaler and "
                    "its quota, or allow longer with --node-wait."
                )
            self._last_news = now
        # Workers time themselves out, but a frozen process cannot.
        if now - self._last_news > self._patience:
            _log.warning("No shard has ended for %.0f s; sending them again.", self._patience)
            self._cancel()
            self._again.extend(self._flying.values())
            self._flying.clear()
            self._last_news, self._patience = now, 2 * self._patience

    def _fill(self) -> None:
        # Queued shards keep workers busy between results, and show an autoscaler the demand.
        window = self._placement.compute.workers or max(2 * self._capacity, 2)
        while len(self._flying) < window and (shard := self._next()):
            context = replace(self._context, delay=2.0**shard.mishaps - 1)
            task = self._task(shard)
            self._flying[task.remote(self._stage.work, shard.items, context, *self._shared)] = shard

    def _task(self, shard: _Shard[Item]) -> Any:
        options: dict[str, Any] = {
            **self._placement.resources,
            "max_retries": 0 if shard.suspect else 2,
            "name": self._stage.work.__name__,
        }
        if not shard.suspect or shard.strikes < _STRIKES - 1:
            return _execute.options(**options)
        # A used worker may die through no fault of the item, as when Ray offers it another GPU.
        # So the last trial gets a new process, which is what an environment of its own forces.
        own = {"env_vars": {"ORBIT_TRIAL": uuid.uuid4().hex}}
        return _execute_once.options(**options, runtime_env=own)

    def _next(self) -> _Shard[Item] | None:
        if self._again:
            return self._again.popleft()
        # Shards shrink towards the end, so that all workers finish together.
        share = (len(self._items) - self._taken) / (2 * max(self._capacity, 1))
        size = min(self._size, math.ceil(share))
        if size > self._stage.first_size:
            size -= size % self._stage.first_size
        items = self._items[self._taken : self._taken + size]
        self._taken += len(items)
        return _Shard(items) if items else None

    def _collect(self, reference: Any, shard: _Shard[Item]) -> None:
        try:
            receipt: Receipt = ray.get(reference)
        except exceptions.RayTaskError as error:
            if isinstance(error.cause, OrbitError):
                raise error.cause from None
            if not isinstance(error.cause, OSError):
                raise
            if error.cause.errno in (errno.ENOSPC, errno.EDQUOT):
                raise error.cause from None
            self._mishap(shard, error.cause)
        except (exceptions.WorkerCrashedError, exceptions.OutOfMemoryError):
            self._crash(shard)
        except exceptions.RayError as error:
            self._mishap(shard, error)
        else:
            done = len(receipt.results)
            pairs = zip(shard.items, receipt.results, strict=False)
            review = self._stage.review
            self._outcome.results += [(i, review(i, r)) for i, r in pairs if r is not None]
            self._outcome.workers.add(receipt.worker)
            self._meter.advance(done)
            if rest := shard.items[done:]:
                self._again.extend(_Shard(rest[i : i + done]) for i in range(0, len(rest), done))
            fitting = 0.6 * min(SHARD_SECONDS, self._context.timeout / 2) * done / receipt.seconds
            self._size = max(1, int(min(fitting, 8 * self._size, self._stage.largest_size)))

    def _mishap(self, shard: _Shard[Item], error: BaseException) -> None:
        cause = str(error).strip().partition("\n")[0]
        if shard.mishaps + 1 == _MISHAPS:
            raise OrbitError(
                f"{self._stage.title} failed {_MISHAPS} times at "
                f"{self._stage.name_of(shard.items[0])} ({cause}). Run again to resume."
            )
        _log.warning("A shard will be tried again: %s", cause)
        self._again.append(replace(shard, mishaps=shard.mishaps + 1))

    def _crash(self, shard: _Shard[Item]) -> None:
        items, outcome = shard.items, self._outcome
        if len(items) > 1:
            halves = (items[: len(items) // 2], items[len(items) // 2 :])
            self._again.extend(_Shard(half, suspect=True) for half in halves)
            return
        # Only a death without Ray's retries counts, since those hide lost nodes among crashes.
        strikes = shard.strikes + shard.suspect
        if strikes < _STRIKES:
            self._again.append(_Shard(items, True, strikes))
            return
        outcome.killers.append(items[0])
        nothing_works = not outcome.workers and len(outcome.killers) > _STRIKES
        if nothing_works or not self._stage.may_reject:
            raise OrbitError(
                f"{self._stage.title}: workers keep dying or timing out at "
                f"{self._stage.name_of(items[0])}. Check their memory, use fewer --workers, or "
                "raise --shard-timeout."
            )
        _log.warning("%s keeps killing its worker, and is rejected.", self._stage.name_of(items[0]))
        self._meter.advance(1)
