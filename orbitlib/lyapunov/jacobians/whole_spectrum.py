"""Sums over all the singular values of a batch of operators, by stochastic Lanczos quadrature.

A row is probed until its errors are small. One with few outputs is computed densely instead.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from orbitlib.lyapunov.jacobians.operators import Operator
from orbitlib.lyapunov.jacobians.packed import Packed
from orbitlib.lyapunov.jacobians.pooling import Pooled, growth, pooled
from orbitlib.lyapunov.jacobians.probes import Deflated, Probe

ACCURACY = 0.05
"""The entropy's error, as a share of it, at which probing stops."""
DENSE_UP_TO = 256
"""With so few active outputs, one product for each costs no more than probes do."""
MOST_ROUNDS_IN_ALL = 2048
PAIRS = 64

_COUNT_ACCURACY = 0.1
_RANK_ACCURACY = 0.06
_NEGLIGIBLE = 5e-3  # nats
_SHORT_PROBES_LEAVE = 0.85
"""Probes are short if enough of them would leave this share of the allowed error, or less."""
_LEAST_MARGIN = 1e-5
_LOG_DEPTH = 5.0
"""The density ends this far below ln σ₁, or below 0 if that is lower."""

Random = Callable[[int], Tensor]
"""The Gaussian vectors (batch, n) of that number, at any length."""


class WholeSpectrum(NamedTuple):
    """For each row, on the CPU. What the products' rounding hides is NaN.

    `entropy` is Σ max(ln σ, 0), and `error` its 95% half-width. `density` (batch, PAIRS, 2) has the
    mean ln σ and the count in each of some equal bins, of which one ends at 0.
    """

    entropy: Tensor
    error: Tensor
    expanding: Tensor
    stable_rank: Tensor
    density: Tensor

    def forget(self, rows: Tensor) -> None:
        for column in self:
            column[rows] = 0.0 if column is self.density else torch.nan


def whole_spectrum(operator: Operator, random: Random, rounding: float = 0.0) -> WholeSpectrum:
    """`rounding` is the relative error of a product, if that is more than its float type's."""
    first = random(0)
    rounding = max(rounding, 32 * torch.finfo(first.dtype).eps)
    packed = Packed.of(operator, first)
    is_small, parts = packed.sizes <= DENSE_UP_TO, []
    small, large = is_small.nonzero()[:, 0], (~is_small).nonzero()[:, 0]
    if len(small):
        parts.append(_dense(packed.select(small), first.dtype, rounding))
    if len(large):
        deflated = Deflated(packed.select(large), first.dtype, _threshold(rounding))
        parts.append(_probed(deflated, lambda n: random(n)[large.to(first.device)], rounding))
    order = torch.cat([small, large]).argsort()
    return WholeSpectrum(*(torch.cat(column)[order] for column in zip(*parts, strict=True)))


def _threshold(rounding: float) -> float:
    """Up to here a value counts as 1, so that an isometry's rounding expands nothing."""
    return 1 + max(rounding, _LEAST_MARGIN)


def _dense(packed: Packed, dtype: torch.dtype, rounding: float) -> WholeSpectrum:
    is_active = packed.is_active
    units = torch.eye(max(int(packed.sizes.max()), 1), is_active.shape[1], dtype=dtype)
    rows = [packed.transpose(u * is_active) for u in units.to(is_active.device)]
    # One matrix at a time, since QR copies it. A Gram matrix would square the rounding.
    triangles = [torch.linalg.qr(torch.stack(own).T, mode="r").R for own in zip(*rows, strict=True)]
    triangle = torch.stack(triangles).cpu().double()
    values = torch.linalg.svdvals(triangle.nan_to_num(0, 0, 0))
    values[~triangle.isfinite().flatten(1).all(1)] = torch.nan
    stable_rank = (values / values[:, :1]).square().sum(1)
    found = Pooled(values, torch.ones_like(values), stable_rank, *values.new_zeros(5, len(values)))
    return _summed(found, packed.sizes, rounding)


def _probed(deflated: Deflated, random: Random, rounding: float) -> WholeSpectrum:
    probes: list[Probe] = []
    is_open = is_long = torch.ones(len(deflated.taken), dtype=torch.bool)
    while is_open.any():
        probes.append(deflated.probe(is_open.nonzero()[:, 0], is_long, random(1 + len(probes))))
        found = pooled(probes, deflated)
        sums = _summed(found, deflated.packed.sizes, rounding)
        allowed = (ACCURACY * sums.entropy).clamp(min=_NEGLIGIBLE)
        is_count_rough = found.count_scatter > _COUNT_ACCURACY * sums.expanding
        # Rounding is judged by the stable rank, so even a row that seems lost waits for that.
        is_rough = (sums.error > allowed) | (found.rank_error > _RANK_ACCURACY * found.stable_rank)
        has_time = sum(probe.rounds for probe in probes) < MOST_ROUNDS_IN_ALL
        is_open = is_open & (is_rough | is_count_rough) & has_time
        least_error = sums.error - found.avoidable_error
        is_long = is_open & (is_count_rough | (least_error > _SHORT_PROBES_LEAVE * allowed))
    return sums


def _summed(found: Pooled, sizes: Tensor, rounding: float) -> WholeSpectrum:
    values, counts, threshold = found.values, found.counts, _threshold(rounding)
    logs = growth(values, threshold)
    entropy, expanding = (logs * counts).sum(1), ((logs > 0) * counts).sum(1)
    # Rounding scales a value, and adds noise in proportion to the root mean square of them all.
    noise = rounding * values.amax(1) * (found.stable_rank / sizes).sqrt()
    least = values * (1 - (noise[:, None] / values).square()).clamp(min=0).sqrt()
    blur = ((logs - growth(least, threshold)) * counts).sum(1) + rounding * expanding
    sums = WholeSpectrum(
        entropy=entropy,
        error=found.error + blur,
        expanding=torch.where(found.count_bias > expanding.clamp(min=1) / 4, torch.nan, expanding),
        stable_rank=found.stable_rank.clone(),
        density=_density(values, counts, threshold),
    )
    sums.forget((blur > ACCURACY / 5 * entropy) | ~(values.sum(1) + found.error).isfinite())
    return sums


def _density(values: Tensor, counts: Tensor, threshold: float) -> Tensor:
    logs = torch.where(values > threshold, values, values.clamp(max=1)).log()
    top = logs.amax(1, keepdim=True)
    width = (top.clamp(min=0) + _LOG_DEPTH) / (PAIRS - 1)
    bins = (logs / width).ceil() - (top / width).ceil() + PAIRS - 1
    is_inside = bins >= 0
    bins, logs, counts = (torch.where(is_inside, each, 0.0) for each in (bins, logs, counts))
    totals, sums = (
        logs.new_zeros(len(logs), PAIRS).scatter_add_(1, bins.long(), each)
        for each in (counts, counts * logs)
    )
    return torch.stack([torch.where(totals > 0, sums / totals, 0.0), totals], 2)
