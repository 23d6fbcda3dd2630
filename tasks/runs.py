"""What the stages of every kind of run share."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import Any, ParamSpec, TypeVar

from orbitlib.errors import OrbitError
from orbitlib.store.missing import InputCount, recounted
from orbitlib.store.publishing import Draft
from orbitlib.verdict.phrases import many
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
        }


def _listed(names: Iterable[str | None]) -> str | None:
    return ", ".join(sorted(set(filter(None, names)))) or None


@dataclass(frozen=True)
class Tally:
    """Columns of `runs`. `resolved` are settings that the inputs decided, such as `depth`."""

    rows: int
    reused: int
    rejected: int
    fingerprint: str
    left_out: int | None = None
    settings_stamp: str | None = None
    input_stamp: str | None = None
    resolved: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Guards:
    """The largest shares of inputs that may be rejected, or have vanished within a week."""

    rejected: float
    vanished: float
    accept_loss: bool = False

    def check_rejected(self, rejected: int, inputs: int, example: str) -> None:
        if rejected > self.rejected * inputs:
            raise OrbitError(
                f"{rejected:,} of {inputs:,} inputs were rejected (such as {example}), which is "
                f"over {self.rejected:.0%}, so nothing was published. Repair them, or raise "
                "--max-rejected."
            )

    def check_vanished(
        self, vanished: int, before: int, unit: str = "input", run: str = "the last run"
    ) -> None:
        if vanished > self.vanished * before and not self.accept_loss:
            raise OrbitError(
                f"{vanished:,} of the {many(before, unit)} of {run} have vanished, which is over "
                f"{self.vanished:.0%}, so nothing was published. Check that the storage is "
                "mounted, or run once with --accept-loss."
            )

    def check_losses(self, draft: Draft, counts: Mapping[str, InputCount]) -> None:
        """Hold tonight's counts, by unit, against the last run and the past week's fuller ones.

        A loss that an earlier run was allowed to publish, by a higher limit, fails no later one.
        """
        last_id = draft.earlier[-1].run_id
        allowed = {(each.unit, each.run_id) for each in draft.missing if each.share > self.vanished}
        draft.missing = recounted(draft.missing, last_id, counts, draft.lock.now())
        for loss in (each for each in draft.missing if (each.unit, each.run_id) not in allowed):
            vanished = max(loss.gone, loss.had - loss.has - counts[loss.unit].rejected)
            run = "the last run" if loss.run_id == last_id else f"run {loss.run_id}"
            self.check_vanished(vanished, loss.had, loss.unit, run)
        if self.accept_loss:  # the run still tells of them, but hands none on
            draft.missing = tuple(replace(x, accepted=True, keeps_run=False) for x in draft.missing)
