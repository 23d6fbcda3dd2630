"""Find a model's tensors among all that a checkpoint holds, and account for the others."""

from __future__ import annotations

import os
import re
import warnings
from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import dataclass

from torch import Tensor, nn

from orbitlib.errors import InputError

Tensors = dict[str, Tensor]

_PARALLEL = re.compile(r"(?<![^.])(module|_orig_mod)\.")
_OLD_DENSENET = re.compile(r"(denselayer\d+\.(?:norm|conv))\.([12]\.)")
_WRAPPERS = ("state_dict", "model_state_dict", "model", "model_state", "net", "network", "weights")
_AVERAGED = re.compile(r"(?<![a-z])(ema|swa|averaged?|avg)(?![a-z])", re.IGNORECASE)
_TRAINING = re.compile(r"optim|sched|scaler|loss|criteri|metric|callback|(?<![^.])state\.\d", re.I)
_OF_A_LAYER = re.compile(r"\.(weight|bias)(_\w+)?$|adapter|prompt")
_LORA = re.compile(r"(?<![a-z])lora(?![a-z])", re.IGNORECASE)


@dataclass(frozen=True)
class Selection:
    """The network's `tensors` lie under `prefix`, such as `state_dict.backbone.`. `beside` are
    those that belong neither to it, nor to another network, nor to the training."""

    prefix: str
    tensors: Tensors
    beside: Tensors


def plain_key(key: str) -> str:
    return _OLD_DENSENET.sub(r"\1\2", _PARALLEL.sub("", key))


def select(wanted: Collection[str], tensors: Tensors, misfit: str, key: str | None) -> Selection:
    """The network under `key`, or else the one that has most of the `wanted` names."""
    every = {plain_key(name): tensor for name, tensor in tensors.items()}
    if not any(name.endswith("_orig") for name in wanted):
        every = _unpruned(every)
    prefix, others = _network_prefix(wanted, every, misfit, key)
    found = {k.removeprefix(prefix): t for k, t in every.items() if k.startswith(prefix)}
    found = {k: t for k, t in found.items() if prefix or not k.startswith(others)}
    # With --weights-key, tensors outside that key need no accounting for.
    end = f".{prefix}".find(inside := plain_key(f".{key.removesuffix('.')}.")) if key else -1
    meant = prefix[: end + len(inside) - 1] if end >= 0 else ""
    beside = {
        name: tensor
        for name, tensor in every.items()
        if name.startswith(meant)
        and not (name.startswith((prefix, *others)) or _TRAINING.search(name))
        and not _AVERAGED.search(name.removeprefix(meant))
    }
    if factors := [name for name in (*found, *beside) if _LORA.search(name) and name not in wanted]:
        raise InputError(
            f"{misfit}: it holds LoRA factors, such as {factors[0]}, but not their scale. Merge "
            "them before saving, as PEFT's merge_and_unload() does."
        )
    if layers := [name for name in beside if _OF_A_LAYER.search(name)]:
        raise InputError(
            f"{misfit}: {layers[0]} lies beside the network, and would go unused. Give the whole "
            f"model as --model FILE.py:FACTORY, or pass --weights-key {prefix.removesuffix('.')} "
            "to measure that part alone."
        )
    return Selection(prefix, found, beside)


def converted(
    model: nn.Module, tensors: Tensors, key: str | None, convert: Callable[..., Tensors]
) -> Tensors:
    """The tensors after the library's own filter, if more of them then have the model's names."""
    every, own = {plain_key(name): t for name, t in tensors.items()}, model.state_dict().keys()
    wrappers = (f"{plain_key(wrapper)}." for wrapper in ([key] if key else _WRAPPERS))
    prefix = next((p for p in wrappers if any(name.startswith(p) for name in every)), "")
    inner = {k.removeprefix(prefix): t for k, t in every.items() if k.startswith(prefix)}
    if inner.keys() == own or any(map(_LORA.search, inner)):
        return tensors
    try:
        found = convert(dict(inner), model)
    except Exception:  # a filter expects its own architecture, and the caller names the misfit
        return tensors
    fits = [(len(each.keys() & own), -len(each)) for each in (inner, found)]
    if fits[1] <= fits[0] or fits[1][0] <= len(own) / 2:
        return tensors
    others = {k: t for k, t in every.items() if not k.startswith(prefix)}
    return others | {prefix + name: tensor for name, tensor in found.items()}


def without_training(tensors: Tensors) -> Tensors:
    """Less the single numbers, and the state of optimisers, losses and metrics."""
    return {name: t for name, t in tensors.items() if t.ndim and not _TRAINING.search(name)}


def _unpruned(tensors: Tensors) -> Tensors:
    """`torch.nn.utils.prune` saves a tensor as its original and a mask."""
    found = dict(tensors)
    for name in (key.removesuffix("_orig") for key in tensors if key.endswith("_orig")):
        if f"{name}_mask" in found:
            found[name] = found.pop(f"{name}_orig") * found.pop(f"{name}_mask")
    return found


def _network_prefix(
    wanted: Collection[str], every: Tensors, misfit: str, key: str | None
) -> tuple[str, tuple[str, ...]]:
    """The path under which the model lies, and those of the file's other networks."""
    names, counts = set(wanted), Counter[str]()
    for name in every:
        starts = [0, *(mark.end() for mark in re.finditer(r"\.", name))]
        counts.update(name[:start] for start in starts if name[start:] in names)
    best = [prefix for prefix in counts if counts[prefix] >= 0.8 * max(counts.values())]
    best = [prefix for prefix in best if counts[prefix] > len(wanted) / 2] or best[:1] or [""]
    networks = best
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
    # Another network's own head lies beside it, so its whole branch is left out.
    forks = (len(_shared_path([plain[0], other])) for other in networks)
    branches = (p[: p.find(".", fork) + 1] for p, fork in zip(networks, forks, strict=True))
    return plain[0], tuple(filter(None, branches))


def _shared_path(names: Collection[str]) -> str:
    shared = os.path.commonprefix(list(names))  # noqa: RUF071
    return shared[: shared.rfind(".") + 1]


def head_alone(model: nn.Module, tensors: Tensors) -> Tensors | None:
    """The tensors by the model's names for them, if they are its classifier's and no more."""
    shared = _shared_path(given := without_training(tensors))
    given = {name.removeprefix(shared): tensor for name, tensor in given.items()}
    linear = [name for name, part in model.named_modules() if isinstance(part, nn.Linear)]
    path = linear[-1] if linear and len(given) < len(list(model.parameters())) else ""
    while path:
        own = [f"{path}.{k}" for k, t in model.get_submodule(path).state_dict().items() if t.ndim]
        shared = _shared_path(own)
        if any(isinstance(part, nn.Conv2d) for part in model.get_submodule(path).modules()):
            break
        if given.keys() in ({name.removeprefix(shared) for name in own}, {"weight"}):
            return {shared + name: tensor for name, tensor in given.items()}
        path = path.rpartition(".")[0]
    return None
