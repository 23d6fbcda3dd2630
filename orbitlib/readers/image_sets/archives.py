"""Files that hold many images, read in place."""

from __future__ import annotations

import fnmatch
import glob
import itertools
import posixpath
import re
from collections.abc import Iterable, Iterator

from orbitlib.errors import InputError
from orbitlib.locations import Location
from orbitlib.readers.image_sets import embedded, tars
from orbitlib.readers.image_sets.entries import Entry, Listing, is_hidden, stamp_of

_FORMATS = {".tar": tars, ".parquet": embedded}
_RANGE = re.compile(r"\{(\d+)\.\.(\d+)\}")


def is_archive(path: str) -> bool:
    return posixpath.splitext(path)[1].lower() in _FORMATS


def list_archive(archive: Entry) -> Listing:
    return _FORMATS[archive.file.suffix].list_images(archive)


def read_entries(entries: Iterable[Entry]) -> Iterator[bytes]:
    """Each entry's bytes, in order. Neighbours in an archive share one opening of it."""
    for file, group in itertools.groupby(entries, lambda entry: entry.file):
        members = list(group)
        if members[0].offset is None:
            yield from (file.read() for _ in members)
        else:
            yield from _FORMATS[file.suffix].read_images(members)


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
    return Entry(file.name, None, stamp_of(file, size, modified_ns), file, size)
