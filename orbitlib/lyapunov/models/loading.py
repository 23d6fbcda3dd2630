"""Find a model's tensors among all that a checkpoint holds, and put them in the model."""

from __future__ import annotations

import re
import warnings
from collections import Counter
from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from orbitlib.errors import InputError
from orbitlib.lyapunov.models.preprocessing import Preprocessing

Tensors = dict[str, Tensor]

_PARALLEL = re.compile(r"(?<![^.])(module|_orig_mod)\.")
_OLD_DENSENET = re.compile(r"(denselayer\d+\.(?:norm|conv))\.([12]\.)")
_WRAPPERS = ("state_dict", "model_state_dict", "model", "model_state", "net", "network", "weights")
_AVERAGED = re.compile(r"(?<![a-z])(ema|swa|averaged?|avg)(?![a-z])", re.IGNORECASE)
_COUNTERS = ("total_ops", "total_params", "n_averaged", "num_batches_tracked")


def plain_key(key: str) -> str:
    return _OLD_DENSENET.sub(r"\1\2", _PARALLEL.sub("", key))


def load_weights(
    model: nn.Module, tensors: Tensors, misfit: str, key: str | None = None, adapt: bool = True
) -> None:
    """Fill the model from the tensors under `key`, or else from those that match it best.

    With `adapt`, its classifier and a ResNet's stem follow the file. All else must match exactly.
    """
    own_keys = {plain_key(name): name for name in model.state_dict()}
    prefix, plain = _chosen(list(own_keys), tensors, misfit, key)
    found = {k.removeprefix(prefix): t for k, t in plain.items() if k.startswith(prefix)}
    found = {k: t for k, t in found.items() if k in own_keys or not k.endswith(_COUNTERS)}
    if adapt:
        _take_normaliser(model, plain, found, prefix)
        if "fc.weight" in own_keys and "linear.weight" in found:  # as CIFAR scripts name them
            names = {"linear.": "fc.", "shortcut.": "downsample."}
            found = {re.sub("|".join(names), lambda m: names[m[0]], k): t for k, t in found.items()}
        _fit_stem(model, found)
        _fit_head(model, found)
    wanted = model.state_dict()
    found = {own_keys.get(name, name): tensor for name, tensor in found.items()}
    found |= {name: tensor for name, tensor in wanted.items() if name.endswith(_COUNTERS)}
    faults = [f"it lacks {name}" for name in wanted if name not in found]
    faults += [f"the model has no {name}" for name in found if name not in wanted]
    faults += [
        f"{name} is {tuple(tensor.shape)}, not {tuple(wanted[name].shape)}"
        for name, tensor in found.items()
        if name in wanted and tensor.shape != wanted[name].shape
    ]
    if faults:
        more = f", and {len(faults) - 1} more tensors differ" if faults[1:] else ""
        raise InputError(f"{misfit}: {faults[0]}{more}. Name its architecture with --model.")
    if bad := [name for name, tensor in found.items() if tensor.isnan().any()]:
        raise InputError(f"{misfit}: {bad[0]} holds NaN. Use a checkpoint from before it diverged.")
    model.load_state_dict(found)


def tensors_for(wanted: list[str], tensors: Tensors, misfit: str, key: str | None) -> Tensors:
    """Those of the one network that is meant, without their wrappers."""
    prefix, plain = _chosen(wanted, tensors, misfit, key)
    return {k.removeprefix(prefix): t for k, t in plain.items() if k.startswith(prefix)}


def _chosen(
    wanted: list[str], tensors: Tensors, misfit: str, key: str | None
) -> tuple[str, Tensors]:
    """The path under which the model lies, such as `state_dict.backbone.`, and the tensors."""
    every = {plain_key(name): tensor for name, tensor in tensors.items()}
    names, counts = set(wanted), Counter[str]()
    for name in every:
        starts = [0, *(mark.end() for mark in re.finditer(r"\.", name))]
        counts.update(name[:start] for start in starts if name[start:] in names)
    best = [prefix for prefix in counts if counts[prefix] >= 0.8 * max(counts.values())]
    best = [prefix for prefix in best if counts[prefix] > len(wanted) / 2] or best[:1] or [""]
    shown = ", ".join(prefix.removesuffix(".") or "its top level" for prefix in best)
    if key is not None:
        inside = plain_key(f"{key.removesuffix('.')}.")
        below = [prefix for prefix in best if prefix.startswith(inside)]
        if not (best := below or [prefix for prefix in best if f".{inside}" in prefix]):
            raise InputError(f'{misfit}: it has no network under "{key}", but under {shown}.')
    averaged = [prefix for prefix in best if _AVERAGED.search(prefix)]
    plain = [prefix for prefix in best if prefix not in averaged] or averaged
    usual = [p for wrapper in _WRAPPERS for p in plain if p.split(".")[0] == wrapper]
    if usual:
        plain = [prefix for prefix in usual if prefix.split(".")[0] == usual[0].split(".")[0]]
    if plain[1:]:
        raise InputError(
            f"{misfit}: it holds several networks ({shown}). Choose one with --weights-key."
        )
    if others := [prefix.removesuffix(".") for prefix in averaged if prefix != plain[0]]:
        warnings.warn(
            f"The checkpoint also holds averaged (EMA) weights. Those under "
            f'"{plain[0].removesuffix(".")}" were taken; --weights-key {others[0]} takes these.',
            stacklevel=4,
        )
    return plain[0], {
        k: t for k, t in every.items() if not k.startswith(tuple(f"{o}." for o in others))
    }


