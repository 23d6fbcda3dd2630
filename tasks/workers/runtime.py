"""What every shard runs inside: a deadline, pinned threads, and a check that the store is there."""

from __future__ import annotations

import faulthandler
import gc
import importlib
import os
import socket
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import ray

from orbitlib.errors import InputError, OrbitError
from orbitlib.locations import Location

if TYPE_CHECKING:
    import torch

SHARD_SECONDS = 30.0
USER_HOME = "ORBIT_USER_HOME"
_first_gpus: list[Any] = []


@dataclass(frozen=True)
class Context:
    device: str
    threads: int
    timeout: float
    beacon: Location | None
    delay: float = 0.0

    def alive(self) -> None:
        """Restart the timeout. The timer is a C thread, so it ends even a worker stuck in C."""
        faulthandler.dump_traceback_later(self.timeout, exit=True, file=2)

    def torch_device(self) -> torch.device:
        import torch

        torch.set_num_threads(self.threads if self.device == "cpu" else 1)
        if self.device == "cpu":
            return torch.device("cpu")
        if not torch.cuda.is_available():
            raise InputError(
                f"Node {socket.gethostname()} declares a GPU to Ray, but torch finds none there. "
                "Check its driver and its build of torch, or use --device cpu."
            )
        return torch.device("cuda", 0)


@dataclass(frozen=True)
class Receipt:
    results: Sequence[Any]
    worker: tuple[str, int]
    seconds: float


def import_torch() -> None:
    gc.set_threshold(100_000)  # the import is a third quicker without collections
    importlib.import_module("torch")


def execute(
    work: Callable[..., Sequence[Any]], items: Sequence[Any], context: Context, *shared: Any
) -> Receipt:
    time.sleep(context.delay)
    if home := os.environ.get(USER_HOME):  # a private Ray has its own; credentials are in this one
        os.environ["HOME"] = home
    if context.device == "cuda":
        _keep_to_one_gpu()
    context.alive()
    try:
        if context.beacon:
            _look_for(context.beacon)
        started = time.monotonic()
        results = work(items, context, *shared)
    finally:
        faulthandler.cancel_dump_traceback_later()
    worker = (ray.get_runtime_context().get_node_id(), os.getpid())
    return Receipt(results, worker, max(time.monotonic() - started, 1e-6))


def _keep_to_one_gpu() -> None:
    """CUDA binds a process to its first GPU for good, but Ray may lend it out with another.
    Leaving frees the old one, and Ray runs the shard again in a new process."""
    _first_gpus[:] = _first_gpus or ray.get_gpu_ids()
    if _first_gpus != ray.get_gpu_ids():
        os._exit(0)


def _look_for(beacon: Location) -> None:
    # A network file system may take a moment to show a new file.
    for pause in (0, 1, 2, 4):
        time.sleep(pause)
        if beacon.exists():
            return
    raise unseen(beacon.at(beacon.path.rpartition("/_work/")[0]))


def unseen(what: Location, host: str | None = None) -> OrbitError:
    return OrbitError(
        f"{what} cannot be read from node {host or socket.gethostname()}. Mount it at the "
        "same path on every node, or put it on S3-compatible storage."
    )
