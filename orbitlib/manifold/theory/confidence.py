"""An upper confidence bound on the risk, from held-out errors."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike
from scipy.optimize import brentq
from scipy.special import logsumexp

from orbitlib.errors import InputError, check_positive

_STAKES = (0.999, *0.5 ** np.arange(1, 10))
"""Bold stakes suit errors far below the ceiling; cautious ones suit many, widely spread errors."""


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
