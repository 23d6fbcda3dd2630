"""The stages that every kind of run shares: its guards, and publishing."""

from __future__ import annotations

import functools
import importlib.metadata
import json
import platform
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, ParamSpec, TypeVar

import prefect
import pyarrow as pa
from prefect.artifacts import create_markdown_artifact
from prefect.cache_policies import NO_CACHE

import orbitlib
from orbitlib.errors import OrbitError
from orbitlib.store.layout import Run
from orbitlib.store.publishing import Draft
from tasks.placement import Placement
from tasks.shards import Item, Outcome, Stage, run_shards
from tasks.workers.runtime import Usage

_P = ParamSpec("_P")
_R = TypeVar("_R")
_LIBRARIES = ("torch", "torchvision", "timm", "numpy", "pillow", "pyarrow", "ray", "prefect")
_ARTIFACT_ROWS = 1000


def stage(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """A Prefect task. The store decides what is reused, so Prefect neither caches nor persists."""

    @functools.wraps(function)
    def interruptible(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        try:
            return function(*args, **kwargs)
        except SystemError as error:
            # Prefect turns SIGTERM into an exception. If that is raised inside Ray's C code, it
            # comes out wrapped in a SystemError, which Prefect would take for a failure.
            if isinstance(error.__cause__, prefect.exceptions.TerminationSignal):
                raise error.__cause__ from None
            raise

    name = function.__name__.replace("_", " ")
    task: Any = prefect.task(name=name, cache_policy=NO_CACHE, persist_result=False)(interruptible)

    def call(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        # Prefect would otherwise search every element of a million-image listing for futures.
        return task(*map(prefect.utilities.annotations.quote, args), **kwargs)

    return call


@dataclass
class ActiveRun:
    """A run that holds its job: what it has written, and which workers did the work."""

    draft: Draft
    device: str | None = None
    workers: set[tuple[str, int]] = field(default_factory=set)
    usage: list[Usage] = field(default_factory=list)

    def run(self, stage: Stage[Item], items: Sequence[Item], placement: Placement) -> Outcome[Item]:
        outcome = run_shards(stage, items, placement, self.draft.note)
        self.workers |= outcome.workers
        self.usage += outcome.usage.values()
        self.device = "cuda" if "cuda" in {self.device, *outcome.devices} else "cpu"
        return outcome


@dataclass(frozen=True)
class Tally:
    """`reused` counts the rows that an earlier or an interrupted run computed."""

    rows: int
    reused: int
    rejected: int
    fingerprint: str
    left_out: int | None = None
    settings_stamp: str | None = None
    input_stamp: str | None = None


@dataclass(frozen=True)
class Guards:
    """The largest shares of inputs that may be rejected, or have vanished since the last run."""

    rejected: float
    vanished: float

    def check_rejected(self, rejected: int, inputs: int, example: str) -> None:
        if rejected > self.rejected * inputs:
            raise OrbitError(
                f"{rejected:,} of {inputs:,} inputs were rejected (such as {example}), which is "
                f"over {self.rejected:.0%}, so nothing was published. Repair them, or raise "
                "--max-rejected."
            )

    def check_vanished(self, vanished: int, before: int) -> None:
        if vanished > self.vanished * before:
            raise OrbitError(
                f"{vanished:,} of the last run's {before:,} inputs have vanished, which is over "
                f"{self.vanished:.0%}, so nothing was published. Check that the storage is "
                "mounted, or raise --max-vanished."
            )


@stage
def publish(active: ActiveRun, tally: Tally, settings: dict[str, Any]) -> Run:
    versions = {"orbitlib": orbitlib.__version__, "python": platform.python_version()}
    versions |= {name: importlib.metadata.version(name) for name in _LIBRARIES}
    return active.draft.publish(
        **vars(tally),
        computed=tally.rows - tally.reused,
        settings=json.dumps(settings, ensure_ascii=False),
        versions=json.dumps(versions),
        device=active.device,
        device_name=_listed(usage.device_name for usage in active.usage),
        backend=_listed(name for usage in active.usage for name in usage.backends),
        nodes=len({node for node, _ in active.workers}),
        workers=len(active.workers),
    )


def _listed(names: Iterable[str | None]) -> str | None:
    return ", ".join(sorted(set(filter(None, names)))) or None


def leave_artifact(run: Run, table: pa.Table) -> None:
    """Show a run's class table in Prefect's UI."""

    def cell(value: object) -> str:
        if isinstance(value, str):  # as entities, a label's marks are neither Markdown nor HTML
            return re.sub(r"[^\w ]|(?<!\w)_|_(?!\w)", lambda mark: f"&#{ord(mark[0])};", value)
        return "" if value is None else f"{value:.6g}" if isinstance(value, float) else str(value)

    rows = [table.column_names, ["---"] * table.num_columns]
    rows += [[cell(v) for v in row.values()] for row in table[:_ARTIFACT_ROWS].to_pylist()]
    shown = (
        f" (the first {_ARTIFACT_ROWS:,} of {len(table):,})" if len(table) > _ARTIFACT_ROWS else ""
    )
    create_markdown_artifact(
        "\n".join(f"| {' | '.join(row)} |" for row in rows),
        key=f"{run.job.replace('_', '-')}-classes",
        description=f"Run {run.run_id}{shown}",
    )
