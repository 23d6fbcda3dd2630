"""The paper's excess-risk bound (Theorems 2 and 3), up to its unknown absolute constant.

These numbers show how the bound scales. For a guarantee, see `held_out_bound`.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike
from scipy.optimize import brentq, minimize
from scipy.special import logsumexp, softmax

from orbitlib.errors import InputError, check_positive

_DEPTHS = np.linspace(0, 60, 2401)
"""The entropy integral is taken over δ = D e^{−depth}."""

_LARGEST_EXPONENT = 600
_STAKES = (0.999, *0.5 ** np.arange(1, 10))
"""Bold stakes suit errors far below the ceiling; cautious ones suit many, widely spread errors."""


@dataclass(frozen=True)
class Covering:
    """A set that (size / δ)^parameters balls of radius δ cover."""

    parameters: int
    size: float

    def __post_init__(self) -> None:
        _check_sizes(parameters=self.parameters, size=self.size)


@dataclass(frozen=True)
class ModelClass:
    """What Theorem 3 needs to know of a class of reconstruction maps.

    One flow takes points r apart to at most β̄(r) = min(r e^growth, r + drift) apart.

    Attributes:
        dim: m.
        encoders, fields, origins: The coverings of 𝒜, ℱ and K.
        diameter: D, of the set K̃ that holds every flow; also the ceiling B on the loss.
        speed: L₀, a bound on |f|.
        memory: B̄, how far a flow's end moves for each unit of change in its field.
    """

    dim: int
    encoders: Covering
    fields: Covering
    origins: Covering
    diameter: float
    speed: float
    memory: float
    growth: float = 0.0
    drift: float = math.inf

    def __post_init__(self) -> None:
        _check_sizes(dim=self.dim, diameter=self.diameter, speed=self.speed, memory=self.memory)

    @classmethod
    def stable(
        cls,
        dim: int,
        columns: int,
        radius: float,
        encoders: Covering,
        fields: Covering,
        speed: float,
        contraction: float,
    ) -> ModelClass:
        """Example 1: times in [0, T], |f| ≤ speed, and Df + Dfᵀ ⪯ −2 · contraction · I."""
        _check_sizes(columns=columns, radius=radius, speed=speed, contraction=contraction)
        # A contracting flow slows as e^{−λt}, so it travels at most L₀/λ however long it runs.
        reach = radius + dim * speed / contraction
        origins = Covering(columns, radius)
        return cls(dim, encoders, fields, origins, 2 * reach, speed, 1 / contraction)

    @classmethod
    def affine(
        cls, dim: int, columns: int, radius: float, encoders: Covering, max_time: float
    ) -> ModelClass:
        """Example 2: f(x) = Ax + u with ‖A‖ ≤ 1 and |u| ≤ 1, and |times| ≤ max_time."""
        _check_sizes(columns=columns, radius=radius, max_time=max_time)
        reach = (radius + 1) * _exp(dim * max_time)
        fields, origins = Covering(columns**2 + columns, reach + 1), Covering(columns, radius)
        memory = math.expm1(max_time)
        return cls(dim, encoders, fields, origins, 2 * reach, reach + 1, memory, max_time)

    @classmethod
    def recurrent(
        cls, dim: int, columns: int, radius: float, encoders: Covering, max_time: float
    ) -> ModelClass:
        """Example 3: f(x) = σ(Ax + u) with |σ| ≤ 1, and otherwise as `affine`."""
        _check_sizes(columns=columns, radius=radius, max_time=max_time)
        reach = radius + dim * max_time
        fields, origins = Covering(columns**2 + columns, reach + 1), Covering(columns, radius)
        memory = _exp(max_time) - 1
        return cls(dim, encoders, fields, origins, 2 * reach, 1.0, memory, max_time, 2 * max_time)


def rademacher_bound(family: ModelClass, count: int, constant: float = 1.0) -> float:
    """Theorem 3 for `count` points. The paper leaves the absolute `constant` unknown."""
    _check_sizes(count=count, constant=constant)
    scales = math.log(family.diameter) - _DEPTHS
    m, memory = family.dim, math.log(family.memory)
    through_all = _largest_nudge(family, scales, range(m))
    terms = [
        (m, family.encoders, through_all - memory - math.log(family.speed)),
        (m, family.fields, through_all - memory),
        (1, family.origins, _largest_nudge(family, scales, range(m, m + 1))),
    ]

    def integral(logits: np.ndarray) -> float:
        entropy = np.zeros_like(_DEPTHS)
        for share, (copies, covering, radii) in zip(softmax([0, *logits]), terms, strict=True):
            radius = np.interp(_DEPTHS - math.log(share), _DEPTHS, radii)
            entropy += copies * covering.parameters * (math.log(covering.size) - radius).clip(min=0)
        return float(np.trapezoid(np.sqrt(entropy) * np.exp(-_DEPTHS), _DEPTHS))

    # Any shares γ give a valid bound, so an inexact infimum errs on the safe side.
    least = minimize(integral, np.zeros(2), method="Powell", bounds=[(-12, 12)] * 2).fun
    return constant * family.diameter * min(float(least), integral(np.zeros(2))) / math.sqrt(count)


def excess_risk_bound(
    family: ModelClass, count: int, confidence: float = 0.95, constant: float = 1.0
) -> float:
    """Theorem 2: 4 ℛ + B √(2 ln(1/δ) / n), with ℛ from Theorem 3 and δ = 1 − confidence."""
    if not 0 < confidence < 1:
        raise InputError(f"confidence={confidence!r} is unusable. Give a number between 0 and 1.")
    complexity = rademacher_bound(family, count, constant)
    return 4 * complexity + family.diameter * math.sqrt(-2 * math.log1p(-confidence) / count)


def _largest_nudge(family: ModelClass, scales: np.ndarray, powers: range) -> np.ndarray:
    """ln r for the largest r with Σ β̄ʲ(r) ≤ δ over j in `powers`, at each ln δ in `scales`."""
    low, high = scales - family.dim * family.growth - math.log(family.dim), scales
    for _ in range(48):
        gap = middle = (low + high) / 2
        total = np.full_like(scales, -np.inf)
        for power in range(powers.stop):
            total = np.logaddexp(total, gap) if power in powers else total
            gap = np.minimum(gap + family.growth, np.logaddexp(gap, math.log(family.drift)))
        low, high = np.where(total <= scales, middle, low), np.where(total <= scales, high, middle)
    return low


def _exp(exponent: float) -> float:
    if exponent > _LARGEST_EXPONENT:
        raise InputError(f"the bound grows as e^{exponent:g}, which overflows. Lower max_time.")
    return math.exp(exponent)


def _check_sizes(**values: float) -> None:
    for name, value in values.items():
        check_positive(name, value)


@dataclass(frozen=True)
class RiskBound:
    """With probability `confidence`, the expectation of min(error, `ceiling`) is at most `upper`.

    `mean` is that quantity's mean over the `count` points, of which `clipped` passed the ceiling.
    """

    upper: float
    mean: float
    ceiling: float
    confidence: float
    count: int
    clipped: int


def held_out_bound(errors: ArrayLike, ceiling: float, confidence: float = 0.95) -> RiskBound:
    """Bound the risk from independent errors that chose neither the model nor the ceiling.

    With losses x in [0, 1] of true mean μ and a stake s, the product of 1 − s + s (1 − x)/(1 − μ)
    has expectation one, and so has its average over stakes. By Markov's inequality that average
    reaches 1/(1 − confidence) with probability at most 1 − confidence. It rises with μ, so the μ at
    which it gets there is an upper bound, at any sample size and for any distribution.
    """
    values = np.asarray(errors, dtype=np.float64)
    if values.ndim != 1 or not len(values) or not (values >= 0).all():
        raise InputError("the errors are empty, negative or missing. Give one distance a point.")
    check_positive("ceiling", ceiling)
    if not 0 < confidence < 1:
        raise InputError(f"confidence={confidence!r} is unusable. Give a number between 0 and 1.")
    losses = np.minimum(values / ceiling, 1)

    def evidence(risk: float) -> float:
        gains = (risk - losses) / (1 - risk)
        wealths = [np.log1p(stake * gains).sum() for stake in _STAKES]
        return logsumexp(wealths) + np.log((1 - confidence) / len(_STAKES))

    highest = 1 - 1e-12
    upper = brentq(evidence, 0, highest, xtol=1e-15) if evidence(highest) > 0 else 1.0
    mean, clipped = float(ceiling * losses.mean()), int((values > ceiling).sum())
    return RiskBound(ceiling * upper, mean, ceiling, confidence, len(values), clipped)
