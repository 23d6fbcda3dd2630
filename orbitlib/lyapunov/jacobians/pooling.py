"""One estimate of a spectrum from several probes, with its errors.

Each probe, with the values that were taken out before it, is an unbiased estimate of any sum
Σ f(σ). As it is uniform on the sphere, its variance is at most 2 Σ (f(σ) − mean)² over the values
that were left, and its own spectrum gives that sum too. So even one probe knows its error.

The entropy's kink at σ = 1 takes a long probe. But most of its scatter is that of the smooth
ln(1 + σ² / s²), which a short probe gives as well. So short probes correct the long ones, as a
control variate.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from orbitlib.lyapunov.jacobians.probes import Deflated, Probe

_ENTROPY, _COUNT, _SMOOTH, _SQUARE = range(4)
_DEVIATIONS = 2.1
"""In a 95% half-width. It is more than 1.96, as the variance is an estimate too."""
_SMOOTHNESS = 0.13
"""s, as a share of the largest value that is left. Below that, a short probe is too rough."""


class Pooled(NamedTuple):
    """`counts` of `values` (batch, nodes), and the `stable_rank`; then 95% half-widths.

    `avoidable_error` is the part of the entropy's `error` that more short probes would remove.
    """

    values: Tensor
    counts: Tensor
    stable_rank: Tensor
    error: Tensor
    avoidable_error: Tensor
    count_scatter: Tensor
    count_bias: Tensor
    rank_error: Tensor


def growth(values: Tensor, threshold: float) -> Tensor:
    """ln σ, for the values above the threshold."""
    return torch.where(values > threshold, values, 1.0).log()


def pooled(probes: list[Probe], deflated: Deflated) -> Pooled:
    """The first two axes of most tensors here are the probe and the row. The last has four sums:
    the entropy, the count above 1, the smooth function, and σ² / σ₁². What is `known` was taken
    out before a probe, and what is its `own` was left."""
    values, counts = (
        pad_sequence([getattr(probe, name).T for probe in probes]).permute(1, 2, 0)
        for name in ("values", "counts")
    )
    middles, halves, reach, taken, rounds, is_long = (
        torch.stack([getattr(probe, name) for probe in probes])
        for name in ("middles", "halves", "reach", "taken", "rounds", "is_long")
    )
    is_short = (rounds > 0) & ~is_long
    top = values.amax((0, 2))[:, None]
    s = (_SMOOTHNESS * _last(reach, is_long)[:, None]).clamp(min=1)

    def terms(sigmas: Tensor) -> Tensor:
        logs, smooth = growth(sigmas, deflated.threshold), (sigmas.hypot(s) / s).log()
        return torch.stack([logs, logs > 0, smooth, (sigmas / top).square()], -1)

    own_terms, known_terms = terms(values), terms(deflated.values)
    known_terms[:, :, _SQUARE] += (deflated.misfits / top).square()
    is_known = (torch.arange(deflated.values.shape[1]) < taken[:, :, None]).double()
    parts = counts[..., None] * own_terms
    own = parts.sum(2)
    totals = own + torch.einsum("prn,rns->prs", is_known, known_terms)

    means = own / counts.sum(2, keepdim=True).clamp(min=1)
    gaps, known_gaps = own_terms - means[:, :, None], known_terms - _last(means, is_long)[:, None]
    known = (is_known[..., None] * known_gaps).mT @ known_gaps
    # A probe may all but miss one of a few values. Its node still shows that the value is there.
    seen = torch.where(gaps[..., _SQUARE] > 0, counts.clamp(min=0.5), counts)
    spreads = (seen[..., None] * gaps).mT @ gaps + known
    # A probe's weight must not follow its own luck, so the last of its kind speaks for them all.
    latest = torch.where(
        is_long[..., None, None], _last(spreads, is_long), _last(spreads, is_short)
    )
    covariances = 2 * (latest - known)
    variances = covariances.diagonal(0, 2, 3).clamp(min=0)

    biases = torch.zeros_like(totals)
    biases[..., :2] = halves + (own[..., :2] - middles).abs().minimum(halves)
    biases[..., _ENTROPY] += (is_known * deflated.couplings).sum(2)
    # Radau's rule is below a logarithm's sum, and Gauss's above it.
    biases[..., _SMOOTH] = (parts[:, :, 1::2] - parts[:, :, ::2])[..., _SMOOTH].sum(2).abs()

    # The entropy is slope × smooth, from all probes, and the rest, from the long ones.
    last = _last(covariances, is_long)[:, _SMOOTH]
    slope = (last[:, _ENTROPY] / last[:, _SMOOTH]).nan_to_num(0, 0, 0).clamp(min=0)
    unit = torch.eye(4, dtype=torch.float64)
    rest = unit[_ENTROPY] - slope[:, None] * unit[_SMOOTH]

    def variance(mixtures: Tensor) -> Tensor:
        return (mixtures[..., None, :] @ covariances @ mixtures[..., None])[..., 0, 0].clamp(min=0)

    long = _weights(is_long, variance(rest), biases[..., _ENTROPY])
    smooth = _weights(rounds > 0, variances[..., _SMOOTH], biases[..., _SMOOTH])
    square = _weights(rounds > 0, variances[..., _SQUARE], biases[..., _SQUARE])
    mixtures = long[..., None] * rest + (slope * smooth)[..., None] * unit[_SMOOTH]
    scatter = _half_width(variance(mixtures))

    # The counts are tilted to take up the correction, so that the entropy stays a sum over them.
    logs, counts = own_terms[..., _ENTROPY], long[..., None] * counts
    correction = (mixtures * totals).sum((0, 2)) - (long * totals[..., _ENTROPY]).sum(0)
    tilt = (correction / (counts * logs.square()).sum((0, 2))).nan_to_num(0, 0, 0)
    counts *= (1 + tilt[:, None] * logs).clamp(min=0)
    return Pooled(
        values=torch.cat([deflated.values, *values], 1),
        counts=torch.cat([(long[..., None] * is_known).sum(0), *counts], 1),
        stable_rank=(square * totals[..., _SQUARE]).sum(0),
        error=(mixtures.abs() * biases).sum((0, 2)) + scatter,
        avoidable_error=scatter - _half_width(long.square() * variance(rest)),
        count_scatter=_half_width(long.square() * variances[..., _COUNT]),
        count_bias=(long * halves[..., _COUNT]).sum(0),
        rank_error=_half_width(square.square() * variances[..., _SQUARE]),
    )


def _last(each: Tensor, is_chosen: Tensor) -> Tensor:
    """Of each row, what its last chosen probe has."""
    places = (torch.arange(len(each))[:, None] * is_chosen).amax(0)
    return each[places, torch.arange(len(places))]


def _weights(is_used: Tensor, variances: Tensor, biases: Tensor) -> Tensor:
    """A bias counts for more than a deviation, since it does not average out."""
    weights = torch.where(is_used, 1 / (variances + (3 * biases).square() + 1e-12), 0.0)
    return weights / weights.sum(0)


def _half_width(variances: Tensor) -> Tensor:
    return _DEVIATIONS * variances.sum(0).sqrt()
