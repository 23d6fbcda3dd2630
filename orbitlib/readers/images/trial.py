"""A check, before a run starts, that a set holds at least one usable image."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

from orbitlib.errors import InputError, UnusableImage
from orbitlib.files.locations import denials
from orbitlib.readers.images.archives import first_images, list_archive, read_entries
from orbitlib.readers.images.entries import Entry, Listing, Reject


def require_an_image(listing: Listing, source: str, label_column: str | None) -> None:
    """Decode images until one works, or refuse the set with the first reason."""
    from orbitlib.readers.images.decoding import decode_image  # this brings in torch

    reasons = [f"{reject.source}: {reject.reason}" for reject in listing.rejects[:1]]

    def members(archive: Entry) -> Iterator[Entry]:
        try:
            with denials():
                yield from first_images(archive) if archive.file.suffix == ".tar" else ()
            inside = list_archive(archive, label_column)
        except PermissionError:
            inside = Listing(rejects=[Reject(archive.path, "unreadable: Permission denied")])
        reasons.extend(f"{reject.source}: {reject.reason}" for reject in inside.rejects[:1])
        yield from inside.entries if archive.file.suffix != ".tar" else ()

    loose = sorted(listing.entries, key=lambda entry: not entry.is_meant_as_image)
    if any(a.file.suffix == ".parquet" and not a.file.is_local for a in listing.archives):
        return  # to see one image would be to download its whole row group
    packed = itertools.chain.from_iterable(map(members, listing.archives))
    for entry in itertools.chain(packed, loose):
        try:
            with denials():
                decode_image(next(read_entries([entry])))
        except (UnusableImage, PermissionError, FileNotFoundError) as error:
            reasons = [*reasons[:1], f"{entry.path}: {error}"]
        else:
            return
    raise InputError(
        f"{source}: no usable image" + (f" ({reasons[0]})." if reasons else "; it is empty.")
    )
