"""Decode an image as a viewer shows it: upright, in RGB, and over white."""

from __future__ import annotations

import io
import os
import warnings
from collections.abc import Iterator

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from orbitlib.errors import InputError
from orbitlib.locations import Location

MAX_PIXELS = 80_000_000
_FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF")
_OVERSIZED = f"oversized: more than {MAX_PIXELS // 10**6} megapixels"


class UnusableImage(InputError):
    """The message is the reason, as `rejects` records it."""


def read_image(path: str | os.PathLike[str] | Location) -> Tensor:
    """The image as float32 (3, H, W) in [0, 1]. Of an animation, the first frame."""
    file = Location.of(path)
    if not file.exists() or file.is_folder():
        raise InputError(f"{file}: no such image file.")
    try:
        return torch.stack(list(decode_channels(file.read())))
    except UnusableImage as error:
        raise UnusableImage(f"{file}: {error}") from None


def decode_channels(content: bytes) -> Iterator[Tensor]:
    """Red, green and blue in turn, so that a large photograph is never all in floats at once."""
    image = _decode(content)
    if image.mode.startswith(("I", "F")):
        yield from [_deep_grey(image)] * 3
        return
    mode = "RGBA" if image.has_transparency_data else "RGB"
    if image.mode != mode:
        try:
            image = image.convert(mode)
        except ValueError:
            raise UnusableImage(f"unsupported colours: mode {image.mode}") from None
    alpha = torch.from_numpy(np.array(image.getchannel("A"))) if mode == "RGBA" else None
    for band in "RGB":
        channel = torch.from_numpy(np.array(image.getchannel(band))).float().div_(255)
        if alpha is not None:
            for rows, opacity in zip(channel.split(512), alpha.split(512), strict=True):
                rows.copy_(torch.lerp(torch.ones(()), rows, opacity / 255))
        yield channel


def _decode(content: bytes) -> Image.Image:
    if not content:
        raise UnusableImage("empty file")
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            image = Image.open(io.BytesIO(content), formats=_FORMATS)
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            image.load()
    except Image.DecompressionBombError:
        raise UnusableImage(_OVERSIZED) from None
    except Image.UnidentifiedImageError:
        raise UnusableImage("not an image: not JPEG, PNG, WebP, TIFF, BMP or GIF") from None
    except MemoryError:
        raise
    except Exception as error:  # damaged bytes make decoders raise almost anything
        raise UnusableImage(f"corrupt or truncated: {error}") from None
    try:
        ImageOps.exif_transpose(image, in_place=True)
    except (SyntaxError, ValueError, TypeError, OSError):
        return image  # viewers show a picture whose EXIF block is damaged
    return image


def _deep_grey(image: Image.Image) -> Tensor:
    """Integers are 16-bit levels and floats run from 0 to 1; Pillow would clip both to 8 bits."""
    levels = np.array(image)
    top = 1 if image.mode == "F" else 65535
    if not (levels.min() >= 0 and levels.max() <= top):
        raise UnusableImage(f"unknown brightness scale: grey levels outside 0 to {top}")
    if "transparency" in image.info:
        levels[levels == image.info["transparency"]] = top
    return torch.from_numpy(levels.astype(np.float32)).div_(top)
