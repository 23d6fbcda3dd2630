"""Sums over all the singular values of a batch of operators, by stochastic Lanczos quadrature.

Each probe, with the values that were taken out before it, is an unbiased estimate of the whole
spectrum. A probe that is uniform on the sphere gives Σ f(σ) with a variance of at most
2 Σ (f(σ) − mean)², over the values that are left, and its own spectrum gives that sum too. So even
one probe knows its error, and a row is probed until the error is small.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from orbitlib.lyapunov.jacobians.operators import Operator, norms
from orbitlib.lyapunov.jacobians.probes import MOST_TAKEN, Deflated, Packed, Probe

ACCURACY = 0.05
"""The entropy's error, as a share of it, at which probing stops."""
DENSE_UP_TO = 256
"""With so few active outputs, one product for each costs no more than probes do."""
MOST_ROUNDS_IN_ALL = 2048
PAIRS = 64

_COUNT_ACCURACY = 0.1
_SQUARES_ERROR = 0.025
_SQUARES_PRODUCTS = range(8, 65, 8)
_NEGLIGIBLE = 5e-3  # nats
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


class _Estimate(NamedTuple):
    """`counts` of `values` (batch, nodes). `errors` (batch, 2) are those of the entropy and of the
    count above 1, and `norm` is the Frobenius norm."""

    values: Tensor
    counts: Tensor
    errors: Tensor
    norm: Tensor


def whole_spectrum(operator: Operator, random: Random, rounding: float = 0.0) -> WholeSpectrum:
    """`rounding` is the relative error of a product, if that is more than its float type's."""
    first = random(0)
    rounding = max(rounding, 32 * torch.finfo(first.dtype).eps)
    threshold = 1 + max(rounding, _LEAST_MARGIN)
    packed = Packed.of(operator, first)
    is_small, parts = packed.sizes <= DENSE_UP_TO, []
    small, large = is_small.nonzero()[:, 0], (~is_small).nonzero()[:, 0]
    if len(small):
        parts.append(_dense(packed.select(small), first.dtype))
    if len(large):
        deflated = Deflated(packed.select(large), first.dtype, threshold)
        parts.append(_probed(deflated, lambda n: random(n)[large.to(first.device)], threshold))
    sums = [
        _summed(part, packed.sizes[rows], rounding, threshold)
        for part, rows in zip(parts, filter(len, (small, large)), strict=True)
    ]
    order = torch.cat([small, large]).argsort()
    return WholeSpectrum(*(torch.cat(column)[order] for column in zip(*sums, strict=True)))


def _terms(values: Tensor, threshold: float) -> Tensor:
    """Each value's part in the entropy and in the count: (batch, 2, nodes)."""
    is_above = values > threshold
    return torch.stack([torch.where(is_above, values, 1.0).log(), is_above], 1)


def _dense(packed: Packed, dtype: torch.dtype) -> _Estimate:
    is_active = packed.is_active
    units = torch.eye(max(int(packed.sizes.max()), 1), is_active.shape[1], dtype=dtype)
    rows = torch.stack([packed.transpose(u * is_active) for u in units.to(is_active.device)], 1)
    triangle = torch.linalg.qr(rows.mT, mode="r").R.cpu().double()
    values = torch.linalg.svdvals(triangle.nan_to_num(0, 0, 0))
    values[~triangle.isfinite().flatten(1).all(1)] = torch.nan
    errors = values.new_zeros(len(values), 2)
    return _Estimate(values, torch.ones_like(values), errors, norms(values))


