"""From images to a model's input: resized without cropping, then normalised."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from orbitlib.errors import InputError

_LUMA = (0.299, 0.587, 0.114)
_log = logging.getLogger("orbitlib")


@dataclass(frozen=True)
class Preprocessing:
    """The defaults are ImageNet's. A network of one channel is given each image's luma."""

    size: int = 224
    mean: tuple[float, ...] = (0.485, 0.456, 0.406)
    std: tuple[float, ...] = (0.229, 0.224, 0.225)
    channels: int = 3

    @classmethod
    def of(cls, model: nn.Module | None) -> Preprocessing:
        """What `load_model`, timm or transformers recorded for the model, or for its backbone.

        A model that holds a normaliser of its own is given pixels from 0 to 1.
        """
        if model is None:
            return cls()
        if isinstance(own := getattr(model, "preprocessing", None), Preprocessing):
            return own
        parts = list(model.modules())
        found = next(filter(None, map(_recorded, parts)), cls())
        if any(map(_is_normaliser, parts)) and not hasattr(model, "pretrained_cfg"):
            found = replace(found, mean=(0.0,) * 3, std=(1.0,) * 3)
        first = next((part for part in parts if isinstance(part, nn.Conv2d)), None)
        return found.for_channels(1 if first and first.in_channels == 1 else 3)

    def for_channels(self, channels: int) -> Preprocessing:
        def fitted(values: tuple[float, ...]) -> tuple[float, ...]:
            if len(values) == channels:
                return values
            return (
                values[0] if len(set(values)) == 1 else float(np.dot(values, _LUMA)),
            ) * channels

        return Preprocessing(self.size, fitted(self.mean), fitted(self.std), channels)

    def overridden(
        self, size: int | None, mean: Iterable[float] | None, std: Iterable[float] | None
    ) -> Preprocessing:
        given = Preprocessing(size or self.size, tuple(mean or self.mean), tuple(std or self.std))
        return given.for_channels(self.channels)

    def blank(self) -> Tensor:
        """A batch of one input."""
        return torch.zeros(1, self.channels, self.size, self.size)

    def __call__(self, channels: Iterable[Tensor]) -> Tensor:
        """One image's input, from its (H, W) channels, of which only one is needed at a time."""
        return self.normalised(self.resized(channels))

    def resized(self, channels: Iterable[Tensor]) -> Tensor:
        return torch.cat([self._resize(channel.float()[None]) for channel in channels])

    def normalised(self, images: Tensor) -> Tensor:
        if self.channels == 1:
            images = (images * images.new_tensor(_LUMA)[:, None, None]).sum(-3, keepdim=True)
        mean, std = (images.new_tensor(values)[:, None, None] for values in (self.mean, self.std))
        return (images - mean) / std

    def _resize(self, image: Tensor) -> Tensor:
        return functional.interpolate(
            image[None], (self.size, self.size), mode="bilinear", antialias=True
        )[0]

    @property
    def longest_side_as_bytes(self) -> int:
        """A larger image is better resized before it is sent to a GPU than after."""
        return min(4 * self.size, 1024)

    def on_device(self, images: Sequence[np.ndarray], device: torch.device) -> Tensor:
        """A batch of inputs from images that are bytes (H, W, 3), or `resized` floats.

        They all travel in one buffer, which is pinned for a GPU.
        """
        starts = np.cumsum([0, *(image.nbytes + -image.nbytes % 16 for image in images)]).tolist()
        packed = torch.empty(starts[-1], dtype=torch.uint8, pin_memory=device.type == "cuda")
        buffer = packed.numpy()
        for image, start in zip(images, starts, strict=False):
            buffer[start : start + image.nbytes] = image.reshape(-1).view(np.uint8)
        sent = packed.to(device, non_blocking=True)
        batch = []
        for image, start in zip(images, starts, strict=False):
            values = sent[start : start + image.nbytes]
            if image.dtype == np.uint8:
                levels = values.view(image.shape).permute(2, 0, 1).contiguous()
                batch.append(self._resize(levels / 255))
            else:
                batch.append(values.view(torch.float32).view(image.shape))
        return self.normalised(torch.stack(batch))


def _is_normaliser(part: nn.Module) -> bool:
    def is_per_channel(value: Any) -> bool:
        return isinstance(value, Tensor | list | tuple) and torch.as_tensor(value).numel() in (1, 3)

    names = [("mean", "std"), ("new_mean", "new_std"), ("pixel_mean", "pixel_std"), ("mu", "sigma")]
    return any(all(is_per_channel(getattr(part, name, None)) for name in pair) for pair in names)


def _recorded(part: Any) -> Preprocessing | None:
    if isinstance(own := getattr(part, "preprocessing", None), Preprocessing):
        return own
    if config := getattr(part, "pretrained_cfg", None):
        return Preprocessing(config["input_size"][-1], tuple(config["mean"]), tuple(config["std"]))
    if hasattr(part, "base_model_prefix"):
        return _of_hugging_face(part.config.name_or_path, getattr(part.config, "image_size", 224))
    return None


@lru_cache(maxsize=16)
def _of_hugging_face(name: str, image_size: Any) -> Preprocessing:
    from transformers import ImageProcessingMixin

    default = Preprocessing(image_size if isinstance(image_size, int) else 224)
    try:
        config = cached_first(ImageProcessingMixin.get_image_processor_dict, name)[0]
    except (OSError, ValueError):
        _log.warning(
            "%s has no preprocessor_config.json, so ImageNet's mean is assumed.",
            name or "The model",
        )
        return default
    size: Any = config.get("crop_size" if config.get("do_center_crop") else "size") or default.size
    size = size.get("height") or size.get("shortest_edge") if isinstance(size, dict) else size
    if not config.get("do_normalize", True):
        return Preprocessing(size, (0.0,) * 3, (1.0,) * 3)
    mean, std = (config.get(key) for key in ("image_mean", "image_std"))
    given = (values and np.ravel(values).tolist() for values in (mean, std))
    return default.overridden(size, *given)


def cached_first(load: Callable[..., Any], name: str, **options: Any) -> Any:
    """From Hugging Face's cache if it can: a night's run should not depend on the hub."""
    with contextlib.suppress(OSError, ValueError):
        return load(name, local_files_only=True, **options)
    return load(name, **options)


def prepare_images(
    images: Iterable[Tensor],
    model: nn.Module | None = None,
    *,
    image_size: int | None = None,
    mean: Iterable[float] | None = None,
    std: Iterable[float] | None = None,
) -> Tensor:
    """A batch for `model`, from float (3, H, W) images in [0, 1] of any sizes."""
    preprocessing = Preprocessing.of(model).overridden(image_size, mean, std)
    prepared = []
    for image in images:
        if image.ndim != 3 or len(image) != 3 or not image.is_floating_point():
            raise InputError(
                f"An image is {image.dtype} of shape {tuple(image.shape)}. Pass a list of float "
                "(3, H, W) tensors in [0, 1], as read_image returns them."
            )
        prepared.append(preprocessing(image))
    if not prepared:
        raise InputError("There are no images to prepare.")
    return torch.stack(prepared)
