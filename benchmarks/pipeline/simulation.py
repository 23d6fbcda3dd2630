"""The real shard policy on an imagined cluster of spot GPUs, in simulated time.

Only the driver's cost for a shard, the start of a worker's process and the compiling of its kernels
are measured. Every figure of a GPU, a cloud or a bucket is an assumption.
"""

import heapq
import itertools
import random
import resource
import statistics
import subprocess
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from benchmarks.lyapunov.compiling import compile_seconds
from benchmarks.pipeline.images import shard_seconds
from tasks.cluster.policy import Policy, Shard
from tasks.lyapunov.stages import SIZING

_START = (
    "import tasks.cluster.worker, tasks.lyapunov.worker, torchvision as v; v.models.resnet101()"
)


@dataclass(frozen=True)
class World:
    """Times are in seconds. The first four are measured."""

    per_shard: float
    per_image: float
    process_start: float
    compiling: float
    rate: float
    images: int = 14_000_000
    gpus: int = 256
    node_start: tuple[float, float] = (120, 180)
    lost_each_hour: float = 0.05
    noticing: float = 20
    gpu_start: float = 10
    first_read: float = 1
    write: float = 0.15
    batch: int = 64


@dataclass(eq=False)
class _Node:
    """One GPU. A `worker` that was lost with it is still the driver's until Ray notices."""

    arrived: float
    speed: float
    worker: int | None = None
    lost: float | None = None
    is_warm: bool = False
    busy_until: float = 0.0


@dataclass
class Night:
    world: World
    chance: random.Random
    now: float = 0.0
    nodes: list[_Node] = field(default_factory=list)

    def __post_init__(self) -> None:
        self._policy = Policy(self.world.images, SIZING["cuda"])
        self._events: list[tuple[float, int, Callable[[], object]]] = []
        self._numbers, self._alive = itertools.count(), list[_Node]()
        self._starting, self._driver_free = 0, 0.0

    def run(self) -> tuple[float, float]:
        """From the first node's arrival: the share of the throughput of all the GPUs, and of the
        throughput of those that were there."""
        while self._policy.remaining:
            self._drive()
            # Like the real driver, this takes in all the mail that came while it was busy.
            self.now = max(self._driver_free, self._events[0][0])
            while self._events and self._events[0][0] <= self.now:
                heapq.heappop(self._events)[2]()
        needed = self.world.images / self.world.rate
        present = sum(((node.lost or self.now) - node.arrived) * node.speed for node in self.nodes)
        return needed / (self.world.gpus * (self.now - self.nodes[0].arrived)), needed / present

    def _at(self, time: float, event: Callable[[], object]) -> None:
        heapq.heappush(self._events, (time, next(self._numbers), event))

    def _drive(self) -> None:
        policy, capacity, world = self._policy, len(self._alive), self.world
        wanted = policy.workers_wanted(capacity, self.now)
        idle = [node for node in self._alive if node.worker is None and not node.lost]
        working = sum(node.worker is not None for node in self._alive)
        for node in idle[: max(wanted - working, 0)]:
            node.worker = next(self._numbers)
        for _ in range(min(wanted, world.gpus) - capacity - self._starting):
            self._starting += 1
            self._at(self.now + self.chance.uniform(*world.node_start), self._arrive)
        joined = [node for node in self._alive if node.worker is not None]
        for node in [n for n in joined if len(policy.holds(n.worker)) < 2] * 2:
            if shard := policy.assign(node.worker, capacity, self.now):
                self._send(node, shard)
        for node in (node for node in joined if not policy.holds(node.worker)):
            policy.release(node.worker)
            node.worker = None

    def _send(self, node: _Node, shard: Shard) -> None:
        world, worker = self.world, node.worker
        cost = world.per_shard + world.per_image * len(shard)
        self._driver_free = max(self._driver_free, self.now) + cost
        began = max(node.busy_until, self._driver_free)
        computing = max(began, self._driver_free + world.first_read)
        computing += 0 if node.is_warm else world.process_start + world.compiling + world.gpu_start
        computing += max(len(shard), world.batch) / (world.rate * node.speed)
        node.is_warm, node.busy_until = True, computing + world.write
        seconds = node.busy_until - began
        self._at(
            node.busy_until, lambda: node.lost or self._policy.finish(worker, len(shard), seconds)
        )

    def _arrive(self) -> None:
        node = _Node(self.now, speed=self.chance.uniform(0.9, 1.1))
        self._starting -= 1
        self._alive.append(node)
        self.nodes.append(node)

        def lose() -> None:
            node.lost = self.now
            self._at(self.now + self.world.noticing, notice)

        def notice() -> None:
            self._alive.remove(node)
            assert self._policy.crash(node.worker) is None, "a lost node had an image blamed"

        self._at(self.now + self.chance.expovariate(self.world.lost_each_hour / 3600), lose)


def _process_start() -> float:
    before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    subprocess.run([sys.executable, "-c", _START], check=True)
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before


def simulation(folder: Path) -> Iterator[str]:
    start, (one, full) = _process_start(), shard_seconds(folder)
    yield (
        f"Measured: a shard costs the driver {1e3 * one:.1f} to {1e3 * full:.1f} ms, and a "
        f"worker's process starts in {start:.1f} s"
    )
    compiled = {capability: compile_seconds(capability) for capability in (86, 90)}
    for capability, (kernels, seconds) in compiled.items():
        yield f"Measured: {kernels} kernels compile for sm_{capability} in {seconds:.0f} s"
    compiling = max(seconds for _, seconds in compiled.values())
    for rate in (10, 30, 100, 300, 1000):
        world = World(one, max(full - one, 0) / SIZING["cuda"].largest, start, compiling, rate)
        nights = [Night(world, random.Random(seed)) for seed in range(5)]
        ideal, present = zip(*(night.run() for night in nights), strict=True)
        minutes = statistics.median(night.now - night.nodes[0].arrived for night in nights) / 60
        yield (
            f"Simulated, if a GPU does {rate} images a second: {minutes:.1f} minutes, "
            f"{statistics.median(ideal):.1%} of ideal ({min(ideal):.1%} to {max(ideal):.1%}), and "
            f"{statistics.median(present):.1%} of what the nodes that were there could do"
        )
