"""Read states out of any module's forward pass: its blocks', its last hidden one, or a layer's."""

from __future__ import annotations

import difflib
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from orbitlib.errors import InputError

Note = Callable[[Any], None]


class NoHiddenState(InputError):
    def __init__(self, model: nn.Module) -> None:
        super().__init__(
            f"{type(model).__name__} has no state before pooling and a head. Give --at logits for "
            "its output, or a layer's name. In Python that is at=; depth= alone takes the output."
        )


def first_tensor(value: Any) -> Tensor | None:
    """Layers also return tuples, and Hugging Face's return dictionaries."""
    if isinstance(value, dict):
        value = value.get("logits", value.get("last_hidden_state"))
    if isinstance(value, tuple | list) and value:
        value = value[0]
    value = getattr(value, "logits", value)
    return value if isinstance(value, Tensor) else None


def layer_named(model: nn.Module, name: str) -> nn.Module:
    layers = {path: layer for path, layer in model.named_modules(remove_duplicate=False) if path}
    for path in (name, f"{getattr(model, 'base_model_prefix', '')}.{name}"):
        if path in layers:
            return layers[path]
    nearest = difflib.get_close_matches(name, list(layers), 5, 0)
    raise InputError(
        f'{type(model).__name__} has no layer "{name}". Give --at hidden or logits'
        + (f", or a layer such as {', '.join(nearest)}." if nearest else ".")
    )


def backbone_of(model: Any) -> Any:
    """The part of a transformers model that gives an image's `last_hidden_state`."""
    return getattr(model.base_model, "vision_model", model.base_model)


def operation_name(function: Any) -> str:
    """The same for `torch.sigmoid`, `Tensor.sigmoid_` and an exported `aten.sigmoid.default`."""
    return str(getattr(function, "__name__", "")).partition(".")[0].strip("_")


def takes_hooks(layer: nn.Module) -> bool:
    return not isinstance(layer, torch.jit.ScriptModule)


def watched_call(model: nn.Module, inputs: Tensor, watchers: Sequence[Any]) -> Any:
    """The model's output, computed within these hooks and modes. Tokens have no derivative, so a
    text model from transformers takes the inputs as their embeddings."""
    modes = [each for each in watchers if isinstance(each, TorchFunctionMode)]
    if not all(map(takes_hooks, model.modules())):
        watchers = [*(each for each in watchers if each not in modes), _ScriptedOperations(modes)]
    with ExitStack() as stack:
        for watcher in watchers:
            stack.enter_context(watcher)
        takes_text = getattr(model, "main_input_name", None) == "input_ids"
        return model(inputs_embeds=inputs) if takes_text else model(inputs)


class _ScriptedOperations(TorchDispatchMode):
    """TorchScript runs unseen by a `TorchFunctionMode`. This records what it runs one level down,
    and shows it to those `modes` at the end, when autograd has recorded it too."""

    def __init__(self, modes: Sequence[Any]) -> None:
        super().__init__()
        self._modes = modes
        self._calls: list[tuple[str, Any, Any]] = []

    def __torch_dispatch__(
        self, function: Any, types: Any, arguments: Any = (), named: Any = None
    ) -> Any:
        result, name = function(*arguments, **named or {}), operation_name(function)
        call = ("mm", arguments[1:]) if name == "addmm" else (name, arguments)
        self._calls.append((*call, result))
        return result

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)
        for name, arguments, result in self._calls:

            def recorded(*_: Any, result: Any = result) -> Any:
                return result

            recorded.__name__ = name
            for mode in self._modes:
                mode.__torch_function__(recorded, (), arguments)


def on_output(layer: nn.Module, note: Note) -> Any:
    if not takes_hooks(layer):
        raise InputError("TorchScript hides its layers' outputs. Give --at hidden or logits.")
    return layer.register_forward_hook(lambda module, arguments, output: note(output))


def on_hidden_state(model: nn.Module, count: int, note: Note) -> AbstractContextManager[Any]:
    """Note the last state before pooling and the head, in a batch of `count` inputs. If `note` is
    called several times, the last call has it."""
    parts = list(filter(takes_hooks, model.modules()))
    if owner := next((part for part in parts if hasattr(part, "forward_features")), None):
        return on_features(owner, lambda made: note(_joined(made)))
    owner = next((part for part in parts if hasattr(part, "base_model_prefix")), None)
    # A few of transformers' classifiers have no backbone apart from themselves.
    if owner and "Classification" not in type(backbone := backbone_of(owner)).__name__:
        return on_output(backbone, lambda made: note(getattr(made, "last_hidden_state", made)))
    return _BeforePooling(count, note)


def _joined(states: Any) -> Any:
    """A network with several branches, as CrossViT, has a state in each."""
    if isinstance(states, list) and all(isinstance(state, Tensor) for state in states):
        return torch.cat([state.flatten(1) for state in states], 1)
    return states


@contextmanager
def on_features(owner: nn.Module, note: Note) -> Iterator[None]:
    method = "forward_features"
    original, own = getattr(owner, method), vars(owner).get(method)

    def noting(*arguments: Any, **named: Any) -> Any:
        note(result := original(*arguments, **named))
        return result

    vars(owner)[method] = noting
    try:
        yield
    finally:
        del vars(owner)[method]
        vars(owner).update({method: own} if own else {})


class _BeforePooling(TorchFunctionMode):
    """Notes each map or sequence that an operation turns into one vector for each input.

    Pooling is as often a function, a mean or a class token's index as it is a module.
    """

    def __init__(self, count: int, note: Note) -> None:
        super().__init__()
        self._count, self._note = count, note
        self._pooled: Tensor | None = None

    def __torch_function__(
        self, function: Any, types: Any, arguments: Sequence[Any] = (), named: Any = None
    ) -> Any:
        result = function(*arguments, **named or {})
        state: Any = arguments[0] if arguments else None
        if not (self._is_batch(state) and self._is_batch(result) and state.ndim > 2):
            return result
        name = operation_name(function)
        is_vector = result.shape[2:].numel() == 1 and result.shape[1] > 1
        pools = "adaptive" in name or (is_vector and re.search("pool|mean|max|sum", name))
        # What follows pooling, such as a norm and then a flatten, belongs to the head.
        is_pooled = self._pooled is state or (
            self._pooled is not None and state.shape[2:].numel() == 1
        )
        if pools or (result.ndim == 2 and not is_pooled):
            self._pooled = result
            self._note(state)
        return result

    def _is_batch(self, value: Any) -> bool:
        return isinstance(value, Tensor) and value.ndim > 1 and len(value) == self._count
