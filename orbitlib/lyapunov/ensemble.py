"""Lyapunov spectra of random Gaussian networks: the paper's "Random Mapping" experiment.

A network is x_t = φ(W_t x_{t−1}), without biases, and every weight is drawn from
N(0, variance / width). A layer's Jacobian is S_t W_t with S_t = diag φ′(W_t x_{t−1}), which is our
reading of Lemma 1. The module does not import torch, so that the workers of a sweep start quickly.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from orbitlib.errors import check_integer
from orbitlib.lyapunov.mean_field import mean_field_exponent

DEFAULT_WIDTHS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48)
# Steps of about √2, which are even on a logarithmic axis.
DEFAULT_VARIANCES = (
    *(0.25, 0.35, 0.5, 0.7, 1.0, 1.4, 2.0, 2.8, 4.0, 5.6, 8.0, 11.0, 16.0),
    *(23.0, 32.0, 45.0, 64.0, 90.0, 128.0, 180.0, 250.0, 350.0, 500.0, 700.0, 1000.0),
)

# float64 holds e^-708; the rest is room for the entries that a slope multiplies.
_SAFE_LOG_RANGE = 500.0


@dataclass(frozen=True)
class EnsembleCell:
    """Exponents at one width and variance, in nats per layer, averaged over networks.

    `spectrum` descends, `exponent` is its first entry, `standard_error` is that entry's error
    between networks, and `mean_field` is its limit at infinite width.

    No field is ever NaN. A ReLU layer with only r units on erases all but r directions, so the
    entries of `spectrum` past the smallest r of any layer are −inf. If a network dies (r = 0),
    `exponent` is −inf too, and `standard_error` is 0 because no further sample could change it.
    """

    activation: str
    width: int
    variance: float
    exponent: float
    standard_error: float
    spectrum: tuple[float, ...]
    mean_field: float


def ensemble_cell(
    activation: str,
    width: int,
    variance: float,
    *,
    depth: int = 150,
    networks: int = 8,
    burn_in: int = 30,
    top_k: int = 64,
    seed: int = 0,
) -> EnsembleCell:
    """Measure the `top_k` largest exponents (all, if the width is smaller) of random networks.

    `variance` is σ_w², the width times the variance of one weight. Each network starts at a
    uniform point of [−1, 1]^width, runs `burn_in` layers that are not counted, and then `depth`
    that are. The draws depend on `seed` and `width` but not on `variance`: cells of one width see
    the same networks, rescaled, so their errors are correlated.
    """
    mean_field = mean_field_exponent(activation, variance)
    check_integer("width", width, 1)
    check_integer("depth", depth, 1)
    check_integer("networks", networks, 2)
    check_integer("burn_in", burn_in, 0)
    check_integer("top_k", top_k, 1)
    check_integer("seed", seed, 0)

    rng = np.random.default_rng([seed, width])
    states = rng.uniform(-1, 1, (networks, width))
    scale = math.sqrt(variance) / math.sqrt(width)
    layers = (rng.normal(0, scale, (networks, width, width)) for _ in range(burn_in + depth))
    growth = np.array(list(_layer_growth(activation, layers, states, min(top_k, width))))

    # A direction that was erased during the burn-in stays erased.
    erased = np.isneginf(growth).any(axis=0)
    exponents = np.where(erased, -np.inf, growth[burn_in:].mean(axis=0))
    spectrum = exponents.mean(axis=0)
    leading = exponents[:, spectrum.argmax()]
    error = leading.std(ddof=1) / math.sqrt(networks) if np.isfinite(leading).all() else 0.0
    return EnsembleCell(
        activation=activation,
        width=int(width),
        variance=float(variance),
        exponent=float(spectrum.max()),
        standard_error=float(error),
        spectrum=tuple(sorted(spectrum.tolist(), reverse=True)),
        mean_field=mean_field,
    )


def _layer_growth(
    activation: str, layers: Iterable[np.ndarray], states: np.ndarray, k: int
) -> Iterator[np.ndarray]:
    """Yield ln |Rᵢᵢ|, (networks, k), for each layer's weights, (networks, width, width)."""
    networks, width = states.shape
    # Gaussian weights favour no direction, so the axes are as good a start as a random frame.
    frames = np.broadcast_to(np.eye(width, k), (networks, width, k))
    for weights in layers:
        inputs = (weights @ states[..., None])[..., 0]
        if activation == "tanh":
            states = np.tanh(inputs)
            # 1 − tanh² rounds to 0 beyond |h| = 19; its logarithm is exact in this form.
            log_slopes = 2 * (math.log(2) - np.logaddexp(inputs, -inputs))
        else:
            # Only the direction of the state sets the masks, and its length would overflow.
            states = np.maximum(inputs, 0)
            peak = states.max(axis=1, keepdims=True)
            states /= np.where(peak > 0, peak, 1)
            log_slopes = np.where(inputs > 0, 0.0, -np.inf)
        frames, growth = _scaled_qr(log_slopes, weights @ frames)
        yield growth


def _scaled_qr(log_slopes: np.ndarray, pushed: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return Q and ln |Rᵢᵢ| of diag(exp(log_slopes)) @ pushed, for slopes of any range."""
    networks, _, k = pushed.shape
    # With its rows in falling order of size, Householder QR resolves even the smallest of them.
    rows = np.arange(networks)[:, None], np.argsort(-log_slopes, axis=1, kind="stable")
    logs, matrix = log_slopes[rows], pushed[rows]
    if logs[np.isfinite(logs)].min(initial=0) > -_SAFE_LOG_RANGE:
        matrix *= np.exp(logs)[..., None]
        shift = np.zeros((networks, k))
    else:
        # Adding a column to later ones changes neither Q nor the diagonal of R. Once the matrix
        # is lower triangular, each column can be divided by the slope of its own first row.
        for i in range(k - 1):
            factors = matrix[:, i, None, i + 1 :] / matrix[:, i, i, None, None]
            matrix[:, i:, i + 1 :] -= matrix[:, i:, i, None] * factors
        shift = logs[:, :k]
        matrix = np.tril(matrix) * np.exp(np.minimum(logs[..., None] - shift[:, None], 0))
    q, r = np.linalg.qr(matrix)
    frames = np.empty_like(q)
    frames[rows] = q
    with np.errstate(divide="ignore"):
        return frames, shift + np.log(np.abs(np.diagonal(r, axis1=1, axis2=2)))
