"""Convolutions that skip zeros, by the C kernel in `sparse.c`.

Without a C compiler or AVX2 there is no kernel, and torch's dense convolutions do the work.
"""

from __future__ import annotations

import ctypes
import math
from functools import cache, lru_cache
from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional

from orbitlib.native import compiled

_TILE = 64


@cache
def kernel() -> ctypes.CDLL | None:
    if torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"):
        return None
    library = compiled(Path(__file__).with_suffix(".c"), "ResNets")
    if library is not None:
        library.convolve.argtypes = [ctypes.c_void_p] * 7 + [ctypes.c_long] * 7
    return library


def suits(weight: Tensor, groups: int) -> bool:
    """Whether the kernel can apply a convolution with this weight, and its transpose."""
    return (
        (weight.device.type, weight.dtype, groups) == ("cpu", torch.float32, 1)
        and weight.shape[0] % _TILE == weight.shape[1] % _TILE == 0
        and kernel() is not None
    )


@lru_cache(maxsize=256)
def _sources(
    batch: int, wide: tuple[int, ...], geometry: tuple[int, int, int, int], transposed: bool
) -> tuple[Tensor, tuple[int, ...]]:
    """For each tap and pixel of the result, the pixel that it reads or −1; and the result's size.

    `wide` is the size of the forward convolution's input.
    """
    side, stride, padding, dilation = geometry
    # Counting from 1 lets unfold's padding stand for "none".
    numbers = torch.arange(1, wide[0] * wide[1] + 1, dtype=torch.float64).view(1, 1, *wide)
    table = functional.unfold(numbers, side, dilation, padding, stride)[0].long()
    height, width = ((n + 2 * padding - dilation * (side - 1) - 1) // stride + 1 for n in wide)
    read = numbers.numel()
    size: tuple[int, ...] = (height, width)
    if transposed:
        narrow = torch.arange(1, height * width + 1).expand_as(table)
        table = table.new_zeros(len(table), read + 1).scatter_(1, table, narrow)[:, 1:]
        read, size = height * width, wide
    shifted = table[:, None] - 1 + read * torch.arange(batch)[:, None]
    return torch.where(table[:, None] > 0, shifted, -1).int().contiguous(), size


def _pixels(maps: Tensor) -> Tensor:
    return maps.permute(0, 2, 3, 1).contiguous()


class SparseConvolution:
    """The convolution with `weight` (out, in, side, side), or its transpose."""

    def __init__(
        self, weight: Tensor, stride: int, padding: int, dilation: int, transposed: bool
    ) -> None:
        self._geometry = (weight.shape[2], stride, padding, dilation)
        self._transposed = transposed
        taps = (weight.transpose(0, 1) if transposed else weight).flatten(2)
        self._outputs, self._inputs = taps.shape[:2]
        library = kernel()
        assert library is not None
        self._convolve = library.convolve
        width = math.gcd(self._outputs, library.widest())
        blocks = taps.unflatten(1, (-1, _TILE)).unflatten(0, (-1, width))
        self._weights = blocks.permute(0, 2, 4, 3, 1).contiguous()

    def __call__(
        self,
        x: Tensor,
        wide: tuple[int, ...],
        onto: Tensor | None = None,
        mask: Tensor | None = None,
        bias: Tensor | None = None,
        opposite: SparseConvolution | None = None,
    ) -> Tensor:
        """mask ⊙ (the convolution of x + bias + onto), written over `onto`.

        With its transpose as `opposite`, it can skip the mask's zeros instead of those of x.
        """
        batch = len(x)
        sources, size = _sources(batch, wide, self._geometry, self._transposed)
        x = _pixels(x)
        onto, mask = (None if maps is None else _pixels(maps) for maps in (onto, mask))
        shape = (batch, *size, self._outputs)
        y = x.new_empty(shape) if onto is None else onto
        if x.shape[3] != self._inputs or any(
            maps is not None and maps.shape != shape for maps in (y, mask)
        ):
            raise RuntimeError("The shapes of a block's branches do not agree.")
        other = opposite._weights if opposite and mask is not None and bias is None else None
        arrays = (x, sources, self._weights, other, bias, mask, y)
        if self._convolve(
            *(None if array is None else array.data_ptr() for array in arrays),
            *(onto is not None, self._inputs, self._outputs),
            *(x.shape[:3].numel(), y.shape[:3].numel(), len(sources), torch.get_num_threads()),
        ):
            raise MemoryError
        return y.permute(0, 3, 1, 2)
