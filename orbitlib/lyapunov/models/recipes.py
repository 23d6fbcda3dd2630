"""Evaluation recipes: the transform that a model's library, or its user, applies to a picture.

The transform itself is run, never an imitation. What it does to colours is measured.
"""

from __future__ import annotations

import contextlib
import copy
import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from orbitlib.errors import InputError, first_line
from orbitlib.settings import fingerprint

Transform = Callable[[Any], Tensor]
Levels = tuple[float, ...]
_REPEATS = 16
"""A random flip escapes this many trials once in 30,000 times."""


@dataclass(frozen=True)
class Recipe:
    """`transform` gives (pixels from 0 to 1 − `mean`) / `std`, if it `is_linear`.

    `name` is for people, and with `source` it tells this recipe from others. `varied` gives the
    same recipe for another size and, by name, for another `share` that is cropped or another
    `interpolation`. Such a recipe also takes a float tensor, and then keeps its precision.
    """

    name: str
    transform: Transform = field(compare=False)
    shape: tuple[int, ...]
    mean: Levels
    std: Levels
    is_bgr: bool = False
    is_linear: bool = True
    source: str = ""
    varied: Callable[..., Recipe] | None = field(default=None, compare=False)


def _measured(name: str, transform: Transform, *stated: Any) -> Recipe:
    """The recipe, with its mean, deviation and channel order measured on plain colours.

    `stated` are the library's own mean and deviation, which are kept if the measurement agrees.
    """
    colours = ["black", "white", "#333333", "red"]
    inputs = [transform(Image.new("RGB", (64, 48), colour)) for colour in colours]
    black, white, grey, red = (x[:, x.shape[1] // 2, x.shape[2] // 2].double() for x in inputs)
    std = 1 / (white - black)
    mean = -black * std
    is_linear = bool((std > 0).all() and ((grey * std + mean - 0.2).abs() < 0.01).all())
    levels = [tuple(round(v, 5) + 0.0 for v in each.tolist()) for each in (mean, std)]
    if not is_linear:
        levels = [(0.0,) * len(mean), (1.0,) * len(mean)]
    elif stated and None not in stated:
        spelt = [tuple(np.resize(each, len(mean)).tolist()) for each in stated]
        levels = spelt if np.allclose(spelt, levels, atol=1e-4) else levels
    is_bgr = is_linear and len(red) == 3 and int((red * std + mean).argmax()) == 2
    return Recipe(name, transform, tuple(inputs[0].shape), levels[0], levels[1], is_bgr, is_linear)


def _cropped(shorter: int, size: int, interpolation: str, picture: Any) -> Any:
    if isinstance(picture, Tensor):
        # Only here, since torchvision takes a worker seconds to import.
        from torchvision.transforms import InterpolationMode, functional

        resized = functional.resize(picture, [shorter], InterpolationMode(interpolation))
        return functional.center_crop(resized, [size, size])
    width, height = (int(shorter * side / min(picture.size)) for side in picture.size)
    left, top = round((width - size) / 2), round((height - size) / 2)
    picture = picture.resize((width, height), Image.Resampling[interpolation.upper()])
    return picture.crop((left, top, left + size, top + size))


def _plain(shorter: int, size: int, interpolation: str, picture: Any) -> Tensor:
    found = _cropped(shorter, size, interpolation, picture)
    if isinstance(found, Tensor):
        return found
    return torch.from_numpy(np.array(found)).permute(2, 0, 1).contiguous() / 255


def plain(size: int, share: float = 1, interpolation: str = "bilinear") -> Recipe:
    """For a model that has no recipe. A picture of the right size passes as it is."""
    shorter = math.floor(size / share)
    name = f"the shorter side to {shorter} ({interpolation}), then the centre"
    transform = partial(_plain, shorter, size, interpolation)
    varied = partial(plain, share=share, interpolation=interpolation)
    return Recipe(name, transform, (3, size, size), (0.0,) * 3, (1.0,) * 3, varied=varied)


def of_torchvision(preset: Callable[..., Any], size: int | None = None, **changes: Any) -> Recipe:
    """`preset` is the `transforms` of one of torchvision's weights."""
    own = preset()
    if size:
        shorter = round(size * own.resize_size[0] / own.crop_size[0])
        own = preset(
            crop_size=size,
            resize_size=math.floor(size / changes["share"]) if "share" in changes else shorter,
            interpolation=type(own.interpolation)(changes.get("interpolation", own.interpolation)),
        )
    name = (
        f"torchvision's recipe: the shorter side to {own.resize_size[0]} "
        f"({own.interpolation.value}), then the centre"
    )
    varied = partial(of_torchvision, preset, **changes)
    return replace(_measured(name, own, own.mean, own.std), varied=varied)


def of_timm(pretrained_cfg: dict[str, Any], size: int | None = None, **changes: Any) -> Recipe:
    from timm.data import create_transform, resolve_data_config

    given = {"crop_pct": changes.get("share"), "interpolation": changes.get("interpolation")}
    config = resolve_data_config(given, pretrained_cfg)
    config |= {key: tuple(np.resize(config[key], 3).tolist()) for key in ("mean", "std")}
    config |= {"input_size": (3, size, size)} if size else {}
    name = "timm's recipe: a {crop_mode} crop of {crop_pct:.1%} ({interpolation})".format(**config)
    found = _measured(name, create_transform(**config), config["mean"], config["std"])
    return replace(found, varied=partial(of_timm, pretrained_cfg, **changes))


def _processed(processor: Any, picture: Any, crop: Transform | None = None) -> Tensor:
    picture = crop(picture) if crop else picture
    levels = 255 * picture if isinstance(picture, Tensor) else picture
    return processor(levels, return_tensors="pt")["pixel_values"][0]


def _of_processor(processor: Any, source: str, size: int | None = None, **changes: Any) -> Recipe:
    own, words, crop = copy.deepcopy(processor), [], None
    scale = size / _processed(own, Image.new("RGB", (64, 48))).shape[-1] if size else 1
    for key in ("size", "crop_size"):
        if stated := getattr(own, key, None):
            sides = {side: round(n * scale) for side, n in dict(stated).items() if n}
            setattr(own, key, type(stated)(**sides))
            words.append(f"{key} {'×'.join(map(str, sides.values()))}")
    if "interpolation" in changes:
        own.resample = Image.Resampling[changes["interpolation"].upper()]
        words.append(f"{changes['interpolation']} interpolation")
    if size and "share" in changes:
        shorter, own.do_resize, own.do_center_crop = int(size / changes["share"]), False, False
        crop = partial(_cropped, shorter, size, Image.Resampling(own.resample).name.lower())
        words.append(f"the shorter side to {shorter}")
    name = f"transformers' {type(own).__name__} with {' and '.join(words) or 'its own size'}"
    stated = (getattr(own, key, None) for key in ("image_mean", "image_std"))
    found = _measured(name, partial(_processed, own, crop=crop), *stated)
    varied = partial(_of_processor, processor, source, **changes)
    return replace(found, source=source, varied=varied)


def of_hugging_face(name: str) -> Recipe | None:
    """None if the repository or folder has no image processor that works."""
    from transformers import AutoImageProcessor, ImageProcessingMixin

    try:
        config = cached_first(ImageProcessingMixin.get_image_processor_dict, name)[0]
        processor = cached_first(AutoImageProcessor.from_pretrained, name, trust_remote_code=False)
        return _of_processor(processor, fingerprint(config))
    except (OSError, ValueError, KeyError, AttributeError):
        return None


def cached_first(load: Callable[..., Any], name: str, **options: Any) -> Any:
    """From Hugging Face's cache if it can: a night's run should not depend on the hub."""
    with contextlib.suppress(OSError, ValueError):
        return load(name, local_files_only=True, **options)
    return load(name, **options)


def of_user(name: str, transform: Transform, source: str = "") -> Recipe:
    """The user's own transform. One that is random, or gives different shapes, is refused."""
    noise = np.random.default_rng(0).integers(0, 256, (300, 400, 3), np.uint8)
    pictures = [Image.fromarray(noise[:, :170]), *[Image.fromarray(noise)] * _REPEATS]
    wanted = "It must take a PIL image, and return a float tensor (channels, height, width)."
    try:
        with torch.random.fork_rng(devices=[]):
            tall, first, *others = (transform(picture.copy()) for picture in pictures)
    except Exception as error:  # the user's code can raise anything
        raise InputError(f"{name} failed on a picture ({first_line(error)}). {wanted}") from error
    if not (isinstance(first, Tensor) and first.ndim == 3 and first.is_floating_point()):
        kind = f"{first.dtype} {tuple(first.shape)}" if isinstance(first, Tensor) else type(first)
        raise InputError(f"{name} returns {kind}. {wanted}")
    if not all(torch.equal(first, other) for other in others):
        raise InputError(f"{name} is random. Give --transform the one for evaluation.")
    if tall.shape != first.shape:
        raise InputError(f"{name} gives pictures different sizes. End it with a crop or a resize.")
    return replace(_measured(name, transform), source=source)
