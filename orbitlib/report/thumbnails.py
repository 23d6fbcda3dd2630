"""Small copies of a run's images, for those that are still where the run found them."""

from __future__ import annotations

import base64
import hashlib
import io
from collections.abc import Iterable

import numpy as np
from PIL import Image

from orbitlib.errors import InputError
from orbitlib.readers.images.fetching import read_stored_paths
from orbitlib.verdict.run_tables import Row

_SIDE = 176
_TINY = 40


def thumbnails(source: str | None, images: Iterable[Row]) -> dict[str, str]:
    """Data URIs by `path`. A file with other content than the run measured is left out."""
    digests = {image["path"]: image["sha256"] for image in images if image["path"]}
    try:
        contents = read_stored_paths(source, digests) if source and digests else {}
    except (OSError, InputError):
        return {}
    found = {}
    for path, content in contents.items():
        if digests[path] in (None, hashlib.sha256(content).hexdigest()):
            try:
                found[path] = _shrink(content)
            except InputError:
                continue
    return found


def _shrink(content: bytes) -> str:
    # This brings in torch, which a report without pictures need not wait for.
    from orbitlib.readers.images.decoding import decode_channels

    bands = [
        Image.fromarray((channel.numpy() * 255).round().astype(np.uint8))
        for channel in decode_channels(content)
    ]
    image, small = Image.merge("RGB", bands), io.BytesIO()
    image.thumbnail((_SIDE, _SIDE))
    # JPEG's blocks would be most of a tiny image.
    form = "png" if max(image.size) <= _TINY else "jpeg"
    image.save(small, form, quality=78, optimize=True)
    return f"data:image/{form};base64," + base64.b64encode(small.getvalue()).decode()
