"""Sets of images: a folder, one file, a manifest, tar or zip files, or Parquet with image bytes."""

from __future__ import annotations

import contextlib
import logging
import os
import posixpath
from collections.abc import Sequence

from orbitlib.errors import InputError
from orbitlib.files.locations import Location, denials
from orbitlib.readers.images import archives
from orbitlib.readers.images.archives import parquet
from orbitlib.readers.images.entries import (
    Entry,
    File,
    Listing,
    Reject,
    Tree,
    has_image_name,
    other_files,
)
from orbitlib.readers.images.files import (
    MISSING,
    archive_around,
    file_entry,
    find_files,
    match_files,
    walk,
)
from orbitlib.readers.images.labels import FOLDERS
from orbitlib.readers.images.labels.declared import declared_labels, table_with_labels
from orbitlib.readers.images.labels.folders import (
    ClassFolders,
    is_container,
    refuse_splits,
    require_classes,
)
from orbitlib.readers.images.labels.tables import (
    LIST_SUFFIXES,
    TABLE_SUFFIXES,
    LabelTable,
    labelled_twice,
    named_images,
    one_image_each,
    read_table,
)

_COMPRESSED = (".gz", ".tgz", ".bz2", ".xz", ".zst", ".7z", ".rar")
_COPIES_OF_A_BACKUP = 1000
"""An archive that begins with this many of the loose images is not looked at further."""
_log = logging.getLogger("orbitlib")


def list_images(
    images: str | os.PathLike[str] | Location, label_column: str | None = None
) -> Listing:
    """List a set without reading any image. Its archives are left to `list_archive`."""
    listing = _list(Location.of(images), label_column)
    listing.archives = archives.labelled_by_place(listing.archives, label_column)
    return listing


def log_if_unlabelled(
    listing: Listing, outlines: Sequence[archives.Outline], classes: ClassFolders
) -> None:
    """Say if the set has no labels at all, and name the files that may hold some."""
    packed = list(zip(listing.archives, outlines, strict=True))
    images = [entry for entry in listing.entries if entry.is_meant_as_image]
    if any(entry.label for entry in (images if images or packed else listing.entries)):
        return
    if any(archives.has_labels(archive, own, classes) for archive, own in packed):
        return
    names = [entry.path for entry in listing.entries if not entry.is_meant_as_image]
    names += [f"{archive.path}#{name}" for archive, own in packed for name in own.other_files]
    if not names:
        _log.info("No labels were found.")
        return
    _log.warning(
        "No labels were found. None were read from files such as %s. To give some, write "
        "metadata.csv with the columns file_name and label.",
        ", ".join(other_files(names)),
    )


def _list(source: Location, label_column: str | None) -> Listing:
    if source.is_folder():
        return _list_folder(source, label_column)
    if archive := archive_around(source):
        files = [archive]
    elif not (info := source.info()).is_file:
        files = match_files(source)
    elif source.suffix in _COMPRESSED:
        raise InputError(
            f"{source}: a compressed archive cannot be read in place. Unpack it first."
        )
    elif source.suffix in (*TABLE_SUFFIXES, *LIST_SUFFIXES) and not parquet.holds_images(source):
        return _list_manifest(source, label_column)
    else:
        files = [file_entry(source, info.size, info.mtime_ns)]
    if not files:
        raise InputError(f"{source}: no such file or folder.")
    listing = Listing()
    for entry in files:
        (listing.archives.append if archives.is_archive(entry.path) else listing.add)(entry)
    return listing


def _list_folder(root: Location, label_column: str | None = None) -> Listing:
    listing, files = Listing(), []
    for found in walk(root):
        if isinstance(found, Reject):
            listing.rejects.append(found)
            continue
        if archives.is_archive(found.path) and not _is_metadata_table(found):
            listing.archives.append(found)
        else:
            files.append(_file_of(found))
            listing.add(found)
    images = [entry for entry in listing.entries if entry.is_meant_as_image]
    if len(images) > len(listing.archives) > 0 and not _outnumber_loose_images(
        listing.archives, images
    ):
        reason = "not an image: an archive among loose images; name it to read it"
        listing.rejects += [Reject(archive.path, reason, False) for archive in listing.archives]
        tables = (archive for archive in listing.archives if archive.file.suffix == ".parquet")
        with contextlib.suppress(PermissionError):
            files += [_file_of(table) for table in tables if not parquet.holds_images(table.file)]
        listing.archives = []
    tree = _tree(root, files)
    listing.entries = _labelled(root, tree, listing, label_column)
    if listing.archives and label_column != FOLDERS:
        refuse_splits((posixpath.dirname(a.path) for a in listing.archives), str(root))
        _refuse_table_outside(tree, listing.archives, label_column)
    return listing


def _file_of(entry: Entry) -> File:
    return File(entry.path, posixpath.dirname(entry.path), entry.size)


