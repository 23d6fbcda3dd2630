"""A worker's life: join the driver, work through the shards that it sends, and report on each."""

from __future__ import annotations

import faulthandler
import gc
import logging
import os
import pickle
import queue
import socket
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import psutil
import ray

from orbitlib.errors import OrbitError, described, first_line, own_place
from orbitlib.files.locations import Location
from tasks.cluster.broker import EXIT, HEARTBEAT_SECONDS, GpuFault, Heartbeat, Results
from tasks.cluster.context import (
    USER_HOME,
    Context,
    UnreadableOnNode,
    UnusableGpu,
    exists_within,
    fetch,
)

_STARTING_SECONDS = 300
_LOOKING_SECONDS = 60
_first_gpus: list[Any] = []
_log = logging.getLogger("orbitlib")


@dataclass(frozen=True)
class Work:
    """`function(shards, context, *shared)` yields results, in order and never across shards."""

    function: Callable[..., Iterator[Sequence[Any]]]
    shared: tuple[Any, ...]


def shard_by_shard(
    work: Callable[..., Sequence[Any]], shards: Iterator[Sequence[Any]], *others: Any
) -> Iterator[Sequence[Any]]:
    """For work that takes one shard at a time, and may finish only the first of its items."""
    for items in shards:
        while len(items):
            yield (results := work(items, *others))
            items = items[len(results) :]


def serve(name: str, driver: str, broker: Any, context: Context, work: list[Any]) -> None:
    """The Ray task. `work` holds a reference, so that the worker joins before it imports torch."""
    if home := os.environ.get(USER_HOME):  # a private Ray has its own; credentials are in this one
        os.environ["HOME"] = home
    gc.set_threshold(100_000)  # importing torch is a third quicker without collections
    if context.device == "cuda":
        _keep_to_one_gpu()
        context = replace(context, threads=_cpus_for_each_gpu())
    channel = _Channel(name, driver, broker, context)
    _log.addHandler(channel)
    try:
        # Until its first shard, nothing else would end a worker that hangs.
        replace(context, timeout=max(context.timeout, _STARTING_SECONDS)).alive()
        if context.attempt:
            _look_for(context.attempt)
        loaded: Work = fetch(work[0])
        faulthandler.cancel_dump_traceback_later()
        for results in loaded.function(channel.shards(), context, *loaded.shared):
            channel.report(results)
    except UnreadableOnNode:
        channel.send(channel.heartbeat)  # it names the node, and the first may still be on its way
        raise
    except Exception as error:
        if context.device == "cuda":
            _exit_if_gpu_failed(error, channel)
        if isinstance(error, OrbitError | OSError | ray.exceptions.RayError):
            raise
        raise OrbitError(_in_one_line(error)) from None
    finally:
        _log.removeHandler(channel)
        channel.close()


class _Channel(logging.Handler):
    """The worker's connection to the driver. Logged warnings travel with the next results."""

    def __init__(self, worker: str, driver: str, broker: Any, context: Context) -> None:
        super().__init__(logging.WARNING)
        self._worker, self._driver, self._broker, self._context = worker, driver, broker, context
        self._inbox: queue.SimpleQueue[bytes | Exception | None] = queue.SimpleQueue()
        self._warnings: list[str] = []
        self._held, self._since, self._is_open = 0, 0.0, True
        self._counting = threading.Lock()
        node, gpu = ray.get_runtime_context().get_node_id(), next(map(str, ray.get_gpu_ids()), None)
        heartbeat = self.heartbeat = Heartbeat(worker, node, socket.gethostname(), os.getpid(), gpu)
        threading.Thread(target=self._listen, args=(heartbeat,), daemon=True).start()

    def emit(self, record: logging.LogRecord) -> None:
        self._warnings.append(record.getMessage())

    def _listen(self, heartbeat: Heartbeat) -> None:
        messages = [(self._driver, pickle.dumps(heartbeat))]
        try:
            while self._is_open:
                asked = self._broker.exchange.remote(messages, self._worker, HEARTBEAT_SECONDS)
                for message in fetch(asked):
                    if message == EXIT and self._is_open:
                        os._exit(1)
                    self._inbox.put(message)
                    if message is None:
                        return
        except ray.exceptions.RayError as error:
            self._inbox.put(error)

    def shards(self) -> Iterator[Sequence[Any]]:
        while (message := self._inbox.get()) is not None:
            if isinstance(message, Exception):
                raise message
            items, self._context.backlog = pickle.loads(message)
            with self._counting:
                if not self._held and self._is_open:
                    self._since = time.monotonic()
                    self._context.alive()
                self._held += len(items)
            yield items

    def report(self, results: Sequence[Any]) -> None:
        with self._counting:
            seconds, self._since = time.monotonic() - self._since, time.monotonic()
            self._held -= len(results)
            if self._held:
                self._context.alive()
            else:
                faulthandler.cancel_dump_traceback_later()
        warnings, self._warnings = self._warnings, []
        self.send(Results(self._worker, results, seconds, self._context.usage, warnings))

    def send(self, message: object) -> None:
        fetch(self._broker.send.remote([(self._driver, ray.cloudpickle.dumps(message))]))

    def close(self) -> None:
        with self._counting:
            self._is_open = False
            faulthandler.cancel_dump_traceback_later()
        self._inbox.put(None)
        super().close()


def _in_one_line(error: Exception) -> str:
    """Ray would send a whole traceback, in colour."""
    if place := own_place(error):
        return f"Your code failed{place}: {described(error)}"
    last = traceback.extract_tb(error.__traceback__)[-1]
    return f"A worker failed at {last.filename}, line {last.lineno}: {described(error)}"


def _exit_if_gpu_failed(error: Exception, channel: _Channel) -> None:
    """After a fault, every CUDA call of a process fails. Only a new process recovers."""
    from orbitlib.lyapunov.jacobians.backends import is_cuda_fault

    if (is_permanent := isinstance(error, UnusableGpu)) or is_cuda_fault(error):
        card = f"GPU {channel.heartbeat.gpu} of node {channel.heartbeat.host}"
        description = f"{card} failed ({first_line(error)})"
        channel.send(channel.heartbeat)  # the driver may not have had the first one yet
        channel.send(GpuFault(channel.heartbeat.worker, description, is_permanent))
        os._exit(1)


def _keep_to_one_gpu() -> None:
    """CUDA binds a process to its first GPU for good, but in a later stage Ray may offer it
    another. Leaving frees the old one, and the driver starts a worker in its place."""
    _first_gpus[:] = _first_gpus or ray.get_gpu_ids()
    if _first_gpus != ray.get_gpu_ids():
        os._exit(0)


def _cpus_for_each_gpu() -> int:
    """A node may declare no CPUs to Ray, to keep other work off it, and still have them."""
    here = ray.get_runtime_context().get_node_id()
    (resources,) = (node["Resources"] for node in ray.nodes() if node["NodeID"] == here)
    cpus = resources.get("CPU") or len(psutil.Process().cpu_affinity())
    return max(1, int(cpus / resources.get("GPU", 1)))


def _look_for(attempt: Location) -> None:
    store = attempt.at(attempt.path.rpartition("/_work/")[0])
    # A network file system may take a moment to show a new file.
    for pause in (0, 1, 2, 4):
        time.sleep(pause)
        try:
            if exists_within(attempt, _LOOKING_SECONDS):
                return
        except OSError as error:
            raise UnreadableOnNode(store, error=first_line(error)) from None
    raise UnreadableOnNode(store)
