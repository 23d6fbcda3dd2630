"""The models of torchvision and timm, with the weights of a file or of a download."""

from __future__ import annotations

import contextlib
import difflib
import posixpath
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from orbitlib.errors import InputError, OrbitError, described, first_line
from orbitlib.files.locations import Location
from orbitlib.lyapunov.models import recipes
from orbitlib.lyapunov.models.preprocessing import Preprocessing
from orbitlib.lyapunov.models.saved_settings import timm_arguments
from orbitlib.lyapunov.models.selection import Tensors, converted, head_alone
from orbitlib.lyapunov.models.weights import (
    Misfit,
    WeightsFile,
    classes_of_heads,
    load_weights,
    size_of_positions,
)

_ADDED_BY = {
    "fc_norm.weight": "global_pool=avg",
    "attn_pool.latent": "global_pool=map",
    "blocks.0.ls1.gamma": "init_values=1e-5",
    "blocks.0.attn.q_norm.weight": "qk_norm=true",
    "norm_pre.weight": "pre_norm=true",
    "reg_token": "reg_tokens={}",
}
_REMOVED_BY = {"cls_token": "class_token=false", "blocks.0.attn.qkv.bias": "qkv_bias=false"}
"""Tensors that tell of an argument to one of timm's transformers."""


def load_torchvision(name: str, file: WeightsFile | None, is_random: bool) -> Any:
    """`name` may end in that of its weights, as `resnet50.IMAGENET1K_V2`."""
    architecture, weights, assumption = _torchvision_weights(name, file)
    build = partial(_build_torchvision, architecture, weights, assumption)

    def pretrained() -> Any:
        with _downloading(name):
            path = _download_torchvision(weights.url)
        model, own = build(), WeightsFile.read(Location.of(path), name)
        load_weights(model, own, may_adapt=True)
        model.weights_sha256 = own.sha256
        model.preprocessing = replace(model.preprocessing, assumption="")
        return model

    return _load(build, pretrained, file, is_random)


def load_timm(
    name: str, file: WeightsFile | None, is_random: bool, arguments: Mapping[str, Any]
) -> Any:
    """`name` is one of timm's, or a folder that timm saved for the hub."""
    if is_timm_folder(name):
        name = f"local-dir:{name}"
    else:
        _require_timm_name(name)
    arguments = (timm_arguments(file.contents.settings) if file else {}) | dict(arguments)
    build = partial(_build_timm, name, arguments)
    try:
        return _load(build, partial(_pretrained_timm, name, arguments), file, is_random)
    except Misfit as error:
        if not (needed := _needed_arguments(error)):
            raise
        raise InputError(f"{error.fault}. Give --model-args {' '.join(needed)}.") from None


def _load(
    build: Callable[..., Any],
    pretrained: Callable[[], Any],
    file: WeightsFile | None,
    is_random: bool,
) -> Any:
    """With the file's weights, or the pretrained ones, or the file's classifier on top of those."""
    if file is None:
        return build() if is_random else pretrained()
    model = build()
    if head := head_alone(model, file.contents.tensors):
        load_weights(model := pretrained(), file, head, may_adapt=True)
        return model
    # A model that takes a single size is built for that of the file's weights.
    own = Preprocessing.of(model)
    size = size_of_positions(model, file.contents.tensors, own.size)
    if not size and getattr(model, "pretrained_cfg", {}).get("fixed_input_size"):
        size = file.as_saved(own).size
    if size and size != own.size:
        model = (build := partial(build, size))()
    if convert := vars(model).pop("weights_filter", None):
        tensors = converted(model, file.contents.tensors, file.key, convert)
        file = replace(file, contents=replace(file.contents, tensors=tensors))
    if classes := classes_of_heads(model, file.contents.tensors):
        model = build(num_classes=classes)
    load_weights(model, file, may_adapt=True)
    return model


