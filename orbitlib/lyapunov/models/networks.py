"""Choose how a model is differentiated: frozen if it is fully recognised, else by autograd."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from orbitlib.errors import InputError, check_positive, first_line
from orbitlib.lyapunov.jacobians.backends import is_device_fault
from orbitlib.lyapunov.jacobians.general import GeneralNetwork
from orbitlib.lyapunov.jacobians.modes import unwrapped
from orbitlib.lyapunov.jacobians.operators import Network
from orbitlib.lyapunov.jacobians.taps import NoHiddenState, takes_hooks
from orbitlib.lyapunov.models.depth import counted_depth
from orbitlib.lyapunov.models.preprocessing import Preprocessing
from orbitlib.lyapunov.models.probe import probed, require_one_input
from orbitlib.lyapunov.models.resnets import count_depth, freeze, residual_blocks


def as_network(
    model: nn.Module,
    at: str | None = None,
    depth: int | None = None,
    *,
    fast: bool = True,
    dtype: torch.dtype = torch.float32,
    example: Tensor | None = None,
    preprocessing: Preprocessing | None = None,
    logits: int | str | None = None,
    std: float | Sequence[float] | None = None,
) -> Network:
    """Prepare a model once, for many calls of `lyapunov_exponents`, which describes `at`,
    `logits` and `std`.

    `fast=False` forces the general operator. `dtype` is for models that have no weights. Depth is
    counted in a pass of the batch `example`, which by default is one image of the model's size.
    """
    if depth is not None and depth < 1:
        raise InputError(f"depth={depth}: it counts layers, so it is at least 1.")
    model = unwrapped(model)
    require_one_input(model)
    has_logits = not _is_headless(model)
    if at == "logits" and not has_logits:
        raise InputError("The model has no classifier, and so no logits. Use --at hidden.")
    tensors = (t for t in (*model.parameters(), *model.buffers()) if t.is_floating_point())
    like = next(tensors, torch.empty(0, dtype=dtype))
    dtype = torch.promote_types(like.dtype, torch.float32)
    known = preprocessing or Preprocessing.recorded(model)
    sample = (known or Preprocessing.of(model)).blank() if example is None else example
    deviations = _deviations(std, known, sample)

    resnet, to_logits = residual_blocks(model), at == "logits"
    blocks = resnet or _likely_blocks(model)
    names = tuple(
        name for name, part in model.named_modules() if part in blocks and takes_hooks(part)
    )
    general = GeneralNetwork(
        model,
        names,
        False,
        has_logits,
        1,
        like.device,
        like.dtype,
        at or "hidden",
        deviations,
        None if logits is None else str(logits),
    )
    if resnet and at in (None, "hidden", "logits"):
        depth = depth or count_depth(model, resnet, to_logits)
        if fast and logits is None and (frozen := freeze(model, to_logits, depth, dtype)):
            return replace(frozen, deviations=deviations)
        general = replace(general, depth=depth, at="logits", to_last_block=not to_logits)
        return probed(general.to(like.device, dtype), sample)

    general = general.to(like.device, dtype)
    try:
        counted = counted_depth(general, sample)
    except RuntimeError as error:
        if is_device_fault(error):
            raise
        if depth and example is None and at in (None, "logits"):  # it takes no images
            return replace(general, depth=depth, at=at)
        raise InputError(
            f"{type(model).__name__} failed on an input of shape {tuple(sample.shape[1:])} "
            f"({first_line(error)}). {_remedy(error, sample)}"
        ) from error
    except NoHiddenState:
        if at or not depth:
            raise
        return probed(replace(general, depth=depth, at=None), sample)
    if counted is None and not depth:
        raise InputError(
            f"{type(model).__name__} repeats its layers in a loop, as a recurrent network or an "
            "ODE solver does, so its depth cannot be counted. Give the number of steps, or "
            "whatever exponents are to be divided by, as depth= (--depth)."
        )
    if not (depth := depth or counted):
        raise InputError(
            f"{type(model).__name__} has no convolution or linear layer before {general.at}. Give "
            "a later --at, or the number of layers as depth= (--depth)."
        )
    return probed(replace(general, depth=depth), sample)


def _deviations(std: Any, known: Preprocessing | None, sample: Tensor) -> tuple[float, ...] | None:
    channels = sample.shape[1]
    if std is None:
        return known.std if known and (sample.ndim, channels) == (4, len(known.std)) else None
    values = np.ravel(std.tolist() if isinstance(std, Tensor) else std).tolist()
    if len(values) not in (1, channels):
        raise InputError(f"std has {len(values)} values, for an input of {channels} channels.")
    return tuple(check_positive("std", value) for value in values)


def _is_headless(model: Any) -> bool:
    """Libraries and their users remove a classifier by putting an identity in its place."""
    if getattr(model, "headless", False) or isinstance(getattr(model, "fc", None), nn.Identity):
        return True
    with contextlib.suppress(AttributeError):  # only timm's models can be asked
        return isinstance(model.get_classifier(), nn.Identity)
    heads = (getattr(model, name, None) for name in ("fc", "head", "heads", "classifier"))
    return {type(head) for head in heads if isinstance(head, nn.Module)} == {nn.Identity}


def _remedy(error: RuntimeError, sample: Tensor) -> str:
    if "more than 1 value per channel" in str(error):
        return "A batch norm without running statistics cannot take one image alone. Give it some."
    if "size()[0]" in str(error):
        return "It was exported for one size of batch. Export it for one image, or for any number."
    if isinstance(error.__cause__, TypeError | AttributeError):
        return "It is called with one batch of images. Wrap it in a module that takes just that."
    if sample.ndim != 4:
        return "The batch must have one input to a row, shaped as the model takes it."
    return "Change --image-size."


def _likely_blocks(model: nn.Module) -> list[nn.Module]:
    """The members of the outermost sequences, which is where libraries keep their blocks."""
    if resnet := residual_blocks(model):
        return resnet
    if isinstance(model, nn.Sequential | nn.ModuleList):
        return [block for part in model for block in residual_blocks(part) or [part]]
    return [block for child in model.children() for block in _likely_blocks(child)]
