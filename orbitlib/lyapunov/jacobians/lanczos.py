"""The largest singular values of a batch of operators, by banded Golub–Kahan–Lanczos.

From b start vectors, round j takes uⱼ from J·vⱼ and vⱼ₊ᵦ from Jᵀ·uⱼ, each orthogonalised against
all before it. With M[i, l] = uᵢᵀ J vₗ, a singular triple (p, σ, q) of M's leading square gives
J·Vq = σ·Up exactly, and the b columns beyond the square give ‖Jᵀ·Up − σ·Vq‖ for nothing.

A band of b vectors sees at most b copies of a repeated value, while a narrow band converges in
fewer rounds. So the band is two wide, and is widened to k only where two values come out equal.

The caller needs one more pass, for the leading vector's norm after each block. With a band of one,
that pass can end every round: a triple of all of M gives Jᵀ·Up = σ·Vq exactly, and J·Vq then gives
‖J·Vq − σ·Up‖, the norms and, should the residual be too large, the next u.
"""

from __future__ import annotations

from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.nn.functional import pad

from orbitlib.lyapunov.jacobians.operators import Operator, Traceable

_BAND = 2
_NOISE = 32  # in units of eps·σ₁: anything shorter is rounding, and counts as zero


@dataclass(frozen=True)
class SingularValues:
    """`values` (batch, k), descending; `vectors` (batch, k, n); the rest are (batch,).

    The vectors stay on the operator's device, and everything else is on the CPU. `block_norms` has
    each row's, of its leading vector, if the solver came by them.
    """

    values: Tensor
    vectors: Tensor
    residual: Tensor
    iterations: Tensor
    block_norms: dict[int, Tensor] = field(default_factory=dict)

    def replace_rows(self, rows: Tensor, other: SingularValues) -> None:
        """Take those rows from a further solve, adding up the rounds spent."""
        self.values[rows] = other.values
        self.vectors[rows.to(self.vectors.device)] = other.vectors
        self.residual[rows] = other.residual
        self.iterations[rows] += other.iterations


