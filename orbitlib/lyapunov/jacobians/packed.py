"""An operator seen from its shorter side, without the entries that are always zero.

Behind a ReLU that is most of them: 19 in 20 of a trained ResNet-50's last state.
"""

from __future__ import annotations

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass

import torch
from torch import Tensor

from orbitlib.lyapunov.jacobians.operators import Operator, norms

on_progress: ContextVar[Callable[[], None]] = ContextVar("on_progress", default=lambda: None)
"""Called in every round, for a watchdog: a batch's whole spectra can take many minutes."""


def unit(vectors: Tensor) -> tuple[Tensor, Tensor]:
    """The vectors at length 1, or 0; and their lengths."""
    lengths = norms(vectors, torch.float64).to(vectors.dtype)[:, None]
    return vectors / torch.where(lengths == 0, 1.0, lengths), lengths


@dataclass(frozen=True)
class _Transposed:
    operator: Operator

    def apply(self, v: Tensor) -> Tensor:
        return self.operator.transpose(v)

    def transpose(self, u: Tensor) -> Tensor:
        return self.operator.apply(u)

    def select(self, rows: Tensor) -> _Transposed:
        return _Transposed(self.operator.select(rows))


@dataclass(frozen=True)
class Packed:
    """J or Jᵀ, whichever has fewer outputs, without the outputs that are always zero.

    `entries` (batch, width) are those that are left, and then padding, which is not `is_active`.
    """

    operator: Operator
    outputs: int
    entries: Tensor
    is_active: Tensor

    @classmethod
    def of(cls, operator: Operator, random: Tensor) -> Packed:
        """`random` (batch, n) is a random input."""
        product = operator.apply(random)
        if product.shape[1] > random.shape[1]:
            operator, product = _Transposed(operator), operator.transpose(unit(product)[0])
        is_active = product != 0
        width = max(int(is_active.sum(1).max()), 1)
        entries = is_active.byte().argsort(dim=1, descending=True, stable=True)[:, :width].clone()
        return cls(operator, product.shape[1], entries, is_active.gather(1, entries))

    @property
    def sizes(self) -> Tensor:
        return self.is_active.sum(1).cpu()

    def pack(self, outputs: Tensor) -> Tensor:
        return outputs.gather(1, self.entries) * self.is_active

    def apply(self, v: Tensor) -> Tensor:
        return self.pack(self.operator.apply(v))

    def transpose(self, u: Tensor) -> Tensor:
        on_progress.get()()
        outputs = u.new_zeros(len(u), self.outputs).scatter_(1, self.entries, u)
        return self.operator.transpose(outputs)

    def select(self, rows: Tensor) -> Packed:
        if len(rows) == len(self.entries):
            return self
        rows = rows.to(self.entries.device)
        entries, is_active = self.entries[rows], self.is_active[rows]
        return Packed(self.operator.select(rows), self.outputs, entries, is_active)
