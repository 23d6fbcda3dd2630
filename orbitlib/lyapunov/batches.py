"""How many inputs go through the network together."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from orbitlib.lyapunov.frozen import FrozenResNet
from orbitlib.lyapunov.operators import Network

_CPU_BYTES = 400e6


def batch_size(network: Network, values: int, top_k: int) -> int:
    """A batch that fits, for inputs of that many values each.

    The CPU gains nothing from more than a few images, which then outgrow its caches. A GPU is
    filled to half of its free memory.
    """
    if isinstance(network, FrozenResNet):
        # Masks, twice for when converged images are dropped, and the widest tangents.
        state = (7 * len(network.blocks) + 100) * values
    else:
        state = 40 * network.depth * values + 1000 * values
    bases = 16 * (16 + 6 * top_k) * values
    needed = (state + bases) * network.dtype.itemsize / 4
    if network.device.type == "cuda":
        free = torch.cuda.mem_get_info(network.device)[0]
        free += torch.cuda.memory_reserved(network.device)
        free -= torch.cuda.memory_allocated(network.device)
        return int(min(max(free / 2 / needed, 1), 256))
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
