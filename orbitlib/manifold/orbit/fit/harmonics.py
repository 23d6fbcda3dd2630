"""A Fourier series through the points, with each point's angles as further unknowns.

Each wave's amplitudes have a Gaussian prior, whose width is learnt (automatic relevance
determination). That drops idle waves, bridges gaps smoothly, and settles how time runs along the
orbit: of all the ways, the one with the sparsest spectrum is the motion that made the points.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from orbitlib.manifold.orbit.fit.isometry import isometric_angles
from orbitlib.manifold.orbit.fit.residuals import Residuals, geometric_mean
from orbitlib.manifold.orbit.fit.sketch import StepBudget
from orbitlib.manifold.orbit.model.decoder import project
from orbitlib.manifold.orbit.model.waves import Waves, harmonics_to, states_at

_MOST_WAVES = 500
_LOW_HARMONICS = {1: 32, 2: 5, 3: 2}
"""By the number of flows: harmonics up to this one are always candidates."""
_COARSE = 0.3
"""The error of a first series, as a share of the smallest circle's radius."""
_FEW_WAVES = 64
"""Below this many waves a step costs little, and each round takes two."""
_ROUNDS = 24
_EXACT = 1e-6
_CLOSE = 1e-3
"""A close enough error for 200 waves. Fewer cost less, and must come closer."""
_LEAST_PENALTY = 1e-9
"""Over half a turn, waves are nearly dependent. Their amplitudes must not dwarf their sum."""


@dataclass(frozen=True)
class Series:
    """Waves of whole harmonics, the points' angles on them, and each wave's ridge penalty."""

    waves: Waves
    angles: Tensor
    penalties: Tensor
    weights: Tensor
    surprise: float
    """Minus the log of the evidence, which is the points' likelihood over all amplitudes."""


@dataclass(frozen=True)
class Sample:
    """Float64 working points to fit, and held-out ones with their distances from the axes."""

    points: Tensor
    held_out: Tensor
    heights: Tensor

    @property
    def chance(self) -> float:
        """The share by which two equally good fits may differ on the held-out points."""
        return len(self.held_out) ** -0.5

    def residuals(self, series: Series) -> Residuals:
        waves, angles = series.waves, series.angles
        lengths = waves.locate(self.held_out, waves.spaced(angles))[1].hypot(self.heights)
        return Residuals.of(self.points, waves(angles), angles.shape[1], lengths)

    def is_enough(self, series: Series, left: Residuals) -> bool:
        """Whether it is as close as these axes allow, or so close that more waves cost too much."""
        count = len(series.penalties)
        close = _EXACT if count < _FEW_WAVES else _CLOSE * (count / 200) ** 2
        return left.error < max(close, 1.1 * geometric_mean(self.heights))

    def widened(self, series: Series) -> Series:
        return _widened(self.points, series, min(int(0.45 * len(self.points)), _MOST_WAVES))


def fit_series(
    sample: Sample, series: Series, give_up_at: float, budget: StepBudget
) -> tuple[Series, Residuals]:
    """Move the angles and add waves in turn, until the held-out points stop coming closer.

    A series that stalls with an error above `give_up_at` gets no second try.
    """
    points, stalls = sample.points, 0
    best, least = series, sample.residuals(series)
    for _ in range(budget.grant(_ROUNDS)):
        budget.taken += 1
        series = _moved(points, series)
        if len(series.penalties) < _FEW_WAVES:
            series = _moved(points, series)
        left = sample.residuals(series := located(points, sample.widened(series)))
        gain = left.gain_over(least)
        stalls = 0 if gain > 0.03 else stalls + 1
        if gain > 0:
            best, least = series, left
        if sample.is_enough(best, least) or stalls == (1 if least.error > give_up_at else 2):
            break
    if least.error < give_up_at and (even := _evened(points, best)) is not best:
        left = sample.residuals(even := sample.widened(even))
        if left.gain_over(least) > -sample.chance:
            return even, left
    return best, least


