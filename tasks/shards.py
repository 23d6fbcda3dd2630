"""Drive Ray through a list of items, whatever happens to workers and nodes.

`policy` decides who gets which items. This starts the workers, carries its decisions to them, and
tells it how each ended. An exception that is no storage error fails the run.
"""

from __future__ import annotations

import contextlib
import errno
import logging
import math
import os
import pickle
import signal
import time
import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Generic, TypeVar

import ray
from ray import exceptions
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from orbitlib.errors import OrbitError
from orbitlib.locations import Location
from tasks.mailbox import Letter, open_mailbox
from tasks.placement import NODE_WAIT_SECONDS, Placement, place
from tasks.policy import STRIKES, Policy, Sizing
from tasks.progress import Meter
from tasks.workers.loop import (
    HEARTBEAT_SECONDS,
    GpuFault,
    Heartbeat,
    Receipt,
    Work,
    serve,
    shard_by_shard,
)
from tasks.workers.runtime import Context, Usage

Item = TypeVar("Item")

_TRIES = 6
_LEAVING_SECONDS = 10
_log = logging.getLogger("orbitlib")
# Ray ends a GPU worker after each task unless told otherwise, and its model would go with it. It
# retries a task that was killed for memory without limit, unless it may not retry at all.
_serve = ray.remote(max_calls=0, max_retries=0)(serve)


@ray.remote(num_cpus=0, max_retries=0)
def _kill(pid: int) -> None:
    with contextlib.suppress(ProcessLookupError):  # Ray may have got there first
        os.kill(pid, signal.SIGKILL)


@dataclass(frozen=True)
class Stage(Generic[Item]):
    """`work(items, context, *shared)` runs on a worker, and returns one result for each item.

    A `sizing` replaces the two sizes. If it reads ahead, the work takes an iterator of shards
    instead, and yields results as it goes.
    """

    title: str
    unit: str
    work: Callable[..., Any]
    shared: tuple[Any, ...] = ()
    first_size: int = 1
    largest_size: int = 1
    name_of: Callable[[Item], str] = str
    review: Callable[[Item, Any], Any] = lambda item, result: result
    """Runs on the driver as each result arrives, and may end the stage by raising."""
    may_reject: bool = False
    sizing: Sizing | None = None
    gpu_sizing: Sizing | None = None

    def sizing_on(self, device: str) -> Sizing:
        sizing = self.sizing or Sizing(self.first_size, self.largest_size)
        return self.gpu_sizing or sizing if device == "cuda" else sizing


@dataclass
class Outcome(Generic[Item]):
    """`results` leaves out those that are None. `workers` are each a node and a process."""

    results: list[tuple[Item, Any]] = field(default_factory=list)
    killers: list[Item] = field(default_factory=list)
    workers: set[tuple[str, int]] = field(default_factory=set)
    usage: dict[str, Usage] = field(default_factory=dict)
    devices: set[str] = field(default_factory=set)