def _is_metadata_table(entry: Entry) -> bool:
    return entry.file.name == "metadata.parquet" and not parquet.holds_images(entry.file)


def _tree(root: Location, files: list[File]) -> Tree:
    def read(file: File) -> bytes:
        with contextlib.suppress(PermissionError), denials(), (root / file.name).open() as source:
            return bytes(source.read(file.size))
        return b""

    return Tree(str(root), files, read)


def _outnumber_loose_images(packed: list[Entry], images: list[Entry]) -> bool:
    """Whether the archives alone hold more images than lie loose beside them.

    They are then shards beside previews, and no backup of the loose images.
    """
    loose = {image.file.name for image in images}
    own = 0
    for archive in packed:
        copies = 0
        with contextlib.suppress(PermissionError), denials():
            for member in archives.first_images(archive):
                if posixpath.basename(member.path[len(archive.path) + 1 :]) in loose:
                    copies += 1
                else:
                    own += 1
                if own > len(images):
                    return True
                if copies > max(own, _COPIES_OF_A_BACKUP):
                    break
    return False


def _labelled(
    root: Location, tree: Tree, listing: Listing, label_column: str | None
) -> list[Entry]:
    by_place = declared_labels(tree, label_column, threads=1 if root.is_local else 32)
    # Files without an image's extension are tried too, and may be all that there is.
    images = {n: f for n, f in enumerate(tree.files) if has_image_name(f.name)}
    images = images or dict(enumerate(tree.files))
    folders = {image.folder for place, image in images.items() if place not in by_place}
    if label_column != FOLDERS and not listing.archives:
        require_classes(folders, str(root))
    classes = ClassFolders.of(folders or (image.folder for image in images.values()))
    by_folder = {folder: classes.label(folder) for folder in {file.folder for file in tree.files}}
    if is_container(root.name) and not any([*by_place.values(), *map(by_folder.get, folders)]):
        by_place |= _labels_from_above(root, images, label_column)
    labels = {f.name: by_place.get(n, by_folder[f.folder]) for n, f in enumerate(tree.files)}
    return [entry._replace(label=labels[entry.path] or None) for entry in listing.entries]


def _labels_from_above(
    root: Location, images: dict[int, File], label_column: str | None
) -> dict[int, str]:
    """The table of a folder such as `images/` or `train/` lies beside that folder."""
    within, places = f"{root.name}/", [n for n, f in images.items() if has_image_name(f.name)]
    files = [File(within + images[place].name, "", 0) for place in places]
    with contextlib.suppress(PermissionError), denials():
        files += [
            File(info.base_name, "", info.size)
            for info in root.parent.entries()
            if info.is_file and info.base_name.lower().endswith(TABLE_SUFFIXES)
        ]
    found = declared_labels(_tree(root.parent, files), label_column, within)
    return {places[n]: label for n, label in found.items()}


def _refuse_table_outside(tree: Tree, packed: list[Entry], label_column: str | None) -> None:
    """An archive is listed on its own, so a table beside it could not give it labels."""
    tables = [f for f in tree.files if f.name.lower().endswith((".csv", ".tsv", ".jsonl"))]
    first = archives.labelled_by_place(packed, label_column)[0]
    if not tables or first.label or first.file.suffix == ".parquet":
        return
    with contextlib.suppress(PermissionError):
        entries = archives.list_archive(first, label_column).entries
        if any(entry.label for entry in entries):
            return
        above = posixpath.dirname(first.path)
        names = (posixpath.join(above, entry.path[len(first.path) + 1 :]) for entry in entries)
        images = [File(name, "", 0) for name in names]
        if table := table_with_labels(tree._replace(files=tables), images, label_column):
            raise InputError(
                f"{table} labels the images of {first.path}, but lies outside it. Put it in the "
                f"archive, unpack the archive, or pass --label-column {FOLDERS} to go without."
            )


def _list_manifest(manifest: Location, label_column: str | None = None) -> Listing:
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
        named = zip(listing.entries, map(ClassFolders.of(folders).label, folders), strict=True)
        listing.entries = [entry._replace(label=label) for entry, label in named]
    return listing


def _files_of(manifest: Location, table: LabelTable) -> list[Entry | str]:
    """Each row's file. Ids and bare names are looked for among the images below the manifest."""
    found = find_files(manifest, table.paths)
    lost = [path for path, file in zip(table.paths, found, strict=True) if file == MISSING]
    are_paths = any(isinstance(file, Entry) for file in found)
    if not lost or (are_paths and all(has_image_name((path or "").strip()) for path in lost)):
        return found
    below = [file for file in walk(manifest.parent) if isinstance(file, Entry)]
    images = {file.path: file for file in below if has_image_name(file.path)}
    names = one_image_each(table, named_images(table, images))
    return [
        images[name] if name and file == MISSING else file
        for name, file in zip(names, found, strict=True)
    ]
