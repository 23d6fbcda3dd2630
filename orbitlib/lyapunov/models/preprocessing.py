"""From images to a model's input: by its evaluation recipe, or stretched whole."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from fractions import Fraction
from typing import Any, Literal

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn import functional

from orbitlib.errors import InputError, UnusableImage
from orbitlib.lyapunov.models import recipes
from orbitlib.lyapunov.models.recipes import Levels, Recipe
from orbitlib.readers.images.decoding import FEWEST_LEVELS

Resize = Literal["crop", "stretch"]
_LUMA = (0.299, 0.587, 0.114)
_IMAGENET = replace(recipes.plain(224, 0.875), varied=recipes.plain)
"""At any other size, nothing is cropped from the shorter side."""
_MOST_OBLONG = 500
"""A recipe enlarges the shorter side before it crops, so a thin strip would fill the memory."""


@dataclass(frozen=True)
class Preprocessing:
    """The defaults are ImageNet's. A network of one channel is given each image's luma.

    Without a `recipe`, images are stretched. `why_no_size` and `why_no_normalisation` say why the
    user must give the size, or the mean and deviation. `replaces_normaliser` says that those two
    come from a normalising layer in the checkpoint, which was left out of the model. An
    `assumption` about the recipe is told to whoever uses it.
    """

    size: int = 224
    mean: Levels = (0.485, 0.456, 0.406)
    std: Levels = (0.229, 0.224, 0.225)
    channels: int = 3
    recipe: Recipe | None = None
    is_bgr: bool = False
    replaces_normaliser: bool = False
    why_no_size: str = ""
    why_no_normalisation: str = ""
    assumption: str = field(default="", compare=False)

    @classmethod
    def of(cls, model: nn.Module | None) -> Preprocessing:
        """What `load_model`, timm or transformers recorded for the model, or for its backbone.

        A model that holds a normaliser of its own is given pixels from 0 to 1.
        """
        if isinstance(own := getattr(model, "preprocessing", None), Preprocessing):
            return own
        parts = [] if model is None else list(model.modules())
        found = next(filter(None, map(_recorded, parts)), cls(recipe=_IMAGENET))
        if any(map(_is_normaliser, parts)) and not hasattr(model, "pretrained_cfg"):
            found = replace(found, mean=(0.0,) * 3, std=(1.0,) * 3)
        first = next((part for part in parts if isinstance(part, nn.Conv2d)), None)
        return found.for_channels(1 if first and first.in_channels == 1 else 3)

    @classmethod
    def recorded(cls, model: nn.Module) -> Preprocessing | None:
        """As `of`, but None where that would only assume ImageNet's levels."""
        found, parts = cls.of(model), list(model.modules())
        if found.why_no_normalisation or not any(map(_recorded, parts)):
            return None
        has_backbone = any(map(_of_library, parts)) if found.why_no_size else True
        return (
            found if has_backbone or found.std != cls().for_channels(found.channels).std else None
        )

    @classmethod
    def by(cls, recipe: Recipe) -> Preprocessing:
        channels, _, width = recipe.shape
        return cls(width, recipe.mean, recipe.std, channels, recipe, recipe.is_bgr)

    def for_channels(self, channels: int) -> Preprocessing:
        def fitted(values: Levels) -> Levels:
            if len(values) == channels:
                return values
            if len(set(values)) == 1:
                return (values[0],) * channels
            # Summed exactly: fingerprints hold it, and BLAS rounds differently on each processor.
            luma = sum(Fraction(v) * Fraction(w) for v, w in zip(values, _LUMA, strict=True))
            return (float(luma),) * channels

        return replace(self, mean=fitted(self.mean), std=fitted(self.std), channels=channels)

    def overridden(
        self, size: int | None, mean: Iterable[float] | None, std: Iterable[float] | None
    ) -> Preprocessing:
        found, order = self, -1 if self.is_bgr else 1
        if size:
            varied = self.recipe and self.recipe.varied
            found = replace(found, size=size, why_no_size="")
            found = replace(found, recipe=varied(size)) if varied else found
        if mean and std:
            found = replace(found, why_no_normalisation="")
        mean, std = (tuple(values or ())[::order] for values in (mean, std))
        found = replace(found, mean=mean or self.mean, std=std or self.std)
        return found.for_channels(self.channels)

    def settled(
        self,
        size: int | None = None,
        mean: Iterable[float] | None = None,
        std: Iterable[float] | None = None,
        resize: Resize = "crop",
        own: Recipe | None = None,
    ) -> Preprocessing:
        """With the user's settings, or their `own` recipe. Refuses if a setting is still needed."""
        if resize not in ("crop", "stretch"):
            raise InputError(f"resize={resize!r}: choose one of crop, stretch.")
        if own:
            if mean or std or resize == "stretch" or size not in (None, own.shape[-1]):
                raise InputError(
                    "--transform makes the whole input. Leave out --image-size, --mean, --std and "
                    "--resize."
                )
            found = Preprocessing.by(own)
            if not self.replaces_normaliser:
                return found
            shifted = np.add(own.mean, np.multiply(self.mean, own.std))
            scaled = np.multiply(self.std, own.std)
            return replace(found, mean=tuple(shifted.tolist()), std=tuple(scaled.tolist()))
        found = self.overridden(size, mean, std)
        if found.why_no_size or found.why_no_normalisation:
            flags = ["--image-size"] if found.why_no_size else []
            flags += ["--mean and --std"] if found.why_no_normalisation else []
            why = found.why_no_size or found.why_no_normalisation
            raise InputError(f"{why}. Give --transform FILE.py:NAME, or {', '.join(flags)}.")
        recipe = None if resize == "stretch" else found.recipe or recipes.plain(found.size)
        if recipe and found.assumption:
            warnings.warn(found.assumption, stacklevel=3)
        return replace(found, recipe=recipe)

    @property
    def identity(self) -> dict[str, Any]:
        """What a fingerprint holds of it."""
        found = {name: vars(self)[name] for name in ("size", "mean", "std", "channels", "is_bgr")}
        return found | {"recipe": self.recipe and (self.recipe.name, self.recipe.source)}

    @property
    def description(self) -> str:
        channels, height, width = self.blank().shape[1:]
        colours = {1: "grey", 3: "BGR" if self.is_bgr else "RGB"}.get(channels, "channels")
        mean, std = (",".join(f"{v:.4g}" for v in values) for values in (self.mean, self.std))
        how = self.recipe.name if self.recipe else "the whole picture, stretched (bilinear)"
        is_linear = not self.recipe or self.recipe.is_linear
        normalisation = f", mean {mean}, std {std}" if is_linear else ""
        return f"{how}; {width}×{height} {colours}{normalisation}"

    def blank(self) -> Tensor:
        """A batch of one input."""
        sides = self.recipe.shape[1:] if self.recipe else (self.size, self.size)
        return torch.zeros(1, self.channels, *sides)

    def __call__(self, channels: Iterable[Tensor]) -> Tensor:
        """One image's input, from its (H, W) channels, of which only one is needed at a time."""
        if not self.recipe:
            return self.normalised(self.resized(channels))
        bands, greys = [], None
        for channel in channels:
            channel = channel.detach().cpu()
            bands.append((channel * 255).round_().clamp_(0, 255).byte())
            greys = channel if len(bands) == 1 else greys
            greys = greys if greys is not None and torch.equal(greys, channel) else None
        picture = Image.merge("RGB", [Image.fromarray(band.numpy()) for band in bands])
        if greys is None or (greys * 255 - bands[0]).abs_().max() < 1e-3:
            return self.by_recipe(picture)
        if self.recipe.varied:
            return self.by_recipe(picture, greys.float().expand(3, -1, -1))
        if (brightest := int(bands[0].max())) < FEWEST_LEVELS:
            raise UnusableImage(
                f"too dark for 8 bits: --transform would get {brightest + 1} levels of its deep "
                "greys. Scale them to the whole range, or use --image-size, --mean and --std"
            )
        return self.by_recipe(picture)

    def by_recipe(self, picture: Image.Image, deep: Tensor | None = None) -> Tensor:
        """`deep` is the picture with more than eight bits."""
        assert self.recipe
        if max(picture.size) > _MOST_OBLONG * min(picture.size):
            raise UnusableImage(
                f"too thin to crop: one side is over {_MOST_OBLONG} times the other"
            )
        found = self.recipe.transform(picture if deep is None else deep).float()
        own = (self.recipe.mean, self.recipe.std)
        if own == (self.mean, self.std):
            return found
        mean, std = (found.new_tensor(values)[:, None, None] for values in own)
        return self.normalised(found * std + mean)

    def resized(self, channels: Iterable[Tensor]) -> Tensor:
        found = torch.cat([self._resize(channel.float()[None]) for channel in channels])
        return found.flip(0) if self.is_bgr else found

    def normalised(self, images: Tensor) -> Tensor:
        if self.channels == 1 and images.shape[-3] == 3:
            images = (images * images.new_tensor(_LUMA)[:, None, None]).sum(-3, keepdim=True)
        mean, std = (images.new_tensor(values)[:, None, None] for values in (self.mean, self.std))
        return (images - mean) / std

    def _resize(self, image: Tensor) -> Tensor:
        return functional.interpolate(
            image[None], (self.size, self.size), mode="bilinear", antialias=True
        )[0]

    def to_send(self, picture: Image.Image, channels: Iterable[Tensor], to_gpu: bool) -> np.ndarray:
        """What `on_device` takes of a decoded picture, whose `channels` are read only if needed.

        A GPU stretches a small picture itself, from its bytes.
        """
        if self.recipe:
            found = self.by_recipe(picture) if picture.mode == "RGB" else self(channels)
            return found.contiguous().numpy()
        is_small = max(picture.size) <= min(4 * self.size, 1024)
        if to_gpu and picture.mode == "RGB" and is_small and not self.is_bgr:
            return np.asarray(picture)
        return self.resized(channels).numpy()

    def on_device(self, images: Sequence[np.ndarray], device: torch.device) -> Tensor:
        """A batch of inputs, from what `to_send` gave.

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
        return torch.stack(batch) if self.recipe else self.normalised(torch.stack(batch))


def _is_normaliser(part: nn.Module) -> bool:
    def is_per_channel(value: Any) -> bool:
        return isinstance(value, Tensor | list | tuple) and torch.as_tensor(value).numel() in (1, 3)

    names = [("mean", "std"), ("new_mean", "new_std"), ("pixel_mean", "pixel_std"), ("mu", "sigma")]
    return any(all(is_per_channel(getattr(part, name, None)) for name in pair) for pair in names)


def _recorded(part: Any) -> Preprocessing | None:
    if isinstance(own := getattr(part, "preprocessing", None), Preprocessing):
        return own
    return _of_library(part)


def _of_library(part: Any) -> Preprocessing | None:
    if config := getattr(part, "pretrained_cfg", None):
        return Preprocessing.by(recipes.of_timm(config))
    if not hasattr(part, "base_model_prefix"):
        return None
    name, size = part.config.name_or_path, getattr(part.config, "image_size", None)
    if name and (recipe := recipes.of_hugging_face(name)):
        return Preprocessing.by(recipe)
    why = f"{name or type(part).__name__} has no usable image processor (preprocessor_config.json)"
    if isinstance(size, int):
        return Preprocessing(size, why_no_normalisation=why)
    return Preprocessing(why_no_size=why, why_no_normalisation=why)


def prepare_images(
    images: Iterable[Tensor],
    model: nn.Module | None = None,
    *,
    image_size: int | None = None,
    mean: Iterable[float] | None = None,
    std: Iterable[float] | None = None,
    resize: Resize = "crop",
    transform: recipes.Transform | None = None,
) -> Tensor:
    """A batch for `model`, from float (3, H, W) images in [0, 1] of any sizes.

    They go through the model's evaluation recipe, or through `transform`, as 8-bit PIL images;
    but a recipe keeps the precision of deeper greys. `resize="stretch"` keeps the whole of each
    instead.
    """
    own = recipes.of_user("The transform", transform) if transform else None
    preprocessing = Preprocessing.of(model).settled(image_size, mean, std, resize, own)
    wanted = "Pass a list of float (3, H, W) tensors in [0, 1], as read_image returns them."
    prepared = []
    for image in images:
        if not isinstance(image, Tensor):
            raise InputError(f"An image is of type {type(image).__name__}. {wanted}")
        if image.ndim != 3 or len(image) != 3 or not image.is_floating_point():
            raise InputError(f"An image is {image.dtype} of shape {tuple(image.shape)}. {wanted}")
        prepared.append(preprocessing(image))
    if not prepared:
        raise InputError("There are no images to prepare.")
    return torch.stack(prepared)
