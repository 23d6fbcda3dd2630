"""What the stages of every kind of run share."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, ParamSpec, TypeVar

from orbitlib.store.layout import Run
from orbitlib.store.publishing import Draft
from tasks.cluster.workload import Compute, Device, Item, Outcome, Workload

_P = ParamSpec("_P")
_R = TypeVar("_R")

as_task: ContextVar[Callable[[Any], Any]] = ContextVar("as_task", default=lambda stage: stage)
"""Inside a Prefect flow, this makes a task of a function."""


def stage(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """A step of a run, which Prefect shows as a task."""

    @functools.wraps(function)
    def call(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        return as_task.get()(function)(*args, **kwargs)

    return call


@dataclass
class ActiveRun:
    """A run that holds its job: what it has written, and which workers did the work."""

    draft: Draft
    compute: Compute
    _outcomes: list[Outcome[Any]] = field(default_factory=list)

    def run(
        self,
        workload: Workload[Item],
        items: Sequence[Item],
        device: Device | None = None,
        share_cores: bool = False,
    ) -> Outcome[Item]:
        """Start Ray only if there are items. If they `share_cores`, a few get more threads each."""
        if not len(items):
            return Outcome()
        from tasks.cluster.dispatcher import run_shards
        from tasks.cluster.placement import place

        compute = self.compute.on(device or self.compute.device)
        placement = place(compute, len(items) if share_cores else None)
        self._outcomes.append(run_shards(workload, items, placement, self.draft.attempt))
        return self._outcomes[-1]

    def who_worked(self) -> dict[str, Any]:
        """As columns of `runs`."""
        workers = {worker for outcome in self._outcomes for worker in outcome.workers}
        usage = [each for outcome in self._outcomes for each in outcome.usage.values()]
        devices = {device for outcome in self._outcomes for device in outcome.devices}
        return {
            "device": max(devices, default=None),  # cuda, if it did any of the work
            "device_name": _listed(each.device_name for each in usage),
            "backend": _listed(name for each in usage for name in each.backends),
            "nodes": len({node for node, _ in workers}),
            "workers": len(workers),
            "lost_nodes": sorted(self.compute.lost.values()),
        }


def _listed(names: Iterable[str | None]) -> str | None:
    return ", ".join(sorted(set(filter(None, names)))) or None


@dataclass(frozen=True)
class RunRecord:
    """A kind's columns of `runs`. `resolved` are settings that the inputs decided, as `depth`."""

    rows: int
    reused: int
    rejected: int
    fingerprint: str
    settings_stamp: str | None = None
    input_stamp: str | None = None
    left_out: int | None = None
    tiles: int | None = None
    blocks: Sequence[str] | None = None
    resolved: dict[str, Any] = field(default_factory=dict)

    def may_repeat(self, run: Run) -> bool:
        """Whether it has that run's method and counts, so that its rows are worth comparing."""
        has_stamp = self.settings_stamp and self.settings_stamp == run.settings_stamp
        has_method = bool(has_stamp) or self.fingerprint == run.fingerprint
        return has_method and (self.rows, self.rejected) == (run.rows, run.rejected)
