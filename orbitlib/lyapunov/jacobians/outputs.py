"""Which of the things that a model returns are its logits, and which vector is its features."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from orbitlib.errors import InputError
from orbitlib.lyapunov.jacobians.taps import operation_name

Call = tuple[Tensor, Tensor]
"""A layer's input and output."""
_ACTIVATIONS = {"softmax": False, "sigmoid": True, "expit": True, "log_sigmoid": True}
"""Functions that turn logits into probabilities, and whether they take each logit alone."""


def _by_name(returned: Any) -> dict[str, Any]:
    if isinstance(returned, Mapping):
        found = dict(returned)
    elif isinstance(returned, tuple | list):
        found = dict(zip(getattr(returned, "_fields", range(len(returned))), returned, strict=True))
    elif dataclasses.is_dataclass(returned):
        found = {each.name: getattr(returned, each.name) for each in dataclasses.fields(returned)}
    else:
        found = {"logits": getattr(returned, "logits", None)}
    return {str(name): value for name, value in found.items() if value is not None}


def chosen_output(model: nn.Module, returned: Any, choice: str | None) -> Tensor:
    """The one that `choice` names or numbers; else the only one, or the one called `logits`."""
    name = type(model).__name__
    if isinstance(returned, Tensor):
        if choice is not None:
            raise InputError(f"{name} returns one tensor. Leave out --logits.")
        return returned
    named = _by_name(returned)
    if choice is None:
        # transformers' backbones have no logits, and say so by this name.
        usual = named.get("logits", named.get("last_hidden_state"))
        found = next(iter(named.values())) if len(named) == 1 else usual
    else:
        places = list(returned if isinstance(returned, tuple | list) else named.values())
        numbered = {str(n): places[n] for n in range(-len(places), len(places))}
        found = (numbered | named).get(choice)
    if isinstance(found, Tensor):
        return found
    shown = [f"{key} {tuple(v.shape[1:])}" for key, v in named.items() if isinstance(v, Tensor)]
    if not shown:
        raise InputError(
            f"{name} returns a {type(returned).__name__}. "
            "Wrap it in a module that returns the one tensor to differentiate."
        )
    raise InputError(
        f"{name} returns several outputs ({', '.join(shown)}), and none is a tensor called "
        f"{choice or 'logits'}. Choose one with --logits INDEX|KEY."
    )


def is_vector(state: Tensor, count: int) -> bool:
    """Whether it has one vector for each of `count` inputs, and no positions."""
    return len(state) == count and sum(side > 1 for side in state.shape[1:]) <= 1


class VectorProducts(TorchFunctionMode):
    """Adds to `calls` each product of a matrix with one vector for each input. A cosine head, for
    one, is no linear layer."""

    def __init__(self, count: int, calls: list[Call]) -> None:
        super().__init__()
        self._count, self._calls = count, calls

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), named: Any = None
    ) -> Any:
        result = function(*args, **named or {})
        is_product = operation_name(function) in ("linear", "matmul", "mm") and args[1:]
        if is_product and args[1].ndim == 2 and is_vector(args[0], self._count):
            self._calls.append((args[0], result))
        return result


class FinalActivation(TorchFunctionMode):
    """Notes the last sigmoid or softmax of a pass, which is as often a function as a module."""

    def __init__(self, count: int) -> None:
        super().__init__()
        self._count = count
        self._last: tuple[str, Tensor, Tensor] | None = None

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), named: Any = None
    ) -> Any:
        name = operation_name(function).removeprefix("special_")
        if name not in _ACTIVATIONS or not args:
            return function(*args, **named or {})
        is_scores = args[0].ndim < 2 or is_vector(args[0], self._count)
        before = args[0].clone() if is_scores else None  # the function may work in place
        result = function(*args, **named or {})
        self._last = self._last if before is None else (name, before, result)
        return result

    def undone(self, result: Tensor) -> tuple[Tensor, bool]:
        """The logits behind a `result` (inputs, classes), and whether a sigmoid followed."""
        if self._last and torch.equal(self._last[2].flatten(), result.flatten()):
            name, before, _ = self._last
            return before.reshape(result.shape), _ACTIVATIONS[name]
        # A softmax can also be written out, or be a mean of several.
        is_softmax = (result >= 0).all() and ((result.sum(1) - 1).abs() < 1e-5).all()
        if is_softmax and result.shape[1] > 1:
            return result.clamp(min=torch.finfo(result.dtype).tiny).log(), False
        return result, False


def declares_multi_label(model: nn.Module) -> bool:
    """As a transformers model does in its config."""
    configs = (getattr(part, "config", None) for part in model.modules())
    return any(getattr(c, "problem_type", None) == "multi_label_classification" for c in configs)


def pooled_vector(
    returned: Any, result: Tensor, calls: list[Call], is_logits: bool
) -> Tensor | None:
    """What the classifier takes, which is the last of the `calls` that gives the logits. Without
    one, it is the backbone's own pooled output, if it has any."""
    count = len(result)
    if is_logits:
        alike = [call for call in calls if call[1].numel() == result.numel()]
        alike = [call for call in alike if call[1] is result] or alike
        found = alike[-1][0] if alike else result
    else:
        found = _by_name(returned).get("pooler_output", result)
    return found.reshape(count, -1) if is_logits or is_vector(found, count) else None
