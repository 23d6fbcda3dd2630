"""Images in a folder. The label is the first folder under it."""

from __future__ import annotations

import os
import stat
from collections.abc import Iterator
from pathlib import Path

from orbitlib.errors import InputError
from orbitlib.locations import Location
from orbitlib.readers.image_sets.archives import is_archive
from orbitlib.readers.image_sets.entries import (
    SPLITS,
    Entry,
    Listing,
    Reject,
    has_image_name,
    is_hidden,
    stamp_of,
)

_File = tuple[str, int, int | None]


def list_folder(root: Location) -> Listing:
    listing = Listing()
    for found in _walk_local(root.path, "", set()) if root.is_local else _walk_remote(root):
        if isinstance(found, Reject):
            listing.rejects.append(found)
            continue
        path, size, modified = found
        file, label = root / path, path.partition("/")[0] if "/" in path else None
        entry = Entry(path, label, stamp_of(file, size, modified), file, size)
        if is_archive(path):
            listing.archives.append(entry)
        else:
            listing.add(entry)

    images = [entry for entry in listing.entries if entry.is_meant_as_image]
    # A backup beside loose images is no part of the set, and a picture beside shards hides none.
    if len(images) > len(listing.archives):
        reason = "not an image: an archive among loose images; name it to read it"
        listing.rejects += [Reject(archive.path, reason, False) for archive in listing.archives]
        listing.archives = []
    folders = {entry.label or "" for entry in (*images, *listing.archives)}
    if folders and all(folder.lower() in SPLITS for folder in folders):
        names = sorted(folders, key=lambda name: (not name.lower().startswith("train"), name))
        raise InputError(
            f"{root} holds splits ({', '.join(names)}), not classes. "
            f"Give one of them, such as {root / names[0]}."
        )
    return listing


def _walk_remote(root: Location) -> Iterator[_File]:
    for info in root.entries(recursive=True):
        path = info.path.removeprefix(f"{root.path}/")
        if info.is_file and not is_hidden(path):
            yield path, info.size, info.mtime_ns


def _walk_local(folder: str, prefix: str, above: set[tuple[int, int]]) -> Iterator[_File | Reject]:
    """pyarrow's own listing passes over broken links, and gives up at one closed folder."""
    for child in sorted(os.scandir(folder), key=lambda child: child.name):
        path = prefix + child.name
        if is_hidden(child.name):
            continue
        if (text := os.fsencode(path).decode(errors="backslashreplace")) != path:
            yield Reject(text, "unreadable: its name is not UTF-8", has_image_name(text))
            continue
        try:
            status = Path(child.path).stat()
            identity = (status.st_dev, status.st_ino)
            if stat.S_ISREG(status.st_mode):
                yield path, status.st_size, status.st_mtime_ns
            elif not stat.S_ISDIR(status.st_mode):
                yield Reject(path, "not an image: not a regular file", False)
            elif identity in above or Path(folder).resolve().is_relative_to(Path(child).resolve()):
                yield Reject(path, "not an image: a link to a folder above it", False)
            else:
                yield from _walk_local(child.path, f"{path}/", above | {identity})
        except OSError as error:
            # Anything else may be a passing fault of the storage, which must not make a reject.
            if not (isinstance(error, PermissionError | FileNotFoundError) or child.is_symlink()):
                raise
            yield Reject(path, f"unreadable: {error.strerror}", has_image_name(path))
