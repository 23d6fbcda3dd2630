"""Choose how a model is differentiated: frozen if it is fully recognised, else by `torch.func`."""

from __future__ import annotations

from typing import Literal

import torch
from torch import nn

from orbitlib.errors import InputError
from orbitlib.lyapunov.general import GeneralNetwork
from orbitlib.lyapunov.operators import Network
from orbitlib.lyapunov.resnets import count_depth, freeze, residual_blocks


def as_network(
    model: nn.Module,
    at: Literal["hidden", "logits"] = "hidden",
    depth: int | None = None,
    *,
    fast: bool = True,
    dtype: torch.dtype = torch.float32,
) -> Network:
    """Prepare a model once, for many calls of `lyapunov_exponents`.

    `fast=False` forces the general operator. `dtype` is for models that have no weights.
    """
    if at not in ("hidden", "logits"):
        raise InputError(f"at={at!r}: choose hidden or logits.")
    if depth is not None and depth < 1:
        raise InputError(f"depth={depth}: it counts layers, so it is at least 1.")
    to_logits = at == "logits"
    has_logits = not (
        isinstance(getattr(model, "fc", None), nn.Identity) or getattr(model, "headless", False)
    )
    if to_logits and not has_logits:
        raise InputError("The model has no classifier, and so no logits. Use --at hidden.")
    tensors = (t for t in (*model.parameters(), *model.buffers()) if t.is_floating_point())
    like = next(tensors, torch.empty(0, dtype=dtype))
    dtype = torch.promote_types(like.dtype, torch.float32)

    if blocks := residual_blocks(model):
        depth = depth or count_depth(model, blocks, to_logits)
        if fast and (frozen := freeze(model, to_logits, depth, dtype)):
            return frozen
        to_last_block = not to_logits
    elif depth is None:
        raise InputError(
            f"{type(model).__name__} is not a ResNet, so its depth is unknown. Pass the number of "
            "weight layers on its longest path as depth= (--depth)."
        )
    else:
        blocks, to_last_block = _likely_blocks(model), False
    names = tuple(name for name, part in model.named_modules() if part in blocks)
    network = GeneralNetwork(
        model, names, to_last_block, has_logits, depth, like.device, like.dtype
    )
    return network.to(like.device, dtype)


def _likely_blocks(model: nn.Module) -> list[nn.Module]:
    """The members of the outermost sequences, which is where libraries keep their blocks."""
    if isinstance(model, nn.Sequential | nn.ModuleList):
        return list(model)
    return [block for child in model.children() for block in _likely_blocks(child)]
