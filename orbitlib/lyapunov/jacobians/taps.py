"""Read states out of any module's forward pass: its blocks', its last hidden one, or a layer's."""

from __future__ import annotations

import difflib
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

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


def on_output(layer: nn.Module, note: Note) -> Any:
    return layer.register_forward_hook(lambda module, arguments, output: note(output))


@contextmanager
def on_hidden_state(model: nn.Module, count: int, note: Note) -> Iterator[None]:
    """Note the last state before pooling and the head, in a batch of `count` inputs. If `note` is
    called several times, the last call has it."""
    with ExitStack() as taps:
        parts = list(model.modules())
        if owner := next((part for part in parts if hasattr(part, "forward_features")), None):
            taps.enter_context(_on_return(owner, "forward_features", note))
        elif owner := next((part for part in parts if hasattr(part, "base_model_prefix")), None):
            base: Any = owner.base_model
            taps.enter_context(on_output(base, note))
        else:
            taps.enter_context(_BeforePooling(count, note))
        yield


@contextmanager
def _on_return(owner: nn.Module, method: str, note: Note) -> Iterator[None]:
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
        name = getattr(function, "__name__", "")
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
