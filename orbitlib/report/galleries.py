"""The images that stand out in a Lyapunov run, with small copies of those that are still there."""

from __future__ import annotations

import base64
import hashlib
import io
from collections.abc import Iterable, Iterator

import numpy as np
from PIL import Image

from orbitlib.errors import InputError
from orbitlib.readers.images.fetching import read_stored_paths
from orbitlib.report.cards import Limits, card
from orbitlib.verdict.phrases import name
from orbitlib.verdict.run_tables import Row, RunTables

_SIDE = 176
_TINY = 40
_MOST_VARIABLE = """(
    FROM usable SEMI JOIN (
        SELECT label AS own FROM lyapunov_classes WHERE variance > 0
        ORDER BY variance DESC, label LIMIT {classes}) ON label IS NOT DISTINCT FROM own
    QUALIFY row_number() OVER (PARTITION BY label ORDER BY exponent, path) <= 2
         OR row_number() OVER (PARTITION BY label ORDER BY exponent DESC, path) <= 2)"""
_GALLERIES = (
    (
        "Likely wrong labels",
        "The mistakes with the lowest label_probability. Look before you relabel: the model may be "
        "the one that is wrong.",
        "label_probability",
        "FROM distinct_images WHERE NOT correct AND value NOT NULL ORDER BY value",
    ),
    (
        "Most fragile images",
        "The smallest boundary_distance: to first order, how far the pixels, from 0 to 1, must "
        "move to change the answer.",
        "boundary_distance",
        "FROM distinct_images WHERE value NOT NULL ORDER BY value",
    ),
    (
        "Most sensitive images",
        "The largest exponents: the growth of the worst perturbation, per layer.",
        "exponent",
        "FROM usable ORDER BY value DESC",
    ),
    ("Least sensitive images", "The smallest exponents.", "exponent", "FROM usable ORDER BY value"),
    (
        "Most variable classes",
        "The two least and the two most sensitive images of each. The variances are ranked, and "
        "not tested.",
        "exponent",
        f"FROM {_MOST_VARIABLE} ORDER BY label, value",
    ),
)
"""A title, a caption, the column that is shown as `value`, and the query that chooses images."""


def gallery_cards(tables: RunTables, limits: Limits) -> Iterator[Row]:
    """This reads the tables that `load_images` leaves."""
    chosen = [
        tables.rows(
            f"SELECT *, {column} AS value {sql.format(classes=limits.thumbnails // 4)}, path"
            f" LIMIT {limits.thumbnails}"
        )
        for _, _, column, sql in _GALLERIES
    ]
    source = tables.run.settings.get("images")
    pictures = _thumbnails(source, (image for images in chosen for image in images))
    for (title, caption, _, _), images in zip(_GALLERIES, chosen, strict=True):
        shown = [
            {
                "path": image["path"],
                "label": name(image["label"]),
                "value": image["value"],
                "mistake": image["predicted_label"] if image["correct"] is False else None,
                "picture": pictures.get(image["path"]),
            }
            for image in images
        ]
        if shown:
            yield card(title, caption, {"gallery": shown}, wide=True)


def _thumbnails(source: str | None, images: Iterable[Row]) -> dict[str, str]:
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
