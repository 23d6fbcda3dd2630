"""Have Ray's workers finish a list of items, whatever happens to them and their nodes.

The policy decides who gets which items. The dispatcher keeps as many workers as it wants, carries
its decisions to them, and tells it how each ended.
"""

from __future__ import annotations

import contextlib
import logging
import math
import time
from collections.abc import Sequence
from functools import partial
from typing import Generic

import ray

from orbitlib.errors import OrbitError
from orbitlib.files.locations import Location
from tasks.cluster.broker import HEARTBEAT_SECONDS, GpuFault, Heartbeat, Results
from tasks.cluster.connection import is_private
from tasks.cluster.context import Context, UnreadableOnNode, exists_within
from tasks.cluster.failures import Failures
from tasks.cluster.placement import Placement, living_nodes, place
from tasks.cluster.policy import Policy
from tasks.cluster.pool import Pool
from tasks.cluster.progress import Meter
from tasks.cluster.worker import Work, shard_by_shard
from tasks.cluster.workload import Item, Outcome, Workload

NODE_WAIT_SECONDS = 1200.0
_STARTING_SECONDS = 10
_STOPPING_SECONDS = 10
_PROBE_SECONDS = 2
_DEAD = "left the cluster or stopped answering"
_log = logging.getLogger("orbitlib")


def run_shards(
    workload: Workload[Item],
    items: Sequence[Item],
    placement: Placement,
    attempt: Location | None = None,
) -> Outcome[Item]:
    """`attempt` is the run's file in the store, which every worker must be able to see."""
    with Meter(f"{workload.title} on {placement.device}", len(items), workload.unit) as meter:
        return _Dispatcher(workload, items, placement, attempt).run(meter)


def _in_use() -> dict[str, float]:
    """Ray does not say by whom, so this is of other work only before a stage's workers start."""
    free = ray.available_resources()
    return {kind: count - free.get(kind, 0) for kind, count in ray.cluster_resources().items()}


