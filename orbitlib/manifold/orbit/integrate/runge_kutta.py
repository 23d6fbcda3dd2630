"""Classical Runge–Kutta for the built-in fields, with its exact adjoint written out.

A flow of a few hundred points costs what torch spends on dispatching operations, not arithmetic.
So a stage is five operations into memory set aside beforehand, and autograd sees a whole flow as
one node. Points are columns here, (k, n), which keeps every elementwise operation contiguous.
`flows.rk4` is the plain version.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

_AHEAD = (0.0, 0.5, 0.5, 1.0)
_WEIGHTS = (1 / 6, 1 / 3, 1 / 3, 1 / 6)


class RecordedFlow:
    """Columns `start` carried for `times` (n,) along the field with these coefficients.

    With `record`, it keeps every stage's features [y, 1, tanh], which derivatives need.
    """

    def __init__(
        self,
        outer: Tensor,
        inner: Tensor,
        start: Tensor,
        times: Tensor,
        steps: int,
        record: bool = False,
    ) -> None:
        size, count = start.shape
        self.outer, self.inner, self.steps, self.stride = outer, inner, steps, times / steps
        slots = 4 * steps if record else 1
        self.features = start.new_empty(slots, outer.shape[1], count)
        self.features[:, size] = 1
        whole, states = self.features.unbind(), self.features[:, :size].unbind()
        affine, hidden = (part.unbind() for part in self.features.tensor_split([size + 1], dim=1))
        self.hidden, stride, curved = hidden, self.stride, len(inner) > 0

        here, slope = start.contiguous(), start.new_empty(size, count)
        for step in range(steps):
            total = here
            for stage in range(4):
                slot = (4 * step + stage) % slots
                if stage:
                    torch.addcmul(here, slope, stride, value=_AHEAD[stage], out=states[slot])
                else:
                    states[slot].copy_(here)
                if curved:
                    torch.mm(inner, affine[slot], out=hidden[slot]).tanh_()
                torch.mm(outer, whole[slot], out=slope)
                total = torch.addcmul(total, slope, stride, value=_WEIGHTS[stage])
            here = total
        self.end = here

    def _reverse(self, cotangent: Tensor) -> Iterator[tuple[int, Tensor, Tensor]]:
        """Walk the stages backwards, turning `cotangent` in place from the end's to the start's.

        Yields each stage's slot and the cotangents of its slope and of its tanh arguments, both
        per unit of stride. They are overwritten by the next stage.
        """
        size, count = cotangent.shape
        readout = self.outer[:, size + 1 :].T.contiguous()
        back = torch.cat([self.outer[:, :size], self.inner[:, :size]]).T.contiguous()
        both = cotangent.new_empty(size + len(readout), count)
        of_slope, of_argument = both[:size], both[size:]
        of_state, curved = torch.empty_like(cotangent), len(readout) > 0
        through_tanh = torch.ops.aten.tanh_backward.grad_input
        for step in reversed(range(self.steps)):
            sixth, third = cotangent / 6, cotangent / 3
            for stage in (3, 2, 1, 0):
                slot = 4 * step + stage
                if stage == 3:
                    of_slope.copy_(sixth)
                else:
                    direct, ahead = third if stage else sixth, _AHEAD[stage + 1]
                    torch.addcmul(direct, of_state, self.stride, value=ahead, out=of_slope)
                if curved:
                    torch.mm(readout, of_slope, out=of_argument)
                    through_tanh(of_argument, self.hidden[slot], grad_input=of_argument)
                yield slot, of_slope, of_argument
                torch.mm(back, both, out=of_state)
                cotangent.addcmul_(of_state, self.stride)

    def gradients(self, cotangent: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The gradients of ⟨cotangent, end⟩ in `outer`, `inner`, `start` and `times`."""
        size, count = cotangent.shape
        cotangent = cotangent.clone(memory_format=torch.contiguous_format)
        of_slopes = cotangent.new_empty(4 * self.steps, size, count)
        of_inner = self.inner.new_zeros(size + 1, len(self.inner))
        affine, slopes = (self.features[:, : size + 1] * self.stride).unbind(), of_slopes.unbind()
        for slot, of_slope, of_argument in self._reverse(cotangent):
            slopes[slot].copy_(of_slope)
            of_inner.addmm_(affine[slot], of_argument.T)
        of_outer = torch.bmm(of_slopes * self.stride, self.features.mT).sum(dim=0)
        of_times = (of_slopes * (self.outer @ self.features)).sum(dim=(0, 1)) / self.steps
        return of_outer, of_inner.T, cotangent, of_times

    def gradients_by_point(self, cotangent: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """As `gradients`, without `times`, and with the points on a last axis, not summed."""
        size, count = cotangent.shape
        cotangent = cotangent.clone(memory_format=torch.contiguous_format)
        of_outer = cotangent.new_zeros(*self.outer.shape, count)
        of_inner = cotangent.new_zeros(*self.inner.shape, count)
        whole, affine = self.features.unbind(), self.features[:, : size + 1].unbind()
        for slot, of_slope, of_argument in self._reverse(cotangent):
            of_outer.addcmul_(of_slope[:, None], whole[slot])
            of_inner.addcmul_(of_argument[:, None], affine[slot])
        return of_outer.mul_(self.stride), of_inner.mul_(self.stride), cotangent

    def integral(self) -> Tensor:
        """∫ features dt along each path, so that end = start + outer · integral."""
        weights = self.features.new_tensor(_WEIGHTS).repeat(self.steps)
        return torch.tensordot(weights, self.features, dims=1) * self.stride


class _Flow(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, outer: Tensor, inner: Tensor, start: Tensor, times: Tensor, steps: int
    ) -> Tensor:
        context.recorded = RecordedFlow(outer, inner, start, times, steps, record=True)
        # The record's own tensor would point back at this node, in a cycle that leaks memory.
        return context.recorded.end.clone()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, cotangent: Tensor) -> tuple[Tensor | None, ...]:
        return *context.recorded.gradients(cotangent), None


def fused_rk4(outer: Tensor, inner: Tensor, start: Tensor, times: Tensor, steps: int) -> Tensor:
    """Rows `start` (n, k) after `times` (n,), differentiable once in every tensor."""
    if torch.is_grad_enabled():
        return _Flow.apply(outer, inner, start.T, times, steps).T
    return RecordedFlow(outer, inner, start.T, times, steps).end.T
