"""Sets of images: a folder, one file, a manifest, tar or zip files, or Parquet with image bytes."""

from __future__ import annotations

import hashlib
import os
import re
from collections import defaultdict
from collections.abc import Iterable

from orbitlib.errors import InputError
from orbitlib.files.locations import Location
from orbitlib.readers.images import archives, embedded
from orbitlib.readers.images.archives import list_archive, read_entries
from orbitlib.readers.images.classes import FOLDERS
from orbitlib.readers.images.entries import Entry, Listing, Reject
from orbitlib.readers.images.folders import list_folder
from orbitlib.readers.images.label_tables import TABLE_SUFFIXES
from orbitlib.readers.images.manifests import list_manifest

__all__ = [
    "Entry",
    "Listing",
    "Reject",
    "list_archive",
    "list_images",
    "read_entries",
    "read_stored_paths",
    "sample_across_classes",
]

_COMPRESSED = (".gz", ".tgz", ".bz2", ".xz", ".zst", ".7z", ".rar")


def list_images(
    images: str | os.PathLike[str] | Location, label_column: str | None = None
) -> Listing:
    """List a set without reading any image. Its archives are left to `list_archive`."""
    listing = _list(Location.of(images), label_column)
    listing.archives = archives.labelled_by_place(listing.archives, label_column)
    return listing


def _list(source: Location, label_column: str | None) -> Listing:
    if source.is_folder():
        return list_folder(source, label_column)
    if archive := _archive_around(source):
        files = [archive]
    elif not (info := source.info()).is_file:
        files = archives.match_files(source)
    elif source.suffix in _COMPRESSED:
        raise InputError(
            f"{source}: a compressed archive cannot be read in place. Unpack it first."
        )
    elif source.suffix in TABLE_SUFFIXES and not embedded.holds_images(source):
        return list_manifest(source, label_column)
    else:
        files = [archives.file_entry(source, info.size, info.mtime_ns)]
    if not files:
        raise InputError(f"{source}: no such file or folder.")
    listing = Listing()
    for entry in files:
        (listing.archives.append if archives.is_archive(entry.path) else listing.add)(entry)
    return listing


def _archive_around(source: Location) -> Entry | None:
    """The archive of a source such as `photos.zip/train`, with that folder as its `within`."""
    for found in re.finditer(r"\.(tar|zip)/", source.path, re.IGNORECASE):
        file = source.at(source.path[: found.end() - 1])
        if (info := file.info()).is_file:
            archive = archives.file_entry(file, info.size, info.mtime_ns)
            return archive._replace(within=f"{source.path[found.end() :]}/")
    return None


def sample_across_classes(entries: list[Entry], limit: int, seed: int) -> list[Entry]:
    """Draw `limit` images, one from each class in turn.

    Each image's lot depends on its path alone, so a larger limit or set keeps most of a sample.
    """

    def lot(entry: Entry) -> bytes:
        return hashlib.blake2b(f"{seed}\0{entry.path}".encode(), digest_size=8).digest()

    classes = defaultdict(list)
    for entry in entries:
        classes[entry.label].append((not entry.is_meant_as_image, lot(entry), entry.path))
    turns = sorted(
        (stray, turn, drawn, path)
        for members in classes.values()
        for turn, (stray, drawn, path) in enumerate(sorted(members))
    )
    chosen = {path for *_, path in turns[:limit]}
    return [entry for entry in entries if entry.path in chosen]


def read_stored_paths(images: str | Location, paths: Iterable[str]) -> dict[str, bytes]:
    """The bytes behind values of a run's `path` column, leaving out what can no longer be read."""
    source = Location.of(images)
    source = around.file if (around := _archive_around(source)) else source
    folder = source if source.is_folder() else source.parent
    members: dict[str, Entry] = {}
    opened, found = set(), {}
    for path in paths:
        try:
            file = Location.of(path) if "://" in path else folder / path
            if file.info().is_file:
                found[path] = file.read()
                continue
            for name in (path[:i] for i, mark in enumerate(path) if mark == "#"):
                if archives.is_archive(name) and name not in opened:
                    opened.add(name)
                    info = (folder / name).info()
                    archive = archives.file_entry(folder / name, info.size or 0, info.mtime_ns)
                    archive = archive._replace(path=name)
                    members |= {
                        entry.path: entry for entry in list_archive(archive, FOLDERS).entries
                    }
            if path in members:
                found[path] = next(read_entries([members[path]]))
        except (OSError, InputError):
            continue
    return found
