"""Decode an image as a viewer shows it: upright, in RGB, and over white."""

from __future__ import annotations

import contextlib
import io
import os
import struct
import threading
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image, ImageOps, PngImagePlugin, TiffImagePlugin
from torch import Tensor

from orbitlib.errors import InputError, UnusableImage
from orbitlib.files.locations import Location

MAX_PIXELS = 80_000_000
FEWEST_LEVELS = 16
"""Twelve bits in a 16-bit file round to no more levels than this, all of them nearly black."""
_FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "AVIF", "PPM")
_NAMES = "JPEG, PNG, WebP, TIFF, BMP, GIF, AVIF or Netpbm"
_OVERSIZED = f"oversized: more than {MAX_PIXELS // 10**6} megapixels"
# Pillow refuses a PNG for one text or profile of more than 1 MiB, though it allows 64 MiB in all.
PngImagePlugin.MAX_TEXT_CHUNK = max(PngImagePlugin.MAX_TEXT_CHUNK, 64 * 2**20)
_SUBFILE_TYPE, _IS_PREVIEW_OR_MASK = 254, 0b101
_BITS, _COMPRESSION, _PHOTOMETRIC, _SAMPLES, _PLANAR = 258, 259, 262, 277, 284
_COLOUR_MAP, _INK_SET, _EXTRA_SAMPLES, _SAMPLE_FORMAT = 320, 332, 338, 339
_COLOURS = {
    **{0: "white-is-zero grey", 1: "grey", 2: "RGB", 3: "palette", 4: "mask", 5: "separated"},
    **{6: "YCbCr", 8: "CIELab", 9: "ICCLab", 10: "ITULab", 32803: "colour filter array"},
}
_NUMBERS = {1: "", 2: "signed ", 3: "floating-point "}
_WITH_LIBTIFF = threading.Lock()
_BMP_HEADER = struct.Struct("<10xIIii2xHI20x4I")
_WINDOWS_HEADERS = (40, 52, 56, 108, 124)
_PLAIN, _BIT_FIELDS, _ALPHA_BIT_FIELDS = 0, 3, 6
_WHITE = 2**13
"""With 16 bits to a colour, Windows stores linear light in fixed point, with 13 fraction bits."""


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
        if _is_tiff(content):
            raise _unsupported_tiff(content) from None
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
    if (bitmap := _unusual_bmp(content)) is not None:
        return _loaded_bmp(bitmap)
    image: Any = Image.open(io.BytesIO(content), formats=_FORMATS)
    if image.width * image.height > MAX_PIXELS:
        raise Image.DecompressionBombError
    if (kind := image.format) in ("TIFF", "BMP"):
        image = (_opened_tiff if kind == "TIFF" else _opened_bmp)(image, content)
    is_rounded = _has_deep_colours(image)
    image.load()
    if (
        is_rounded
        and (brightest := max(top for _, top in image.convert("RGB").getextrema())) < FEWEST_LEVELS
    ):
        raise UnusableImage(
            f"too dark for 8 bits: its 16-bit colours would be rounded to {brightest + 1} levels. "
            "Scale them to the whole range, as by 64 for a 10-bit camera"
        )
    # Viewers show a picture whose EXIF block is damaged.
    with contextlib.suppress(SyntaxError, ValueError, TypeError, OSError):
        ImageOps.exif_transpose(image, in_place=True)
    if kind == "TIFF":
        return _loaded_tiff(image, image.tag_v2)
    return _loaded_bmp(image) if kind == "BMP" else image


def _has_deep_colours(image: Any) -> bool:
    """Whether an image that is not yet loaded has 16 bits to a colour, of which Pillow keeps 8."""
    if image.mode.startswith(("I", "F")):
        return False
    if image.format == "TIFF":
        return _first(image.tag_v2, _BITS, 1) == 16
    return image.format == "PNG" and ";16" in image.tile[0].args


def _deep_grey(image: Image.Image) -> Tensor:
    """Integers are 16-bit levels and floats run from 0 to 1; Pillow would clip both to 8 bits."""
    levels = np.array(image)
    top = 1 if image.mode == "F" else 65535
    if not (levels.min() >= 0 and levels.max() <= top):
        raise UnusableImage(f"unknown brightness scale: grey levels outside 0 to {top}")
    if "transparency" in image.info:
        levels[levels == image.info["transparency"]] = top
    return torch.from_numpy(levels.astype(np.float32)).div_(top)


