"""Hold autograd's J·v against a real difference of the forward pass.

A `detach`, a part under `no_grad`, a quantised layer and a wrong backward pass all leave a
derivative that is consistent in itself, but is not the model's.

No one step suits every network, so the differences are taken over a ladder of them. The error of
a right derivative falls with the step until rounding takes over. That of a wrong one levels off.
"""

from __future__ import annotations

import math
import re
import warnings
from dataclasses import dataclass, replace
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from orbitlib.lyapunov.jacobians.backends import is_device_fault
from orbitlib.lyapunov.jacobians.general import GeneralNetwork, WrongDerivative
from orbitlib.lyapunov.jacobians.operators import Network, norms
from orbitlib.lyapunov.measure.evaluator import exact_float32
from orbitlib.lyapunov.measure.options import Options

_EQUAL = 3e-3
_WORST_ROUGH = 0.2
"""The largest gap that kinks and rounding may leave, where no step is free of both."""
_STEPS = {
    torch.float32: (1e-3, 1e-2, 1e-4),
    torch.float64: (1e-8, 1e-10, 1e-6, 1e-12, 1e-4, 1e-13, 1e-2, 1e-3, 1e-5, 1e-7, 1e-9, 1e-11),
}
"""As shares of the input's length, with the likeliest to agree first."""

_checked: WeakKeyDictionary[Network, set[bool]] = WeakKeyDictionary()


@dataclass(frozen=True)
class _Comparison:
    """`gap` is the least relative one. It `is_wrong` if kinks and rounding cannot explain that."""

    gap: float
    is_wrong: bool = False


def require_derivatives(network: Network, example: Tensor, options: Options) -> None:
    """Refuse a network for which a derivative that `options` need is not its own."""
    if not isinstance(network, GeneralNetwork):  # a frozen ResNet's every part is known
        return
    needed = {False} if options.top_k or options.entropy else set()
    needed |= {True} if options.boundary and network.has_logits else set()
    for to_logits in needed - _checked.setdefault(network, set()):
        own = replace(network, at="logits", to_last_block=False) if to_logits else network
        with exact_float32():
            # A second point rules out a kink that lies by chance beside the first.
            gaps = (_unexplained_gap(own, example, seed) for seed in (0, 1))
            if (gap := next(gaps)) and next(gaps):
                fault = f"is {gap:.1%} off a real difference of its forward pass"
                raise WrongDerivative(network.model, fault)
        _checked[network].add(to_logits)


def _unexplained_gap(network: GeneralNetwork, example: Tensor, seed: int) -> float | None:
    """In the network's own float type and, unless they agree there, in float64 if it can."""
    pair = _point_and_direction(example, seed)
    with warnings.catch_warnings(record=True, action="always") as said:
        found = _compared(network, *pair)
    # A quantised layer's steps can pass for kinks, but torch names what it cannot differentiate.
    if blind := re.search(r"([\w:.]+): an autograd kernel was not", " ".join(map(str, said))):
        raise WrongDerivative(network.model, f"leaves out {blind[1]}")
    if found.gap > _EQUAL and network.dtype != torch.float64:
        try:
            found = _compared(network.to(network.device, torch.float64), *pair)
        except (RuntimeError, TypeError) as error:
            if is_device_fault(error):
                raise
    return found.gap if found.is_wrong else None


def _point_and_direction(example: Tensor, seed: int) -> tuple[Tensor, Tensor]:
    """Near the example but off its ties. Noise alone would hardly move a detached mean or scale, so
    the direction also has a constant part and one along the point."""
    noise = torch.randn(2, *example.shape[1:], generator=torch.Generator().manual_seed(seed))
    point = example[:1].detach().cpu().double().nan_to_num(0, 0, 0)
    point = torch.where(point == 0, noise[0], point * (1 + noise[0] / 10))
    parts = torch.stack([noise[1:], torch.ones_like(point), point])
    direction = (parts / norms(parts).view(3, *[1] * point.ndim)).sum(0)
    return point, direction * point.norm() / direction.norm()


def _compared(network: GeneralNetwork, point: Tensor, direction: Tensor) -> _Comparison:
    point, direction = (each.to(network.device, network.dtype) for each in (point, direction))
    trajectory, jacobian = network.linearise(point)
    if not jacobian.recorded.output.requires_grad:
        raise WrongDerivative(network.model, "is missing")
    tangent = jacobian.apply(jacobian.flatten(direction)).double()
    size, length = float(norms(trajectory.output.double().reshape(1, -1))), float(norms(tangent))
    rounding = 100 * torch.finfo(network.dtype).eps * size

    def gap_between(first: Tensor, second: Tensor) -> float:
        return float(norms(first - second) / torch.maximum(norms(first), norms(second)))

    differences, gaps = {}, {}
    for step in _STEPS[network.dtype]:
        ends = [network.trajectory(point + s * direction).output.double() for s in (step, -step)]
        difference = (ends[0] - ends[1]).reshape(1, -1) / (2 * step)
        if difference.isfinite().all() and step * max(length, float(norms(difference))) > rounding:
            differences[step], gaps[step] = difference, gap_between(difference, tangent)
            if gaps[step] <= _EQUAL:
                return _Comparison(gaps[step])
    # A network may be too flat for any difference to show, or too steep for any to be linear.
    if len(gaps) < 3 or not min(_STEPS[network.dtype]) * length < size / 100:
        return _Comparison(math.inf)
    best = min(gaps, key=gaps.__getitem__)
    others = (gap_between(differences[best], differences[s]) for s in gaps if s != best)
    allowed = min(3 * min(others), _WORST_ROUGH)
    return _Comparison(gaps[best], gaps[best] > allowed)
