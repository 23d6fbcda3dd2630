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
    readers: int | None = None
    decoders: int | None = None


@dataclass(frozen=True)
class Placement:
    compute: Compute
    device: Literal["cpu", "cuda"]
    threads: int
    spares_gpu_nodes: bool = False

    @property
    def resources(self) -> dict[str, int]:
        # A GPU worker reserves no CPU, so that a node's CPUs never leave one of its GPUs idle.
        return (
            {"num_gpus": 1, "num_cpus": 0} if self.device == "cuda" else {"num_cpus": self.threads}
        )

    def barred(self) -> set[str]:
        """The ids of the nodes that must get no worker."""
        return {name for name, node in _nodes().items() if self._is_barred(node)}

    def capacity(self) -> int:
        """How many workers the nodes that are alive now can hold."""
        name, each = ("GPU", 1) if self.device == "cuda" else ("CPU", self.threads)
        usable = (node for node in _nodes().values() if not self._is_barred(node))
        slots = sum(int(node.get(name, 0) // each) for node in usable)
        return min(slots, self.compute.workers or slots)

    def _is_barred(self, node: dict[str, Any]) -> bool:
        return self.spares_gpu_nodes and bool(node.get("GPU"))


def _nodes() -> dict[str, dict[str, Any]]:
    return {node["NodeID"]: node["Resources"] for node in ray.nodes() if node["Alive"]}


def _offers() -> list[dict[str, Any]]:
    """The resources of each type of node that an autoscaler may start."""
    if ray.util.client.ray.is_connected():  # Ray Client cannot ask
        return []
    config = ray._private.state.state.get_cluster_config()
    groups = config.node_group_configs if config else ()
    return [dict(group.resources) for group in groups if group.max_count]


def place(compute: Compute, tasks: int | None = None) -> Placement:
    """Connect, and choose the device. With fewer `tasks` than cores, each gets more threads."""
    connect(compute.address)
    nodes, offers = list(_nodes().values()), _offers()
    if compute.device != "cpu":
        gpus = any(node.get("GPU") for node in nodes + offers)
        awaited = compute.device == "cuda" and compute.node_wait and not is_private()
        if gpus or awaited:
            return Placement(compute, "cuda", 1)  # each worker counts its own node's CPUs
        if compute.device == "cuda":
            raise InputError(
                "--device cuda, but Ray has no GPU and no autoscaler offers one. Use --device cpu, "
                "or --node-wait SECONDS if GPU nodes are about to join."
            )
        if not is_private():
            _log.warning("The cluster has no GPU and no autoscaler offers one: using its CPUs.")
    # Work on its CPUs would keep an autoscaler from giving a GPU node back. Without an
    # autoscaler, or one that has no other nodes, those CPUs may be most of what there is.
    spares = any(offer.get("CPU") and not offer.get("GPU") for offer in offers)
    nodes = [n for n in nodes if n.get("CPU", 0) >= 1 and not (spares and n.get("GPU"))]
    if not nodes:
        return Placement(compute, "cpu", 1, spares)
    cores = [int(node["CPU"]) for node in nodes]
    # One thread to a worker is fastest, as long as the node has the memory for that many.
    threads = max(
        math.ceil(n["CPU"] * _WORKER_BYTES / max(n.get("memory", math.inf), 1)) for n in nodes
    )
    if wanted := min(filter(None, (compute.workers, tasks)), default=None):
        sharing = max(1, min(cores) // math.ceil(wanted / len(nodes)))
        threads = sharing if compute.workers else max(threads, sharing)
    return Placement(compute, "cpu", max(1, min(threads, *cores)), spares)
