"""The Jacobian of any `torch.nn.Module`, by autograd. It is also the frozen Jacobian's twin.

Jᵀ·u is a backward pass over one recorded forward pass. That is linear in u, so a backward pass
over it, recorded once too, gives J·v. No product repeats the network's own arithmetic.
"""

from __future__ import annotations

import contextlib
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from orbitlib.errors import InputError, first_line
from orbitlib.lyapunov.jacobians import outputs, taps
from orbitlib.lyapunov.jacobians.backends import is_device_fault
from orbitlib.lyapunov.jacobians.linear_layers import LinearLayers, Packed, has_foreign_backward
from orbitlib.lyapunov.jacobians.modes import copied, differentiable
from orbitlib.lyapunov.jacobians.operators import Trajectory, norms

_State = tuple[str, Tensor]
"""A block's name, and its output."""

_packed: WeakKeyDictionary[GeneralNetwork, Packed] = WeakKeyDictionary()


class WrongDerivative(InputError):
    def __init__(self, model: nn.Module, fault: str) -> None:
        super().__init__(
            f"{type(model).__name__}'s derivative by autograd {fault}. The likely causes: it "
            "detaches its state, runs a part under no_grad, has quantised layers, a "
            "hand-written backward pass, or an ODE solver whose tolerance is loose. Use the float "
            "model, without those in its forward."
        )


