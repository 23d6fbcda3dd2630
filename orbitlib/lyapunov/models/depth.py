"""A network's depth: the convolutions and linear layers on the longest path of autograd's graph."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor, nn

from orbitlib.errors import InputError
from orbitlib.lyapunov.jacobians.general import GeneralNetwork, WrongDerivative
from orbitlib.lyapunov.jacobians.operators import Trajectory
from orbitlib.lyapunov.jacobians.taps import NoHiddenState

_Path = tuple[Hashable, ...]
"""The weights of the layers from the input to a node of the graph."""


class _Loop(Exception):
    """The same layers run again and again."""


def counted_depth(network: GeneralNetwork, example: Tensor) -> int | None:
    """None for a network that loops, where a count would follow the solver or the library."""
    unrecorded: Counter[nn.Module] = Counter()

    def note(layer: nn.Module, arguments: Any) -> None:
        # A recurrent layer may be one node of the graph, and so is an adjoint ODE solver.
        unrecorded[layer] += 2 if isinstance(layer, nn.RNNBase) else not torch.is_grad_enabled()

    with torch.inference_mode(False), torch.enable_grad(), contextlib.ExitStack() as hooks:
        for part in network.model.modules():
            if isinstance(part, nn.RNNBase | nn.Linear | nn.Conv1d | nn.Conv2d | nn.Conv3d):
                hooks.enter_context(part.register_forward_pre_hook(note))
        inputs = example[:1].detach().to(network.device, network.dtype, copy=True).requires_grad_()
        try:
            found = network.trajectory(inputs)
        except InputError:
            raise
        except (AssertionError, ValueError, IndexError, TypeError, AttributeError) as error:
            raise RuntimeError(str(error) or type(error).__name__) from error
    try:
        if max(unrecorded.values(), default=0) > 1:
            raise _Loop
        path = _longest_path(inputs, found.output)
    except _Loop:
        # A solver's sum over its stages looks like pooling, but the state goes round it.
        if network.at == "hidden" and _has_bypass(inputs, found):
            raise NoHiddenState(network.model) from None
        return None
    if path is None:
        raise WrongDerivative(network.model, "is missing")
    if network.at == "hidden" and not path:  # only the input was flattened
        raise NoHiddenState(network.model)
    return len(path)


def _has_bypass(start: Tensor, found: Trajectory) -> bool:
    """Whether a path from `start` to the end of the pass avoids the state of which the trajectory's
    output is a copy."""
    copy: Any = found.output.grad_fn
    if found.returned is None or found.returned is found.output or copy is None:
        return False
    seen = {None, copy.next_functions[0][0]}
    unvisited: list[Any] = [found.returned.grad_fn]
    while unvisited:
        if (node := unvisited.pop()) not in seen:
            if getattr(node, "variable", None) is start:
                return True
            seen.add(node)
            unvisited += [source for source, _ in node.next_functions]
    return False


def _longest_path(start: Tensor, end: Tensor) -> _Path | None:
    """None if no path leads from `start` to `end`. A product of two states, as in attention, is no
    layer. A shared layer counts each time, unless the one before it was shared too."""
    paths: dict[Any, _Path | None] = {None: None}
    unvisited: list[Any] = [end.grad_fn]
    while unvisited:
        if (node := unvisited.pop()) in paths:
            continue
        sources = [source for source, _ in node.next_functions]
        if unknown := [source for source in sources if source not in paths]:
            unvisited += [node, *unknown]
            continue
        reached = [path for source in sources if (path := paths[source]) is not None]
        is_start = getattr(node, "variable", None) is start
        path = max(reached, key=len, default=() if is_start else None)
        are_states = [paths[source] is not None for source in sources[-2:]]
        if path is not None and (weight := _weight(node, are_states)):
            if weight in path and path[-1] in path[:-1]:
                raise _Loop
            path = (*path, weight)
        paths[node] = path
    return paths[end.grad_fn]


def _weight(node: Any, are_states: list[bool]) -> Hashable | None:
    """What tells this layer's weights from others', if the node is a layer."""
    name = node.name().lower()
    is_product = name.startswith(("mm", "addmm", "bmm", "baddbmm", "mv", "linear"))
    if "convolution" in name:
        names = ["weight"]
    elif is_product and sum(are_states) == 1:
        names = ["mat2", "batch2", "vec"] if are_states[0] else ["mat1", "batch1", "self"]
    else:
        return None
    saved = [getattr(node, f"_saved_{each}", None) for each in names]
    weight = next((each for each in saved if isinstance(each, Tensor)), None)
    return node if weight is None else (weight.data_ptr(), weight.shape)
