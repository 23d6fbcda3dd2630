"""The dynamics of a ReLU network's direction, with its length left out (Theorem 3).

Without biases, ReLU(W cx) = c ReLU(Wx) for c > 0, so a network acts on the unit sphere. Scaling
the weights moves every Lyapunov exponent, but leaves this action as it is. With S the mask of the
units that are on, a unit state y and a tangent v to the sphere move as

    y′ = SWy / ‖SWy‖,    v′ = (I − y′y′ᵀ) SWv / ‖SWy‖.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from orbitlib.errors import InputError


@dataclass(frozen=True, eq=False)
class AngleOrbit:
    """An orbit on the unit sphere, from the start (row 0) to the last state that is not zero.

    `states`, (T + 1, d), are unit vectors. `log_sensitivity`, (T + 1,), is the logarithm of the
    factor by which a small turn of the start has grown: ln |∂θ(t)/∂θ(0)| in the plane. It is
    −inf once a layer has only one unit on. `died` says that layer T + 1 had none on.
    """

    states: np.ndarray
    log_sensitivity: np.ndarray
    died: bool

    @property
    def exponent(self) -> float:
        """The growth of a small turn in nats per layer, or −inf if the network died."""
        return -math.inf if self.died else float(self.log_sensitivity[-1]) / (len(self.states) - 1)

    @property
    def angles(self) -> np.ndarray:
        """θ(t) = atan2(x₂, x₁) in radians, (T + 1,), for a network of width 2."""
        if self.states.shape[1] != 2:
            raise InputError("angles: only a state of width 2 has one angle. Use `states`.")
        return np.arctan2(self.states[:, 1], self.states[:, 0])


def angle_dynamics(
    weights: Iterable[ArrayLike], start: ArrayLike, direction: ArrayLike | None = None
) -> AngleOrbit:
    """Follow `start`, (d,), through x_t = ReLU(W_t x_{t−1}), for `weights` each (d, d).

    The start is turned toward `direction`, (d,). The plane has only one way to turn; in more
    dimensions the default is the axis that is nearest to orthogonal to `start`.
    """
    state = _unit("start", start)
    width = len(state)
    toward = np.eye(width)[np.abs(state).argmin()] if direction is None else direction
    tangent = _unit("direction", toward)
    if len(tangent) != width or abs(tangent @ state) > 1 - 1e-12:
        raise InputError(
            f"direction: it cannot turn the start. Give {width} coordinates, not parallel to it."
        )
    tangent = _unit("direction", tangent - (tangent @ state) * state)

    states, logs, died = [state], [0.0], False
    # Scaled to a peak of 1, an unstable fixed point such as (1, 1) is held without rounding.
    scaled = np.asarray(start, dtype=float)
    scaled = scaled / np.abs(scaled).max()
    for number, layer in enumerate(weights, 1):
        weight = np.asarray(layer, dtype=float)
        if weight.shape != (width, width) or not np.isfinite(weight).all():
            raise InputError(
                f"weights: layer {number}, of shape {weight.shape}, cannot act on the state. "
                f"Give a sequence of finite {width}×{width} matrices."
            )
        image = np.maximum(weight @ scaled, 0)
        length = math.hypot(*image)
        if length == 0:
            died = True
            break
        tangent = (image > 0) * (weight @ tangent) * (math.hypot(*scaled) / length)
        state, scaled = image / length, image / image.max()
        tangent -= (tangent @ state) * state
        stretch = math.hypot(*tangent)
        tangent /= stretch or 1
        states.append(state)
        logs.append(logs[-1] + math.log(stretch) if stretch else -math.inf)
    if len(states) == 1 and not died:
        raise InputError("weights: the sequence is empty. Give at least one matrix.")
    return AngleOrbit(np.array(states), np.array(logs), died)


def _unit(name: str, values: ArrayLike) -> np.ndarray:
    vector = np.asarray(values, dtype=float)
    if vector.ndim != 1 or len(vector) < 2 or not 0 < math.hypot(*vector) < math.inf:
        raise InputError(
            f"{name}: it has no angle. Give a vector of two or more finite numbers, not all 0."
        )
    return vector / math.hypot(*vector)
