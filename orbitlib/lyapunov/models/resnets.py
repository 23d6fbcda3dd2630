"""Recognise torchvision's and timm's ResNets, and fold them for the frozen Jacobian.

Recognition is strict: one part of unknown behaviour, a hook included, and `freeze` declines.
Classes are told by where their methods were defined, so neither library is imported.
"""

from __future__ import annotations

import copy
from typing import Any

import torch
from torch import nn

from orbitlib.lyapunov.jacobians.convolutions import Convolution, channels_last
from orbitlib.lyapunov.jacobians.frozen import Block, FrozenResNet

_HOMES = ("torchvision.models.resnet", "timm.models.resnet")
_NORMS = ("torch.nn.modules.batchnorm", "torchvision.ops.misc")
_METHODS = ("forward", "_forward_impl", "forward_features", "forward_head")
_GROUPS = ("layer1", "layer2", "layer3", "layer4")
_EXTRAS = ("aa", "se", "drop_block", "drop_path")


class _UnknownPart(Exception):
    pass


def _require(condition: object) -> None:
    if not condition:
        raise _UnknownPart


def _is_stock(module: nn.Module, homes: tuple[str, ...]) -> bool:
    methods = [getattr(module, name) for name in _METHODS if hasattr(module, name)]
    return all(getattr(method, "__module__", None) in homes for method in methods)


def residual_blocks(model: nn.Module) -> list[nn.Module] | None:
    """A ResNet's blocks, of whatever design, in order; None for any other model."""
    groups: list[Any] = [getattr(model, name, None) for name in _GROUPS]
    if not _is_stock(model, _HOMES) or any(type(group) is not nn.Sequential for group in groups):
        return None
    return [block for group in groups for block in group]


def count_depth(model: Any, blocks: list[nn.Module], to_logits: bool) -> int:
    """The weight layers on the longest path, which takes no shortcut."""
    parts = [model.conv1, *blocks, *([model.fc] if to_logits else [])]
    return sum(
        isinstance(layer, nn.Conv2d | nn.Linear) and not name.startswith("downsample")
        for part in parts
        for name, layer in part.named_modules()
    )


def _side(value: Any) -> int:
    pair = value if isinstance(value, tuple) else (value, value)
    _require(isinstance(pair[0], int) and pair[0] == pair[1])
    return int(pair[0])


def _fold(conv: Any, norm: Any, dtype: torch.dtype) -> Convolution:
    _require(type(conv) is nn.Conv2d and conv.padding_mode == "zeros")
    _require(_is_stock(norm, _NORMS) and getattr(norm, "running_var", None) is not None)
    padding, dilation = _side(conv.padding), _side(conv.dilation)
    _require(padding <= dilation * (_side(conv.kernel_size) - 1))
    scale = (norm.running_var.double() + norm.eps).rsqrt()
    if norm.weight is not None:
        scale = scale * norm.weight
    bias = scale * ((0 if conv.bias is None else conv.bias) - norm.running_mean.double())
    if norm.bias is not None:
        bias = bias + norm.bias
    weight = channels_last(conv.weight.to(dtype) * scale.to(dtype)[:, None, None, None])
    return Convolution(weight, bias.to(dtype), _side(conv.stride), padding, dilation, conv.groups)


def _require_relus(module: nn.Module) -> None:
    for name, child in module.named_children():
        if name.startswith(("relu", "act")):
            _require(type(child) is nn.ReLU)


def _is_absent(part: nn.Module | None) -> bool:
    """Missing, or a kind of dropout, which does nothing at inference."""
    dropouts = ("timm.layers.drop", "torch.nn.modules.dropout")
    return part is None or type(part) is nn.Identity or type(part).__module__ in dropouts


def _block(block: Any, dtype: torch.dtype) -> Block:
    _require(_is_stock(block, _HOMES))
    _require(all(_is_absent(getattr(block, name, None)) for name in _EXTRAS))
    _require_relus(block)
    count = {"BasicBlock.forward": 2, "Bottleneck.forward": 3}.get(block.forward.__qualname__, 0)
    _require(count)
    path = [
        _fold(getattr(block, f"conv{i}"), getattr(block, f"bn{i}"), dtype)
        for i in range(1, count + 1)
    ]
    if block.downsample is None:
        return Block(path, None)
    _require(type(block.downsample) is nn.Sequential and len(block.downsample) == 2)
    return Block(path, _fold(block.downsample[0], block.downsample[1], dtype))


def _head(model: Any, dtype: torch.dtype) -> tuple[nn.Module | None, bool]:
    """The layers that give the logits, and whether a sigmoid follows them."""
    if hasattr(model, "avgpool"):
        pool = model.avgpool
    else:
        _require(_is_stock(model.global_pool, ("timm.layers.adaptive_avgmax_pool",)))
        pool = getattr(model.global_pool, "pool", None)
    _require(type(pool) is nn.AdaptiveAvgPool2d and _side(pool.output_size) == 1)
    parts: list[Any] = list(model.fc) if type(model.fc) is nn.Sequential else [model.fc]
    layers: list[Any] = [part for part in parts if not _is_absent(part)]
    if not layers:
        return None, False
    has_sigmoid = type(layers[-1]) is nn.Sigmoid
    if len(layers) > 1 and (has_sigmoid or type(layers[-1]) is nn.Softmax):
        layers.pop()
    last = list(layers[-1].modules())[-1]
    _require(not isinstance(last, nn.Sigmoid | nn.LogSigmoid | nn.Softmax))
    _require(all(type(layer).__module__.startswith("torch.nn.") for layer in layers))
    _require(all(getattr(layer, "track_running_stats", True) for layer in layers))
    head = copy.deepcopy(layers[0] if len(layers) == 1 else nn.Sequential(*layers))
    return head.to(dtype).eval().requires_grad_(False), has_sigmoid


@torch.no_grad()
def freeze(model: Any, to_logits: bool, depth: int, dtype: torch.dtype) -> FrozenResNet | None:
    """The model with its batch norms folded in, or None unless every part of it is known."""
    blocks = residual_blocks(model)
    if not blocks:
        return None
    try:
        for part in model.modules():
            _require(
                not (part._forward_hooks or part._forward_pre_hooks or "forward" in vars(part))
            )
        _require_relus(model)
        pool = model.maxpool
        if is_pooled := type(pool) is not nn.Identity:
            _require(type(pool) is nn.MaxPool2d and not pool.ceil_mode)
            geometry = (pool.kernel_size, pool.stride, pool.padding, pool.dilation)
            _require(tuple(map(_side, geometry)) == (3, 2, 1, 1))
        head, has_sigmoid = _head(model, dtype)
        _require(type(head) is nn.Linear or not to_logits)
        stem, folded = _fold(model.conv1, model.bn1, dtype), [_block(b, dtype) for b in blocks]
        names = tuple(f"{g}.{name}" for g in _GROUPS for name in getattr(model, g)._modules)
        return FrozenResNet(stem, folded, names, head, to_logits, depth, is_pooled, has_sigmoid)
    except _UnknownPart:
        return None
