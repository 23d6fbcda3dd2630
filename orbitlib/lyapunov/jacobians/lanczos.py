"""The largest singular values of a batch of operators, by banded Golub–Kahan–Lanczos.

From b random start vectors, round j takes uⱼ from J·vⱼ and vⱼ₊ᵦ from Jᵀ·uⱼ, each orthogonalised
against all before it. A row stops once its residuals are small and `krylov.py`'s bound leaves no
room for a value that it has missed.

A band of b vectors sees at most b copies of a repeated value, while a narrow band converges in
fewer rounds. So the band is two wide, and is widened to k only where two values nearly coincide.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from orbitlib.lyapunov.jacobians.krylov import Basis, Ritz, rare_overlap
from orbitlib.lyapunov.jacobians.operators import Operator, Traceable, norms

MARGIN = 5e-3
MISS_CHANCE = 1e-3
"""A converged row misses a value that is higher by more than `MARGIN` at most this often."""

_BAND = 2
_REPEATED = 2e-3
_LEAST_NOISE = 32  # of a product, in units of eps·σ₁


@dataclass(frozen=True)
class SingularValues:
    """`values` (batch, k), descending; `vectors` (batch, k, n); the rest are (batch,).

    A value that is lost in the products' rounding is NaN. The vectors stay on the operator's
    device, and everything else is on the CPU. `block_norms` has a row's, of its leading vector, if
    the solver came by them.
    """

    values: Tensor
    vectors: Tensor
    residual: Tensor
    iterations: Tensor
    converged: Tensor
    block_norms: dict[int, Tensor] = field(default_factory=dict)

    def replace_rows(self, rows: Tensor, other: SingularValues) -> None:
        """Take those rows from a further solve, adding up the rounds spent."""
        self.values[rows] = other.values
        self.vectors[rows.to(self.vectors.device)] = other.vectors
        self.residual[rows] = other.residual
        self.iterations[rows] += other.iterations
        self.converged[rows] = other.converged
        self.block_norms.update({int(rows[n]): own for n, own in other.block_norms.items()})


@dataclass(frozen=True)
class _Goal:
    """Without a `margin` the starts are not random, and the residuals alone decide."""

    k: int
    tolerance: float
    margin: float | None
    most_rounds: int


class _Judgement(NamedTuple):
    """The top k values, their largest relative residual, and whether more rounds are of no use."""

    values: Tensor
    residual: Tensor
    is_done: Tensor


class _Recurrence:
    """The vectors of the rows that are still being solved, and their matrix M.

    Each entry of M's diagonal is measured by both J and Jᵀ, and those below it are zero. `noise` is
    the most by which rounding has broken either rule.

    The caller needs the leading vector's norm after each block, which would take one more product.
    So when that vector has all but stopped moving, J is applied to it plus a little of the next v,
    and not to the next v itself. That spans the same space, and gives the `block_norms` of the
    `traced` mixture. It is done once for a row, since it magnifies rounding.
    """

    def __init__(self, operator: Operator, starts: Tensor, first_product: Tensor | None) -> None:
        batch, self.band, self.size = starts.shape
        self.operator, self.eps = operator, torch.finfo(starts.dtype).eps
        self.right = Basis(starts[:, 0], self.band)
        lengths = self.right.extend(starts[:, 0])
        for start in starts[:, 1:].unbind(1):
            self.right.extend(start)
        product = operator.apply(starts[:, 0]) if first_product is None else first_product
        self.left = Basis(product, self.band)
        self.projected = pad(self.left.extend(product) / lengths, (0, self.band - 1))[:, None]
        self.noise = torch.zeros(batch, dtype=torch.float64)
        self.traced, self.block_norms = torch.zeros(2, batch, 1, dtype=torch.float64)
        self.rounds = 0

    @property
    def ends_round(self) -> bool:
        return self.left.count == self.rounds

    def ritz(self) -> Ritz:
        return Ritz.of(self.projected, self.rounds, self.left.count)

    def pull(self) -> None:
        row = self.right.extend(self.operator.transpose(self.left.vectors[:, -1]))
        self.projected = pad(self.projected, (0, 1))
        gaps = (row - self.projected[:, -1])[:, : self.rounds + 1].abs()
        self.noise = torch.maximum(self.noise, gaps.amax(1))
        self.projected[:, -1, self.rounds :] = row[:, self.rounds :]
        self.rounds += 1

    def push(self, leading: Tensor | None, tolerance: float) -> None:
        """`leading` is the mixture of each row's leading vector, if it is to be traced."""
        self.traced = pad(self.traced, (0, 1))
        shares, is_due = torch.ones_like(self.noise), torch.zeros(len(self.noise), dtype=torch.bool)
        if leading is not None:
            is_due = (leading[:, -1].abs() <= tolerance) & ~self.traced.any(1)
        if leading is not None and is_due.any() and isinstance(self.operator, Traceable):
            shares[is_due] = tolerance / 3
            mixtures = torch.cat([leading * is_due[:, None], shares[:, None]], 1)
            product, block_norms = self.operator.trace(self.right.combined(mixtures[:, None])[:, 0])
            self.traced[is_due] = mixtures[is_due]
            self.block_norms = torch.where(is_due[:, None], block_norms.cpu(), self.block_norms)
        else:
            product = self.operator.apply(self.right.vectors[:, self.rounds])
        self.projected = pad(self.projected, (0, 0, 0, 1))
        self.projected[:, -1, self.rounds] = self.left.extend(product)[:, -1] / shares

    def keep(self, rows: Tensor) -> None:
        on_device = rows.to(self.left.vectors.device)
        self.operator = self.operator.select(on_device)
        self.left.keep(on_device)
        self.right.keep(on_device)
        self.projected, self.noise = self.projected[rows], self.noise[rows]
        self.traced, self.block_norms = self.traced[rows], self.block_norms[rows]

    def judged(self, ritz: Ritz, goal: _Goal) -> _Judgement:
        """A value is NaN unless it is known to within `MARGIN` in spite of the noise."""
        values = ritz.values[:, : goal.k]
        floor = torch.maximum(self.noise, _LEAST_NOISE * self.eps * values[:, 0])[:, None] / MARGIN
        residual = torch.where(values > floor, ritz.misfits[:, : goal.k] / values, 0.0).amax(1)
        residual[values[:, 0].isnan()] = torch.nan
        is_done = ~(residual > goal.tolerance)
        if goal.margin and is_done.any():
            overlap = ritz.largest_overlap(values.maximum(floor), self.band, goal.margin)
            is_done &= ~(overlap > rare_overlap(self.size, self.band, MISS_CHANCE))
        return _Judgement(torch.where(values >= floor, values, torch.nan), residual, is_done)

    def result(
        self, rows: Tensor, ritz: Ritz, judgement: _Judgement, tolerance: float
    ) -> SingularValues:
        """Of those rows. A traced vector stands for the leading one if its residual allows."""
        values, residual, is_done = (each[rows] for each in judgement)
        mixtures = ritz.mixtures[:, : values.shape[1]].clone()
        lengths = self.traced.norm(dim=1, keepdim=True)
        traced = self.traced / lengths
        own_residual = ritz.residual_of(traced)[rows]
        is_near = own_residual <= tolerance
        mixtures[rows[is_near], 0] = traced[rows[is_near]]
        block_norms = (self.block_norms / lengths)[rows]
        return SingularValues(
            values=values,
            vectors=self.right.combined(mixtures)[rows.to(self.right.vectors.device)],
            residual=torch.where(is_near, own_residual, residual),
            iterations=torch.full_like(rows, self.rounds),
            converged=is_done & ~values.isnan().any(1),
            block_norms={n: block_norms[n] for n in is_near.nonzero()[:, 0].tolist()},
        )


