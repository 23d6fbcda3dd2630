"""Weights files as training scripts save them, loaded without running any of their code."""

from __future__ import annotations

import argparse
import io
import re
import warnings
from collections.abc import Mapping
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from orbitlib.errors import InputError

_WRAPPERS = ("state_dict", "model_state_dict", "model", "model_state", "net", "network", "weights")
_PARALLEL = re.compile(r"(?<![^.])(module|_orig_mod)\.")
_OLD_DENSENET = re.compile(r"(denselayer\d+\.(?:norm|conv))\.([12]\.)")

Tensors = dict[str, Tensor]


def read_checkpoint(content: bytes, name: str) -> Tensors:
    """The tensors of a safetensors file or a torch checkpoint, by their dotted names."""
    saved: Any
    try:
        if content[8:9] == b"{":
            saved = safetensors.torch.load(content)
        else:
            with torch.serialization.safe_globals([argparse.Namespace]):
                saved = torch.load(io.BytesIO(content), map_location="cpu", weights_only=True)
    except Exception:  # a damaged pickle can raise anything
        raise InputError(
            f"{name} is damaged, or holds Python objects, which are not safe to load. "
            "Save the model's state_dict() with torch.save or safetensors."
        ) from None
    while isinstance(saved, Mapping):
        inner = [saved[key] for key in _WRAPPERS if isinstance(saved.get(key), Mapping)]
        if not inner:
            break
        saved = inner[0]
    return {
        _OLD_DENSENET.sub(r"\1\2", _PARALLEL.sub("", key)): tensor
        for key, tensor in _flattened(saved).items()
    }


def _flattened(saved: Any, prefix: str = "") -> Tensors:
    if isinstance(saved, Tensor):
        return {prefix.removesuffix("."): saved}
    items = saved.items() if isinstance(saved, Mapping) else ()
    return {k: t for key, inner in items for k, t in _flattened(inner, f"{prefix}{key}.").items()}


def load_weights(model: nn.Module, tensors: Tensors, misfit: str) -> None:
    """Fill the model. Its classifier follows the file; every other tensor must match exactly."""
    prefix = _prefix(list(model.state_dict()), tensors, misfit)
    tensors = {key.removeprefix(prefix): t for key, t in tensors.items() if key.startswith(prefix)}
    _fit_head(model, tensors)
    wanted = model.state_dict()
    for key, tensor in wanted.items():
        if key.endswith("num_batches_tracked"):
            tensors[key] = tensor
    faults = [f"it lacks {key}" for key in wanted if key not in tensors]
    faults += [f"the model has no {key}" for key in tensors if key not in wanted]
    faults += [
        f"{key} is {tuple(tensor.shape)}, not {tuple(wanted[key].shape)}"
        for key, tensor in tensors.items()
        if key in wanted and tensor.shape != wanted[key].shape
    ]
    if faults:
        more = f", and {len(faults) - 1} more tensors differ" if faults[1:] else ""
        raise InputError(f"{misfit}: {faults[0]}{more}. Name its architecture with --model.")
    if bad := [key for key, tensor in tensors.items() if tensor.isnan().any()]:
        raise InputError(f"{misfit}: {bad[0]} holds NaN. Use a checkpoint from before it diverged.")
    model.load_state_dict(tensors)


def _prefix(wanted: list[str], tensors: Tensors, misfit: str) -> str:
    """The path, such as `backbone.`, under which the file holds most of the model."""
    prefixes = {
        key.removesuffix(wanted[0]) for key in tensors if f".{key}".endswith(f".{wanted[0]}")
    }
    matches = {prefix: sum(prefix + key in tensors for key in wanted) for prefix in prefixes}
    best = sorted(prefix for prefix in prefixes if matches[prefix] == max(matches.values()))
    if len(best) > 1 and matches[best[0]] > len(wanted) / 2:
        names = ", ".join(prefix or "its top level" for prefix in best)
        raise InputError(
            f"{misfit}: it holds several networks ({names}). "
            "Save the one to study in a file of its own."
        )
    return best[0] if best else ""


def _fit_head(model: Any, tensors: Tensors) -> None:
    """Give the model the file's classifier, or none: never one with its initial random weights."""
    layers = [(name, part) for name, part in model.named_modules() if isinstance(part, nn.Linear)]
    if not layers:
        return
    name, head = layers[-1]
    saved = {key: tensors.pop(key) for key in list(tensors) if key.startswith(f"{name}.")}
    matrices = [key for key, tensor in saved.items() if tensor.ndim == 2]
    stem = matrices[0].removesuffix("weight") if matrices else ""
    is_linear = len(matrices) == 1 and saved.keys() <= {f"{stem}weight", f"{stem}bias"}
    if is_linear:
        own = {f"{name}.{key.removeprefix(stem)}": tensor for key, tensor in saved.items()}
        classes = len(saved[matrices[0]])
        linear = nn.utils.skip_init(nn.Linear, head.in_features, classes, bias=len(own) == 2)
        model.set_submodule(name, linear)
        tensors.update(own)
        return
    model.set_submodule(name, nn.Identity())
    model.headless = True
    warnings.warn(
        "The weights hold no classifier of one linear layer, so predicted and margin are null.",
        stacklevel=4,
    )
