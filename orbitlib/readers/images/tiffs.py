"""The kinds of TIFF that Pillow would misread: each is mended here, or refused by name."""

from __future__ import annotations

import contextlib
import io
import threading
from typing import Any

import numpy as np
from PIL import Image, TiffImagePlugin

from orbitlib.errors import UnusableImage

_BITS, _COMPRESSION, _PHOTOMETRIC, _SAMPLES, _PLANAR = 258, 259, 262, 277, 284
_COLOUR_MAP, _INK_SET, _EXTRA_SAMPLES, _SAMPLE_FORMAT = 320, 332, 338, 339
_COLOURS = {
    **{0: "white-is-zero grey", 1: "grey", 2: "RGB", 3: "palette", 4: "mask", 5: "separated"},
    **{6: "YCbCr", 8: "CIELab", 9: "ICCLab", 10: "ITULab", 32803: "colour filter array"},
}
_NUMBERS = {1: "", 2: "signed ", 3: "floating-point "}
_WITH_LIBTIFF = threading.Lock()


def is_tiff(content: bytes) -> bool:
    return content[:4] in TiffImagePlugin.PREFIXES


def _first(tags: Any, tag: int, default: int) -> int:
    return int(np.ravel(tags.get(tag, default))[0])


def unsupported_tiff(content: bytes) -> UnusableImage:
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


def opened_tiff(image: Any, content: bytes) -> Image.Image:
    """The image, not yet loaded, in a form that loads right."""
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
        raise unsupported_tiff(content)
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


def loaded_tiff(image: Image.Image, tags: Any) -> Image.Image:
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
