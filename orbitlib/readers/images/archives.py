"""Files that hold many images, read in place. A new format is a module and a line in _FORMATS."""

from __future__ import annotations

import fnmatch
import glob
import itertools
import posixpath
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial

import pyarrow as pa
import pyarrow.compute as pc

from orbitlib.errors import InputError, UnusableImage
from orbitlib.files.locations import Location, denials
from orbitlib.files.patterns import is_hidden
from orbitlib.readers.images import embedded, tars, zips
from orbitlib.readers.images.classes import (
    FOLDERS,
    Classes,
    archive_folders,
    outline,
    require_classes,
    stem_of,
)
from orbitlib.readers.images.entries import (
    MAX_BYTES,
    TOO_LONG,
    Entry,
    Listing,
    Read,
    Reject,
    stamp_of,
)
from orbitlib.readers.images.manifests import find_files
from orbitlib.readers.images.tables import EntryTable, entries_table, members_table

_FORMATS = {".tar": tars, ".zip": zips, ".parquet": embedded}
_RANGE = re.compile(r"\{(\d{1,18})\.\.(\d{1,18})\}")


def is_archive(path: str) -> bool:
    return posixpath.splitext(path)[1].lower() in _FORMATS


def labelled_by_place(archives: list[Entry], label_column: str | None) -> list[Entry]:
    """Each with the class that its place gives. One tar or zip among several counts as a folder."""
    folders = {archive.path: posixpath.dirname(archive.path) for archive in archives}
    if len(named := [a.path for a in archives if a.file.suffix != ".parquet"]) > 1:
        folders.update(zip(named, archive_folders(named), strict=True))
    classes = Classes.of(folders.values())

    def label(archive: Entry) -> str | None:
        if archive.file.suffix == ".parquet" and (keys := embedded.hive_keys(archive.path)):
            return embedded.partition_label(keys, None if label_column == FOLDERS else label_column)
        return classes.label(folders[archive.path])

    return [archive._replace(label=label(archive)) for archive in archives]


def first_images(archive: Entry) -> Iterator[Entry]:
    """An archive's images one by one, without labels, for a look that reads little."""
    return _FORMATS[archive.file.suffix].first_images(archive)


def read_members(
    archive: Entry, label_column: str | None = None, alive: Callable[[], None] = lambda: None
) -> pa.Table:
    """A table of `MEMBERS`. `alive` is called as the work goes on."""
    with denials():
        return _FORMATS[archive.file.suffix].members(archive, label_column, alive)


def list_archive(archive: Entry, label_column: str | None = None) -> Listing:
    """The images of an archive, as if it were the only one in its set."""
    members = read_members(archive, label_column)
    classes = classes_inside([archive], [outline_of(members)], label_column)
    entries, rejects = list_members(archive, members, classes)
    return Listing(list(EntryTable(entries)), rejects=rejects)


def outline_of(members: pa.Table) -> list[str]:
    return outline(members["folder"].unique().to_pylist())


def classes_inside(
    archives: Sequence[Entry], outlines: Sequence[list[str]], label_column: str | None
) -> Classes:
    """The rule for the folders inside a set's archives, as if all were unpacked in one place."""
    folders = [folder for own in outlines for folder in own]
    classes = Classes.of(folders)
    if label_column == FOLDERS or not folders:
        return classes
    first = next(archive for archive, own in zip(archives, outlines, strict=True) if own)
    try:
        require_classes(folders, str(first.file / first.within))
    except InputError:
        # As with `cat/train/1.jpg` on a disk, the splits of a class's own archive do not matter.
        are_last = all(folder.count("/") <= len(classes.trunk) for folder in folders)
        if not (are_last and all(archive.label for archive in archives)):
            raise
        return Classes(apply=False)
    return classes


def _other_members(archive: Entry, members: pa.Table) -> Listing:
    """The rejects among an archive's members, and the files that others link to."""
    listing = Listing()
    rows = members.to_pylist()
    links = iter(find_files(archive.file, [row["link"] for row in rows if not row["reason"]]))
    for row in rows:
        path = archive.path + row["member"]
        if row["reason"]:
            listing.rejects.append(Reject(path, row["reason"], bool(row["is_meant_as_image"])))
        elif isinstance(linked := next(links), Entry):
            listing.add(linked._replace(path=path, label=row["label"] or archive.label))
        else:
            listing.rejects.append(Reject(path, f"{linked} ({row['link']})"))
    return listing


def list_members(
    archive: Entry, members: pa.Table, classes: Classes
) -> tuple[pa.Table, list[Reject]]:
    """An archive's entries as a table, and its rejects."""
    # A lone folder is a class only if the archive has none, and was not just named after it.
    if archive.label or classes.only == stem_of(archive.path):
        classes = replace(classes, only=None)
    is_plain = pc.and_(members["reason"].is_null(), members["link"].is_null())
    others = _other_members(archive, members.filter(pc.invert(is_plain)))
    tables = [
        members_table(archive, members.filter(is_plain), classes),
        entries_table(others.entries),
    ]
    return pa.concat_tables(tables), others.rejects


def plan_requests(entries: Iterable[Entry]) -> Iterator[Read]:
    """Reads that give each entry's bytes, in order. Neighbours in an archive share one."""
    for file, group in itertools.groupby(entries, lambda entry: entry.file):
        members = list(group)
        if members[0].offset is None:
            yield from (Read([e], e.size, partial(_read_file, e)) for e in members)
            continue
        done = 0
        try:
            with denials():
                for request in _FORMATS[file.suffix].requests(members):
                    yield request
                    done += len(request.entries)
        except (FileNotFoundError, PermissionError, UnusableImage) as error:
            yield Read(members[done:], 0, partial(_fail, error))


def _read_file(entry: Entry) -> list[bytes | UnusableImage]:
    with entry.file.open() as source:  # it may have grown since it was listed
        return [UnusableImage(TOO_LONG) if source.size() > MAX_BYTES else source.read()]


def _fail(error: Exception) -> list[bytes]:
    raise error


def read_entries(entries: Iterable[Entry]) -> Iterator[bytes]:
    """Each entry's bytes, in order."""
    for request in plan_requests(entries):
        for content in request.read():
            if isinstance(content, UnusableImage):
                raise content
            yield content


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
