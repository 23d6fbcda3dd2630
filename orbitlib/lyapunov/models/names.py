"""Models by name, with the weights that were asked for and no others."""

from __future__ import annotations

import difflib
import hashlib
import os
import posixpath
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from orbitlib.errors import InputError, OrbitError
from orbitlib.locations import Location
from orbitlib.lyapunov.models.checkpoints import read_saved
from orbitlib.lyapunov.models.factories import build_own
from orbitlib.lyapunov.models.hugging_face import build_hugging_face
from orbitlib.lyapunov.models.loading import load_weights
from orbitlib.lyapunov.models.preprocessing import Preprocessing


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
    `weights_key` chooses among several networks in the file. A factory is called with `arguments`,
    and its module is also looked for in `folder`, by default the working directory.

    The model is in evaluation mode. It carries `preprocessing`, `weights_sha256` and, if it came
    from a factory, `code_hash`.
    """
    file = None if weights is None else Location.of(weights)
    if file and (not file.exists() or file.is_folder()):
        raise InputError(f"{file}: no such weights file.")
    is_own = is_factory(name)
    if arguments and not is_own:
        raise InputError(f"{name} takes no --model-args. They are for FILE.py:FACTORY.")
    if weights_key and not file:
        raise InputError("--weights-key chooses within a file. Give that with --weights.")
    content = file.read() if file else None
    misfit = f"{file or 'Its weights file'} does not fit {name}"
    # Building a model draws initial weights, which must not disturb the caller's random numbers.
    with torch.random.fork_rng(devices=[]), warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)
        model: Any
        if is_own:
            model, code_hash = build_own(name, arguments or {}, folder, keeps_weights=not file)
            model.code_hash = code_hash
        elif name.startswith("hf/"):
            tensors = None if content is None else read_saved(content, str(file)).tensors
            model = build_hugging_face(name.removeprefix("hf/"), tensors, weights_key, misfit)
        else:
            is_timm = name.startswith("timm/")
            model = _build_timm(name.removeprefix("timm/")) if is_timm else _build_torchvision(name)
            content = _download(model, name).read() if content is None else content
        if content is not None and not name.startswith("hf/"):
            tensors = read_saved(content, str(file or name)).tensors
            load_weights(model, tensors, misfit, weights_key, adapt=not is_own)
    model.preprocessing = Preprocessing.of(model)
    model.weights_sha256 = hashlib.sha256(content).hexdigest() if content else _state_hash(model)
    return model.eval().requires_grad_(False)


def is_factory(name: str) -> bool:
    return ":" in name and not name.startswith(("timm/", "hf/"))


def _state_hash(model: nn.Module) -> str:
    digest = hashlib.sha256()
    for tensor in model.state_dict().values():
        if isinstance(tensor, torch.Tensor):
            digest.update(tensor.cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def _download(model: Any, name: str) -> Location:
    try:
        is_timm = name.startswith("timm/")
        return Location.of(_download_timm(model) if is_timm else _download_torchvision(name))
    except Exception as error:  # each client has its own family of errors
        cause = (str(error).strip() or type(error).__name__).splitlines()[0]
        raise OrbitError(
            f"The pretrained weights of {name} could not be downloaded ({cause}). Pass a file "
            "with --weights FILE, or another model, such as --model timm/resnet50.a1_in1k."
        ) from None


def _unknown(name: str, names: list[str]) -> InputError:
    nearest = difflib.get_close_matches(name, names, 1)
    forms = "Give a torchvision name, timm/NAME, hf/NAME, FILE.py:FACTORY or MODULE:FACTORY."
    hint = f"Did you mean {nearest[0]}?" if nearest else forms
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
    return timm.create_model(name, pretrained=False)


def _download_timm(model: Any) -> str:
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    repository = model.pretrained_cfg.get("hf_hub_id")
    if not repository:
        raise LookupError("timm lists none for it")
    # The cached copy comes first: a night's run should not depend on the hub, nor change with it.
    cached = try_to_load_from_cache(repository, "model.safetensors")
    return cached if isinstance(cached, str) else hf_hub_download(repository, "model.safetensors")