def _is_tiff(content: bytes) -> bool:
    return content[:4] in TiffImagePlugin.PREFIXES


def _first(tags: Any, tag: int, default: int) -> int:
    return int(np.ravel(tags.get(tag, default))[0])


def _unsupported_tiff(content: bytes) -> UnusableImage:
    """Names the file's kind, if its tags can be read."""
    with contextlib.suppress(Exception):  # damaged tags raise almost anything
        tags = TiffImagePlugin.ImageFileDirectory_v2(content[: 16 if 43 in content[2:4] else 8])
        (stream := io.BytesIO(content)).seek(tags.next)
        tags.load(stream)
        photometric = tags[_PHOTOMETRIC]
        numbers = _NUMBERS.get(_first(tags, _SAMPLE_FORMAT, 1), "complex or untyped ")
        return UnusableImage(
            f"unsupported TIFF: {_first(tags, _BITS, 1)}-bit {numbers}"
            f"{_COLOURS.get(photometric, f'photometric {photometric}')}, samples per pixel "
            f"{tags.get(_SAMPLES, 1)}, planar configuration {tags.get(_PLANAR, 1)}, "
            f"compression {tags.get(_COMPRESSION, 1)}"
        )
    return UnusableImage("corrupt or truncated: its TIFF tags cannot be read")


def _is_grey_stack(content: bytes) -> bool:
    """Whether the first page is one plane, and the next is alike: no preview and no mask."""
    pages: Any = Image.open(io.BytesIO(content), formats=["TIFF"])
    first = (pages.size, 1, 0)
    with contextlib.suppress(Exception):  # it has one page, or viewers would show just the first
        if len(pages.getbands()) == 1:
            pages.seek(1)
            kind = pages.tag_v2.get(_SUBFILE_TYPE, 0) & _IS_PREVIEW_OR_MASK
            return (pages.size, len(pages.getbands()), kind) == first
    return False


def _opened_tiff(image: Any, content: bytes) -> Image.Image:
    """The image, not yet loaded, in a form that loads right."""
    if _is_grey_stack(content):
        raise UnusableImage(
            "unsupported TIFF: several grey pages of one size, as of channels or slices. Merge "
            "the channels into one RGB picture, or save each page in a file of its own"
        )
    tags = image.tag_v2
    bits, photometric = _first(tags, _BITS, 1), tags.get(_PHOTOMETRIC)
    is_planar, samples = tags.get(_PLANAR) == 2, tags.get(_SAMPLES, 1)
    if (
        (_first(tags, _SAMPLE_FORMAT, 1) == 2 and bits < 32)  # black could be 0, or the least
        or (photometric == 5 and tags.get(_INK_SET, 1) != 1)
        or (is_planar and samples > 1 and image.mode not in ("RGB", "RGBA", "CMYK"))
        or (is_planar and image.mode == "RGB" and samples > 3)
        or (is_planar and image.mode == "RGBA" and not tags.get(_EXTRA_SAMPLES))
    ):
        raise _unsupported_tiff(content)
    areas = ((right - left) * (low - top) for _, (left, top, right, low), *_ in image.tile)
    if sum(areas) < image.width * image.height:  # Pillow would leave the rest black
        raise UnusableImage("corrupt or truncated: its strips do not fill the picture")
    # Pillow's own decoder takes every plane for bytes, and YCbCr for RGB.
    if not image.use_load_libtiff and (is_planar or photometric == 6):
        with _WITH_LIBTIFF:
            before, TiffImagePlugin.READ_LIBTIFF = TiffImagePlugin.READ_LIBTIFF, True
            try:
                image = Image.open(io.BytesIO(content), formats=["TIFF"])
            finally:
                TiffImagePlugin.READ_LIBTIFF = before
    if image.use_load_libtiff and bits == 32:  # libtiff gives the machine's own byte order
        (tile,) = image.tile
        native = "F;32NF" if image.mode == "F" else "I;32N"
        image.tile = [tile._replace(args=(native, *tile.args[1:]))]
    return image


