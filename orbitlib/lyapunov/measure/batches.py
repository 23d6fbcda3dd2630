"""How many inputs go through the network together, and how they reach its device."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor

from orbitlib.lyapunov.jacobians.operators import Lineariser, Network
from orbitlib.readers.prefetch import prefetched

_CPU_BYTES = 400e6
_LARGEST_GPU_BATCH = 512
_Sent = TypeVar("_Sent")


def batch_size(
    network: Network, values: int, top_k: int, lineariser: Lineariser | None = None
) -> int:
    """A batch that fits, for inputs of that many values each.

    The CPU gains nothing from more than a few images, which then outgrow its caches. A GPU is
    filled to half of its free memory.
    """
    state = getattr(lineariser or network, "bytes_per_value", 40 * network.depth + 1000)
    bases = 16 * (16 + 6 * top_k)
    needed = (state + bases) * values * network.dtype.itemsize / 4
    if network.device.type == "cuda":
        free = torch.cuda.mem_get_info(network.device)[0]
        free += torch.cuda.memory_reserved(network.device)
        free -= torch.cuda.memory_allocated(network.device)
        return int(min(max(free / 2 / needed, 1), _LARGEST_GPU_BATCH))
    return int(min(max(min(_CPU_BYTES / needed, 620_000 / values), 1), 256))


def in_batches(
    compute: Callable[[Tensor], dict[str, Tensor]], inputs: Tensor, size: int
) -> list[dict[str, Tensor]]:
    """`compute` on successive batches, halving their size whenever the GPU's memory runs out."""
    results, done = [], 0
    while done < len(inputs):
        batch = inputs[done : done + size]
        try:
            results.append(compute(batch))
            done += len(batch)
        except torch.OutOfMemoryError:
            if len(batch) == 1:
                raise
            size = len(batch) // 2
    return results


def sent_ahead(
    send: Callable[[Any, torch.device], _Sent], items: Iterable[Any], device: torch.device
) -> Iterator[_Sent]:
    """`send(item, device)` for each item. For a GPU it runs one item ahead, on a thread and a
    stream of its own, so that a batch is copied while the last one computes."""
    if device.type != "cuda":
        return (send(item, device) for item in items)
    torch.cuda.synchronize(device)
    stream = torch.cuda.Stream(device, priority=-1)

    def copy(item: Any) -> _Sent:
        with contextlib.suppress(torch.OutOfMemoryError), torch.cuda.stream(stream):
            sent = send(item, device)
            stream.synchronize()
            return sent
        return send(item, torch.device("cpu"))  # it follows later, in parts that fit

    return prefetched(map(copy, items), 1)
