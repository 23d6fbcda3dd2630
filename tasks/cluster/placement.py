"""Where workers run: one to each GPU, or else on CPUs with their threads pinned."""

from __future__ import annotations

import logging
import math
from collections import Counter
from dataclasses import dataclass
from typing import Any, Literal

import ray

from orbitlib.errors import InputError
from tasks.cluster.connection import connect, is_private
from tasks.cluster.workload import Compute

# Ray tells a driver nothing of its autoscaler, so a cluster says what it needs to in node labels.
SCALES_GPUS = "orbitlib/scales-gpus"
"""On the head: the autoscaler can start GPU nodes."""
GPU_WORK_ONLY = "orbitlib/gpu-work-only"
"""On a GPU node: work on its CPUs would keep the autoscaler from giving it back."""

_WORKER_BYTES = 2e9
_MOST_FAILED_NODES = 3
_log = logging.getLogger("orbitlib")


@dataclass(frozen=True)
class Placement:
    compute: Compute
    device: Literal["cpu", "cuda"]
    threads: int

    def task_options(self) -> dict[str, Any]:
        """What a worker's task asks Ray for."""
        avoided = ",".join(sorted(self.compute.lost.keys() | self.failed_nodes()))
        selector = {"ray.io/node-id": f"!in({avoided})"} if avoided else {}
        if self.device == "cpu":
            return {"num_cpus": self.threads, "label_selector": selector | {GPU_WORK_ONLY: "!true"}}
        # A GPU worker reserves no CPU, so that a node's CPUs never leave one of its GPUs idle.
        return {"num_gpus": 1, "num_cpus": 0, "label_selector": selector}

    def places(self) -> dict[str, int]:
        """How many workers each node can hold, of those that are alive now and hold any."""
        if self.device == "cuda":
            slots = self._sound_gpus()
        else:
            slots = {node: int(has["CPU"] // self.threads) for node, has in _cpu_nodes().items()}
        return {node: n for node, n in slots.items() if n and node not in self.compute.lost}

    def capacity(self) -> int:
        slots = sum(self.places().values())
        return min(slots, self.compute.workers or slots)

    def failed_nodes(self) -> set[str]:
        """Those whose GPUs are all retired."""
        gpus = self._sound_gpus() if self.device == "cuda" else {}
        return {node for node, count in gpus.items() if not count}

    def gpus_are_spent(self) -> bool:
        """Whether every GPU is retired, and the autoscaler has no better ones to give."""
        tried = {node for node, _ in self.compute.faults.retired}
        if self.device == "cpu" or not tried or self.capacity():
            return False
        return len(tried) >= _MOST_FAILED_NODES or not _scales_gpus()

    def _sound_gpus(self) -> dict[str, int]:
        retired = Counter(node for node, _ in self.compute.faults.retired)
        gpus = {node["NodeID"]: int(node["Resources"].get("GPU", 0)) for node in _nodes()}
        return {node: count - retired[node] for node, count in gpus.items() if count}


def _nodes() -> list[dict[str, Any]]:
    return [node for node in ray.nodes() if node["Alive"]]


def living_nodes() -> set[str]:
    return {node["NodeID"] for node in _nodes()}


def _cpu_nodes() -> dict[str, dict[str, float]]:
    """The resources of the nodes that CPU workers may use."""
    allowed = (node for node in _nodes() if node["Labels"].get(GPU_WORK_ONLY) != "true")
    return {n["NodeID"]: n["Resources"] for n in allowed if n["Resources"].get("CPU", 0) >= 1}


def _scales_gpus() -> bool:
    return any(node["Labels"].get(SCALES_GPUS) == "true" for node in _nodes())


def _may_get_gpus(gpus: Placement) -> bool:
    if gpus.gpus_are_spent():
        return False
    if is_private():  # Ray also counts Apple's and AMD's GPUs, and those with an old driver
        import torch

        return bool(gpus.capacity()) and torch.cuda.is_available()
    is_awaited = gpus.compute.device == "cuda" and gpus.compute.node_wait
    return bool(gpus.capacity() or _scales_gpus() or is_awaited)


def place(compute: Compute, tasks: int | None = None) -> Placement:
    """Connect, and choose the device. With fewer `tasks` than cores, each gets more threads."""
    connect(compute.address)
    gpus = Placement(compute, "cuda", 1)  # each worker counts its own node's CPUs
    if compute.device != "cpu" and _may_get_gpus(gpus):
        return gpus
    no_gpu = f"Ray has no GPU that works, and its head has no label {SCALES_GPUS}"
    if compute.device == "cuda":
        raise InputError(
            f"--device cuda, but {no_gpu}. Use --device cpu, or --node-wait SECONDS if GPU nodes "
            "are about to join."
        )
    if compute.device == "auto" and not (is_private() or compute.faults.last):
        _log.warning("%s: using its CPUs.", no_gpu)
    if not (nodes := _cpu_nodes().values()):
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
