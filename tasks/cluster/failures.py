"""What a worker's failure means: another try, a rejected item, or the end of the run."""

from __future__ import annotations

import errno
import logging
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic

from ray import exceptions

from orbitlib.errors import OrbitError, first_line
from tasks.cluster.context import UnreadableOnNode
from tasks.cluster.policy import STRIKES, Policy
from tasks.cluster.workload import Item, Outcome, Workload

_TRIES = 6
_log = logging.getLogger("orbitlib")


@dataclass
class Failures(Generic[Item]):
    """`blameless` counts those that no shard is blamed for, since a shard was last finished."""

    workload: Workload[Item]
    items: Sequence[Item]
    policy: Policy
    outcome: Outcome[Item]
    blameless: int = 0
    most_workers: int = 2

    def handle(self, worker: str, error: Exception) -> None:
        """An exception in the work that is no storage error fails the run."""
        if isinstance(error, exceptions.RayTaskError):
            cause = error.cause
            if isinstance(cause, UnreadableOnNode) and cause.error:
                cause = OSError(str(cause))
            is_full = getattr(cause, "errno", None) in (errno.ENOSPC, errno.EDQUOT)
            if isinstance(cause, OrbitError) or is_full:
                raise cause from None
            if not isinstance(cause, OSError | exceptions.RayError):
                raise error
            self._retry(worker, cause)
        elif isinstance(error, exceptions.WorkerCrashedError | exceptions.OutOfMemoryError):
            self.crash(worker, error)
        else:  # such as a lost node
            self.policy.release(worker)
            self.count_blameless(error)

    def _retry(self, worker: str, error: BaseException) -> None:
        if not (shard := self.policy.retry(worker, time.monotonic())):
            self.count_blameless(error)
        elif shard.retries < _TRIES:
            _log.warning("A shard will be tried again: %s", first_line(error))
        else:
            raise OrbitError(
                f"{self.workload.title} failed {_TRIES} times at "
                f"{self.workload.name_of(self.items[shard.start])} ({first_line(error)}). "
                "Run again to resume."
            )

    def crash(self, worker: str, error: BaseException) -> None:
        if not self.policy.holds(worker):
            self.count_blameless(error)
        index = self.policy.crash(worker)
        if self.policy.is_hopeless:
            raise OrbitError(
                f"{self.workload.title}: workers keep dying or timing out, whichever "
                f"{self.workload.unit} they get. Check for code that hangs, and their memory; use "
                "fewer --workers, or raise --shard-timeout."
            )
        if index is None:
            return
        self.outcome.killers.append(self.items[index])
        killer = self.workload.name_of(self.items[index])
        nothing_works = not self.outcome.workers and len(self.outcome.killers) > STRIKES
        if nothing_works or not self.workload.may_reject:
            raise OrbitError(
                f"{self.workload.title}: workers keep dying or timing out at {killer}. Check their "
                "memory, use fewer --workers, or raise --shard-timeout."
            )
        _log.warning("%s keeps killing its worker, and is rejected.", killer)

    def count_blameless(self, error: BaseException) -> None:
        self.blameless += 1
        if self.blameless > _TRIES * self.most_workers:
            raise OrbitError(
                f"{self.workload.title}: workers keep ending before they finish anything "
                f"({first_line(error)}). Check the nodes' logs, and run again to resume."
            )
