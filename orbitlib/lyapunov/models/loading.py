"""Models by name, with the weights that were asked for and no others."""

from __future__ import annotations

import hashlib
import os
import warnings
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from orbitlib.errors import InputError
from orbitlib.files.locations import Location
from orbitlib.lyapunov.jacobians.modes import set_evaluating
from orbitlib.lyapunov.models.factories import load_factory
from orbitlib.lyapunov.models.hugging_face import load_hugging_face
from orbitlib.lyapunov.models.libraries import is_timm_folder, load_timm, load_torchvision
from orbitlib.lyapunov.models.preprocessing import Preprocessing
from orbitlib.lyapunov.models.weights import WeightsFile
from orbitlib.settings import fingerprint


class Diverged(InputError):
    """The weights hold NaN."""


def load_model(
    name: str = "resnet101",
    weights: str | os.PathLike[str] | Location | None = None,
    *,
    weights_key: str | None = None,
    arguments: Mapping[str, Any] | None = None,
    folder: str | None = None,
) -> nn.Module:
    """A torchvision name, `timm/NAME`, `hf/NAME`, `FILE.py:FACTORY` or `MODULE:FACTORY`.

    Without a `weights` file, pretrained weights are downloaded once into the library's own cache.
    "random" takes those of seed 0. `weights_key` chooses among several networks in the file. A
    factory or a timm model takes `arguments`. A factory's module is also looked for in `folder`,
    by default the working directory.

    The model is in evaluation mode. It carries `preprocessing`, `weights_sha256` and `code_hash`,
    which stands for a factory's code, the arguments, and any weights that the file did not bring.
    """
    library, _, rest = name.partition("/")
    is_timm = library == "timm" or (library == "hf" and is_timm_folder(rest))
    is_factory, is_random = ":" in name and library not in ("timm", "hf"), weights == "random"
    if arguments and not (is_factory or is_timm):
        raise InputError(f"{name} takes no --model-args. They are for timm/NAME and factories.")
    file = None
    if weights is not None and not is_random:
        file = WeightsFile.read(Location.of(weights), name, weights_key)
    elif weights_key:
        raise InputError("--weights-key chooses within a file. Give that with --weights.")

    code_hash = fingerprint(dict(arguments)) if arguments else None
    # Building a model draws initial weights, which must not disturb the caller's random numbers.
    with torch.random.fork_rng(devices=[]), warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)
        torch.default_generator.manual_seed(0)
        if is_factory:
            model, code_hash = load_factory(name, file, is_random, arguments or {}, folder)
        elif is_timm:
            model = load_timm(rest, file, is_random, arguments or {})
        elif library == "hf":
            model = load_hugging_face(rest, file, is_random)
        else:
            model = load_torchvision(name, file, is_random)
    for key, tensor in model.state_dict().items() if file or not is_factory else ():
        if isinstance(tensor, torch.Tensor) and tensor.isnan().any():
            raise Diverged(
                f"{weights or name}: {key} holds NaN. Use a checkpoint from before it diverged."
            )

    # A loader that downloads a file records its hash.
    downloaded = None if is_factory else getattr(model, "weights_sha256", None)
    own = Preprocessing.of(model)
    model.preprocessing = file.as_saved(own) if file else own
    if is_factory and not model.preprocessing.why_no_size:
        why = f"{name} is your own code, so nothing says what input it takes"
        model.preprocessing = replace(model.preprocessing, why_no_size=why)
    if saved_head := getattr(model, "saved_head", ()):
        code_hash = f"{code_hash or ''}{_state_hash(model, saved_head)}"
        warnings.warn(f"{weights} holds only a classifier. The rest is {name}'s own.", stacklevel=2)
    model.weights_sha256 = file.sha256 if file else downloaded or _state_hash(model)
    model.code_hash = code_hash
    vars(model).pop("weights_filter", None)
    set_evaluating(model)
    for parameter in model.parameters():
        parameter.requires_grad_(False)
    return model


def _state_hash(model: nn.Module, without: tuple[str, ...] = ()) -> str:
    digest = hashlib.sha256()
    for key, tensor in model.state_dict().items():
        if isinstance(tensor, torch.Tensor) and key not in without:
            digest.update(tensor.cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()
