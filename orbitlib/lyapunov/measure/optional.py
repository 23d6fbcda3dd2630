"""The columns that a setting adds. None of them needs the exponents, so it can be added later."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from orbitlib.errors import InputError
from orbitlib.lyapunov.jacobians.operators import Jacobian, Network, Trajectory, norms
from orbitlib.lyapunov.jacobians.whole_spectrum import whole_spectrum
from orbitlib.lyapunov.perturbation import Directions

Columns = dict[str, Tensor]
_RIVALS = 5


class Linearised(NamedTuple):
    """A network at a batch of inputs. `rounding` is the relative error of the products."""

    network: Network
    inputs: Tensor
    trajectory: Trajectory
    jacobian: Jacobian
    seed: int
    rounding: float


def _boundary_distance(at: Linearised) -> Columns:
    """The least |f| / ‖∇f‖ over the five f nearest to zero, where f is the largest logit less
    another, or a logit that decides a label alone. The gradient is taken before the input was
    divided by its deviations."""
    logits = require_logits(at.trajectory, "--boundary")
    count = logits.shape[1]
    are_alone = at.trajectory.is_multi_label or count == 1
    if are_alone:
        nearest = logits.abs().topk(min(_RIVALS, count), largest=False).indices
    else:
        nearest = logits.topk(min(1 + _RIVALS, count)).indices
    units = torch.nn.functional.one_hot(nearest, count).to(logits.dtype)
    scale = at.inputs.new_tensor(at.network.deviations or 1.0).view(-1, *[1] * (at.inputs.ndim - 2))
    distances = []
    for u in (units if are_alone else units[:, :1] - units[:, 1:]).unbind(1):
        gradient = at.jacobian.unflatten(at.jacobian.pull_logits(u)) / scale
        gap = torch.where(u == 0, 0.0, u * logits).sum(1).abs()
        distances.append(gap / norms(gradient, torch.float64))
    return {"boundary_distance": torch.stack(distances).amin(0)}


def _entropy(at: Linearised) -> Columns:
    directions = Directions(at.inputs, at.seed)
    # A mask hides a NaN in the state, and would leave a plausible Jacobian.
    is_lost = ~at.trajectory.output.reshape(len(at.inputs), -1).isfinite().all(1).cpu()
    found = whole_spectrum(at.jacobian, lambda n: directions[n].flatten(1), at.rounding)
    found.forget(is_lost)
    nats_to_a_bit = math.log(2) * at.network.depth
    return {
        "entropy": found.entropy / nats_to_a_bit,
        "entropy_error": found.error / nats_to_a_bit,
        "expanding": found.expanding,
        "stable_rank": found.stable_rank,
        "density": found.density,
    }


OPTIONAL: dict[str, Callable[[Linearised], Columns]] = {
    "features": lambda at: {"features": require_features(at.trajectory)},
    "boundary_distance": _boundary_distance,
    "entropy": _entropy,
}


def require_logits(trajectory: Trajectory, setting: str) -> Tensor:
    if trajectory.logits is None:
        raise InputError(f"The model has no classifier, and so no logits. Leave out {setting}.")
    return trajectory.logits


def require_features(trajectory: Trajectory) -> Tensor:
    if trajectory.features is None:
        raise InputError(
            "The model pools its state into no vector. Leave out --features, or give --model a "
            "factory that pools it."
        )
    return trajectory.features
