"""Try a model before it is measured: an input's numbers must depend on that input alone."""

from __future__ import annotations

import contextlib
import inspect
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from orbitlib.errors import InputError
from orbitlib.lyapunov.jacobians.backends import is_device_fault
from orbitlib.lyapunov.jacobians.general import GeneralNetwork
from orbitlib.lyapunov.jacobians.operators import Trajectory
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
    noise = torch.randn(3, *example.shape[1:], generator=generator).to(example.device)
    # The input lies between two others, since a causal model mixes a batch in one direction only.
    three = example[:1].detach() + torch.stack([2 * noise[1] + 1, noise[0], 2 * noise[2] + 1])
    devices = [network.device] if network.device.type == "cuda" else []

    def generators() -> Tensor:
        return torch.cat([torch.get_rng_state(), *map(torch.cuda.get_rng_state, devices)])

    with torch.random.fork_rng(devices), torch.inference_mode(False), torch.enable_grad():
        before, first = generators(), _run(network, three[1:2])
        network = _without_looped_blocks(network, first.names)
        for _ in range(1 if torch.equal(before, generators()) else _REPEATS):
            alone = _run(network, three[1:2])
            if _differ(_ends(first), _ends(alone)):
                raise InputError(
                    f"{type(network.model).__name__} gives different results for the same image, "
                    "even in eval mode: dropout or other noise is left on. Switch it off in its "
                    "forward, as with F.dropout(x, training=self.training)."
                )
        try:
            together = _run(network, three)
            middle = [state.reshape(3, -1)[1] for state in (*together.blocks, *_ends(together))]
            own = [state.flatten() for state in (*alone.blocks, *_ends(alone))]
            is_mixed = len(together.output) != 3 or _differ(own, middle)
        except (RuntimeError, ValueError, AssertionError) as error:  # it takes one input at a time
            if is_device_fault(error):
                raise
            is_mixed = True
        if is_mixed:
            _require_batch_first(network, three[1:2])
    return replace(network, takes_each_alone=is_mixed)


def _without_looped_blocks(network: GeneralNetwork, called: Sequence[str]) -> GeneralNetwork:
    """A block that runs more often than the model lists it is in a loop, as a solver's field is.
    Its outputs are no states along the way, and their number may follow the input."""
    model, calls = network.model, Counter(called)
    listed = Counter(part for _, part in model.named_modules(remove_duplicate=False))
    kept = (name for name in network.blocks if calls[name] <= listed[model.get_submodule(name)])
    return replace(network, blocks=tuple(kept))


def _require_batch_first(network: GeneralNetwork, single: Tensor) -> None:
    """Torch's sequence layers take time first by default. Given one input as it is, they see many
    sequences of one step, and give a plausible Jacobian of something else."""

    def check(layer: nn.Module, arguments: Sequence[Any]) -> None:
        x = arguments[0] if arguments else None
        if isinstance(x, Tensor) and x.ndim == 3 and x.shape[0] == 1 < x.shape[1]:
            raise InputError(
                f"{type(network.model).__name__}'s {type(layer).__name__} takes the batch for "
                "time. Give that layer batch_first=True, or transpose its input."
            )

    with contextlib.ExitStack() as hooks:
        for part in filter(takes_hooks, network.model.modules()):
            if getattr(part, "batch_first", None) is False:
                hooks.enter_context(part.register_forward_pre_hook(check))
        _run(network, single)


def _run(network: GeneralNetwork, inputs: Tensor) -> Trajectory:
    """Without the graph, which would keep several passes' memory."""
    found = network.trajectory(inputs.to(network.device, network.dtype, copy=True).requires_grad_())
    logits = None if found.logits is None else found.logits.detach()
    blocks = [state.detach() for state in found.blocks]
    return Trajectory(blocks, found.output.detach(), None, logits, names=found.names)


def _ends(found: Trajectory) -> list[Tensor]:
    return [state for state in (found.output, found.logits) if state is not None]


def _differ(first: list[Tensor], second: list[Tensor]) -> bool:
    return len(first) != len(second) or any(
        a.shape != b.shape or (a - b).norm() > _ROUNDING * a.norm()
        for a, b in zip(first, second, strict=True)
    )
