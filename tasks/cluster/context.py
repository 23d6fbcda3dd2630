"""What a worker's code is told about where it runs. This imports no Ray."""

from __future__ import annotations

import contextlib
import faulthandler
import socket
import threading
from collections.abc import Iterator
from concurrent.futures import Future, wait
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from orbitlib.errors import OrbitError
from orbitlib.files.locations import Location

if TYPE_CHECKING:
    import torch

SHARD_SECONDS = 30.0
"""About the most work that a crash can cost a worker."""

USER_HOME = "ORBIT_USER_HOME"


@dataclass
class Usage:
    """What one worker has used so far, and for how many seconds."""

    backends: set[str] = field(default_factory=set)
    device_name: str | None = None
    computing: float = 0.0
    waiting: dict[str, float] = field(default_factory=lambda: {"readers": 0.0, "decoders": 0.0})
    """For input, by the setting that would shorten the wait."""


class UnusableGpu(Exception):
    """Ray counts a GPU that torch cannot compute on."""


@dataclass
class Context:
    """`threads` are the CPUs that are this worker's. `attempt` is the run's file in the store.

    `backlog` is this worker's share of the items that were left when its last shard was sent.
    """

    device: str
    threads: int
    timeout: float
    attempt: Location | None = None
    usage: Usage = field(default_factory=Usage)
    follows_gpu_fault: bool = False
    backlog: float = 0.0

    def alive(self) -> None:
        """Restart the timeout. The timer is a C thread, so it ends even a worker stuck in C."""
        faulthandler.dump_traceback_later(self.timeout, exit=True, file=2)

    def torch_device(self) -> torch.device:
        import torch

        torch.set_num_threads(self.threads if self.device == "cpu" else 1)
        if self.device == "cpu":
            return torch.device("cpu")
        try:
            torch.ones(1, device="cuda").item()
        except (RuntimeError, AssertionError) as error:  # the latter from a build without CUDA
            raise UnusableGpu(f"torch cannot use it: {error}") from error
        self.usage.device_name = torch.cuda.get_device_name(0)
        return torch.device("cuda", 0)

    @contextlib.contextmanager
    def computing(self) -> Iterator[torch.device]:
        """Keep NumPy's and torch's threads to this worker's CPUs."""
        from threadpoolctl import threadpool_limits

        device = self.torch_device()
        with threadpool_limits(self.threads):
            yield device


def fetch(reference: Any) -> Any:
    """Unlike `ray.get`, this does not lend the task's CPU to another worker while it waits."""
    return reference.future().result()


class UnreadableOnNode(OrbitError):
    """A worker does not find `what`. With an `error`, it could not even ask the storage."""

    def __init__(self, what: Location, host: str | None = None, error: str | None = None) -> None:
        self.what, self.host, self.error = what, host or socket.gethostname(), error
        super().__init__(what, self.host, error)  # these are what is pickled

    def __str__(self) -> str:
        if self.error:
            return f"{self.what} cannot be reached from node {self.host}: {self.error}"
        return (
            f"{self.what} cannot be read from node {self.host}. Mount it at the same path on "
            "every node, or put it on S3-compatible storage."
        )


def exists_within(place: Location, seconds: float) -> bool:
    """Raises `OSError` if the storage fails, or is silent that long, as a mount can be for ever."""
    answer: Future[bool] = Future()

    def ask() -> None:
        try:
            answer.set_result(place.exists())
        except Exception as error:
            answer.set_exception(error)

    threading.Thread(target=ask, daemon=True).start()
    if not wait([answer], seconds).done:
        raise TimeoutError(f"no answer in {seconds:.0f} s")
    return answer.result()
