"""Run a user's model so that it can be differentiated twice, and hand it back as it was."""

from __future__ import annotations

import contextlib
import copy
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import CheckpointFunction


def unwrapped(model: nn.Module) -> nn.Module:
    """Without the wrappers of training. A distributed one would wait for its other ranks."""
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return unwrapped(model.module)
    return unwrapped(model.get_submodule("_orig_mod")) if "_orig_mod" in model._modules else model


def copied(model: nn.Module) -> nn.Module:
    """Pruning and weight norm leave computed weights on a module, which `deepcopy` refuses."""
    kept = (value for part in model.modules() for value in vars(part).values())
    computed = (value for value in kept if isinstance(value, Tensor) and not value.is_leaf)
    return copy.deepcopy(model, {id(value): value.detach().clone() for value in computed})


def set_evaluating(model: nn.Module) -> None:
    with contextlib.suppress(NotImplementedError):  # an exported program has one mode
        model.eval()
    for part in model.modules():
        part.training = False


@contextlib.contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Modes are restored by `train`, where a layer may clear a cache or unmerge its weights."""
    modes = {part: getattr(part, "training", False) for part in model.modules()}
    try:
        if any(modes.values()):
            set_evaluating(model)
        yield
    finally:
        for part, training in modes.items():
            if getattr(part, "training", False) != training:
                with contextlib.suppress(NotImplementedError):
                    part.train(training)
                part.training = training


@contextlib.contextmanager
def differentiable(model: nn.Module) -> Iterator[None]:
    """Evaluation mode, without what has no second derivative: fused attention, compilers' fusions,
    and the backward passes that save memory by running the model again."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(evaluating(model))
        stack.callback(
            torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled()
        )
        torch.backends.mha.set_fastpath_enabled(False)
        stack.enter_context(sdpa_kernel(SDPBackend.MATH))
        stack.enter_context(torch.jit.optimized_execution(False))
        stack.enter_context(_replaced(CheckpointFunction, _run_block))
        # A model that uses these has imported them. Importing them for any other is slow.
        if "torch._dynamo" in sys.modules:
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        if adjoint := sys.modules.get("torchdiffeq._impl.adjoint"):
            stack.enter_context(_replaced(adjoint.OdeintAdjointMethod, _solve))
        yield


@contextlib.contextmanager
def _replaced(function: Any, plain: Callable[..., Any]) -> Iterator[None]:
    """An autograd `Function` gives way to the plain computation of its value."""
    function.apply = staticmethod(plain)
    try:
        yield
    finally:
        with contextlib.suppress(AttributeError):  # another thread has restored it
            del function.apply


def _run_block(block: Callable[..., Any], keeps_seed: bool, *inputs: Any) -> Any:
    return block(*inputs)


def _solve(shapes: Any, field: Any, start: Tensor, times: Tensor, *settings: Any) -> Any:
    from torchdiffeq import odeint

    named = zip(("rtol", "atol", "method", "options", "event_fn"), settings, strict=False)
    return odeint(field, start, times, **dict(named))