@dataclass
class _Worker:
    """`heartbeat` is None while the task waits for a place on a node."""

    task: Any
    heartbeat: Heartbeat | None = None
    heard: float = field(default_factory=time.monotonic)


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
        marker: Location | None,
        meter: Meter,
    ) -> None:
        self._stage, self._items, self._placement, self._meter = stage, items, placement, meter
        sizing = stage.sizing_on(placement.device)
        self._policy = Policy(len(items), sizing)
        self._outcome: Outcome[Item] = Outcome()
        function = stage.work if sizing.reads_ahead else partial(shard_by_shard, stage.work)
        self._work = ray.put(Work(function, stage.shared))
        timeout = placement.compute.shard_timeout
        self._marker, self._faults = marker, placement.compute.faults
        self._patience = max(2 * timeout, 10 * HEARTBEAT_SECONDS)
        self._mailbox, self._address = open_mailbox(), uuid.uuid4().hex
        self._letters: list[Letter] = []
        self._workers: dict[str, _Worker] = {}
        self._leaving: list[_Worker] = []
        self._failed_nodes: set[str] = set()
        self._warned: set[str] = set()
        self._capacity, self._counted = 0, -math.inf
        self._empty_since: float | None = None
        self._false_starts = 0

    def run(self) -> Outcome[Item]:
        try:
            while self._policy.remaining:
                self._count_places()
                self._hand_out()
                self._start_workers()
                # Tasks that have ended are noted first, so that their last receipts are read.
                tasks = {worker.task: name for name, worker in self._workers.items()}
                ended = ray.wait(list(tasks), num_returns=len(tasks) or 1, timeout=0)[0]
                self._read_mail(0 if ended else 0.25)
                for task in ended:
                    self._bury(tasks[task])
                self._end_frozen_workers()
            self._hand_out()
            self._read_mail(0)
            self._see_off(_LEAVING_SECONDS, patience=0)
        finally:
            for name in list(self._workers):
                self._dismiss(name)
            self._mailbox.send.remote(self._letters)
        return self._outcome

    def _dismiss(self, name: str) -> _Worker:
        """Ray drops the cancel of a task that is just starting. That one finds this letter."""
        self._letters.append((name, None))
        ray.cancel((worker := self._workers.pop(name)).task, force=True)
        return worker

    def _count_places(self) -> None:
        now = time.monotonic()
        if now - self._counted > 2:
            if self._placement.gpus_are_spent():
                self._move_to_cpus()
            self._capacity, self._counted = self._placement.capacity(), now
            self._failed_nodes = self._placement.failed_nodes()
        if self._capacity:
            self._empty_since = None
            return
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

    def _move_to_cpus(self) -> None:
        compute = self._placement.compute
        if compute.device == "cuda":
            raise OrbitError(
                f"{self._faults.last}, and no other GPU works. Check the nodes' driver and build "
                "of torch, or use --device cpu."
            )
        _log.warning("No GPU works, so the rest is computed on CPUs.")
        for name in list(self._workers):
            self._policy.release(name)
            self._dismiss(name)
        self._placement = place(compute.on_cpus(), self._policy.remaining)
        self._policy.resize(self._stage.sizing_on("cpu"))

    def _idle_on_retired_gpus(self) -> set[str]:
        """Ray cannot be told to avoid one GPU of a node, so a worker occupies it, without work."""
        retired = {card for card in self._faults.retired if card[0] not in self._failed_nodes}
        beats = (worker.heartbeat for worker in self._workers.values() if worker.heartbeat)
        return {beat.worker for beat in beats if (beat.node, beat.gpu) in retired}

    def _hand_out(self) -> None:
        """A worker with nothing to do is sent home, so that its node can be given back."""
        idle = self._idle_on_retired_gpus() if self._policy.remaining else set()
        joined = {n: w.heartbeat for n, w in self._workers.items() if w.heartbeat and n not in idle}
        retired = self._faults.retired
        usable = [name for name, beat in joined.items() if (beat.node, beat.gpu) not in retired]
        backlog = self._policy.remaining / max(self._capacity, 1)
        for name in [*usable, *usable]:  # all get one shard before any gets one to read ahead
            if shard := self._policy.assign(name, self._capacity, time.monotonic()):
                items = self._items[shard.start : shard.stop]
                self._letters.append((name, ray.cloudpickle.dumps((items, backlog))))
        for name in joined:
            if not self._policy.holds(name):
                self._policy.release(name)
                self._letters.append((name, None))
                self._leaving.append(self._workers.pop(name))

    def _start_workers(self) -> None:
        """Tasks that wait for a place show an autoscaler the demand."""
        placement, idle = self._placement, len(self._idle_on_retired_gpus())
        wanted = self._policy.workers_wanted(self._capacity, time.monotonic())
        wanted = min(wanted, placement.compute.workers or wanted)
        if (lacking := wanted + idle - len(self._workers)) > 0:
            task = _serve.options(name=self._stage.work.__name__, **placement.task_options())
            context = Context(
                *(placement.device, placement.threads, placement.compute.shard_timeout),
                self._marker,
                follows_gpu_fault=bool(self._faults.last),
            )
            for name in (uuid.uuid4().hex for _ in range(lacking)):
                arguments = (name, self._address, self._mailbox, context, [self._work])
                self._workers[name] = _Worker(task.remote(*arguments))
        spare = len(self._workers) - idle - max(wanted, self._capacity)
        for name in self._waiting()[::-1][: max(spare, 0)]:
            self._dismiss(name)

    def _waiting(self) -> list[str]:
        return [name for name, worker in self._workers.items() if not worker.heartbeat]

    def _note_gpu_fault(self, fault: GpuFault) -> None:
        """No image is blamed: the inputs of a batch all have one shape."""
        beat = self._workers.pop(fault.worker).heartbeat
        assert beat and beat.gpu
        self._faults.add(card := (beat.node, beat.gpu), fault.description, fault.is_permanent)
        self._policy.release(fault.worker)
        fate = "It gets no more work" if card in self._faults.retired else "Its work is run again"
        _log.warning("%s. %s.", fault.description, fate)
        self._counted = -math.inf
        for name in self._waiting():  # they were asked for with what was known before the fault
            self._dismiss(name)

    def _read_mail(self, seconds: float) -> None:
        letters, self._letters = self._letters, []
        try:
            asked = self._mailbox.exchange.remote(letters, self._address, seconds)
            mail = ray.get(asked, timeout=3 * self._patience)
        except exceptions.RayError as error:  # its process died, and the workers are cut off
            self._mailbox, mail = open_mailbox(anew=True), []
            self._note_false_start(error)
            for name in list(self._workers):
                self._policy.release(name)
                self._leaving.append(self._dismiss(name))
        for message in map(pickle.loads, mail):
            if worker := self._workers.get(message.worker):
                worker.heard = time.monotonic()
                if isinstance(message, Heartbeat):
                    worker.heartbeat = message
                elif isinstance(message, GpuFault):
                    self._note_gpu_fault(message)
                else:
                    self._accept(message, worker)

    def _accept(self, receipt: Receipt, worker: _Worker) -> None:
        assert worker.heartbeat
        outcome, results = self._outcome, receipt.results
        done = self._policy.finish(receipt.worker, len(results), receipt.seconds)
        for index, result in zip(done, results, strict=True):
            if result is not None:
                item = self._items[index]
                outcome.results.append((item, self._stage.review(item, result)))
        outcome.workers.add((worker.heartbeat.node, worker.heartbeat.pid))
        outcome.usage[receipt.worker] = receipt.usage
        outcome.devices.add(self._placement.device)
        self._meter.advance(len(results))
        self._false_starts = 0
        for warning in dict.fromkeys(receipt.warnings).keys() - self._warned:
            self._warned.add(warning)
            _log.warning("%s", warning)

    def _bury(self, name: str) -> None:
        """A worker ends by itself only if something went wrong."""
        if not (worker := self._workers.pop(name, None)):
            return
        try:
            ray.get(worker.task)
        except exceptions.RayTaskError as error:
            is_full = getattr(error.cause, "errno", None) in (errno.ENOSPC, errno.EDQUOT)
            if isinstance(error.cause, OrbitError) or is_full:
                raise error.cause from None
            if not isinstance(error.cause, OSError | exceptions.RayError):
                raise
            self._retry(name, error.cause)
        except (exceptions.WorkerCrashedError, exceptions.OutOfMemoryError) as error:
            self._crash(name, error)
        except exceptions.RayError as error:  # such as a lost node
            self._policy.release(name)
            self._note_false_start(error)

    def _retry(self, name: str, error: BaseException) -> None:
        if not (shard := self._policy.retry(name, time.monotonic())):
            self._note_false_start(error)
        elif shard.retries < _TRIES:
            _log.warning("A shard will be tried again: %s", _first_line(error))
        else:
            raise OrbitError(
                f"{self._stage.title} failed {_TRIES} times at "
                f"{self._stage.name_of(self._items[shard.start])} ({_first_line(error)}). "
                "Run again to resume."
            )

    def _crash(self, name: str, error: BaseException) -> None:
        if not self._policy.holds(name):
            self._note_false_start(error)
        if (index := self._policy.crash(name)) is None:
            return
        outcome, killer = self._outcome, self._stage.name_of(self._items[index])
        outcome.killers.append(self._items[index])
        nothing_works = not outcome.workers and len(outcome.killers) > STRIKES
        if nothing_works or not self._stage.may_reject:
            raise OrbitError(
                f"{self._stage.title}: workers keep dying or timing out at {killer}. Check their "
                "memory, use fewer --workers, or raise --shard-timeout."
            )
        _log.warning("%s keeps killing its worker, and is rejected.", killer)
        self._meter.advance(1)

    def _note_false_start(self, error: BaseException) -> None:
        """Failures that no shard is blamed for must not go on for ever either."""
        self._false_starts += 1
        if self._false_starts > _TRIES * max(self._capacity, len(self._workers), 2):
            raise OrbitError(
                f"{self._stage.title}: workers keep ending before they finish anything "
                f"({_first_line(error)}). Check the nodes' logs, and run again to resume."
            )

    def _end_frozen_workers(self) -> None:
        """Workers time themselves out, but a frozen process can neither do that nor obey Ray."""
        for name, worker in list(self._workers.items()):
            if time.monotonic() - worker.heard < self._patience:
                continue
            # One that never joined may only be waiting for a place. Asking again does no harm.
            self._dismiss(name)
            if last := worker.heartbeat:
                _log.warning("A worker sent no heartbeat for %.0f s, and is ended.", self._patience)
                _end(last)
                self._crash(name, TimeoutError("no heartbeat"))
        self._see_off(0, self._patience)

    def _see_off(self, seconds: float, patience: float) -> None:
        """One that froze on its way out holds no shard, but still its place on a node."""
        tasks = [worker.task for worker in self._leaving]
        staying = set(ray.wait(tasks, num_returns=len(tasks) or 1, timeout=seconds)[1])
        self._leaving, leaving = [], self._leaving
        for worker in (worker for worker in leaving if worker.task in staying):
            if time.monotonic() - worker.heard < patience:
                self._leaving.append(worker)
            elif worker.heartbeat:
                _end(worker.heartbeat)


def _end(worker: Heartbeat) -> None:
    node = NodeAffinitySchedulingStrategy(worker.node, soft=False)
    _kill.options(scheduling_strategy=node).remote(worker.pid)


def _first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__
