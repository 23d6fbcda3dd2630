"""A factory for the user to check and paste, where a checkpoint leaves the network open.

A file holds tensors, but neither the strides of its convolutions nor the activations between them.
"""

from __future__ import annotations

from typing import Any

from torch import nn

from orbitlib.errors import InputError
from orbitlib.lyapunov.models.selection import Tensors


def last_linear(model: nn.Module) -> tuple[str, nn.Linear | None]:
    layers = [(name, part) for name, part in model.named_modules() if isinstance(part, nn.Linear)]
    return layers[-1] if layers else ("", None)


def refuse_open_layers(model: nn.Module, tensors: Tensors, misfit: str, name: str) -> None:
    """Refuse another stem than the library's, and a classifier of more than one layer."""
    path = last_linear(model)[0]
    head = {k.removeprefix(f"{path}."): t for k, t in tensors.items() if k.startswith(f"{path}.")}
    places = {key.rpartition(".")[0] for key in head}
    # One linear layer is the classifier, also in a sequence or after the usual dropout.
    is_plain = places in (set(), {""}, {"0"}, {"1"})
    if not (stem := _stem(model, tensors)) and is_plain:
        return
    library, _, own = name.rpartition("/")
    call = "timm.create_model" if library else "torchvision.models.get_model"
    lines = [f'model = {call}("{own}")', *stem]
    lines += [f'model.set_submodule("{path}", {_head(head)})'] if path else []
    lacking = "the stride of its stem" if stem else "the activations in its classifier"
    raise InputError(
        f"{misfit}: a checkpoint does not record {lacking}. Check this against your own code, save "
        "it as net.py, and give --model net.py:build with --transform or --image-size.\n\n"
        + ("import collections\n" if "OrderedDict" in lines[-1] else "")
        + f"import {library or 'torchvision'}\nfrom torch import nn\n\ndef build():\n"
        + "".join(f"    {line}\n" for line in (*lines, "return model"))
    )


def _stem(model: Any, tensors: Tensors) -> list[str]:
    own, weight = getattr(model, "conv1", None), tensors.get("conv1.weight")
    is_resnet = isinstance(own, nn.Conv2d) and hasattr(model, "maxpool")
    if not is_resnet or weight is None or weight.ndim != 4:
        return []
    outputs, colours, side, _ = weight.shape
    if side == model.conv1.kernel_size[0]:
        return []
    return [
        f"model.conv1 = nn.Conv2d({colours}, {outputs}, {side}, stride=1, padding={side // 2}, "
        f"bias={'conv1.bias' in tensors})  # check the stride",
        "model.maxpool = nn.Identity()  # remove this line if you kept the pool",
    ]


def _head(tensors: Tensors) -> str:
    """Each layer is in its saved place. The first gap after a linear layer gets a ReLU."""
    layers = {}
    for key, weight in tensors.items():
        place, _, kind = key.rpartition(".")
        start = key.removesuffix(kind)
        if kind == "weight" and weight.ndim == 2:
            bias = "" if f"{start}bias" in tensors else ", bias=False"
            layers[place] = f"nn.Linear({weight.shape[1]}, {len(weight)}{bias})"
        elif kind == "weight":
            norm = "BatchNorm1d" if f"{start}running_mean" in tensors else "LayerNorm"
            layers[place] = f"nn.{norm}({len(weight)})"
    if not layers or "" in layers:
        return layers.get("", "nn.Identity()")
    if not all(map(str.isdecimal, layers)):
        named = (f'"{place}": {layer}' for place, layer in layers.items())
        parts = [part for n, layer in enumerate(named) for part in (layer, f'"{n}": nn.ReLU()')]
        return f"nn.Sequential(collections.OrderedDict({{{', '.join(parts[:-1])}}}))"
    parts, awaits_relu = [], False
    for number in range(max(map(int, layers)) + 1):
        parts.append(layers.get(str(number)) or ("nn.ReLU()" if awaits_relu else "nn.Dropout()"))
        awaits_relu = "Linear" in parts[-1] or (awaits_relu and "ReLU" not in parts[-1])
    return f"nn.Sequential({', '.join(parts)})"