def _take_normaliser(model: Any, every: Tensors, found: Tensors, prefix: str) -> None:
    """A normaliser that was saved beside the network, as in `Sequential(Normalize, resnet)`."""
    beside = prefix.removesuffix(".").rpartition(".")[0]
    own = model.state_dict()
    for name, mean in every.items():
        std = every.get(f"{name.removesuffix('mean')}std") if name.endswith("mean") else None
        if std is None or not name.startswith(beside) or name.removeprefix(prefix) in own:
            continue
        if mean.numel() in (1, 3) and std.numel() == mean.numel():
            top = 255 if mean.max() > 2 else 1  # some normalise levels from 0 to 255
            values = (tuple((t.double().flatten().expand(3) / top).tolist()) for t in (mean, std))
            model.preprocessing = Preprocessing.of(model).overridden(None, *values)
            for suffix in ("mean", "std"):
                found.pop(name.removeprefix(prefix).removesuffix("mean") + suffix, None)
            return
    if re.search(r"(^|\.)[1-9]\.$", prefix):
        warnings.warn(
            "The checkpoint's network follows a layer that saved nothing. If that was a "
            "normaliser, give its values with --mean and --std.",
            stacklevel=4,
        )


def _fit_stem(model: Any, tensors: Tensors) -> None:
    """Give a ResNet the file's first convolution: for one channel, or 3×3 as for CIFAR."""
    stem, weight = getattr(model, "conv1", None), tensors.get("conv1.weight")
    if not (isinstance(stem, nn.Conv2d) and hasattr(model, "maxpool")) or weight is None:
        return
    colours, side = weight.shape[1:3] if weight.ndim == 4 else (0, 0)
    if colours not in (1, 3) or side not in (3, stem.kernel_size[0]):
        return
    is_cifar, preprocessing = side != stem.kernel_size[0], Preprocessing.of(model)
    stride: Any = 1 if is_cifar else stem.stride
    geometry = (colours, stem.out_channels, side, stride, side // 2)
    if is_cifar or colours == 1 or "conv1.bias" in tensors:
        model.conv1 = nn.utils.skip_init(nn.Conv2d, *geometry, bias="conv1.bias" in tensors)
    model.preprocessing = replace(preprocessing, size=32 if is_cifar else preprocessing.size)
    model.preprocessing = model.preprocessing.for_channels(colours)
    if is_cifar:
        model.maxpool = nn.Identity()
        warnings.warn(
            "The weights have a 3×3 stem, which is taken to be CIFAR's: stride 1, no max pool and "
            "32 pixels a side. Check --image-size, --mean and --std, or give a factory.",
            stacklevel=4,
        )


def _fit_head(model: Any, tensors: Tensors) -> None:
    """Give the model the file's classifier, or none: never one with its initial random weights."""
    layers = [(name, part) for name, part in model.named_modules() if isinstance(part, nn.Linear)]
    if not layers:
        return
    name, head = layers[-1]
    saved = {key: tensors.pop(key) for key in list(tensors) if key.startswith(f"{name}.")}
    parts = _head_layers(saved, head.in_features)
    if not parts:
        model.set_submodule(name, nn.Identity())
        model.headless = True
        warnings.warn(
            "The weights hold no classifier of known layers, so predicted and margin are null.",
            stacklevel=4,
        )
        return
    model.set_submodule(name, nn.Sequential(*parts) if parts[1:] else parts[0])
    state = model.get_submodule(name).state_dict()
    tensors.update({f"{name}.{key}": tensor for key, tensor in state.items()})
    if any(isinstance(part, nn.ReLU) for part in parts):
        warnings.warn(
            "The classifier has several layers. A checkpoint does not name the activations between "
            "them, and ReLUs are assumed. For others, give --model FILE.py:FACTORY.",
            stacklevel=4,
        )


def _head_layers(saved: Tensors, width: int) -> list[nn.Module]:
    """Linear layers and batch norms, with a ReLU where a sequence's numbers leave room for one."""
    paths = list(dict.fromkeys(key.rpartition(".")[0] for key in saved))
    places = {path: int(m[1]) for path in paths if (m := re.search(r"\.(\d+)$", path))}
    paths.sort(key=lambda path: places.get(path, 0))
    layers: list[nn.Module] = []
    awaits_relu = False
    for before, path in zip([None, *paths], paths, strict=False):
        state = {k.rpartition(".")[2]: t for k, t in saved.items() if k.rpartition(".")[0] == path}
        weight = state.get("weight")
        is_linear = weight is not None and weight.ndim == 2
        has_room = places[path] > places.get(before or "", 0) + 1 if path in places else is_linear
        if awaits_relu and has_room:
            layers.append(nn.ReLU())
            awaits_relu = False
        layer: nn.Module = nn.BatchNorm1d(width)
        if weight is not None and is_linear:
            layer = nn.utils.skip_init(nn.Linear, width, len(weight), bias="bias" in state)
            width, awaits_relu = len(weight), True
        try:
            layer.load_state_dict(state)
        except RuntimeError:
            return []
        layers.append(layer)
    return layers if any(isinstance(layer, nn.Linear) for layer in layers) else []
