"""The workers' Ray tasks: start them, exchange messages with them, and stop or kill them."""

from __future__ import annotations

import contextlib
import os
import pickle
import signal
import time
import uuid
from dataclasses import dataclass, field
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from tasks.cluster.broker import EXIT, Addressed, GpuFault, Heartbeat, Results, open_broker
from tasks.cluster.context import Context
from tasks.cluster.worker import Work, serve

# Ray ends a GPU worker after each task unless told otherwise, and its model would go with it. It
# retries a task that was killed for memory without limit, unless it may not retry at all.
_serve = ray.remote(max_calls=0, max_retries=0)(serve)


@dataclass
class _Worker:
    """`heartbeat` is None while the task waits for a place on a node."""

    task: Any
    heartbeat: Heartbeat | None = None
    heard: float = field(default_factory=time.monotonic)


class Pool:
    """A worker that has sent nothing for `patience` seconds is taken to be frozen."""

    def __init__(self, work: Work, patience: float) -> None:
        self._work, self.patience = ray.put(work), patience
        self._broker, self._address = open_broker(), uuid.uuid4().hex
        self._outgoing: list[Addressed] = []
        self.workers: dict[str, _Worker] = {}
        self._stopping: list[_Worker] = []

    def joined(self) -> dict[str, Heartbeat]:
        return {name: w.heartbeat for name, w in self.workers.items() if w.heartbeat}

    def waiting(self) -> list[str]:
        return [name for name, worker in self.workers.items() if not worker.heartbeat]

    def start(self, count: int, context: Context, **options: Any) -> None:
        task = _serve.options(**options)
        for name in (uuid.uuid4().hex for _ in range(count)):
            arguments = (name, self._address, self._broker, context, [self._work])
            self.workers[name] = _Worker(task.remote(*arguments))

    def send(self, name: str, message: object) -> None:
        self._outgoing.append((name, ray.cloudpickle.dumps(message)))

    def stop(self, name: str, message: bytes | None = None) -> None:
        self._outgoing.append((name, message))
        self._stopping.append(self.workers.pop(name))

    def cancel(self, name: str) -> None:
        """Ray drops the cancel of a task that is just starting, and aborts the driver over one
        that is just returning. So it cancels only those that wait, and all get a message."""
        if not self.workers[name].heartbeat:
            ray.cancel(self.workers[name].task, force=True)
        self.stop(name, EXIT)

    def forget(self, name: str) -> None:
        """Its node is dead, so there is no process to wait for."""
        self._outgoing.append((name, EXIT))
        del self.workers[name]

    def exchange(self, seconds: float) -> list[Results | GpuFault]:
        """Send what waits, and receive. Raises a `RayError` if the broker died and was replaced."""
        outgoing, self._outgoing = self._outgoing, []
        try:
            asked = self._broker.exchange.remote(outgoing, self._address, seconds)
            received = ray.get(asked, timeout=3 * self.patience)
        except ray.exceptions.RayError:
            self._broker = open_broker(anew=True)
            raise
        messages = [m for m in map(pickle.loads, received) if m.worker in self.workers]
        for message in messages:
            self.workers[message.worker].heard = time.monotonic()
            if isinstance(message, Heartbeat):
                self.workers[message.worker].heartbeat = message
        return [message for message in messages if not isinstance(message, Heartbeat)]

    def ended(self) -> list[str]:
        """A worker ends by itself only if something went wrong."""
        names = {worker.task: name for name, worker in self.workers.items()}
        return [names[t] for t in ray.wait(list(names), num_returns=len(names) or 1, timeout=0)[0]]

    def frozen(self) -> list[str]:
        """With those that never joined, which may only be waiting for a place."""
        return [n for n, w in self.workers.items() if time.monotonic() - w.heard > self.patience]

    def kill_lingering(self, seconds: float | None = None) -> None:
        """Kill the stopped workers that are frozen, or that do not leave within `seconds`. A frozen
        process can neither time itself out nor obey Ray, and would keep its place on a node."""
        tasks = [worker.task for worker in self._stopping if worker.heartbeat]
        alive = set(ray.wait(tasks, num_returns=len(tasks) or 1, timeout=seconds or 0)[1])
        stopping, self._stopping = self._stopping, []
        for worker in (worker for worker in stopping if worker.task in alive):
            if seconds is None and time.monotonic() - worker.heard < self.patience:
                self._stopping.append(worker)
            elif beat := worker.heartbeat:
                node = NodeAffinitySchedulingStrategy(beat.node, soft=False)
                _kill.options(scheduling_strategy=node).remote(beat.pid)

    def close(self) -> None:
        for name in list(self.workers):
            self.cancel(name)
        self._broker.send.remote(self._outgoing)


@ray.remote(num_cpus=0, max_retries=0)
def _kill(pid: int) -> None:
    with contextlib.suppress(ProcessLookupError):  # Ray may have got there first
        os.kill(pid, signal.SIGKILL)
