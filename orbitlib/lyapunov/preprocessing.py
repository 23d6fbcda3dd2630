"""From images to a model's input: resized without cropping, then normalised."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional

from orbitlib.errors import InputError


@dataclass(frozen=True)
class Preprocessing:
    """The defaults are ImageNet's."""

    size: int = 224
    mean: tuple[float, ...] = (0.485, 0.456, 0.406)
    std: tuple[float, ...] = (0.229, 0.224, 0.225)

    @classmethod
    def of(cls, model: nn.Module | None) -> Preprocessing:
        """What `load_model` or timm recorded for the model's weights."""
        if isinstance(own := getattr(model, "preprocessing", None), Preprocessing):
            return own
        if config := getattr(model, "pretrained_cfg", None):
            return cls(config["input_size"][-1], tuple(config["mean"]), tuple(config["std"]))
        return cls()

    def overridden(
        self, size: int | None, mean: Iterable[float] | None, std: Iterable[float] | None
    ) -> Preprocessing:
        return Preprocessing(size or self.size, tuple(mean or self.mean), tuple(std or self.std))

    def __call__(self, channels: Iterable[Tensor]) -> Tensor:
        """One image's input, from its (H, W) channels, of which only one is needed at a time."""
        resized = [
            functional.interpolate(
                channel.float()[None, None],
                (self.size, self.size),
                mode="bilinear",
                antialias=True,
                align_corners=False,
            )[0]
            for channel in channels
        ]
        image = torch.cat(resized)
        mean, std = (image.new_tensor(values)[:, None, None] for values in (self.mean, self.std))
        return (image - mean) / std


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