def first_series(points: Tensor, angles: Tensor) -> Series:
    """A series for the angles of the points' cells, with just enough waves to have their shape.

    Fewer would pull the angles astray, and more would keep every flaw of this first guess.
    """
    harmonics, most = torch.eye(angles.shape[1]).to(angles), len(angles.unique(dim=0)) // 4
    ones = torch.ones_like(angles[:, 0])
    series = _regressed(points, angles, ones, harmonics, ones[: len(harmonics)] * 1e-3)
    for _ in range(8):
        before, series = len(series.penalties), _widened(points, series, most)
        left = project(series.waves, points[:500], angles[:500], 1)[1].median()
        is_shaped = left < _COARSE * series.waves.derivative_sizes(1).min().clamp(max=1)
        if is_shaped or len(series.penalties) < 1.1 * before:
            break
    return _evened(points, located(points, series))


def located(points: Tensor, series: Series) -> Series:
    """The series with these points' angles, and weights that keep far ones from pulling it."""
    angles, lengths = series.waves.locate(points, series.waves.spaced(series.angles))
    typical = 2 * lengths.median() + _EXACT
    return replace(series, angles=angles, weights=(typical / lengths).clamp(max=1))


def refitted(points: Tensor, series: Series) -> Series:
    """The same waves, with amplitudes for `points`, which may have further axes."""
    harmonics = series.waves.frequencies
    return _regressed(points, series.angles, series.weights, harmonics, series.penalties)


def _design(angles: Tensor, weights: Tensor, harmonics: Tensor) -> Tensor:
    """The waves at these angles, less their weighted means, times the roots of the weights."""
    states = states_at(angles, harmonics)
    return (states - weights @ states / weights.sum()) * weights.sqrt()[:, None]


def _regressed(
    points: Tensor, angles: Tensor, weights: Tensor, harmonics: Tensor, penalties: Tensor
) -> Series:
    """Ridge regression, with MacKay's updates of the penalties. Idle waves are dropped."""
    design, centre = _design(angles, weights, harmonics), weights @ points / weights.sum()
    targets = (points - centre) * weights.sqrt()[:, None]
    gram, matches, total = design.T @ design, design.T @ targets, targets.square().sum()
    # In few axes, chance alone often gives an idle wave twice its expected power.
    caution = 1 + 2 / points.shape[1] ** 0.5
    for remaining in reversed(range(4)):
        factor = torch.linalg.cholesky(gram + penalties.repeat(2).diag())
        amplitudes = (inverse := torch.cholesky_inverse(factor)) @ matches
        if not remaining:
            break
        powers = amplitudes.square().sum(dim=1).reshape(2, -1).sum(dim=0)
        freedoms = 2 - penalties * inverse.diagonal().reshape(2, -1).sum(dim=0)
        left = (total - (amplitudes * matches).sum() - penalties @ powers).clamp(min=1e-11 * total)
        noise = caution * left / (len(points) - freedoms.sum()).clamp(min=1)
        penalties = (noise * freedoms / (powers + 1e-30)).clamp(min=_LEAST_PENALTY * len(points))
        is_kept = freedoms >= min(0.2, float(freedoms.max()))
        harmonics, penalties, rows = harmonics[is_kept], penalties[is_kept], is_kept.repeat(2)
        design, gram, matches = design[:, rows], gram[rows][:, rows], matches[rows]
    level = centre - weights @ states_at(angles, harmonics) @ amplitudes / weights.sum()
    cost = (targets - design @ amplitudes).square().sum()
    cost += penalties.repeat(2) @ amplitudes.square().sum(dim=1) + 1e-30
    surprise = len(points) * cost.log() + 2 * (
        factor.diagonal().log().sum() - penalties.log().sum()
    )
    return Series(Waves(harmonics, amplitudes, level), angles, penalties, weights, float(surprise))


def _widened(points: Tensor, series: Series, most: int) -> Series:
    """The series with the further harmonics that are strongest in its residuals, up to `most`."""
    angles, weights, known = series.angles, series.weights, series.waves.frequencies
    candidates = _candidates(known[series.penalties.argsort()])
    # Higher harmonics than so few points resolve would pass for lower ones.
    candidates = candidates[candidates.abs().amax(dim=1) <= most]
    gaps = ((points - series.waves(angles)) * weights[:, None]).float()
    spectrum = states_at(angles.float(), candidates.float()).T @ gaps
    powers = spectrum.square().sum(dim=1).reshape(2, -1).sum(dim=0).double()
    count = min(len(known) + 4 * known.shape[1], most - len(known), len(candidates))
    powers, rows = powers.topk(max(count, 0))
    # In noise, a harmonic's power is the residuals' sum of squares, give or take the `scatter`.
    ratios = powers / (gaps.square().sum() + 1e-30)
    spread = gaps.T @ gaps
    scatter = spread.norm() / (spread.trace() + 1e-30)
    is_new = ratios > 1 + 3 * scatter + 3 * scatter**2
    penalties = torch.cat([series.penalties, len(points) / 2 / ratios[is_new]])
    harmonics = torch.cat([known, candidates[rows[is_new]]])
    return _regressed(points, angles, weights, harmonics, penalties)


