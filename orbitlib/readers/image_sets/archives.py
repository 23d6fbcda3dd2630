"""Files that hold many images, read in place. A new format is a module and a line in _FORMATS."""

from __future__ import annotations

import fnmatch
import glob
import itertools
import posixpath
import re
from collections.abc import Callable, Iterable, Iterator
from functools import partial

import pyarrow as pa
import pyarrow.compute as pc

from orbitlib.errors import InputError, UnusableImage
from orbitlib.locations import Location, denials
from orbitlib.readers.image_sets import embedded, tars
from orbitlib.readers.image_sets.entries import (
    MAX_BYTES,
    TOO_LONG,
    Entry,
    Listing,
    Read,
    Reject,
    is_hidden,
    stamp_of,
)
from orbitlib.readers.image_sets.manifests import find_files
from orbitlib.readers.image_sets.tables import EntryTable, entries_table, members_table

_FORMATS = {".tar": tars, ".parquet": embedded}
_RANGE = re.compile(r"\{(\d{1,18})\.\.(\d{1,18})\}")


def is_archive(path: str) -> bool:
    return posixpath.splitext(path)[1].lower() in _FORMATS


def labelled_by_place(archives: list[Entry], label_column: str | None) -> list[Entry]:
    """Each with the label that its folders give, or its name if it is one tar among several."""

    def label(archive: Entry) -> str | None:
        if archive.file.suffix == ".parquet":
            return embedded.partition_label(archive.path, label_column)
        return archive.label or (tars.class_of(archive.path) if archives[1:] else None)

    return [archive._replace(label=label(archive)) for archive in archives]


def read_members(
    archive: Entry, label_column: str | None = None, alive: Callable[[], None] = lambda: None
) -> pa.Table:
    """A table of `MEMBERS`. `alive` is called as the work goes on."""
    with denials():
        return _FORMATS[archive.file.suffix].members(archive, label_column, alive)


def list_archive(archive: Entry, label_column: str | None = None) -> Listing:
    entries, rejects = list_members(archive, read_members(archive, label_column))
    return Listing(list(EntryTable(entries)), rejects=rejects)


def _class_folders(
    folders: Iterable[str | None], depth: int | None = None
) -> dict[str | None, str]:
    """The class of each folder in a set's archives: its first part below the `depth` that all of
    the set's share."""
    paths = {folder: folder.split("/") for folder in folders if folder}
    depth = len(posixpath.commonprefix(list(paths.values()))) if depth is None else depth
    return {folder: parts[depth] for folder, parts in paths.items() if parts[depth:]}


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
    archive: Entry, members: pa.Table, depth: int | None = None
) -> tuple[pa.Table, list[Reject]]:
    """An archive's entries as a table, and its rejects."""
    classes = _class_folders(members["folder"].unique().to_pylist(), depth)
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
    return Entry(file.name, None, stamp_of(file, size, modified_ns), file, size)