class _Basis:
    """Orthonormal vectors for each row of a batch. A row whose space is used up gets zeros."""

    def __init__(self, like: Tensor) -> None:
        self._vectors = like.new_empty(len(like), 12, like.shape[1])
        self.count = 0

    @property
    def vectors(self) -> Tensor:
        return self._vectors[:, : self.count]

    def keep(self, rows: Tensor) -> None:
        self._vectors = self._vectors[rows]

    def extend(self, vector: Tensor, scale: Tensor) -> Tensor:
        """Append what is new in `vector`, and return its coefficients in the longer basis.

        What is mere rounding beside `scale`, or beside the vector itself, is not new.
        """
        known = self.vectors
        coefficients = vector.new_zeros(len(vector), 1, self.count)
        rest = vector[:, None]
        for _ in range(2 if self.count else 0):
            overlap = rest @ known.mT
            rest = torch.baddbmm(rest, overlap, known, alpha=-1)
            coefficients += overlap
        length = _length(rest[:, 0])
        scale = torch.maximum(scale, _length(coefficients[:, 0]))
        length = torch.where(length <= _NOISE * torch.finfo(scale.dtype).eps * scale, 0.0, length)
        if self.count == self._vectors.shape[1]:
            self._vectors = torch.cat([known, torch.empty_like(known[:, : self.count // 2])], 1)
        inverse = torch.where(length == 0, 0.0, 1 / length)
        torch.mul(rest[:, 0], inverse[:, None], out=self._vectors[:, self.count])
        self.count += 1
        return torch.cat([coefficients[:, 0], length[:, None]], 1)


def _length(vectors: Tensor) -> Tensor:
    # Squares leave float32's range long before the entries of a deep product do.
    return torch.linalg.vector_norm(vectors, dim=1, dtype=torch.float64).to(vectors.dtype)


def _ritz(projected: Tensor, k: int, noise: float) -> tuple[Tensor, Tensor, Tensor]:
    """The top k values, their right coefficients, and the largest relative residual."""
    rounds = projected.shape[1]
    broken = ~projected.isfinite().all(2).all(1)
    projected = torch.where(broken[:, None, None], 0.0, projected)
    left, values, right = torch.linalg.svd(projected[:, :, :rounds])
    values = values[:, :k]
    misfit = (left[:, :, :k].mT @ projected[:, :, rounds:]).norm(dim=2)
    zero = values <= noise * values[:, :1]
    residual = torch.where(zero, 0.0, misfit / values).amax(1)
    values = torch.where(zero, 0.0, values)
    values[broken], residual[broken] = torch.nan, torch.nan
    return values, right[:, :k], residual


def _half_round(
    operator: Traceable,
    left: _Basis,
    right: _Basis,
    scale: Tensor,
    projected: Tensor,
    tolerance: float,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """As `_ritz` for one value, and the block norms. Rows that have not met the tolerance take the
    triple of all of M instead, and are judged by its product, which extends `left`."""
    noise = _NOISE * torch.finfo(scale.dtype).eps
    values, mixtures, residual = _ritz(projected, 1, noise)
    mixtures, goes_on = pad(mixtures, (0, 1)), residual > tolerance
    values[goes_on], mixtures[goes_on], _ = _ritz(pad(projected[goes_on], (0, 0, 0, 1)), 1, noise)
    product, block_norms = operator.trace((mixtures.to(scale) @ right.vectors)[:, 0])
    misfit = left.extend(product, scale).cpu() - pad((mixtures @ projected.mT)[:, 0], (0, 1))
    residual = torch.where(goes_on, misfit.norm(dim=1) / values[:, 0], residual)
    values[residual.isnan()] = torch.nan
    return values, mixtures, residual, block_norms.cpu()


def _solve(
    operator: Operator,
    starts: Tensor,
    k: int,
    tolerance: float,
    max_iterations: int,
    first_product: Tensor | None = None,
    traces: bool = False,
) -> SingularValues:
    batch, band, size = starts.shape
    noise = _NOISE * torch.finfo(starts.dtype).eps
    found = SingularValues(
        values=torch.zeros(batch, k, dtype=torch.float64),
        vectors=starts.new_zeros(batch, k, size),
        residual=torch.zeros(batch, dtype=torch.float64),
        iterations=torch.zeros(batch, dtype=torch.int64),
    )
    right = _Basis(starts[:, 0])
    scale = starts.new_zeros(batch)
    for start in starts.unbind(1):
        right.extend(start, scale)
    product = operator.apply(right.vectors[:, 0]) if first_product is None else first_product
    left = _Basis(product)
    left.extend(product, scale)
    projected = torch.zeros(batch, 0, band, dtype=torch.float64)
    rows = torch.arange(batch)
    waiting = torch.ones(batch, dtype=torch.bool)

    for rounds in range(1, max(max_iterations, k) + 1):
        if left.count < rounds:
            left.extend(operator.apply(right.vectors[:, rounds - 1]), scale)
        coefficients = right.extend(operator.transpose(left.vectors[:, -1]), scale)
        scale = torch.maximum(scale, coefficients.abs().amax(1))

        # Unless it traces, this copy is the round's only wait for the device.
        projected = pad(projected, (0, 1, 0, 1))
        projected[:, -1] = coefficients.cpu()
        if rounds < k:
            continue
        if traces and isinstance(operator, Traceable):
            # A row that runs out of rounds ends on a whole one, as it does on every back end.
            enough = tolerance if rounds < max_iterations else torch.inf
            values, mixtures, residual, block_norms = _half_round(
                operator, left, right, scale, projected, enough
            )
            found.block_norms.update(zip(rows[waiting].tolist(), block_norms[waiting], strict=True))
        else:
            values, mixtures, residual = _ritz(projected, k, noise)
        done = waiting & (~(residual > tolerance) | (rounds >= max_iterations))
        if not done.any():
            continue
        vectors = mixtures.to(starts) @ right.vectors[:, : mixtures.shape[2]]
        finished = SingularValues(
            values[done],
            vectors[done.to(starts.device)],
            residual[done],
            torch.full_like(rows[done], rounds),
        )
        found.replace_rows(rows[done], finished)
        waiting &= ~done
        if not waiting.any():
            break
        # Dropping rows copies the others' bases, which pays once a tenth of the rows are idle.
        if waiting.double().mean() <= 0.9:
            keep = waiting.nonzero()[:, 0].to(starts.device)
            operator, scale = operator.select(keep), scale[keep]
            left.keep(keep)
            right.keep(keep)
            projected, rows, waiting = projected[waiting], rows[waiting], waiting[waiting]
    return found


def top_singular_values(
    operator: Operator,
    starts: Tensor,
    tolerance: float,
    max_iterations: int,
    first_product: Tensor | None = None,
    traces: bool = False,
) -> SingularValues:
    """The top k singular values of each operator, from k random unit `starts` (batch, k, n).

    A row stops when ‖Jᵀu − σv‖ / σ and ‖Jv − σu‖ / σ, of which one is zero, are at most `tolerance`
    for its k pairs. A row whose products are not finite gets NaN. `first_product` is
    J·starts[:, 0], if the caller has it. `traces` asks for block norms, where they come free.
    """
    k = starts.shape[1]
    # What is new in a traced product is as small as the residual, so rounding grows by 1/tolerance.
    traces = traces and k == 1 and tolerance**2 > _NOISE * torch.finfo(starts.dtype).eps
    band = starts[:, :_BAND]
    found = _solve(operator, band, k, tolerance, max_iterations, first_product, traces)
    # A further copy of the k-th value would change nothing, so that one is left out.
    values = found.values[:, :-1]
    resolution = max(tolerance / 10, 1e3 * torch.finfo(starts.dtype).eps)
    repeated = (values[:, 1:] > (1 - resolution) * values[:, :-1]).any(1).nonzero()[:, 0]
    if len(repeated):
        rows = repeated.to(starts.device)
        wide = _solve(operator.select(rows), starts[rows], k, tolerance, max_iterations)
        found.replace_rows(repeated, wide)
    return found


def polish(
    operator: Operator, rough: SingularValues, spare: Tensor, tolerance: float, max_iterations: int
) -> SingularValues:
    """Check a reduced-precision result on the exact operator, and go on until it passes.

    Where the rough solve overflowed or underflowed, the solve begins again from `spare`.
    """
    usable = (rough.values > 0).to(spare.device)[:, :, None]
    starts = torch.where(usable, rough.vectors, spare)
    exact = _solve(operator, starts, spare.shape[1], tolerance, max_iterations)
    exact.iterations.add_(rough.iterations)
    return exact