def _probed(deflated: Deflated, random: Random, threshold: float) -> _Estimate:
    batch = len(deflated.taken)
    probes: list[Probe] = []
    taken: list[Tensor] = []
    """For each probe: which values had been taken out before it, its spread, and so on."""
    totals, variances, biases = torch.zeros(3, 0, batch, 2, dtype=torch.float64)
    is_used = torch.zeros(0, batch, dtype=torch.bool)
    is_open = torch.ones(batch, dtype=torch.bool)
    squares = torch.zeros(0, batch, 2, dtype=torch.float64)
    while is_open.any():
        values, misfits = deflated.values, deflated.misfits
        known = _terms(values, threshold)
        coupling = torch.where(values > threshold, misfits / values * misfits / (values - 1), 0.0)
        taken.append(torch.arange(MOST_TAKEN) < deflated.taken[:, None])
        probe = deflated.probe(is_open.nonzero()[:, 0], random(1 + len(probes)), known.sum(2))
        probes.append(probe)

        terms, counts = _terms(probe.values, threshold), probe.counts[:, None]
        own = (terms * counts).sum(2)
        gaps = terms - (own / counts.sum(2).clamp(min=1))[:, :, None]
        spread = (torch.where(gaps > 0, counts.clamp(min=0.5), counts) * gaps.square()).sum(2)
        bias = probe.halves + (own - probe.middles).abs().minimum(probe.halves)
        bias[:, 0] += coupling.sum(1) / 2
        square = known.square().sum(2)
        squares = torch.cat([squares, square[None]])
        totals = torch.cat([totals, (own + known.sum(2))[None]])
        biases = torch.cat([biases, bias[None]])
        is_used = torch.cat([is_used, is_open[None]])
        latest = 2 * (spread + square - squares)
        variances = torch.where(is_open[:, None], latest, pad(variances, (0, 0, 0, 0, 0, 1)))

        weights = is_used / (variances + (3 * biases).square() + 1e-12)[:, :, 0]
        weights = (weights / weights.sum(0))[:, :, None]
        total = (weights * totals).sum(0)
        scatter = 1.96 * (weights.square() * variances).sum(0).sqrt()
        errors = (weights * biases).sum(0)
        errors[:, 0] += scatter[:, 0]
        is_rough = errors[:, 0] > (ACCURACY * total[:, 0]).clamp(min=_NEGLIGIBLE)
        is_rough |= scatter[:, 1] > _COUNT_ACCURACY * total[:, 1]
        is_open &= is_rough & (sum(each.rounds for each in probes) < MOST_ROUNDS_IN_ALL)
    counts = [weight * each.counts for weight, each in zip(weights, probes, strict=True)]
    return _Estimate(
        torch.cat([deflated.values, *(each.values for each in probes)], 1),
        torch.cat([(weights * torch.stack(taken)).sum(0), *counts], 1),
        errors,
        _norm(deflated, lambda n: random(-1 - n)),
    )


def _norm(deflated: Deflated, random: Random) -> Tensor:
    """With the leading values out, single products are good probes of the rest."""
    known = norms(torch.cat([deflated.values, deflated.misfits], 1))
    found, samples = torch.full_like(known, torch.nan), []
    is_open = torch.ones_like(known, dtype=torch.bool)
    for count in _SQUARES_PRODUCTS:
        samples += [deflated.squares(random(n)).hypot(known) for n in range(len(samples), count)]
        root = norms(torch.stack(samples, 1)) / count**0.5
        found[is_open] = root[is_open]
        is_open &= (torch.stack(samples) / root).square().std(0) > _SQUARES_ERROR * count**0.5
        if not is_open.any():
            break
    return found


def _summed(found: _Estimate, sizes: Tensor, rounding: float, threshold: float) -> WholeSpectrum:
    values, counts = found.values, found.counts
    entropy, expanding = (_terms(values, threshold) * counts[:, None]).sum(2).T
    # Rounding scales a value, and adds noise in proportion to the root mean square of them all.
    noise = (rounding * found.norm / sizes.clamp(min=1).sqrt())[:, None]
    least = values * (1 - (noise / values).square()).clamp(min=0).sqrt()
    blur = entropy - (_terms(least, threshold)[:, 0] * counts).sum(1)
    is_lost = (blur > ACCURACY / 5 * entropy) | ~(values.sum(1) + found.norm).isfinite()
    is_unsure = found.errors[:, 1] > expanding.clamp(min=1) / 2
    columns = WholeSpectrum(
        entropy=entropy,
        error=found.errors[:, 0] + blur + (threshold - 1) * expanding,
        expanding=torch.where(is_unsure, torch.nan, expanding),
        stable_rank=(found.norm / values.amax(1)).square(),
        density=_density(values, counts, threshold),
    )
    columns.forget(is_lost)
    return columns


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
