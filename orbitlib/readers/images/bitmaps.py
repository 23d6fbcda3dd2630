"""BMP files: the kinds that Pillow would misread or refuse are mended or decoded here."""

from __future__ import annotations

import io
import struct

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from orbitlib.errors import UnusableImage

_HEADER = struct.Struct("<10xIIii2xHI20x4I")
_WINDOWS_HEADERS = (40, 52, 56, 108, 124)
_PLAIN, _BIT_FIELDS, _ALPHA_BIT_FIELDS = 0, 3, 6
_WHITE = 2**13
"""With 16 bits to a colour, Windows stores linear light in fixed point, with 13 fraction bits."""


def unusual_bmp(content: bytes, most_pixels: int) -> Image.Image | None:
    """A BMP with bit fields that Pillow lacks, or with 48 or 64 bits; None for any other file."""
    if not content.startswith(b"BM"):
        return None
    fields = _HEADER.unpack(content[: _HEADER.size].ljust(_HEADER.size, b"\0"))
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
    if width * abs(height) > most_pixels:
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


def opened_bmp(image: Image.Image, content: bytes) -> Image.Image:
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


def loaded_bmp(image: Image.Image) -> Image.Image:
    """The image without an alpha channel that is all zero, which viewers ignore too."""
    is_blank = image.mode == "RGBA" and not image.getchannel("A").getbbox()
    return image.convert("RGB") if is_blank else image
