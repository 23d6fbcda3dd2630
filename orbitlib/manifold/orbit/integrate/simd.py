"""Flows and nearest centres on a CPU, by the C kernel in `simd.c`."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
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


def accepts(*tensors: Tensor) -> bool:
    """Whether the kernel can take these tensors."""
    return all(t.is_cpu and t.dtype == torch.float32 for t in tensors) and kernel() is not None


def _call(name: str, inputs: list[Tensor], outputs: list[Tensor], *sizes: int) -> None:
    arrays = [tensor.contiguous() for tensor in inputs] + outputs
    pointers = (ctypes.c_void_p(array.data_ptr()) for array in arrays)
    if getattr(kernel(), name)(*pointers, *map(ctypes.c_long, (*sizes, torch.get_num_threads()))):
        raise MemoryError


class Flow(torch.autograd.Function):
    """`flows.rk4` of a built-in field. Its adjoint repeats the flow, and stores nothing."""

    @staticmethod
    def forward(
        context: Any, outer: Tensor, inner: Tensor, start: Tensor, times: Tensor, steps: int
    ) -> Tensor:
        (count, size), units = start.shape, len(inner)
        wanted = ((size, size + 1 + units), (units, size + 1), (count,))
        if (outer.shape, inner.shape, times.shape) != wanted:
            raise RuntimeError("The shapes of a field, its points and their times do not agree.")
        context.save_for_backward(outer, inner, start, times)
        context.steps = steps
        end = start.new_empty(count, size)
        _call("flow", [outer, inner, start, times], [end], count, size, units, steps)
        return end

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, cotangent: Tensor) -> tuple[Tensor | None, ...]:
        of_outer, of_inner, *rest = adjoint(context.saved_tensors, context.steps, cotangent)
        return of_outer.sum(dim=0), of_inner.sum(dim=0), *rest, None


def adjoint(
    arguments: Sequence[Tensor], steps: int, cotangent: Tensor, by_point: bool = False
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The gradients of ⟨cotangent, end⟩ in `Flow`'s four tensor `arguments`.

    Those of `outer` and `inner` have a first axis of partial sums, or with `by_point` of points.
    """
    outer, inner, start, times = arguments
    rows = len(start) if by_point else -(-len(start) // _SHARE)
    of_field = start.new_empty(rows, outer.numel() + inner.numel())
    of_start, of_times = start.new_empty(start.shape), times.new_empty(times.shape)
    sizes = (_SHARE, by_point, *start.shape, len(inner), steps)
    _call("adjoint", [*arguments, cotangent], [of_field, of_start, of_times], *sizes)
    of_outer, of_inner = of_field.tensor_split([outer.numel()], dim=1)
    of_inner = of_inner.unflatten(1, inner.T.shape).mT
    return of_outer.unflatten(1, outer.shape), of_inner, of_start, of_times


def nearest(points: Tensor, centres: Tensor) -> Tensor:
    """The index of the centre c with the least |c|² − 2 c·y, for each point y."""
    if points.shape[1] != centres.shape[1]:
        raise RuntimeError("The shapes of the points and the centres do not agree.")
    planes = torch.cat([-2 * centres, centres.square().sum(dim=1, keepdim=True)], dim=1)
    found = torch.empty(len(points), dtype=torch.int64)
    _call("lowest", [planes, points], [found], *points.shape, len(centres))
    return found
