"""Random probes of an operator's whole spectrum, each taking out the leading values that it finds.

A probe is Golub–Kahan–Lanczos from a random unit vector on the operator's shorter side. Only that
side's vectors are stored and orthogonalised, which is enough for the coefficients. The device is
waited for once in `_STRIDE` rounds.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from orbitlib.lyapunov.jacobians.packed import Packed, unit
from orbitlib.lyapunov.jacobians.quadrature import Bracket, Rule

MOST_ROUNDS = 256
MOST_TAKEN = 512
"""A row holds at most this many vectors that were taken out, and one for each round of a probe."""

_STRIDE = 8
_LEAST_ROUNDS = 16
_SHARES = (0.0075, 0.15)
_FLOOR = 1e-3
"""A long probe ends once the half-widths of the entropy and the count are those shares of them, or
are under the floor."""
_COUPLING = 0.01
"""A triple is taken out if ignoring its misfit costs at most this share of its own logarithm."""


def _new_part(vectors: Tensor, *bases: Tensor) -> tuple[Tensor, Tensor]:
    """As `unit`, of the part that is orthogonal to the bases (batch, count, width)."""

    def rest(part: Tensor) -> Tensor:
        for basis in bases:
            part = torch.baddbmm(part[:, None], part[:, None] @ basis.mT, basis, alpha=-1)[:, 0]
        return part

    once, lengths = unit(rest(vectors))
    twice, left = unit(rest(once))
    is_new = left > 0.5  # if not, the first pass left only its own rounding
    return twice * is_new, lengths * left * is_new


def _coupling(values: Tensor, misfits: Tensor) -> Tensor:
    """To second order, the most that a triple's misfit changes the entropy."""
    return misfits / values * misfits / (values - 1).abs() / 2


class Probe(NamedTuple):
    """The spectrum of what was left once `taken` values were out, as a `Rule`'s `values` and their
    `counts`. A row that was not probed has no `rounds`.

    `middles` and `halves` (batch, 2) bracket what endless rounds would give for the sums of ln σ
    and of 1 over σ > 1. `reach` is about the largest value that it did not find.
    """

    values: Tensor
    counts: Tensor
    middles: Tensor
    halves: Tensor
    reach: Tensor
    rounds: Tensor
    taken: Tensor
    is_long: Tensor


class Deflated:
    """A packed operator, less the triples that were taken out of it.

    Those have J·v = θu, so the operator is block triangular, with the `values` θ on its diagonal
    and the `misfits` beside them. Both are (batch, count), and zero past a row's `taken`.
    A value counts as above 1 if it is above the `threshold`.
    """

    def __init__(self, packed: Packed, dtype: torch.dtype, threshold: float) -> None:
        batch, width = packed.entries.shape
        self.packed, self.threshold = packed, threshold
        self.values, self.misfits = torch.zeros(2, batch, 0, dtype=torch.float64)
        self.taken = torch.zeros(batch, dtype=torch.int64)
        self._vectors = packed.entries.new_zeros(batch, 0, width, dtype=dtype)

    @property
    def couplings(self) -> Tensor:
        return torch.where(self.values > self.threshold, _coupling(self.values, self.misfits), 0.0)

    def probe(self, rows: Tensor, is_long: Tensor, random: Tensor) -> Probe:
        """Probe those rows from `random` (batch, at least outputs), and take out what is found.

        A row that `is_long` goes on until its bracket is narrow, and any other ends at once.
        """
        shapes = [(2 * MOST_ROUNDS + 2,)] * 2 + [(2,), (2,), (), ()]
        blanks = (self.values.new_zeros(len(is_long), *shape) for shape in shapes)
        found = Probe._make([*blanks, self.taken.clone(), is_long])
        sizes, is_above = (self.packed.sizes - self.taken)[:, None], self.values > self.threshold
        known = torch.stack([self.values.clamp(min=1).log().sum(1), is_above.sum(1)], 1)
        on_device = rows.to(random.device)
        run = _Recurrence(self.packed.select(rows), self._vectors[on_device], random[on_device])
        new = torch.cat([run.coefficients, run.advance(_STRIDE)], 1)
        bracket = Bracket(len(rows), self.threshold, float(new.nan_to_num(0, 0).max()))
        while True:
            bracket.extend(new)
            middles, halves = (sums * sizes[rows] for sums in bracket.sums())
            allowed = ((known[rows] + middles) * halves.new_tensor(_SHARES)).clamp(min=_FLOOR)
            is_open = (halves > allowed).any(1) | (run.rounds < _LEAST_ROUNDS)
            is_open &= is_long[rows] & (run.rounds < MOST_ROUNDS)
            if len(ending := (~is_open).nonzero()[:, 0]):
                own, coefficients = rows[ending], run.coefficients[ending]
                rule = Rule.of(coefficients.nan_to_num(0, 0) * coefficients.isfinite().all(1, True))
                self._take_out(own, rule, run.basis[ending.to(random.device)])
                nodes = rule.values.shape[1]
                found.values[own, :nodes] = rule.values
                found.counts[own, :nodes] = rule.weights * sizes[own]
                found.middles[own], found.halves[own] = middles[ending], halves[ending]
                found.reach[own], found.rounds[own] = coefficients[:, -2:].sum(1), run.rounds
                if not len(rows := rows[is_open]):
                    values, counts = found.values[:, :nodes], found.counts[:, :nodes]
                    return found._replace(values=values.clone(), counts=counts.clone())
                bracket.keep(is_open)
                run.keep(is_open.nonzero()[:, 0])
            new = run.advance(_STRIDE)

    def _take_out(self, rows: Tensor, rule: Rule, basis: Tensor) -> None:
        is_found = _coupling(rule.triples, rule.misfits) < _COUPLING * rule.triples.log().abs()
        places = self.taken[rows, None] + torch.arange(is_found.shape[1])
        is_taken = is_found.cumprod(1).bool() & (places < MOST_TAKEN)
        self.taken[rows] += is_taken.sum(1)
        if lacking := int(self.taken.max()) - self.values.shape[1]:
            self.values, self.misfits = (pad(t, (0, lacking)) for t in (self.values, self.misfits))
            self._vectors = pad(self._vectors, (0, 0, 0, lacking))
        row, node = is_taken.nonzero().T
        slots = rows[row], places[row, node]
        self.values[slots], self.misfits[slots] = rule.triples[row, node], rule.misfits[row, node]
        self._vectors[slots] = (rule.mixtures.to(basis) @ basis)[row, node]


class _Recurrence:
    """aⱼvⱼ = Jᵀuⱼ − bⱼ₋₁vⱼ₋₁ and bⱼuⱼ₊₁ = J·vⱼ − aⱼuⱼ, with every u orthogonal to those `taken`.

    `basis` has the u, and `coefficients` has a₁, b₁, a₂, … on the CPU.
    """

    def __init__(self, packed: Packed, taken: Tensor, random: Tensor) -> None:
        self._packed, self._taken = packed, taken
        u = _new_part(packed.pack(random), taken)[0]
        self._v, a = unit(packed.transpose(u))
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
            self._v, a = unit(self._packed.transpose(u).addcmul(self._v, b, value=-1))
            lengths += [b, a]
        new = torch.cat(lengths, 1).cpu().double()
        self.coefficients = torch.cat([self.coefficients, new], 1)
        return new

    def keep(self, rows: Tensor) -> None:
        self._packed, self.coefficients = self._packed.select(rows), self.coefficients[rows]
        rows = rows.to(self.basis.device)
        self.basis, self._taken, self._v = self.basis[rows], self._taken[rows], self._v[rows]
