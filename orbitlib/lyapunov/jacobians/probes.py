"""Random probes of an operator's whole spectrum, each taking out the leading values that it finds.

A probe is Golub–Kahan–Lanczos from a random unit vector on the operator's shorter side. Only that
side's vectors are stored and orthogonalised, which is enough for the coefficients (Simon and Zha,
2000). The device is waited for once in `_STRIDE` rounds.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from orbitlib.lyapunov.jacobians.operators import Operator, norms
from orbitlib.lyapunov.jacobians.quadrature import Bracket, Rule

MOST_ROUNDS = 256
MOST_TAKEN = 512
"""A row holds at most this many vectors that were taken out, and one for each round of a probe."""

_STRIDE = 8
_LEAST_ROUNDS = 16
_SHARES = (0.0075, 0.15)
_FLOORS = (1e-3, 1e-3)
"""A probe ends once the half-widths of the entropy and the count are that share of them, or less
than these floors. A hidden value has so little weight under one start in 25."""
_MISFIT = 0.25
"""A triple is taken out if its misfit is under this share of its value's distance from 0 and 1."""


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
            operator, product = _Transposed(operator), operator.transpose(_unit(product)[0])
        is_active, entries = (product != 0).sort(dim=1, descending=True, stable=True)
        width = max(int(is_active.sum(1).max()), 1)
        return cls(operator, product.shape[1], entries[:, :width].clone(), is_active[:, :width])

    @property
    def sizes(self) -> Tensor:
        return self.is_active.sum(1).cpu()

    def pack(self, outputs: Tensor) -> Tensor:
        return outputs.gather(1, self.entries) * self.is_active

    def apply(self, v: Tensor) -> Tensor:
        return self.pack(self.operator.apply(v))

    def transpose(self, u: Tensor) -> Tensor:
        outputs = u.new_zeros(len(u), self.outputs).scatter_(1, self.entries, u)
        return self.operator.transpose(outputs)

    def select(self, rows: Tensor) -> Packed:
        if len(rows) == len(self.entries):
            return self
        rows = rows.to(self.entries.device)
        entries, is_active = self.entries[rows], self.is_active[rows]
        return Packed(self.operator.select(rows), self.outputs, entries, is_active)


def _unit(vectors: Tensor) -> tuple[Tensor, Tensor]:
    """The vectors at length 1, or 0; and their lengths."""
    lengths = norms(vectors, torch.float64).to(vectors.dtype)[:, None]
    return vectors / torch.where(lengths == 0, 1.0, lengths), lengths


def _new_part(vectors: Tensor, *bases: Tensor) -> tuple[Tensor, Tensor]:
    """As `_unit`, of the part that is orthogonal to the bases (batch, count, width)."""

    def rest(part: Tensor) -> Tensor:
        for basis in bases:
            part = torch.baddbmm(part[:, None], part[:, None] @ basis.mT, basis, alpha=-1)[:, 0]
        return part

    once, lengths = _unit(rest(vectors))
    twice, left = _unit(rest(once))
    is_new = left > 0.5  # if not, the first pass left only its own rounding
    return twice * is_new, lengths * left * is_new


class Probe(NamedTuple):
    """The spectrum of what had not been taken out, as `values` and `counts` (batch, nodes).

    `middles` and `halves` (batch, 2) bracket what it would give, after endless rounds, for the sums
    of ln σ and of 1 over σ > 1.
    """

    values: Tensor
    counts: Tensor
    middles: Tensor
    halves: Tensor
    rounds: Tensor

    @classmethod
    def empty(cls, batch: int) -> Probe:
        shapes = [(2 * MOST_ROUNDS + 2,)] * 2 + [(2,), (2,), ()]
        return cls(*(torch.zeros(batch, *shape, dtype=torch.float64) for shape in shapes))


