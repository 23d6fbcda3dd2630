"""Try a model before it is measured: an input's numbers must depend on that input alone."""

from __future__ import annotations

import inspect
from dataclasses import replace

import torch
from torch import Tensor, nn

from orbitlib.errors import InputError
from orbitlib.lyapunov.jacobians.backends import is_device_fault
from orbitlib.lyapunov.jacobians.general import GeneralNetwork
from orbitlib.lyapunov.jacobians.taps import takes_hooks

_REPEATS = 30
"""For a model that draws random numbers, since stochastic depth drops a block only now and then."""
_ROUNDING = 1e-3


def require_one_input(model: nn.Module) -> None:
    if not takes_hooks(model):  # TorchScript names a missing input itself
        return
    required = [
        each.name
        for each in inspect.signature(type(model).forward).parameters.values()
        if each.default is each.empty and each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
    ]
    if others := required[2:]:
        raise InputError(
            f"{type(model).__name__} needs a second input, {others[0]}, but is given only images. "
            "Give --model a factory that wraps it in a module that supplies the others."
        )


def probed(network: GeneralNetwork, example: Tensor) -> GeneralNetwork:
    """Refuse a network that is random. One that mixes a batch will take each input alone."""
    generator = torch.Generator().manual_seed(0)
    noise = torch.randn(2, *example.shape[1:], generator=generator).to(example.device)
    pair = example[:1].detach() + torch.stack([noise[0], 2 * noise[1] + 1])
    devices = [network.device] if network.device.type == "cuda" else []

    def generators() -> Tensor:
        return torch.cat([torch.get_rng_state(), *map(torch.cuda.get_rng_state, devices)])

    with torch.random.fork_rng(devices), torch.inference_mode(False), torch.enable_grad():
        before, first = generators(), _first_states(network, pair[:1])
        for _ in range(1 if torch.equal(before, generators()) else _REPEATS):
            if _differ(first, _first_states(network, pair[:1])):
                raise InputError(
                    f"{type(network.model).__name__} gives different results for the same image, "
                    "even in eval mode: dropout or other noise is left on. Switch it off in its "
                    "forward, as with F.dropout(x, training=self.training)."
                )
        try:
            is_mixed = _differ(first, _first_states(network, pair))
        except (RuntimeError, ValueError, AssertionError) as error:  # it takes one input at a time
            if is_device_fault(error):
                raise
            is_mixed = True
    return replace(network, takes_each_alone=is_mixed)


def _first_states(network: GeneralNetwork, inputs: Tensor) -> list[Tensor]:
    found = network.trajectory(inputs.to(network.device, network.dtype, copy=True).requires_grad_())
    states = (found.output, found.logits)
    return [state.detach().reshape(len(inputs), -1)[0] for state in states if state is not None]


def _differ(first: list[Tensor], second: list[Tensor]) -> bool:
    return len(first) != len(second) or any(
        a.shape != b.shape or (a - b).norm() > _ROUNDING * a.norm()
        for a, b in zip(first, second, strict=True)
    )
