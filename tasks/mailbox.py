"""How the driver and its workers reach each other while the workers run.

A worker is one Ray task for a whole stage. It so keeps its GPU and its model, and can read the
next shard while it computes this one. But a running task takes no arguments, and returns nothing.
"""

from __future__ import annotations

import asyncio
import contextlib
from collections import defaultdict
from typing import Any

import ray

Letter = tuple[str, Any]
"""An address, and a message."""

_mailboxes: dict[str, Any] = {}


class Mailbox:
    def __init__(self) -> None:
        self._waiting: dict[str, list[Any]] = defaultdict(list)
        self._arrivals: dict[str, asyncio.Event] = {}

    async def send(self, letters: list[Letter]) -> None:
        for address, message in letters:
            self._waiting[address].append(message)
            if address in self._arrivals:
                self._arrivals[address].set()

    async def exchange(self, letters: list[Letter], address: str, seconds: float) -> list[Any]:
        """Send the letters, and then wait up to that long for messages to this address."""
        await self.send(letters)
        if address not in self._waiting:
            self._arrivals[address] = asyncio.Event()
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._arrivals[address].wait(), seconds)
            del self._arrivals[address]
        return self._waiting.pop(address, [])


def open_mailbox(anew: bool = False) -> Any:
    """One for all the stages of a connection, since starting it takes a second."""
    context = ray.get_runtime_context()
    connection = f"{context.get_node_id()} {context.get_job_id()}"
    if anew or connection not in _mailboxes:
        _mailboxes.clear()
        # The head outlives every other node, and no autoscaler waits for it to be idle.
        head = {"node:__internal_head__": 0.001}
        actor = ray.remote(Mailbox).options(num_cpus=0, resources=head, max_concurrency=100_000)
        _mailboxes[connection] = actor.remote()
    return _mailboxes[connection]