def _solve(
    operator: Operator,
    starts: Tensor,
    goal: _Goal,
    first_product: Tensor | None = None,
    traces: bool = False,
) -> SingularValues:
    batch, band, size = starts.shape
    found = SingularValues(
        values=torch.zeros(batch, goal.k, dtype=torch.float64),
        vectors=starts.new_zeros(batch, goal.k, size),
        residual=torch.zeros(batch, dtype=torch.float64),
        iterations=torch.zeros(batch, dtype=torch.int64),
        converged=torch.zeros(batch, dtype=torch.bool),
    )
    recurrence = _Recurrence(operator, starts, first_product)
    rows, waiting = torch.arange(batch), torch.ones(batch, dtype=torch.bool)
    # With one start vector, the bound can be taken after every product. A GPU would stand idle.
    ends_on_halves, leading = band == 1 and starts.is_cpu, None
    while waiting.any():
        if recurrence.ends_round:
            recurrence.push(leading, goal.tolerance)
        else:
            recurrence.pull()
        if recurrence.rounds < goal.k or not (recurrence.ends_round or ends_on_halves):
            continue
        ritz = recurrence.ritz()
        judgement = recurrence.judged(ritz, goal)
        leading = ritz.mixtures[:, 0] if traces else None
        ending = waiting & (judgement.is_done | (recurrence.rounds >= goal.most_rounds))
        if not ending.any():
            continue
        result = recurrence.result(ending.nonzero()[:, 0], ritz, judgement, goal.tolerance)
        found.replace_rows(rows[ending], result)
        waiting &= ~ending
        # Dropping rows copies the others' bases, which pays once a tenth of the rows are idle.
        if 0 < waiting.double().mean() <= 0.9:
            recurrence.keep(waiting.nonzero()[:, 0])
            leading = None if leading is None else leading[waiting]
            rows, waiting = rows[waiting], waiting[waiting]
    return found


