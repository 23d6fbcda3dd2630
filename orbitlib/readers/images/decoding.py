"""Decode an image as a viewer shows it: upright, in RGB, and over white."""

from __future__ import annotations

import contextlib
import io
import os
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps, PngImagePlugin
from torch import Tensor

from orbitlib.errors import InputError, UnusableImage
from orbitlib.files.locations import Location
from orbitlib.readers.images import bitmaps, tiffs

MAX_PIXELS = 80_000_000
_FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "AVIF", "PPM")
_NAMES = "JPEG, PNG, WebP, TIFF, BMP, GIF, AVIF or Netpbm"
_OVERSIZED = f"oversized: more than {MAX_PIXELS // 10**6} megapixels"
# Pillow refuses a PNG for one text or profile of more than 1 MiB, though it allows 64 MiB in all.
PngImagePlugin.MAX_TEXT_CHUNK = max(PngImagePlugin.MAX_TEXT_CHUNK, 64 * 2**20)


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
    yield from channels_of(decode_image(content))


def decode_image(content: bytes) -> Image.Image:
    """The image in RGB, in RGBA, or as greys of more than eight bits."""
    image = _decode(content)
    mode = "RGBA" if image.has_transparency_data else "RGB"
    if image.mode == mode or image.mode.startswith(("I", "F")):
        return image
    try:
        return image.convert(mode)
    except ValueError:
        raise UnusableImage(f"unsupported colours: mode {image.mode}") from None


def channels_of(image: Image.Image) -> Iterator[Tensor]:
    """A decoded image's red, green and blue, in floats from 0 to 1."""
    if image.mode.startswith(("I", "F")):
        yield from [_deep_grey(image)] * 3
        return
    alpha = torch.from_numpy(np.array(image.getchannel("A"))) if image.mode == "RGBA" else None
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
            return _load(content)
    except Image.DecompressionBombError:
        raise UnusableImage(_OVERSIZED) from None
    except Image.UnidentifiedImageError:
        if tiffs.is_tiff(content):
            raise tiffs.unsupported_tiff(content) from None
        raise UnusableImage(f"not an image: not {_NAMES}") from None
    except (MemoryError, UnusableImage):
        raise
    except Exception as error:  # damaged bytes make decoders raise almost anything
        if "MAX_TEXT" in str(error) or "memory used in text" in str(error):
            raise UnusableImage("oversized: more than 64 MiB of text or profile") from None
        if str(error).startswith("Unsupported"):
            raise UnusableImage(f"u{str(error)[1:]}") from None
        raise UnusableImage(f"corrupt or truncated: {error}") from None


def _load(content: bytes) -> Image.Image:
    if (bitmap := bitmaps.unusual_bmp(content, MAX_PIXELS)) is not None:
        return bitmaps.loaded_bmp(bitmap)
    image: Any = Image.open(io.BytesIO(content), formats=_FORMATS)
    if image.width * image.height > MAX_PIXELS:
        raise Image.DecompressionBombError
    if (kind := image.format) in ("TIFF", "BMP"):
        image = (tiffs.opened_tiff if kind == "TIFF" else bitmaps.opened_bmp)(image, content)
    image.load()
    # Viewers show a picture whose EXIF block is damaged.
    with contextlib.suppress(SyntaxError, ValueError, TypeError, OSError):
        ImageOps.exif_transpose(image, in_place=True)
    if kind == "TIFF":
        return tiffs.loaded_tiff(image, image.tag_v2)
    return bitmaps.loaded_bmp(image) if kind == "BMP" else image


def _deep_grey(image: Image.Image) -> Tensor:
    """Integers are 16-bit levels and floats run from 0 to 1; Pillow would clip both to 8 bits."""
    levels = np.array(image)
    top = 1 if image.mode == "F" else 65535
    if not (levels.min() >= 0 and levels.max() <= top):
        raise UnusableImage(f"unknown brightness scale: grey levels outside 0 to {top}")
    if "transparency" in image.info:
        levels[levels == image.info["transparency"]] = top
    return torch.from_numpy(levels.astype(np.float32)).div_(top)
