"""Every visible file below a folder, as an entry without a label."""

from __future__ import annotations

import os
import stat
from collections.abc import Iterator
from pathlib import Path

from orbitlib.errors import OrbitError
from orbitlib.files.locations import Location
from orbitlib.files.patterns import is_hidden
from orbitlib.readers.images.entries import Entry, Reject, has_image_name, stamp_of

_File = tuple[str, int, int | None, int | None]
"""A path, a size, and the times of modification and of change."""


def walk(root: Location) -> Iterator[Entry | Reject]:
    for found in _walk_local(root.path, "", set()) if root.is_local else _walk_remote(root):
        if isinstance(found, Reject):
            yield found
        else:
            path, size, modified, changed = found
            file = root / path
            yield Entry(path, None, stamp_of(file, size, modified, changed), file, size)


def _walk_remote(root: Location) -> Iterator[_File]:
    for info in root.entries(recursive=True):
        path = info.path.removeprefix(f"{root.path}/")
        if info.is_file and not is_hidden(path):
            yield path, info.size, info.mtime_ns, None


def _walk_local(folder: str, prefix: str, above: set[tuple[int, int]]) -> Iterator[_File | Reject]:
    """pyarrow's own listing passes over broken links."""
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
                yield path, status.st_size, status.st_mtime_ns, status.st_ctime_ns
            elif not stat.S_ISDIR(status.st_mode):
                yield Reject(path, "not an image: not a regular file", False)
            elif identity in above or Path(folder).resolve().is_relative_to(Path(child).resolve()):
                yield Reject(path, "not an image: a link to a folder above it", False)
            else:
                yield from _walk_local(child.path, f"{path}/", above | {identity})
        except OSError as error:
            if isinstance(error, PermissionError) and _is_folder(child):
                raise OrbitError(
                    f"{child.path} cannot be listed ({error.strerror}), so its images would seem "
                    "deleted. Restore its permissions, or move it out of the set."
                ) from None
            # Anything else may be a passing fault of the storage, which must not make a reject.
            if not (isinstance(error, PermissionError | FileNotFoundError) or child.is_symlink()):
                raise
            yield Reject(path, f"unreadable: {error.strerror}", has_image_name(path))


def _is_folder(child: os.DirEntry[str]) -> bool:
    """A link into a closed folder may be to a folder too, unless it is named as an image."""
    try:
        return child.is_dir()
    except PermissionError:
        return not has_image_name(child.name)
