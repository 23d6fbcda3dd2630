"""Flows and nearest centres on a CPU, by the C kernel in `simd.c`."""

from __future__ import annotations

import ctypes
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from orbitlib.native import compiled

_SHARE = 64
"""Points whose gradients one thread sums. It is fixed so that the threads do not change a sum."""


@cache
def kernel() -> ctypes.CDLL | None:
    return compiled(Path(__file__).with_suffix(".c"), "manifolds")


def suits(*tensors: Tensor) -> bool:
    """Whether the kernel can take these tensors."""
    return all(t.is_cpu and t.dtype == torch.float32 for t in tensors) and kernel() is not None


def _call(name: str, inputs: list[Tensor], outputs: list[Tensor], *sizes: int) -> None:
    arrays = [tensor.contiguous() for tensor in inputs] + outputs
    pointers = (ctypes.c_void_p(array.data_ptr()) for array in arrays)
    if getattr(kernel(), name)(*pointers, *map(ctypes.c_long, (*sizes, torch.get_num_threads()))):
        raise MemoryError


class Flow(torch.autograd.Function):
    """`runge_kutta.fused_rk4`. The adjoint repeats the flow, which is cheaper than storing it."""

    @staticmethod
    def forward(
        context: Any, outer: Tensor, inner: Tensor, start: Tensor, times: Tensor, steps: int
    ) -> Tensor:
        (count, size), units = start.shape, len(inner)
        wanted = ((size, size + 1 + units), (units, size + 1), (count,))
        if (outer.shape, inner.shape, times.shape) != wanted:
            raise RuntimeError("The shapes of a field, its points and their times do not agree.")
        context.save_for_backward(outer, inner, start, times)
        context.sizes = (count, size, units, steps)
        end = start.new_empty(count, size)
        _call("flow", [outer, inner, start, times], [end], *context.sizes)
        return end

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, cotangent: Tensor) -> tuple[Tensor | None, ...]:
        outer, inner, start, times = context.saved_tensors
        shares = start.new_empty(-(-len(start) // _SHARE), outer.numel() + inner.numel())
        of_start, of_times = start.new_empty(start.shape), times.new_empty(times.shape)
        inputs = [outer, inner, start, times, cotangent]
        _call("adjoint", inputs, [shares, of_start, of_times], _SHARE, *context.sizes)
        of_outer, of_inner = shares.sum(dim=0).split([outer.numel(), inner.numel()])
        return of_outer.view(outer.shape), of_inner.view(inner.T.shape).T, of_start, of_times, None


def nearest(points: Tensor, centres: Tensor) -> Tensor:
    """The index of the centre c with the least |c|² − 2 c·y, for each point y."""
    if points.shape[1] != centres.shape[1]:
        raise RuntimeError("The shapes of the points and the centres do not agree.")
    planes = torch.cat([-2 * centres, centres.square().sum(dim=1, keepdim=True)], dim=1)
    found = torch.empty(len(points), dtype=torch.int64)
    _call("lowest", [planes, points], [found], *points.shape, len(centres))
    return found