@dataclass(frozen=True, eq=False)
class GeneralNetwork:
    """`blocks` names the submodules whose outputs are the states along the way.

    The Jacobian leads to the last of them if `to_last_block`. Otherwise `at` is "logits",
    "hidden", a layer's name, or None for the model's output as it is. `logits` picks among several
    outputs. A model that mixes a batch `takes_each_alone`.
    """

    model: nn.Module
    blocks: tuple[str, ...]
    to_last_block: bool
    has_logits: bool
    depth: int
    device: torch.device
    dtype: torch.dtype
    at: str | None = "logits"
    deviations: tuple[float, ...] | None = None
    logits: str | None = None
    takes_each_alone: bool = False

    @property
    def bytes_per_value(self) -> int:
        return 160 * self.depth + 1000

    def to(self, device: torch.device, dtype: torch.dtype) -> GeneralNetwork:
        if (device, dtype) == (self.device, self.dtype):
            return self
        model = copied(self.model).to(device, dtype)
        return replace(self, model=model, device=device, dtype=dtype)

    def trajectory(self, inputs: Tensor) -> Trajectory:
        if self.takes_each_alone and len(inputs) > 1:
            return Trajectory.joined([self.trajectory(each) for each in inputs.split(1)])
        states: list[_State] = []
        calls: list[outputs.Call] = []
        ends: list[list[_State]] = []
        before_head: list[Any] = []

        def note_block(name: str, output: object) -> None:
            if (state := taps.first_tensor(output)) is not None and state.is_floating_point():
                states.append((name, state.clone()))  # a later in-place ReLU would change it

        def note_end(output: object) -> None:
            if (state := taps.first_tensor(output)) is not None:
                is_block = bool(states) and torch.equal(states[-1][1], state)
                name = states[-1][0] if is_block and self.at == "hidden" else str(self.at)
                ends.append([*states[: len(states) - is_block], (name, state.clone())])

        def note_call(layer: nn.Module, arguments: tuple[Tensor, ...], output: Tensor) -> None:
            if arguments and isinstance(arguments[0], Tensor) and isinstance(output, Tensor):
                is_pooled = arguments[0].ndim == 1 or outputs.is_vector(arguments[0], len(inputs))
                calls.extend([(arguments[0], output)] if is_pooled else [])

        with differentiable(self.model), contextlib.ExitStack() as hooks:
            for name in self.blocks:
                block = self.model.get_submodule(name)
                hooks.enter_context(taps.on_output(block, partial(note_block, name)))
            for head in filter(taps.takes_hooks, self._heads()):
                hooks.enter_context(head.register_forward_hook(note_call))
            activation = outputs.FinalActivation(len(inputs))
            watchers: list[Any] = [outputs.VectorProducts(len(inputs), calls), activation]
            if self.at == "hidden":
                watchers.append(taps.on_hidden_state(self.model, len(inputs), note_end))
            elif self.at not in (None, "logits"):
                watchers.append(taps.on_output(taps.layer_named(self.model, self.at), note_end))
            is_timm = type(self.model).__module__.startswith("timm.")
            if is_timm and hasattr(self.model, "forward_head"):
                watchers.append(taps.on_features(self.model, before_head.append))
            returned = taps.watched_call(self.model, inputs.clone(), watchers)
        result = outputs.chosen_output(self.model, returned, self.logits)
        if result.ndim < 2:  # squeezed, for a single input or a single logit
            result = result.reshape(len(inputs), -1)
        elif len(inputs) == 1 and len(result) > 1:  # led by time or layers, as a recurrent state is
            result = result[None]
        is_logits = self.has_logits and result.ndim == 2
        logits, is_multi_label = activation.undone(result) if is_logits else (result, False)
        if before_head and is_logits:  # timm knows where a head of several layers or parts begins
            forward_head: Any = self.model.forward_head
            calls.append((forward_head(before_head[-1], pre_logits=True), logits))
        if self.at in (None, "logits"):
            output = result if self.at is None else logits
            if (
                output is not result
                and states
                and torch.equal(states[-1][1].flatten(), result.flatten())
            ):
                states.pop()  # that block is the activation
            blocks = states or [(self.at or "output", output)]
            output = blocks[-1][1] if self.to_last_block else output
        else:
            blocks = self._up_to_end(ends, states, result)
            output = blocks[-1][1]
        return Trajectory(
            blocks=[state for _, state in blocks],
            names=tuple(name for name, _ in blocks),
            returned=result,
            output=output,
            features=outputs.pooled_vector(returned, logits, calls, is_logits),
            logits=logits if is_logits else None,
            is_multi_label=is_multi_label or outputs.declares_multi_label(self.model),
        )

    def block_names(self, inputs: Tensor) -> tuple[str, ...]:
        return self.trajectory(inputs[:1].to(self.device, self.dtype)).names

    def _up_to_end(
        self, ends: list[list[_State]], states: list[_State], result: Tensor
    ) -> list[_State]:
        if self.at == "hidden":
            if result.ndim == 4 and result.shape[2:].numel() > 1:  # it has no head
                is_block = states and torch.equal(states[-1][1], result)
                return states if is_block else [*states, ("hidden", result)]
            if not ends:
                raise taps.NoHiddenState(self.model)
        elif len(ends) != 1:
            raise InputError(
                f'The layer "{self.at}" gives a tensor {len(ends)} times in one pass. Give --at '
                "one that does so once, such as the block that holds it."
            )
        return ends[-1]

    def _heads(self) -> list[nn.Module]:
        """The layers that may be the classifier."""
        # In torchvision, a `classifier` holds hidden layers too.
        names = r"fc|classifier\w*" if hasattr(self.model, "base_model_prefix") else "fc"
        return [
            part
            for name, part in self.model.named_modules()
            if isinstance(part, nn.Linear | nn.Conv2d) or re.fullmatch(names, name)
        ]

    def linearise(self, inputs: Tensor) -> tuple[Trajectory, GeneralJacobian]:
        jacobian = GeneralJacobian(self, inputs)
        found = jacobian.recorded
        features, logits = (t if t is None else t.detach() for t in (found.features, found.logits))
        output = found.output.detach()
        return Trajectory([], output, features, logits, found.is_multi_label), jacobian