@contextlib.contextmanager
def _downloading(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # each client has its own family of errors
        raise OrbitError(
            f"The pretrained weights of {name} could not be downloaded ({first_line(error)}). "
            "Pass a file with --weights FILE, or another model, such as --model "
            "timm/resnet50.a1_in1k."
        ) from None


def _unknown(name: str, names: list[str]) -> InputError:
    nearest = difflib.get_close_matches(name, names, 1)
    forms = "Give a torchvision name, timm/NAME, hf/NAME, FILE.py:FACTORY or MODULE:FACTORY."
    hint = f"Did you mean {nearest[0]}?" if nearest else forms
    return InputError(f'There is no model "{name}". {hint}')


def _torchvision_weights(name: str, file: WeightsFile | None) -> tuple[str, Any, str]:
    """The architecture; the weights that are named, or that the file is, or else the first; and
    what to tell the user if their recipe is only assumed."""
    from torchvision import models

    architecture, _, tag = name.lower().partition(".")
    if architecture not in (names := models.list_models(models)):
        raise _unknown(name, names)
    choices: Any = models.get_model_weights(architecture)
    if tag and not hasattr(choices, tag.upper()):
        raise _unknown(name, [f"{architecture}.{choice.name}" for choice in choices])
    for choice in choices:
        start = torch.hub.HASH_REGEX.search(choice.url)  # a download's name holds its hash's start
        if file and start and start[1] and file.sha256.startswith(start[1]):
            return architecture, choice, ""
    chosen = getattr(choices, tag.upper() or "IMAGENET1K_V1", choices.DEFAULT)
    others = [c.name for c in choices if repr(c.transforms()) != repr(chosen.transforms())]
    if tag or not (file and others):
        return architecture, chosen, ""
    flags = " or ".join(f"--model {architecture}.{other}" for other in others)
    assumption = (
        f"{file.location} records no resize, so the recipe of {chosen.name} is assumed. If it was "
        f"trained with another, give {flags}, or --transform FILE.py:NAME."
    )
    return architecture, chosen, assumption


def _build_torchvision(
    name: str, weights: Any, assumption: str, size: int | None = None, **options: Any
) -> Any:
    """With the options that torchvision's own loader sets for pretrained weights."""
    from torchvision import models

    own = Preprocessing.by(recipes.of_torchvision(weights.transforms, size))
    if name in ("googlenet", "inception_v3"):
        options |= {"transform_input": True}
    if name.startswith("vit_"):
        options |= {"image_size": own.size}
    model = models.get_model(name, weights=None, **options)
    model.preprocessing = replace(own, assumption=assumption)
    return model


def _download_torchvision(url: str) -> Path:
    file = Path(torch.hub.get_dir(), "checkpoints", posixpath.basename(url))
    if not file.exists():
        file.parent.mkdir(parents=True, exist_ok=True)
        digest = torch.hub.HASH_REGEX.search(file.name)
        torch.hub.download_url_to_file(url, str(file), digest.group(1) if digest else None)
    return file


def is_timm_folder(name: str) -> bool:
    config = Path(name, "config.json")
    text = config.read_bytes() if config.is_file() else b""
    return b'"architecture"' in text and b'"model_type"' not in text  # as transformers writes


def _require_timm_name(name: str) -> None:
    import timm

    tagged = timm.list_pretrained()
    if name not in tagged and name not in timm.list_models():
        raise _unknown(f"timm/{name}", [f"timm/{known}" for known in tagged])


def _create_timm(name: str, arguments: Mapping[str, Any], **options: Any) -> Any:
    import timm

    try:
        model: Any = timm.create_model(name, pretrained=True, **{**arguments, **options})
    except Exception as error:  # each architecture checks its arguments in its own way
        remedy = "Check --model-args" if arguments else "Check its files"
        raise InputError(f"timm cannot load {name} ({described(error)[:300]}). {remedy}.") from None
    own, size = Preprocessing.of(model), options.get("img_size", arguments.get("img_size"))
    model.preprocessing = own.overridden(size, None, None) if isinstance(size, int) else own
    return model


def _build_timm(
    name: str, arguments: Mapping[str, Any], size: int | None = None, **options: Any
) -> Any:
    """With its initial weights, and the filter by which timm reads its authors' checkpoints."""
    # timm gives that filter only to its loader, which would pass over tensors that do not fit.
    with mock.patch("timm.models._builder.load_pretrained") as loader:
        model = _create_timm(name, arguments, **options, **{"img_size": size} if size else {})
    model.weights_filter = loader.call_args and loader.call_args.kwargs.get("filter_fn")
    return model


def _pretrained_timm(name: str, arguments: Mapping[str, Any]) -> Any:
    import timm
    from huggingface_hub import hf_hub_download

    if name.startswith("local-dir:"):
        model = _create_timm(name, arguments)
    else:
        config: Any = timm.get_pretrained_cfg(name)
        with _downloading(f"timm/{name}"):
            if not (config and config.hf_hub_id):
                raise LookupError("timm lists none for it on Hugging Face")
            stem = Path(config.hf_hub_filename or "model").stem.replace("pytorch_", "")
            file = f"{stem}.safetensors"
            path = recipes.cached_first(hf_hub_download, config.hf_hub_id, filename=file)
        source = {"file": path, "custom_load": False}
        model = _create_timm(name, arguments, pretrained_cfg_overlay=source)
        model.weights_sha256 = WeightsFile.read(Location.of(path), name).sha256
    if model.num_classes not in (0, model.pretrained_cfg["num_classes"]):
        raise InputError(
            f"timm/{name} would get a random classifier. Leave out num_classes, or give --weights."
        )
    return model


def _needed_arguments(misfit: Misfit) -> list[str]:
    extra: Tensors = misfit.extra
    needed = [
        argument.format(*extra[name].shape[1:])
        for name, argument in _ADDED_BY.items()
        if name in extra
    ]
    needed += [argument for name, argument in _REMOVED_BY.items() if name in misfit.lacking]
    needed += ["global_pool=token"] if "fc_norm.weight" in misfit.lacking else []
    for saved, own in misfit.shapes.values() if len(misfit.shapes) == 1 else ():
        if len(saved) == 2 and saved[1] == 2 * own[1]:
            needed.append("global_pool=catavgmax")
        elif len(saved) == 4 and (saved[1], own[1]) == (1, 3):
            needed.append("in_chans=1")
    return needed if len(misfit.lacking) < 8 or "qkv_bias=false" in needed else []