def top_singular_values(
    operator: Operator,
    starts: Tensor,
    tolerance: float,
    max_iterations: int,
    first_product: Tensor | None = None,
    traces: bool = False,
    margin: float = MARGIN,
) -> SingularValues:
    """The top k singular values of each operator, from k Gaussian `starts` (batch, k, n).

    A row has converged when the relative residuals of its k pairs are at most `tolerance`, and any
    higher value than its last is within `margin` of one that it found, but for `MISS_CHANCE`. A row
    whose products are not finite gets NaN. `first_product` is J·starts[:, 0], if the caller has it.
    `traces` asks for block norms, where they come free.
    """
    k = starts.shape[1]
    # What is new in a traced product is as small as the tolerance, so rounding grows by as much.
    traces = traces and k == 1 and tolerance**2 > _LEAST_NOISE * torch.finfo(starts.dtype).eps
    goal = _Goal(k, tolerance, margin, max_iterations)
    found = _solve(operator, starts[:, :_BAND], goal, first_product, traces)
    # A further copy of the k-th value would change nothing, so that one is left out.
    values = found.values[:, :-1]
    repeated = (values[:, 1:] > (1 - _REPEATED) * values[:, :-1]).any(1).nonzero()[:, 0]
    if len(repeated):
        rows = repeated.to(starts.device)
        found.replace_rows(repeated, _solve(operator.select(rows), starts[rows], goal))
    return found


def polished(
    operator: Operator,
    reduced: Operator,
    eps: float,
    starts: Tensor,
    tolerance: float,
    max_iterations: int,
    first_product: Tensor,
) -> SingularValues:
    """As `top_singular_values`, with most products by `reduced`, whose rounding is about `eps`.

    The rough solve keeps to half the margin and half the tolerance, which leaves the other halves
    to rounding. Its vectors are then finished on the exact operator. They are no random start, so
    the bound is the rough solve's, and stands only where the two operators are seen to agree. Any
    other row is solved again from the beginning.
    """
    rough_product = reduced.apply(starts[:, 0])
    aim = max(tolerance / 2, eps / 4)
    rough = top_singular_values(
        reduced, starts, aim, max_iterations, rough_product, margin=MARGIN / 2
    )
    is_usable = (rough.values > 0).to(starts.device)[:, :, None]
    goal = _Goal(starts.shape[1], tolerance, None, max_iterations)
    found = _solve(operator, torch.where(is_usable, rough.vectors, starts), goal)
    found.iterations.add_(rough.iterations)

    rounding = norms(rough_product - first_product, torch.float64) / norms(
        first_product, torch.float64
    )
    agrees = ((found.values / rough.values).log().abs() <= math.log1p(MARGIN / 2)).all(1)
    unproved = (~(rough.converged & agrees & (rounding.cpu() <= 16 * eps))).nonzero()[:, 0]
    if len(unproved):
        rows = unproved.to(starts.device)
        anew = (operator.select(rows), starts[rows], tolerance, max_iterations, first_product[rows])
        found.replace_rows(unproved, top_singular_values(*anew))
    return found