class Deflated:
    """A packed operator, less the triples that were taken out of it.

    Those have J·v = θu, so the operator is block triangular, with the `values` θ on its diagonal
    and the `misfits` beside them. Both are (batch, MOST_TAKEN), and zero past a row's `taken`.
    """

    def __init__(self, packed: Packed, dtype: torch.dtype, threshold: float) -> None:
        """A value counts as above 1 if it is above the `threshold`."""
        batch, width = packed.entries.shape
        self.packed, self._threshold = packed, threshold
        self.values, self.misfits = torch.zeros(2, batch, MOST_TAKEN, dtype=torch.float64)
        self.taken = torch.zeros(batch, dtype=torch.int64)
        self._vectors = packed.entries.new_zeros(batch, 0, width, dtype=dtype)

    @property
    def sizes(self) -> Tensor:
        return self.packed.sizes - self.taken

    def squares(self, random: Tensor) -> Tensor:
        """An unbiased estimate of the root of the sum of the squared values that are left."""
        u = _new_part(self.packed.pack(random), self._vectors)[0]
        return norms(self.packed.transpose(u), torch.float64).cpu() * self.sizes.sqrt()

    def probe(self, rows: Tensor, random: Tensor, known: Tensor) -> Probe:
        """Probe those rows from `random` (batch, ≥ outputs). `known` (batch, 2) are the two sums
        over the values that were taken out."""
        found, sizes = Probe.empty(len(known)), self.sizes[:, None]
        on_device = rows.to(random.device)
        run = _Recurrence(self.packed.select(rows), self._vectors[on_device], random[on_device])
        new = torch.cat([run.coefficients, run.advance(_LEAST_ROUNDS)], 1)
        bracket = Bracket(len(rows), self._threshold, float(new.nan_to_num(0, 0).max()))
        while True:
            bracket.extend(new)
            middles, halves = (sums * sizes[rows] for sums in bracket.sums())
            allowed = (known[rows] + middles) * halves.new_tensor(_SHARES)
            is_open = (halves > allowed.maximum(halves.new_tensor(_FLOORS))).any(1)
            is_open &= run.rounds < MOST_ROUNDS
            if len(ending := (~is_open).nonzero()[:, 0]):
                own, coefficients = rows[ending], run.coefficients[ending]
                rule = Rule.of(coefficients.nan_to_num(0, 0))
                self._take_out(own, rule, run.basis[ending.to(random.device)])
                nodes = rule.values.shape[1]
                is_sound = coefficients.isfinite().all(1, keepdim=True)
                found.values[own, :nodes] = torch.where(is_sound, rule.values, math.nan)
                found.counts[own, :nodes] = rule.weights * sizes[own]
                found.middles[own], found.halves[own] = middles[ending], halves[ending]
                found.rounds[own] = run.rounds
                if not len(rows := rows[is_open]):
                    return found
                bracket.keep(is_open)
                run.keep(is_open.nonzero()[:, 0])
            new = run.advance(_STRIDE)

    def _take_out(self, rows: Tensor, rule: Rule, basis: Tensor) -> None:
        values = rule.values[:, : rule.misfits.shape[1]]
        is_found = rule.misfits < _MISFIT * values.minimum((values - 1).abs())
        places = self.taken[rows, None] + torch.arange(values.shape[1])
        is_taken = is_found.cumprod(1).bool() & (places < MOST_TAKEN)
        self.taken[rows] += is_taken.sum(1)
        row, node = is_taken.nonzero().T
        slots = rows[row], places[row, node]
        self.values[slots], self.misfits[slots] = values[row, node], rule.misfits[row, node]
        if (lacking := int(self.taken.max()) - self._vectors.shape[1]) > 0:
            self._vectors = pad(self._vectors, (0, 0, 0, lacking))
        self._vectors[slots] = (rule.mixtures.to(basis) @ basis)[row, node]


class _Recurrence:
    """aⱼvⱼ = Jᵀuⱼ − bⱼ₋₁vⱼ₋₁ and bⱼuⱼ₊₁ = J·vⱼ − aⱼuⱼ, with every u orthogonal to those `taken`.

    `basis` has the u, and `coefficients` has a₁, b₁, a₂, … on the CPU.
    """

    def __init__(self, packed: Packed, taken: Tensor, random: Tensor) -> None:
        self._packed, self._taken = packed, taken
        u = _new_part(packed.pack(random), taken)[0]
        self._v, a = _unit(packed.transpose(u))
        self.basis, self.coefficients = u[:, None], a.cpu().double()

    @property
    def rounds(self) -> int:
        return self.basis.shape[1] - 1

    def advance(self, rounds: int) -> Tensor:
        """Returns the new coefficients."""
        first, lengths = self.basis.shape[1], []
        self.basis = pad(self.basis, (0, 0, 0, rounds))
        for j in range(first, first + rounds):
            u, b = _new_part(self._packed.apply(self._v), self.basis[:, :j], self._taken)
            self.basis[:, j] = u
            self._v, a = _unit(self._packed.transpose(u).addcmul(self._v, b, value=-1))
            lengths += [b, a]
        new = torch.cat(lengths, 1).cpu().double()
        self.coefficients = torch.cat([self.coefficients, new], 1)
        return new

    def keep(self, rows: Tensor) -> None:
        self._packed, self.coefficients = self._packed.select(rows), self.coefficients[rows]
        rows = rows.to(self.basis.device)
        self.basis, self._taken, self._v = self.basis[rows], self._taken[rows], self._v[rows]
