"""How the driver and its workers reach each other while the workers run.

A worker is one Ray task for a whole list of items, so it keeps its GPU and its model, and can read
the next shard while it computes this one. A running task takes no arguments and returns nothing,
so messages go through an actor, the broker.
"""

from __future__ import annotations

import asyncio
import contextlib
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import ray

from tasks.cluster.context import Usage

HEARTBEAT_SECONDS = 2.0

Addressed = tuple[str, bytes | None]
"""A recipient, and a pickled message. None tells a worker to stop, and EXIT to end its process."""
EXIT = b"exit"

_brokers: dict[str, Any] = {}


@dataclass(frozen=True)
class Heartbeat:
    worker: str
    node: str
    host: str
    pid: int
    gpu: str | None


@dataclass(frozen=True)
class Results:
    """One value for each of the next items that the worker holds."""

    worker: str
    values: Sequence[Any]
    seconds: float
    usage: Usage
    warnings: list[str]


@dataclass(frozen=True)
class GpuFault:
    """A worker's last message, after CUDA failed in its process."""

    worker: str
    description: str
    is_permanent: bool


class Broker:
    def __init__(self) -> None:
        self._waiting: dict[str, list[Any]] = defaultdict(list)
        self._arrivals: dict[str, asyncio.Event] = {}

    async def send(self, messages: list[Addressed]) -> None:
        for address, message in messages:
            self._waiting[address].append(message)
            if address in self._arrivals:
                self._arrivals[address].set()

    async def exchange(self, messages: list[Addressed], address: str, seconds: float) -> list[Any]:
        """Send the messages, and then wait up to that long for any to this address."""
        await self.send(messages)
        if address not in self._waiting:
            self._arrivals[address] = asyncio.Event()
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._arrivals[address].wait(), seconds)
            del self._arrivals[address]
        return self._waiting.pop(address, [])


def open_broker(anew: bool = False) -> Any:
    """One broker serves a whole connection, since starting it takes a second."""
    context = ray.get_runtime_context()
    connection = f"{context.get_node_id()} {context.get_job_id()}"
    if anew or connection not in _brokers:
        _brokers.clear()
        # The head outlives every other node, and no autoscaler waits for it to be idle.
        head = {"node:__internal_head__": 0.001}
        actor = ray.remote(Broker).options(num_cpus=0, resources=head, max_concurrency=100_000)
        _brokers[connection] = actor.remote()
    return _brokers[connection]
