"""Models by name, with the weights that were asked for and no others."""

from __future__ import annotations

import difflib
import hashlib
import os
import posixpath
import warnings
from pathlib import Path
from typing import Any

import torch
from torch import nn

from orbitlib.errors import InputError, OrbitError
from orbitlib.locations import Location
from orbitlib.lyapunov.checkpoints import load_weights, read_checkpoint
from orbitlib.lyapunov.preprocessing import Preprocessing


def load_model(
    name: str = "resnet101", weights: str | os.PathLike[str] | Location | None = None
) -> nn.Module:
    """A torchvision model, or `timm/NAME`, in evaluation mode.

    Without a `weights` file, pretrained weights are downloaded once into the library's own cache.
    The model carries `preprocessing` and `weights_sha256`, the hash of the weights file.
    """
    is_timm = name.startswith("timm/")
    file = None if weights is None else Location.of(weights)
    if file and (not file.exists() or file.is_folder()):
        raise InputError(f"{file}: no such weights file.")
    # Building a model draws initial weights, which must not disturb the caller's random numbers.
    with torch.random.fork_rng(devices=[]), warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)
        model = _build_timm(name.removeprefix("timm/")) if is_timm else _build_torchvision(name)
    if file is None:
        try:
            file = Location.of(_download_timm(model) if is_timm else _download_torchvision(name))
        except Exception as error:  # each client has its own family of errors
            cause = (str(error).strip() or type(error).__name__).splitlines()[0]
            raise OrbitError(
                f"The pretrained weights of {name} could not be downloaded ({cause}). Pass a file "
                "with --weights FILE, or another model, such as --model timm/resnet50.a1_in1k."
            ) from None
    content = file.read()
    load_weights(model, read_checkpoint(content, str(file)), f"{file} does not fit {name}")
    model.weights_sha256 = hashlib.sha256(content).hexdigest()
    return model.eval().requires_grad_(False)


def _unknown(name: str, names: list[str]) -> InputError:
    nearest = difflib.get_close_matches(name, names, 1)
    hint = f"Did you mean {nearest[0]}?" if nearest else "Give a torchvision name or timm/NAME."
    return InputError(f'There is no model "{name}". {hint}')


def _torchvision_weights(name: str) -> Any:
    from torchvision import models

    choices: Any = models.get_model_weights(name)
    return getattr(choices, "IMAGENET1K_V1", choices.DEFAULT)


def _build_torchvision(name: str) -> Any:
    from torchvision import models

    if name.lower() not in (names := models.list_models(models)):
        raise _unknown(name, names)
    # These two expect, and otherwise get only from their own loader, a rescaled input.
    extra = {"transform_input": True} if name.lower() in ("googlenet", "inception_v3") else {}
    model = models.get_model(name, weights=None, **extra)
    recipe = _torchvision_weights(name).transforms()
    model.preprocessing = Preprocessing(recipe.crop_size[0], tuple(recipe.mean), tuple(recipe.std))
    return model


def _download_torchvision(name: str) -> Path:
    url = _torchvision_weights(name).url
    file = Path(torch.hub.get_dir(), "checkpoints", posixpath.basename(url))
    if not file.exists():
        file.parent.mkdir(parents=True, exist_ok=True)
        digest = torch.hub.HASH_REGEX.search(file.name)
        torch.hub.download_url_to_file(url, str(file), digest.group(1) if digest else None)
    return file


def _build_timm(name: str) -> Any:
    import timm

    tagged = timm.list_pretrained()
    if name not in tagged and name not in timm.list_models():
        raise _unknown(f"timm/{name}", [f"timm/{known}" for known in tagged])
    model: Any = timm.create_model(name, pretrained=False)
    model.preprocessing = Preprocessing.of(model)
    return model


def _download_timm(model: Any) -> str:
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    repository = model.pretrained_cfg.get("hf_hub_id")
    if not repository:
        raise LookupError("timm lists none for it")
    # The cached copy comes first: a night's run should not depend on the hub, nor change with it.
    cached = try_to_load_from_cache(repository, "model.safetensors")
    return cached if isinstance(cached, str) else hf_hub_download(repository, "model.safetensors")