def _loaded_tiff(image: Image.Image, tags: Any) -> Image.Image:
    """Greys of more than eight bits as floats from 0 to 1, with white at 1."""
    if image.mode in ("P", "PA") and max(levels := tags[_COLOUR_MAP]) < 256:  # of early writers
        image.putpalette(np.array(levels, np.uint8).reshape(3, -1).T.tobytes())
    image = image.convert("LA") if image.mode == "La" else image
    bits, kind = _first(tags, _BITS, 1), _first(tags, _SAMPLE_FORMAT, 1)
    is_inverted = tags.get(_PHOTOMETRIC) == 0
    if not image.mode.startswith(("I", "F")) or (not is_inverted and (bits == 16 or kind != 1)):
        return image
    greys = np.asarray(image)
    greys = greys.view(np.uint32) if greys.dtype == np.int32 else greys
    greys = (greys / np.float32(2**bits - 1 if kind == 1 else 1)).astype(np.float32, copy=False)
    return Image.fromarray(1 - greys if is_inverted else greys)


def _unusual_bmp(content: bytes) -> Image.Image | None:
    """A BMP with bit fields that Pillow lacks, or with 48 or 64 bits; None for any other file."""
    if not content.startswith(b"BM"):
        return None
    fields = _BMP_HEADER.unpack(content[: _BMP_HEADER.size].ljust(_BMP_HEADER.size, b"\0"))
    start, header, width, height, bits, compression, *masks = fields
    if not (masks[3] and (header >= 56 or compression == _ALPHA_BIT_FIELDS)):
        masks.pop()
    is_deep = bits in (48, 64) and compression == _PLAIN
    has_fields = bits in (16, 32) and compression in (_BIT_FIELDS, _ALPHA_BIT_FIELDS)
    is_usual = compression == _BIT_FIELDS and (
        not any(masks) or masks in ([0xF800, 0x7E0, 0x1F], [0x7C00, 0x3E0, 0x1F])
    )
    if header not in _WINDOWS_HEADERS or not (is_deep or has_fields) or is_usual:
        return None
    if width * abs(height) > MAX_PIXELS:
        raise Image.DecompressionBombError
    stride = (width * bits + 31) // 32 * 4
    if width <= 0 or not height or start + stride * abs(height) > len(content):
        raise UnusableImage("corrupt or truncated: its rows do not fill the picture")
    rows = np.frombuffer(content, np.uint8, stride * abs(height), start).reshape(-1, stride)
    rows = rows[:: -1 if height > 0 else 1, : width * bits // 8]
    if is_deep:
        return Image.fromarray(_from_linear(rows.view("<u2").reshape(len(rows), width, -1)))
    pixels = rows.view(f"<u{bits // 8}")
    return Image.fromarray(np.dstack([_field(pixels, mask, bits) for mask in masks]))


def _field(pixels: NDArray[np.unsignedinteger], mask: int, bits: int) -> NDArray[np.uint8]:
    unit = mask & -mask or 1
    if mask >> bits or (mask + unit) & mask:
        raise UnusableImage("unsupported BMP bitfields layout")
    return ((pixels & mask) * np.float32(255 / (mask or 1))).round().astype(np.uint8)


def _from_linear(levels: NDArray[np.uint16]) -> NDArray[np.uint8]:
    """Blue, green, red and perhaps alpha in linear light, as 8-bit sRGB."""
    if levels.max() > _WHITE:
        raise UnusableImage(f"unknown brightness scale: 16-bit BMP levels outside 0 to {_WHITE}")
    light = np.arange(_WHITE + 1) / _WHITE
    srgb = np.where(light <= 0.0031308, 12.92 * light, 1.055 * light ** (1 / 2.4) - 0.055)
    colours, opacities = ((255 * scale).round().astype(np.uint8) for scale in (srgb, light))
    return np.dstack([colours[levels[..., 2::-1]], opacities[levels[..., 3:]]])


def _opened_bmp(image: Image.Image, content: bytes) -> Image.Image:
    """The image, not yet loaded, with its palette.

    Pillow drops a palette of the first few greys, and then misreads pixels of fewer than 8 bits.
    """
    (header,) = struct.unpack_from("<I", content, 14)
    (bits,) = struct.unpack_from("<H", content, 24 if header == 12 else 28)
    if (image.mode, bits) in (("1", 1), ("L", 8)) or image.mode not in ("1", "L"):
        return image
    greys = [0, 255] if image.mode == "1" else range(256)
    tinted = content[: 14 + header] + b"\1" + content[15 + header :]
    image = Image.open(io.BytesIO(tinted), formats=["BMP"])
    image.putpalette([grey for grey in greys for _ in "RGB"])
    return image


def _loaded_bmp(image: Image.Image) -> Image.Image:
    """The image without an alpha channel that is all zero, which viewers ignore too."""
    is_blank = image.mode == "RGBA" and not image.getchannel("A").getbbox()
    return image.convert("RGB") if is_blank else image
