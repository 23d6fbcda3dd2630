"""Networks that are chaotic by design: the witnesses of Theorems 2 and 3.

Both keep the state on a fixed point while they stretch a direction across it, so that the growth
of a perturbation never drives the activation into its flat part.
"""

import math
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from numpy.typing import ArrayLike

from orbitlib.errors import InputError, check_integer, check_positive
from orbitlib.lyapunov.spectra import Map

# float64 ends at e^709, and S⁻¹ can add a factor of e^36.
_LARGEST_EXPONENT = 600


@dataclass(frozen=True, eq=False)
class Construction:
    """A network x_t = φ(W_t x_{t−1}), with the state and the direction at which it is chaotic.

    `weights` is (depth, d, d), `start` is (d,), and `direction` is a unit vector, (d,).
    """

    activation: str
    weights: np.ndarray
    start: np.ndarray
    direction: np.ndarray

    @property
    def layers(self) -> list[Map]:
        """The layers as torch functions of states (..., d), ready for `lyapunov_spectrum`."""
        activation = torch.tanh if self.activation == "tanh" else torch.relu

        def layer(weight: torch.Tensor, state: torch.Tensor) -> torch.Tensor:
            return activation(state @ weight.to(state).T)

        return [partial(layer, torch.tensor(weight)) for weight in self.weights]


def chaotic_tanh_network(
    exponent: float, *, depth: int = 100, start: ArrayLike = (0.5, 0.0)
) -> Construction:
    """Return a tanh network whose largest exponent at `start` is `exponent` (Theorem 2).

    As in the first proof of the theorem, W is fixed by what it does to the state x and to a
    direction u. Here u is a unit vector orthogonal to x, S = diag(1 − x²), and every layer is

        W = artanh(x) xᵀ / ‖x‖² + e^λ S⁻¹ u uᵀ,

    so that tanh(Wx) = x and SWu = e^λ u. All other directions contract.

    Rounding errors grow like any other perturbation, and throw a float64 orbit off x after about
    36/λ layers. If a coordinate of `start` is 0, u is that axis, no error arises along it, and
    the orbit holds at any depth.
    """
    if not 0 < exponent <= _LARGEST_EXPONENT:
        raise InputError(
            f"exponent: {exponent} cannot be built. "
            f"Give a number above 0 and at most {_LARGEST_EXPONENT}."
        )
    check_integer("depth", depth, 1)
    state = np.array(start, dtype=float)
    if state.ndim != 1 or len(state) < 2 or not 0 < np.abs(state).max() < 1:
        raise InputError(
            f"start: {state.tolist()} cannot be held by a tanh layer with room to stretch. "
            "Give two or more coordinates strictly between -1 and 1, not all 0."
        )

    length = math.hypot(*state)
    along = state / length
    axis = np.abs(state).argmin()
    direction = np.eye(len(state))[axis] - along[axis] * along
    direction /= np.linalg.norm(direction)
    hold = np.outer(np.arctanh(state) / length, along)
    stretch = np.outer(math.exp(exponent) * direction / (1 - state**2), direction)
    return Construction("tanh", np.tile(hold + stretch, (depth, 1, 1)), state, direction)


def sensitive_relu_network(sensitivity: float) -> Construction:
    """Return a planar ReLU network with |∂θ(T)/∂θ(0)| > `sensitivity` at `start` (Theorem 3).

    The inequality is our reading and the network is our own, as our copy of the paper has
    neither. Each layer fixes (1, 1) and doubles (−1, 1). While the state is inside the positive
    quadrant, tan(θ − π/4) therefore doubles, and the derivative at θ = π/4 is 2^T. T is the
    smallest depth, at least 1, at which that exceeds `sensitivity`.
    """
    check_positive("sensitivity", sensitivity)
    # frexp gives the T with 2^(T−1) ≤ C < 2^T, where a logarithm could round across an integer.
    depth = max(1, math.frexp(sensitivity)[1])
    weights = np.tile([[1.5, -0.5], [-0.5, 1.5]], (depth, 1, 1))
    return Construction("relu", weights, np.ones(2), np.array([-1.0, 1.0]) / math.sqrt(2))
