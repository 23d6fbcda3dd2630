"""Finding a set's files: below a folder, by a pattern, or by the paths in a table."""

from __future__ import annotations

import errno
import fnmatch
import glob
import os
import posixpath
import re
import stat
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from orbitlib.errors import InputError, OrbitError
from orbitlib.files.locations import Location
from orbitlib.files.patterns import is_hidden
from orbitlib.readers.images.entries import Entry, Reject, has_image_name, stamp_of

_File = tuple[str, int, int | None, int | None]
"""A path, a size, and the times of modification and of change."""
_RANGE = re.compile(r"\{(\d{1,18})\.\.(\d{1,18})\}")
_LONGEST_KEY = 1024
MISSING = "missing: no such file"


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


def match_files(pattern: Location) -> list[Entry]:
    """The files that a name with `*` or a range such as `{000..127}` stands for, in one folder."""
    folder = pattern.parent
    files = {info.base_name: info for info in folder.entries() if info.is_file}
    if span := _RANGE.search(pattern.name):
        numbers = range(int(span[1]), int(span[2]) + 1)[: len(files) + 1]
        names = [pattern.name.replace(span[0], str(n).zfill(len(span[1]))) for n in numbers]
        if missing := [name for name in names if name not in files]:
            raise InputError(f"{folder / missing[0]}: no such file, though the range names it.")
    elif glob.has_magic(pattern.name):
        names = [name for name in fnmatch.filter(files, pattern.name) if not is_hidden(name)]
    else:
        names = []
    return [file_entry(folder / name, files[name].size, files[name].mtime_ns) for name in names]


def file_entry(file: Location, size: int, modified_ns: int | None) -> Entry:
    return Entry(file.name, None, stamp_of(file, size, modified_ns, file.changed_ns()), file, size)


def archive_around(source: Location) -> Entry | None:
    """The archive of a source such as `photos.zip/train`, with that folder as its `within`."""
    for found in re.finditer(r"\.(tar|zip)/", source.path, re.IGNORECASE):
        file = source.at(source.path[: found.end() - 1])
        if (info := file.info()).is_file:
            archive = file_entry(file, info.size, info.mtime_ns)
            return archive._replace(within=f"{source.path[found.end() :]}/")
    return None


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
        return MISSING

    with ThreadPoolExecutor(32) as pool:
        return list((map if table.is_local else pool.map)(look_up, paths))
