"""The largest Lyapunov exponent of a random Gaussian network of infinite width.

Weights have variance σ_w² / width and biases σ_b². With z a standard normal variable, the
variance of the pre-activations settles at q*, and each layer multiplies the squared length of a
perturbation by χ₁:

    q* = σ_w² E[φ(√q* z)²] + σ_b²,    χ₁ = σ_w² E[φ′(√q* z)²],    λ₁ = ½ ln χ₁.

χ₁ > 1 stands in for the inequality of Theorem 4, which our copy of the paper lacks.
"""

import math

import numpy as np
from scipy.optimize import brentq

from orbitlib.errors import InputError, check_positive

ACTIVATIONS = ("tanh", "relu")


def mean_field_exponent(activation: str, variance: float, bias_variance: float = 0.0) -> float:
    """Return λ₁ = ½ ln χ₁, in nats per layer, for σ_w² = `variance` and σ_b² = `bias_variance`.

    For ReLU, half of the units are on whatever the bias, so χ₁ = σ_w² / 2.
    """
    if activation not in ACTIVATIONS:
        raise InputError(f"activation: {activation!r} is unknown. Use tanh or relu.")
    check_positive("variance", variance)
    if not 0 <= bias_variance < math.inf:
        raise InputError(
            f"bias_variance: {bias_variance} cannot be used. Give a finite number, 0 or more."
        )
    if activation == "relu":
        return (math.log(variance) - math.log(2)) / 2
    q = _fixed_point(variance, bias_variance)
    return (math.log(variance) + math.log(_mean_slope_power(q, 2))) / 2


def critical_variance(activation: str, bias_variance: float = 0.0) -> float:
    """Return the σ_w² at which χ₁ = 1, above which an infinitely wide network is chaotic.

    This is only the lower edge of chaos. At a finite width, saturation makes a tanh network
    stable again at a large enough variance, and mean field does not see that.
    """

    def exponent(variance: float) -> float:
        return mean_field_exponent(activation, variance, bias_variance)

    # No slope exceeds 1, so χ₁ ≤ σ_w² and the edge is never below 1.
    upper = 1.0
    while exponent(upper) < 0:
        upper *= 2
    return upper if upper == 1 else float(brentq(exponent, upper / 2, upper))


def _fixed_point(variance: float, bias_variance: float) -> float:
    """Return the stable q* of a tanh network."""

    # Dividing by q removes the root at 0, which is unstable whenever there is another.
    def excess(log_q: float) -> float:
        q = math.exp(log_q)
        return (variance * _mean_square(q) + bias_variance) / q - 1

    lower = math.log(max(bias_variance / 2, 1e-30))
    if excess(lower) <= 0:
        return 0.0
    return math.exp(brentq(excess, lower, math.log(variance + bias_variance) + 1, xtol=1e-14))


def _mean_square(q: float) -> float:
    """Return E[tanh(√q z)²]."""
    if q > 1:
        return 1 - _mean_slope_power(q, 1)
    z, weights = _normal_quadrature(10.0)
    return float(weights @ np.tanh(math.sqrt(q) * z) ** 2)


def _mean_slope_power(q: float, power: int) -> float:
    """Return E[tanh′(√q z) ** power]."""
    if q == 0:
        return 1.0
    # For a large q the integrand is a spike of width 1/√q, so the nodes close in on it.
    z, weights = _normal_quadrature(min(10.0, 20 / math.sqrt(q)))
    return float(weights @ np.cosh(math.sqrt(q) * z) ** (-2 * power))


def _normal_quadrature(reach: float) -> tuple[np.ndarray, np.ndarray]:
    """Return the trapezoid rule for E[f(z)], where the integrand vanishes beyond ±`reach`."""
    z, step = np.linspace(-reach, reach, 401, retstep=True)
    return z, step * np.exp(-z * z / 2) / math.sqrt(2 * math.pi)
