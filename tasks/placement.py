"""Which workers a stage gets: one to each GPU, or else CPU workers with their threads pinned."""

from __future__ import annotations

import logging
import math
from dataclasses import dataclass
from typing import Any, Literal

import ray

from orbitlib.errors import InputError
from tasks.connection import connect, is_private

NODE_WAIT_SECONDS = 1200.0
_WORKER_BYTES = 2e9
_log = logging.getLogger("orbitlib")


@dataclass(frozen=True)
class Compute:
    """What the user asked for."""

    address: str | None = None
    device: Literal["auto", "cpu", "cuda"] = "auto"
    workers: int | None = None
    shard_timeout: float = 600.0
    node_wait: float | None = None


@dataclass(frozen=True)
class Placement:
    compute: Compute
    device: Literal["cpu", "cuda"]
    threads: int

    @property
    def resources(self) -> dict[str, int]:
        # A GPU worker reserves no CPU, so that a node's CPUs never leave one of its GPUs idle.
        return (
            {"num_gpus": 1, "num_cpus": 0} if self.device == "cuda" else {"num_cpus": self.threads}
        )

    def capacity(self) -> int:
        """How many workers the nodes that are alive now can hold."""
        name, each = ("GPU", 1) if self.device == "cuda" else ("CPU", self.threads)
        slots = sum(int(node.get(name, 0) // each) for node in _nodes())
        return min(slots, self.compute.workers or slots)


def _nodes() -> list[dict[str, Any]]:
    return [node["Resources"] for node in ray.nodes() if node["Alive"]]


def _autoscaler_offers_gpus() -> bool:
    if ray.util.client.ray.is_connected():  # Ray Client cannot ask
        return False
    limits = ray._private.state.state.get_max_resources_from_cluster_config()
    return bool(limits and limits.get("GPU"))


def place(compute: Compute, tasks: int | None = None) -> Placement:
    """Connect, and choose the device. With fewer `tasks` than cores, each gets more threads."""
    connect(compute.address)
    nodes = _nodes()
    if compute.device != "cpu":
        gpus = [node.get("CPU", 1) / node["GPU"] for node in nodes if node.get("GPU")]
        awaited = compute.device == "cuda" and compute.node_wait and not is_private()
        if gpus or awaited or _autoscaler_offers_gpus():
            return Placement(compute, "cuda", int(min(max(min(gpus, default=4), 1), 16)))
        if compute.device == "cuda":
            raise InputError(
                "--device cuda, but Ray has no GPU and no autoscaler offers one. Use --device cpu, "
                "or --node-wait SECONDS if GPU nodes are about to join."
            )
        if not is_private():
            _log.warning("The cluster has no GPU and no autoscaler offers one: using its CPUs.")
    nodes = [node for node in nodes if node.get("CPU", 0) >= 1]
    if not nodes:
        return Placement(compute, "cpu", 1)
    cores = [int(node["CPU"]) for node in nodes]
    # One thread to a worker is fastest, as long as the node has the memory for that many.
    threads = max(
        math.ceil(n["CPU"] * _WORKER_BYTES / max(n.get("memory", math.inf), 1)) for n in nodes
    )
    if wanted := min(filter(None, (compute.workers, tasks)), default=None):
        sharing = max(1, min(cores) // math.ceil(wanted / len(nodes)))
        threads = sharing if compute.workers else max(threads, sharing)
    return Placement(compute, "cpu", max(1, min(threads, *cores)))
