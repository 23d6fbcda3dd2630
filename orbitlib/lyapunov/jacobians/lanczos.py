"""The largest singular values of a batch of operators, by banded Golub–Kahan–Lanczos.

From b start vectors, round j takes uⱼ from J·vⱼ and vⱼ₊ᵦ from Jᵀ·uⱼ, each orthogonalised against
all before it. With M[i, l] = uᵢᵀ J vₗ, a singular triple (p, σ, q) of M's leading square gives
J·Vq = σ·Up exactly, and the b columns beyond the square give ‖Jᵀ·Up − σ·Vq‖ for nothing.

A band of b vectors sees at most b copies of a repeated value, while a narrow band converges in
fewer rounds. So the band is two wide, and is widened to k only where two values come out equal.
"""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from orbitlib.lyapunov.jacobians.operators import Operator

_BAND = 2
_NOISE = 32  # in units of eps·σ₁: anything shorter is rounding, and counts as zero


@dataclass(frozen=True)
class SingularValues:
    """`values` (batch, k), descending; `vectors` (batch, k, n); the rest are (batch,).

    The vectors stay on the operator's device, and everything else is on the CPU.
    """

    values: Tensor
    vectors: Tensor
    residual: Tensor
    iterations: Tensor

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


def _solve(
    operator: Operator,
    starts: Tensor,
    k: int,
    tolerance: float,
    max_iterations: int,
    first_product: Tensor | None = None,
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
    projected = torch.zeros(batch, 0, band, dtype=torch.float64)
    rows = torch.arange(batch)
    waiting = torch.ones(batch, dtype=torch.bool)

    for rounds in range(1, max(max_iterations, k) + 1):
        if rounds > 1:
            product = operator.apply(right.vectors[:, rounds - 1])
        left.extend(product, scale)
        coefficients = right.extend(operator.transpose(left.vectors[:, -1]), scale)
        scale = torch.maximum(scale, coefficients.abs().amax(1))

        # The round is over, and this copy is its only wait for the device.
        projected = torch.nn.functional.pad(projected, (0, 1, 0, 1))
        projected[:, -1] = coefficients.cpu()
        if rounds < k:
            continue
        values, mixtures, residual = _ritz(projected, k, noise)
        done = waiting & (~(residual > tolerance) | (rounds >= max_iterations))
        if not done.any():
            continue
        vectors = mixtures.to(starts) @ right.vectors[:, :rounds]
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
) -> SingularValues:
    """The top k singular values of each operator, from k random unit `starts` (batch, k, n).

    A row stops when max ‖Jᵀu − σv‖ / σ over its k pairs is at most `tolerance`. A row whose
    products are not finite gets NaN. `first_product` is J·starts[:, 0], if the caller has it.
    """
    k = starts.shape[1]
    found = _solve(operator, starts[:, :_BAND], k, tolerance, max_iterations, first_product)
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