def _candidates(known: Tensor) -> Tensor:
    """Low harmonics, and sums and differences of `known` ones, which come strongest first."""
    dim, sums = known.shape[1], known[:, None] + torch.cat([known[:12], -known[:12]])
    every = torch.cat([harmonics_to(_LOW_HARMONICS[dim], dim), sums.flatten(0, 1)])
    # A harmonic and its opposite are one wave, and share the size of their code.
    digits = 10_000.0 ** torch.arange(dim).to(known)
    codes = every @ digits
    is_new = ~torch.isin(codes.abs(), (known @ digits).abs()) & (codes != 0)
    return (every * codes.sign()[:, None])[is_new].unique(dim=0)


def _evened(points: Tensor, series: Series) -> Series:
    """The series under `isometric_angles`, if it has those."""
    if (angles := isometric_angles(series.waves, series.angles)) is None:
        return series
    return located(points, refitted(points, replace(series, angles=angles)))


def _moved(points: Tensor, series: Series) -> Series:
    """A Gauss–Newton step of all angles at once, with the amplitudes eliminated.

    Fitting amplitudes and angles in turn would take hundreds of rounds to even out a slow warp of
    time, since each nearly makes up for the other. Conjugate gradients take tens of products.
    """
    series = refitted(points, series)
    roots, harmonics = series.weights.sqrt()[:, None], series.waves.frequencies
    design = _design(series.angles, series.weights, harmonics)
    factor = torch.linalg.cholesky(design.T @ design + series.penalties.repeat(2).diag())
    absorbed = torch.linalg.solve_triangular(factor, design.T, upper=False)
    places, tangents = series.waves.linearise(series.angles)
    gaps, states = (points - places) * roots, states_at(series.angles, harmonics) * roots
    # Points that spread into a gap win the series freedom, for which the evidence charges them.
    leverages = torch.linalg.solve_triangular(factor.T, absorbed, upper=True).T
    charges = torch.stack([(leverages * field(states)).sum(1) for field in series.waves.fields], 1)
    noise = gaps.square().sum() / (len(points) - absorbed.square().sum()).clamp(min=1)
    pulls = (tangents * gaps[:, None]).sum(dim=2) - noise * charges
    absorbed = torch.cat([absorbed, roots.T / roots.norm()]).float()
    # In the basis of each point's unit tangents, the system is the identity less a projection.
    metric = tangents @ tangents.mT
    metric += 1e-4 * metric.mean(dim=0).trace() * torch.eye(metric.shape[1]).to(metric)
    whitening = torch.linalg.inv(torch.linalg.cholesky(metric))
    units = (whitening @ tangents).float()

    def along(vectors: Tensor) -> Tensor:
        return (units * vectors[:, None]).sum(dim=2)

    residual = (whitening @ pulls[:, :, None])[:, :, 0].float()
    step, direction, size = 0 * residual, residual, residual.square().sum()
    enough = 1e-4 * size
    for _ in range(20):
        if size <= enough:
            break
        motion = (units * direction[:, :, None]).sum(dim=1)
        image = along(motion - absorbed.T @ (absorbed @ motion)) + 1e-4 * direction
        rate = size / (direction * image).sum()
        step, residual, before = step + rate * direction, residual - rate * image, size
        size = residual.square().sum()
        direction = residual + size / before * direction
    change = (whitening.mT @ (step.double() / roots)[:, :, None])[:, :, 0]
    for share in (1, 0.3):
        trial = refitted(points, replace(series, angles=series.angles + share * change))
        if trial.surprise < series.surprise:
            return trial
    return series
