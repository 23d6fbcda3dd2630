"""The models of torchvision and timm, with the weights of a file or of a download."""

from __future__ import annotations

import difflib
import posixpath
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch

from orbitlib.errors import InputError, OrbitError, first_line
from orbitlib.files.locations import Location
from orbitlib.lyapunov.models import recipes
from orbitlib.lyapunov.models.preprocessing import Preprocessing
from orbitlib.lyapunov.models.selection import head_alone
from orbitlib.lyapunov.models.weights import WeightsFile, load_weights, size_of_positions


def load_torchvision(name: str, file: WeightsFile | None, is_random: bool) -> Any:
    build = partial(_build_torchvision, name, file.sha256 if file else "")
    return _load(name, build, lambda model: _download_torchvision(name), file, is_random)


def load_timm(name: str, file: WeightsFile | None, is_random: bool) -> Any:
    return _load(f"timm/{name}", partial(_build_timm, name), _download_timm, file, is_random)


def _load(
    name: str,
    build: Callable[..., Any],
    download: Callable[[Any], str | Path],
    file: WeightsFile | None,
    is_random: bool,
) -> Any:
    """With the file's weights, or the pretrained ones, or the file's classifier on top of those."""
    model = _built_for(file, build)
    head = head_alone(model, file.contents.tensors) if file else None
    if head or not (file or is_random):
        model = _built_for(None, build) if head else model
        try:
            path = download(model)
        except Exception as error:  # each client has its own family of errors
            raise OrbitError(
                f"The pretrained weights of {name} could not be downloaded ({first_line(error)}). "
                "Pass a file with --weights FILE, or another model, such as --model "
                "timm/resnet50.a1_in1k."
            ) from None
        pretrained = WeightsFile.read(Location.of(path), name)
        load_weights(model, pretrained, may_adapt=True)
        model.weights_sha256 = pretrained.sha256
    if file:
        load_weights(model, file, head, may_adapt=True)
    return model


def _built_for(file: WeightsFile | None, build: Callable[..., Any]) -> Any:
    """A model that takes a single size is built for that of the file's weights."""
    model = build()
    own = Preprocessing.of(model)
    built_for = getattr(model, "image_size", own.size)
    size = file and size_of_positions(model, file.contents.tensors, built_for)
    if file and not size and getattr(model, "pretrained_cfg", {}).get("fixed_input_size"):
        size = file.as_recorded(own).size
    if size and size != built_for:
        model, own = build(size), own.overridden(size, None, None)
    model.preprocessing = own
    return model


def _unknown(name: str, names: list[str]) -> InputError:
    nearest = difflib.get_close_matches(name, names, 1)
    forms = "Give a torchvision name, timm/NAME, hf/NAME, FILE.py:FACTORY or MODULE:FACTORY."
    hint = f"Did you mean {nearest[0]}?" if nearest else forms
    return InputError(f'There is no model "{name}". {hint}')


def _torchvision_weights(name: str, sha256: str = "") -> Any:
    """Those with that hash, of which a download's name holds the start; or else the first."""
    from torchvision import models

    choices: Any = models.get_model_weights(name)
    for choice in choices:
        start = torch.hub.HASH_REGEX.search(choice.url)
        if start and start[1] and sha256.startswith(start[1]):
            return choice
    return getattr(choices, "IMAGENET1K_V1", choices.DEFAULT)


def _build_torchvision(name: str, sha256: str, size: int | None = None) -> Any:
    from torchvision import models

    if name.lower() not in (names := models.list_models(models)):
        raise _unknown(name, names)
    # These two expect, and otherwise get only from their own loader, a rescaled input.
    extra = {"transform_input": True} if name.lower() in ("googlenet", "inception_v3") else {}
    model = models.get_model(name, weights=None, **extra, **{"image_size": size} if size else {})
    recipe = recipes.of_torchvision(_torchvision_weights(name, sha256).transforms)
    model.preprocessing = Preprocessing.by(recipe)
    return model


def _download_torchvision(name: str) -> Path:
    url = _torchvision_weights(name).url
    file = Path(torch.hub.get_dir(), "checkpoints", posixpath.basename(url))
    if not file.exists():
        file.parent.mkdir(parents=True, exist_ok=True)
        digest = torch.hub.HASH_REGEX.search(file.name)
        torch.hub.download_url_to_file(url, str(file), digest.group(1) if digest else None)
    return file


def _build_timm(name: str, size: int | None = None) -> Any:
    import timm

    tagged = timm.list_pretrained()
    if name not in tagged and name not in timm.list_models():
        raise _unknown(f"timm/{name}", [f"timm/{known}" for known in tagged])
    options: dict[str, Any] = {"img_size": size} if size else {}
    return timm.create_model(name, pretrained=False, **options)


def _download_timm(model: Any) -> str:
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    repository = model.pretrained_cfg.get("hf_hub_id")
    if not repository:
        raise LookupError("timm lists none for it")
    # The cached copy comes first: a night's run should not depend on the hub, nor change with it.
    cached = try_to_load_from_cache(repository, "model.safetensors")
    return cached if isinstance(cached, str) else hf_hub_download(repository, "model.safetensors")
