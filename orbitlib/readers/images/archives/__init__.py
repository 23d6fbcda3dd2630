"""Files that hold many images, read in place. A new format is a module and a line in FORMATS."""

from __future__ import annotations

import json
import posixpath
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from orbitlib.errors import InputError
from orbitlib.files.locations import denials
from orbitlib.readers.images.archives import parquet, tars, zips
from orbitlib.readers.images.entries import (
    ENTRIES,
    Entry,
    EntryTable,
    Listing,
    Reject,
    entries_table,
)
from orbitlib.readers.images.files import find_files
from orbitlib.readers.images.labels import FOLDERS
from orbitlib.readers.images.labels.folders import (
    ClassFolders,
    archive_folders,
    outline,
    require_classes,
    stem_of,
)

FORMATS = {".tar": tars, ".zip": zips, ".parquet": parquet}


class Outline(NamedTuple):
    """What its set needs to know of an archive, without reading the table of its members."""

    folders: list[str]
    has_links: bool
    has_labels: bool
    other_files: list[str]

    @classmethod
    def of(cls, members: pa.Table) -> Outline:
        return cls(
            outline(members["folder"].unique().to_pylist()),
            members["link"].null_count < len(members),
            any(members["label"].unique().to_pylist()),
            json.loads((members.schema.metadata or {}).get(b"others", "[]")),
        )


def is_archive(path: str) -> bool:
    return posixpath.splitext(path)[1].lower() in FORMATS


def labelled_by_place(archives: list[Entry], label_column: str | None) -> list[Entry]:
    """Each with the class that its place gives. One tar or zip among several counts as a folder."""
    folders = {archive.path: posixpath.dirname(archive.path) for archive in archives}
    if len(named := [a.path for a in archives if a.file.suffix != ".parquet"]) > 1:
        folders.update(zip(named, archive_folders(named), strict=True))
    classes = ClassFolders.of(folders.values())

    def label(archive: Entry) -> str | None:
        if archive.file.suffix == ".parquet" and (keys := parquet.hive_keys(archive.path)):
            return parquet.partition_label(keys, None if label_column == FOLDERS else label_column)
        return classes.label(folders[archive.path])

    return [archive._replace(label=label(archive)) for archive in archives]


def first_images(archive: Entry) -> Iterator[Entry]:
    """An archive's images one by one, without labels, reading as little as it can."""
    return FORMATS[archive.file.suffix].first_images(archive)


def read_members(
    archive: Entry, label_column: str | None = None, alive: Callable[[], None] = lambda: None
) -> pa.Table:
    """A table of `MEMBERS`. `alive` is called now and then, as a heartbeat."""
    with denials():
        return FORMATS[archive.file.suffix].members(archive, label_column, alive)


def list_archive(archive: Entry, label_column: str | None = None) -> Listing:
    """The images of an archive, as if it were the only one in its set."""
    members = read_members(archive, label_column)
    classes = classes_inside([archive], [Outline.of(members)], label_column)
    entries, rejects = list_members(archive, members, classes)
    return Listing(list(EntryTable(entries)), rejects=rejects)


def classes_inside(
    archives: Sequence[Entry], outlines: Sequence[Outline], label_column: str | None
) -> ClassFolders:
    """The rule for the folders inside a set's archives, as if all were unpacked in one place."""
    folders = [folder for own in outlines for folder in own.folders]
    classes = ClassFolders.of(folders)
    if label_column == FOLDERS or not folders:
        return classes
    first = next(archive for archive, own in zip(archives, outlines, strict=True) if own.folders)
    try:
        require_classes(folders, str(first.file / first.within))
    except InputError:
        # As with `cat/train/1.jpg` on a disk, the splits of a class's own archive do not matter.
        are_last = all(folder.count("/") <= len(classes.trunk) for folder in folders)
        if not (are_last and all(archive.label for archive in archives)):
            raise
        return ClassFolders(are_classes=False)
    return classes


def _classes_of(archive: Entry, classes: ClassFolders) -> ClassFolders:
    """A lone folder is a class only if the archive has none, and was not just named after it."""
    is_wrapper = archive.label or classes.only == stem_of(archive.path)
    return replace(classes, only=None) if is_wrapper else classes


def has_labels(archive: Entry, own: Outline, classes: ClassFolders) -> bool:
    by_folder = map(_classes_of(archive, classes).label, own.folders)
    return own.has_labels or bool(archive.label) or any(by_folder)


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
    archive: Entry, members: pa.Table, classes: ClassFolders
) -> tuple[pa.Table, list[Reject]]:
    """An archive's entries as a table, and its rejects."""
    classes = _classes_of(archive, classes)
    is_plain = pc.and_(members["reason"].is_null(), members["link"].is_null())
    others = _other_members(archive, members.filter(pc.invert(is_plain)))
    tables = [
        _members_table(archive, members.filter(is_plain), classes),
        entries_table(others.entries),
    ]
    return pa.concat_tables(tables), others.rejects


def _members_table(archive: Entry, members: pa.Table, classes: ClassFolders) -> pa.Table:
    """The entries of an archive's plain members, with the first label that each has of these:
    its own, its folder's by `classes`, and the archive's."""
    folders = members["folder"].combine_chunks().dictionary_encode()
    named = pa.array(
        [classes.label(folder) for folder in folders.dictionary.to_pylist()], pa.string()
    )
    labels = pc.coalesce(
        members["label"], named.take(folders.indices), pa.scalar(archive.label, pa.string())
    )
    shared = (archive.stamp, archive.file.path, archive.file.storage, archive.file.options)
    columns = [
        pc.binary_join_element_wise(archive.path, members["member"], ""),
        pc.if_else(pc.equal(labels, ""), None, labels),
        *(pa.repeat(value, len(members)) for value in shared),
        *(members[name] for name in ("size", "offset", "group")),
        pa.repeat(True, len(members)),
    ]
    return pa.table(columns, ENTRIES)