class _Dispatcher(Generic[Item]):
    def __init__(
        self,
        workload: Workload[Item],
        items: Sequence[Item],
        placement: Placement,
        attempt: Location | None,
    ) -> None:
        self._workload, self._items, self._attempt = workload, items, attempt
        self._placement, self._compute = placement, placement.compute
        sizing = (placement.device == "cuda" and workload.gpu_sizing) or workload.sizing
        self._policy, self._outcome = Policy(len(items), sizing), Outcome[Item]()
        self._failures = Failures(workload, items, self._policy, self._outcome)
        function = workload.work if sizing.reads_ahead else partial(shard_by_shard, workload.work)
        patience = max(2 * self._compute.shard_timeout, 10 * HEARTBEAT_SECONDS)
        self._pool = Pool(Work(function, workload.shared), patience)
        self._capacity, self._counted = 0, -math.inf
        self._failed_nodes: set[str] = set()
        self._living: set[str] = set()
        self._empty_since: float | None = None
        self._served, self._is_queueing = time.monotonic(), False
        self._held_by_others = _in_use()
        self._warned: set[str] = set()

    def run(self, meter: Meter) -> Outcome[Item]:
        pool = self._pool
        try:
            while self._policy.remaining:
                self._count_places()
                self._await_a_place()
                self._hand_out()
                self._scale()
                ended = pool.ended()  # noted first, so that their last messages are read
                self._receive(0 if ended else 0.25)
                for name in ended:
                    self._note_ending(name)
                self._end_frozen_workers()
                meter.show(len(self._items) - self._policy.remaining)
            self._hand_out()
            self._receive(0)
            pool.kill_lingering(_STOPPING_SECONDS)
        finally:
            pool.close()
        return self._outcome

    def _count_places(self) -> None:
        now = time.monotonic()
        if now - self._counted > 2:
            self._leave_dead_nodes()
            if self._placement.gpus_are_spent():
                self._move_to_cpus()
            self._capacity, self._counted = self._placement.capacity(), now
            self._failed_nodes = self._placement.failed_nodes()
        if self._capacity:
            self._empty_since = None
            return
        wait = self._compute.node_wait or NODE_WAIT_SECONDS
        kind = "a GPU" if self._placement.device == "cuda" else "a CPU"
        if self._empty_since is None:
            self._empty_since = now
            _log.warning("Waiting up to %.0f s for a node with %s to join Ray.", wait, kind)
        elif now - self._empty_since > wait:
            lost = "".join(f"Node {each}. " for each in list(self._compute.lost.values())[-3:])
            raise OrbitError(
                f"{lost}No node with {kind} joined Ray in {wait:.0f} s. Check the autoscaler and "
                "its quota, or allow longer with --node-wait."
            )

    def _leave_dead_nodes(self) -> None:
        """If a link is cut, Ray fails the tasks behind it minutes after it gives their node up."""
        before, self._living = self._living, living_nodes()
        for name, beat in self._pool.joined().items():
            if beat.node not in self._living:
                self._lose(beat, _DEAD)
                self._policy.release(name)
                self._pool.forget(name)
        if before - self._living:  # a worker that has not joined may have been sent there
            self._cancel(*self._pool.waiting())

    def _drop_if_at_fault(self, beat: Heartbeat, error: UnreadableOnNode) -> bool:
        """A node is, if the driver can see at once what it cannot. The last one is not dropped."""
        is_seen = False
        with contextlib.suppress(OSError):
            is_seen = exists_within(error.what, _PROBE_SECONDS)
        if not (is_seen and self._placement.places().keys() - {beat.node}):
            return False
        why = f" ({error.error})" if error.error else ""
        self._lose(beat, f"cannot read {error.what}{why}")
        there = [name for name, each in self._pool.joined().items() if each.node == beat.node]
        self._cancel(*there, *self._pool.waiting())
        return True

    def _lose(self, beat: Heartbeat, cause: str) -> None:
        if beat.node not in self._compute.lost:
            self._compute.lost[beat.node] = news = f"{beat.host} {cause}"
            _log.warning("Node %s. Its work goes to other nodes.", news)
        self._counted = -math.inf

    def _note_ending(self, name: str) -> None:
        if not (worker := self._pool.workers.get(name)):  # it was cancelled meanwhile
            return
        try:
            ray.get(worker.task)
        except ray.exceptions.RayError as error:
            beat, cause = worker.heartbeat, getattr(error, "cause", None)
            if beat and isinstance(cause, UnreadableOnNode) and self._drop_if_at_fault(beat, cause):
                return
            if beat and isinstance(error, ray.exceptions.NodeDiedError):
                self._lose(beat, _DEAD)
            self._failures.handle(name, error)
        finally:
            self._pool.workers.pop(name, None)

    def _await_a_place(self) -> None:
        """A cluster's nodes may all be held by other work, which Ray would wait for in silence."""
        now, wait = time.monotonic(), self._compute.node_wait or NODE_WAIT_SECONDS
        is_working = self._pool.joined().keys() - set(self._on_retired_gpus())
        if is_working or is_private() or not (self._capacity and self._policy.has_due(now)):
            self._served, self._is_queueing = now, False
        if now - self._served < _STARTING_SECONDS:
            return
        kind = "GPU" if self._placement.device == "cuda" else "CPU"
        if not self._is_queueing:
            self._is_queueing = True
            held = self._held_by_others.get(kind)
            why = f"other work holds {held:g}" if held else "its workers are still starting"
            _log.warning("Waiting up to %.0f s for Ray to give this job a %s; %s.", wait, kind, why)
        if now - self._served > wait:
            raise OrbitError(
                f"Ray gave this job no {kind} in {wait:.0f} s. See what holds them with ray "
                "status, or allow longer with --node-wait."
            )

    def _move_to_cpus(self) -> None:
        if self._compute.device == "cuda":
            raise OrbitError(
                f"{self._compute.faults.last}, and no other GPU works. Check the nodes' driver and "
                "build of torch, or use --device cpu."
            )
        _log.warning("No GPU works, so the rest is computed on CPUs.")
        self._cancel(*self._pool.workers)
        self._placement, self._empty_since = place(self._compute.on("cpu")), None
        self._policy.resize(self._workload.sizing)

    def _cancel(self, *names: str) -> None:
        for name in names:
            self._policy.release(name)
            self._pool.cancel(name)

    def _on_retired_gpus(self) -> list[str]:
        retired = self._compute.faults.retired
        return [name for name, b in self._pool.joined().items() if (b.node, b.gpu) in retired]

    def _hand_out(self) -> None:
        """A worker with nothing to do is stopped, so that its node can be given back."""
        joined, retired, policy = self._pool.joined(), self._on_retired_gpus(), self._policy
        backlog = policy.remaining / max(self._capacity, 1)
        # All get one shard before any gets one to read ahead.
        for name in [name for name in joined if name not in retired] * 2:
            if shard := policy.assign(name, self._capacity, time.monotonic()):
                self._pool.send(name, (self._items[shard.start : shard.stop], backlog))
        for name, beat in joined.items():
            # Ray cannot be told to avoid one GPU of a node, so an idle worker occupies it.
            occupies = name in retired and beat.node not in self._failed_nodes and policy.remaining
            if not (policy.holds(name) or occupies):
                policy.release(name)
                self._pool.stop(name)

    def _scale(self) -> None:
        """Tasks that wait for a place show an autoscaler the demand."""
        pool, placement, compute = self._pool, self._placement, self._compute
        wanted = self._policy.workers_wanted(self._capacity, time.monotonic())
        wanted = min(wanted, compute.workers or wanted)
        self._failures.most_workers = max(self._capacity, wanted, 2)
        if (present := len(pool.workers) - len(self._on_retired_gpus())) < wanted:
            context = Context(placement.device, placement.threads, compute.shard_timeout)
            context.attempt, context.follows_gpu_fault = self._attempt, bool(compute.faults.last)
            name = self._workload.work.__name__
            pool.start(wanted - present, context, name=name, **placement.task_options())
        self._cancel(*pool.waiting()[::-1][: max(present - max(wanted, self._capacity), 0)])

    def _receive(self, seconds: float) -> None:
        try:
            messages = self._pool.exchange(seconds)
        except ray.exceptions.RayError as error:  # the workers are cut off
            self._failures.count_blameless(error)
            self._cancel(*self._pool.workers)
            return
        for message in messages:
            if message.worker not in self._pool.workers:  # an earlier message had it cancelled
                continue
            if isinstance(message, Results):
                self._accept(message)
            else:
                self._note_fault(message)

    def _accept(self, results: Results) -> None:
        outcome, beat = self._outcome, self._pool.workers[results.worker].heartbeat
        assert beat
        values = enumerate(results.values, self._policy.holds(results.worker)[0].start)
        given = [(self._items[index], value) for index, value in values if value is not None]
        try:
            outcome.results += [(item, self._workload.review(item, value)) for item, value in given]
        except UnreadableOnNode as error:
            if self._drop_if_at_fault(beat, error):
                return
            raise
        self._policy.finish(results.worker, len(results.values), results.seconds)
        outcome.workers.add((beat.node, beat.pid))
        outcome.usage[results.worker] = results.usage
        outcome.devices.add(self._placement.device)
        self._failures.blameless = 0
        for warning in dict.fromkeys(results.warnings).keys() - self._warned:
            self._warned.add(warning)
            _log.warning("%s", warning)

    def _note_fault(self, fault: GpuFault) -> None:
        """No item is blamed for a GPU's fault: the inputs of a batch all have one shape."""
        beat, faults = self._pool.joined()[fault.worker], self._compute.faults
        faults.add(card := (beat.node, str(beat.gpu)), fault.description, fault.is_permanent)
        fate = "It gets no more work" if card in faults.retired else "Its work is run again"
        _log.warning("%s. %s.", fault.description, fate)
        # Those that wait were asked for with what was known before the fault.
        self._cancel(fault.worker, *self._pool.waiting())
        self._counted = -math.inf

    def _end_frozen_workers(self) -> None:
        pool = self._pool
        for name in pool.frozen():
            if pool.workers[name].heartbeat:
                _log.warning("A worker sent no heartbeat for %.0f s, and is ended.", pool.patience)
                self._failures.crash(name, TimeoutError("no heartbeat"))
            pool.cancel(name)
        pool.kill_lingering()
