"""What a stage asks the cluster to do, and what it gets back. This imports no Ray."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Generic, Literal, TypeVar

from tasks.cluster.context import Usage
from tasks.cluster.policy import Sizing

Item = TypeVar("Item")
Device = Literal["auto", "cpu", "cuda"]
Card = tuple[str, str]
"""A node's id, and a GPU's id on that node."""

FAULTS_TO_RETIRE = 3


@dataclass
class GpuFaults:
    """Which of a run's GPUs have failed. `last` describes the latest fault, for the user."""

    counts: Counter[Card] = field(default_factory=Counter)
    last: str | None = None

    def add(self, card: Card, description: str, is_permanent: bool) -> None:
        self.counts[card] += FAULTS_TO_RETIRE if is_permanent else 1
        self.last = description

    @property
    def retired(self) -> set[Card]:
        return {card for card, count in self.counts.items() if count >= FAULTS_TO_RETIRE}


@dataclass(frozen=True)
class Compute:
    """What the user asked for, and what has befallen the run so far: its GPUs' `faults`, and the
    nodes that it has `lost`, by their ids, each with its name and the cause."""

    address: str = "local"
    device: Device = "auto"
    workers: int | None = None
    shard_timeout: float = 600.0
    node_wait: float | None = None
    faults: GpuFaults = field(default_factory=GpuFaults)
    lost: dict[str, str] = field(default_factory=dict)

    def on(self, device: Device) -> Compute:
        return replace(self, device=device)


@dataclass(frozen=True)
class Workload(Generic[Item]):
    """`work(items, context, *shared)` runs on a worker, and returns one result for each item.

    If the sizing reads ahead, the work takes an iterator of shards instead, and yields results as
    it goes.
    """

    title: str
    unit: str
    work: Callable[..., Any]
    shared: tuple[Any, ...] = ()
    sizing: Sizing = field(default_factory=Sizing)
    gpu_sizing: Sizing | None = None
    name_of: Callable[[Item], str] = str
    review: Callable[[Item, Any], Any] = lambda item, result: result
    """Runs on the driver as each result arrives, and may end the work by raising. An
    `UnreadableOnNode` only sends the shard to another node."""
    may_reject: bool = False


@dataclass
class Outcome(Generic[Item]):
    """`results` leaves out those that are None. `killers` are the items that kept killing their
    workers, and `workers` are each a node and a process."""

    results: list[tuple[Item, Any]] = field(default_factory=list)
    killers: list[Item] = field(default_factory=list)
    workers: set[tuple[str, int]] = field(default_factory=set)
    usage: dict[str, Usage] = field(default_factory=dict)
    devices: set[str] = field(default_factory=set)