class GeneralJacobian:
    def __init__(self, network: GeneralNetwork, inputs: Tensor) -> None:
        self._network, self._inputs = network, inputs.detach().requires_grad_()
        self._layers = LinearLayers(_packed.pop(network, {}))
        with torch.enable_grad():
            try:
                with torch.autograd.graph.disable_saved_tensors_hooks(""), self._layers:
                    self.recorded = network.trajectory(self._inputs)
            except RuntimeError as error:  # as from checkpointed blocks, rerun outside that mode
                if is_device_fault(error):
                    raise
                self.recorded = network.trajectory(self._inputs)
        _packed[network] = self._layers.packed
        self._states = [*self.recorded.blocks, self.recorded.output]
        self._pulled: Tensor | None = None
        self._cotangents: list[Tensor] = []
        self._has_second_derivative: bool | None = None

    def flatten(self, direction: Tensor) -> Tensor:
        return direction.reshape(len(direction), -1)

    def unflatten(self, v: Tensor) -> Tensor:
        return v.reshape(self._inputs.shape)

    def apply(self, v: Tensor) -> Tensor:
        return self.flatten(self._tangents(v, slice(-1, None))[0])

    def trace(self, v: Tensor) -> tuple[Tensor, Tensor]:
        *blocks, output = self._tangents(v, slice(None))
        lengths = [norms(tangent.reshape(len(v), -1)) for tangent in blocks]
        return self.flatten(output), torch.stack(lengths, 1)

    def block_norms(self, v: Tensor) -> Tensor:
        return self.trace(v)[1]

    def transpose(self, u: Tensor) -> Tensor:
        return self._pull(self.recorded.output, u)

    def pull_logits(self, u: Tensor) -> Tensor:
        assert self.recorded.logits is not None
        return self._pull(self.recorded.logits, u)

    def _pull(self, state: Tensor, u: Tensor) -> Tensor:
        if not state.requires_grad:
            raise WrongDerivative(self._network.model, "is missing")
        return self.flatten(_gradients([state], [self._inputs], [u.reshape(state.shape)])[0])

    def select(self, rows: Tensor) -> GeneralJacobian:
        return GeneralJacobian(self._network, self._inputs[rows])

    def reduced(self, dtype: torch.dtype) -> None:
        return None

    def _tangents(self, v: Tensor, which: slice) -> Sequence[Tensor]:
        v = self.unflatten(v)
        if self._has_second_derivative is None:
            try:
                tangents = self._first_tangents(v)
            except RuntimeError as error:  # not every operation has a second derivative
                if is_device_fault(error):
                    raise
                tangents = None
            self._has_second_derivative = tangents is not None
            if tangents is not None:
                return tangents[which]
        if self._has_second_derivative and self._pulled is not None:
            return _gradients([self._pulled], self._cotangents[which], [v])

        def states(inputs: Tensor) -> list[Tensor]:
            trajectory = self._network.trajectory(inputs)
            return [*trajectory.blocks, trajectory.output][which]

        try:
            return torch.func.jvp(states, (self._inputs.detach(),), (v.clone(),))[1]
        except RuntimeError as error:
            if is_device_fault(error):
                raise
            raise InputError(
                f"{type(self._network.model).__name__} has an operation that gives J·v neither by "
                f"a second derivative nor in forward mode ({first_line(error)}). Use torch's own "
                "operations in its place."
            ) from None

    def _first_tangents(self, v: Tensor) -> Sequence[Tensor] | None:
        """Record the backward pass. None unless ⟨J·v, u⟩ = ⟨v, Jᵀ·u⟩, which a hand-written backward
        pass can break without an error. Without one, only the graph is needed."""
        is_trusted = not has_foreign_backward(self._states)
        generator = torch.Generator(v.device).manual_seed(0)
        u = torch.empty_like(self._states[-1]).normal_(generator=generator)
        zeros = [torch.zeros_like(state) for state in self._states[:-1]]
        self._cotangents = [cotangent.requires_grad_() for cotangent in (*zeros, u)]
        self._layers.gives_zeros = is_trusted
        try:
            with torch.enable_grad():
                (self._pulled,) = _gradients(self._states, [self._inputs], self._cotangents, True)
        finally:
            self._layers.gives_zeros = False
        tangents = _gradients([self._pulled], self._cotangents, [v])
        if is_trusted:
            return tangents
        pushed, pulled = (self.flatten(t).double() for t in (tangents[-1] * u, self._pulled * v))
        gaps = (pushed.sum(1) - pulled.sum(1)).abs()
        return None if (gaps > 1e-3 * (norms(pushed) + norms(pulled))).any() else tangents


def _gradients(
    outputs: list[Tensor], inputs: list[Tensor], seeds: list[Tensor], recorded: bool = False
) -> Sequence[Tensor]:
    return torch.autograd.grad(outputs, inputs, seeds, True, recorded, materialize_grads=True)
