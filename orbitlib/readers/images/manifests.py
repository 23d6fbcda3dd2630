"""A table of paths and labels, given as the set. Paths are relative to the manifest's folder."""

from __future__ import annotations

import errno
import os
import posixpath
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from orbitlib.files.locations import Location
from orbitlib.readers.images.classes import FOLDERS, Classes
from orbitlib.readers.images.entries import Entry, Listing, Reject, has_image_name, stamp_of
from orbitlib.readers.images.label_tables import (
    LabelTable,
    labelled_twice,
    named_images,
    one_image_each,
    read_table,
)
from orbitlib.readers.images.walking import walk

_LONGEST_KEY = 1024
_MISSING = "missing: no such file"


def find_files(table: Location, paths: Sequence[str | None]) -> list[Entry | str]:
    """For each path in a table, relative to its folder: the file, or the reason to reject it."""

    def look_up(path: str | None) -> Entry | str:
        if not path:
            return "missing: the row has no path"
        if "\0" in path:
            return "unreadable: the path holds a NUL character"
        if not table.is_local and len(path.encode()) > _LONGEST_KEY:
            return f"unreadable: {os.strerror(errno.ENAMETOOLONG)}"
        # A manifest may have been typed, or written on Windows.
        for spelling in dict.fromkeys([path, path.strip().replace("\\", "/")]):
            try:
                file = Location.of(spelling) if "://" in spelling else table.parent / spelling
                file = file.at(posixpath.normpath(file.path))
                if (info := file.info()).is_file:
                    stamp = stamp_of(file, info.size, info.mtime_ns, file.changed_ns())
                    return Entry(path, None, stamp, file, info.size)
            except ValueError:
                return "unreadable: not a path, nor the URI of a known storage"
            except OSError as error:
                # Anything else may be a passing fault of the storage, which must not make a reject.
                if error.errno not in (errno.EACCES, errno.ELOOP, errno.ENAMETOOLONG):
                    raise
                return f"unreadable: {os.strerror(error.errno)}"
        return _MISSING

    with ThreadPoolExecutor(32) as pool:
        return list((map if table.is_local else pool.map)(look_up, paths))


def list_manifest(manifest: Location, label_column: str | None = None) -> Listing:
    with manifest.open() as source:
        table = read_table(str(manifest), source, manifest.suffix, label_column)
    paths = table.paths
    has_labels = label_column != FOLDERS and (label_column or table.has_more_than_paths)
    labels = table.labels(label_column) if has_labels else [None] * len(paths)
    listing = Listing()
    seen: dict[Location, str | None] = {}
    for row, (path, label, entry) in enumerate(
        zip(paths, labels, _files_of(manifest, table), strict=True)
    ):
        if isinstance(entry, str):
            listing.rejects.append(Reject(path or manifest.name, entry, row=row))
            continue
        file = entry.file
        inside = file.path.removeprefix(f"{manifest.parent.path}/")
        name = inside if inside != file.path else entry.path.strip()
        if file not in seen:
            seen[file] = label
            listing.add(entry._replace(path=name, label=label))
        elif seen[file] == label:
            listing.rejects.append(Reject(name, "repeated: listed more than once", False, row))
        else:
            raise labelled_twice(table.file, name, seen[file], label)
    if label_column == FOLDERS:
        folders = [posixpath.dirname(entry.path).lstrip("/") for entry in listing.entries]
        named = zip(listing.entries, map(Classes.of(folders).label, folders), strict=True)
        listing.entries = [entry._replace(label=label) for entry, label in named]
    return listing


def _files_of(manifest: Location, table: LabelTable) -> list[Entry | str]:
    """Each row's file. Ids and bare names are looked for among the images below the manifest."""
    found = find_files(manifest, table.paths)
    lost = [path for path, file in zip(table.paths, found, strict=True) if file == _MISSING]
    are_paths = any(isinstance(file, Entry) for file in found)
    if not lost or (are_paths and all(has_image_name((path or "").strip()) for path in lost)):
        return found
    below = [file for file in walk(manifest.parent) if isinstance(file, Entry)]
    images = {file.path: file for file in below if has_image_name(file.path)}
    names = one_image_each(table, named_images(table, images))
    return [
        images[name] if name and file == _MISSING else file
        for name, file in zip(names, found, strict=True)
    ]
