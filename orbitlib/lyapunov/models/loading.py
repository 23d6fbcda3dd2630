"""Models by name, with the weights that were asked for and no others."""

from __future__ import annotations

import difflib
import hashlib
import os
import posixpath
import warnings
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from orbitlib.errors import InputError, OrbitError
from orbitlib.files.locations import Location
from orbitlib.lyapunov.models import recipes
from orbitlib.lyapunov.models.checkpoints import Saved, read_saved
from orbitlib.lyapunov.models.factories import build_own
from orbitlib.lyapunov.models.hugging_face import build_hugging_face
from orbitlib.lyapunov.models.preprocessing import Preprocessing
from orbitlib.lyapunov.models.selection import head_alone
from orbitlib.lyapunov.models.weights import load_weights, size_of_positions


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
    factory is called with `arguments`, and its module is also looked for in `folder`, by default
    the working directory.

    The model is in evaluation mode. It carries `preprocessing`, `weights_sha256` and `code_hash`,
    which stands for a factory's code and for any weights that the file did not bring.
    """
    is_random = weights == "random"
    file = None if weights is None or is_random else Location.of(weights)
    if file and (not file.exists() or file.is_folder()):
        raise InputError(f"{file}: no such weights file.")
    is_own = is_factory(name)
    if arguments and not is_own:
        raise InputError(f"{name} takes no --model-args. They are for FILE.py:FACTORY.")
    if weights_key and not file:
        raise InputError("--weights-key chooses within a file. Give that with --weights.")
    content = file.read() if file else None
    saved = None if content is None else read_saved(content, str(file))
    tensors = saved.tensors if saved else None
    sha256 = hashlib.sha256(content).hexdigest() if content else ""
    misfit = f"{file or 'Its weights file'} does not fit {name}"
    # Building a model draws initial weights, which must not disturb the caller's random numbers.
    with torch.random.fork_rng(devices=[]), warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)
        torch.default_generator.manual_seed(0)
        model: Any
        code_hash = None
        if is_own:
            model, code_hash = build_own(name, arguments or {}, folder, weights is None)
        elif name.startswith("hf/"):
            model = build_hugging_face(name[3:], tensors, weights_key, misfit, is_random)
            tensors = None
        else:
            model = _build(name, saved, sha256)
            if weights is None:
                content = _download(model, name).read()
                tensors, sha256 = (
                    read_saved(content, name).tensors,
                    hashlib.sha256(content).hexdigest(),
                )
        if tensors and (head := head_alone(model, tensors)):
            if is_own:
                build_own(name, arguments or {}, folder, True, except_for=head)
            else:
                model = load_model(name)
            paths = tuple({f"{key.rpartition('.')[0]}." for key in head})
            body = {k: t for k, t in model.state_dict().items() if not k.startswith(paths)}
            tensors, weights_key, model.saved_head = body | head, None, tuple(head)
        if tensors:
            load_weights(model, tensors, misfit, weights_key, None if is_own else name)
    if saved_head := getattr(model, "saved_head", ()):
        code_hash = f"{code_hash or ''}{_state_hash(model, saved_head)}"
        warnings.warn(f"{file} holds only a classifier. The rest is {name}'s own.", stacklevel=2)
    model.preprocessing = Preprocessing.of(model)
    if saved:
        model.preprocessing = _as_recorded(model.preprocessing, saved, str(file))
    if is_own and not model.preprocessing.open_size:
        why = f"{name} is your own code, so nothing says what input it takes"
        model.preprocessing = replace(model.preprocessing, open_size=why)
    model.weights_sha256 = sha256 or _state_hash(model)
    model.code_hash = code_hash
    return model.eval().requires_grad_(False)


def _build(name: str, saved: Saved | None, sha256: str) -> Any:
    """A library's model. One that takes a single size is built for that of the saved weights."""
    is_timm = name.startswith("timm/")
    build = partial(_build_timm, name[5:]) if is_timm else partial(_build_torchvision, name, sha256)
    model = build()
    own = Preprocessing.of(model)
    built_for = getattr(model, "image_size", own.size)
    size = saved and size_of_positions(model, saved.tensors, built_for)
    if saved and not size and is_timm and model.pretrained_cfg.get("fixed_input_size"):
        size = _as_recorded(own, saved, "").size
    if size and size != built_for:
        model, own = build(size), own.overridden(size, None, None)
    model.preprocessing = own
    return model


def _as_recorded(own: Preprocessing, saved: Saved, file: str) -> Preprocessing:
    """With the size, mean and deviation that the training script saved beside its weights."""
    if saved.levels.keys() == {"mean", "std"} and not own.are_saved and any(own.mean):
        own = own.overridden(None, saved.levels["mean"], saved.levels["std"])
    sides = {side for size in saved.sizes.values() for side in size}
    if len(sides) > 1:
        shown = (f"{path} = {'×'.join(map(str, size))}" for path, size in saved.sizes.items())
        return replace(own, open_size=f"{file} records {' and '.join(shown)}")
    return own.overridden(sides.pop(), None, None) if sides - {own.size} else own


def is_factory(name: str) -> bool:
    return ":" in name and not name.startswith(("timm/", "hf/"))


def _state_hash(model: nn.Module, without: tuple[str, ...] = ()) -> str:
    digest = hashlib.sha256()
    for key, tensor in model.state_dict().items():
        if isinstance(tensor, torch.Tensor) and key not in without:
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


def _torchvision_weights(name: str, sha256: str = "") -> Any:
    """Those with that hash, of which a download's name holds the start; or else the first."""
    from torchvision import models

    choices: Any = models.get_model_weights(name)
    for choice in choices:
        if (start := torch.hub.HASH_REGEX.search(choice.url)) and sha256.startswith(
            start[1] or "-"
        ):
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
