"""The labels that sidecars and tables declare, in a folder, a tar or a zip alike.

Each is held against the other, and against the class folders. Where two disagree, the user chooses.
"""

from __future__ import annotations

import bisect
import io
import posixpath
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

from orbitlib.errors import InputError
from orbitlib.readers.images.entries import MAX_BYTES, File, Tree, has_image_name
from orbitlib.readers.images.labels import FOLDERS, SIDECARS, TABLES, LabelChoice
from orbitlib.readers.images.labels.folders import (
    ClassFolders,
    are_other_splits,
    refuse_splits,
    stem_of,
)
from orbitlib.readers.images.labels.sidecars import read_sidecars, require_key
from orbitlib.readers.images.labels.tables import (
    TABLE_SUFFIXES,
    LabelTable,
    labelled_twice,
    named_images,
    one_image_each,
    read_table,
)


class _Label(NamedTuple):
    """An image's label, with the file or folder that declares it, and the kind of that source."""

    text: str
    origin: str
    source: str


_Labels = dict[int, _Label]
"""By each image's place among the files, since a tar may repeat a name."""


class _Description(NamedTuple):
    """A table, the names of the images below its folder, and those that each row may mean."""

    file: File
    table: LabelTable
    images: list[str]
    rows: list[list[str]]


def declared_labels(
    tree: Tree, label_column: str | None, within: str = "", threads: int = 1
) -> dict[int, str]:
    """The labels of the images below `within`, by their places among the files.

    An empty label means that the image has none. An image that is left out goes by its folder.
    """
    choice = LabelChoice.of(label_column)
    if choice.source == FOLDERS:
        return {}
    images = {
        place: file
        for place, file in enumerate(tree.files)
        if has_image_name(file.name) and file.name.startswith(within)
    }
    sidecars = {n: own for n, own in read_sidecars(tree, choice, threads).items() if n in images}
    found = [] if choice.source == SIDECARS else list(_descriptions(tree, images, choice, within))
    by_folder = _folder_labels(images) if (sidecars or found) and not choice.source else {}
    by_class = by_folder if len(_names(by_folder)) > 1 else {}  # a lone folder may only wrap a set
    by_sidecar = _with_folders(_sidecar_labels(sidecars, 0), by_folder)
    by_table = _with_folders(_table_labels(found, images, choice), by_folder)
    if by_table:
        unlabelled = (file.folder for place, file in images.items() if place not in by_sidecar)
        refuse_splits(unlabelled, posixpath.join(tree.where, within))
    else:
        known = {images[place].name: label for place, label in (by_sidecar or by_class).items()}
        for description in found:
            _refuse_unread_labels(description, known, choice, within)
    if choice.column and not (by_sidecar or by_table):
        require_key(tree, choice)

    labels = _joined(tree, by_sidecar, by_table, choice)
    if not label_column:
        _require_agreement(tree, labels, _rivals(labels, _sidecar_labels(sidecars, -1)), choice)
        _require_agreement(tree, labels, _rivals(labels, by_class), choice)
        _require_agreement(tree, by_sidecar, _partly_labelled(labels, by_folder), choice)
    texts = {place: label.text for place, label in labels.items()}
    return dict.fromkeys(images, "") | texts if choice.source else texts


def _folder_labels(images: Mapping[int, File]) -> _Labels:
    folders = {image.folder for image in images.values()}
    classes = ClassFolders.of(folders)
    labels = {f: _Label(text, "its folder", FOLDERS) for f in folders if (text := classes.label(f))}
    return {place: labels[f.folder] for place, f in images.items() if f.folder in labels}


def _sidecar_labels(sidecars: Mapping[int, list[File]], rank: int) -> _Labels:
    files = ((place, own[rank]) for place, own in sidecars.items())
    return {place: _Label(file.label or "", file.name, SIDECARS) for place, file in files}


def _table_labels(
    found: Sequence[_Description], images: Mapping[int, File], choice: LabelChoice
) -> _Labels:
    """What `metadata.*` says, and any other table once the user has asked for a column or tables.

    An image that its table leaves out has an empty label.
    """
    labels: dict[str, _Label] = {}
    left_out: dict[str, _Label] = {}
    for file, table, below, rows in found:
        is_asked = choice.source or choice.column or _is_metadata(file)
        if not (is_asked and any(rows) and table.label_names(choice.column)):
            continue
        left_out |= dict.fromkeys(below, _Label("", file.name, TABLES))
        for name, text in zip(
            one_image_each(table, rows), table.labels(choice.column), strict=True
        ):
            label = _Label(text or "", file.name, TABLES)
            if name and labels.setdefault(name, label).text != label.text:
                raise labelled_twice(table.file, name, labels[name].text, label.text)
    labels = left_out | labels
    return {place: labels[file.name] for place, file in images.items() if file.name in labels}


def _names(labels: _Labels) -> set[str]:
    return {label.text for label in labels.values()} - {""}


def _is_one_to_one(pairs: Collection[tuple[str | None, str | None]]) -> bool:
    return len(pairs) == len({a for a, _ in pairs}) == len({b for _, b in pairs})


def _joined(tree: Tree, by_sidecar: _Labels, by_table: _Labels, choice: LabelChoice) -> _Labels:
    """The labels of both. They agree if they are equal, or if one numbers what the other names."""
    rows = {place: label for place, label in by_table.items() if label.text}
    are_numbers = {all(map(str.isdecimal, _names(labels))) for labels in (rows, by_sidecar)}
    is_numbering = (
        are_numbers == {True, False}
        and rows.keys() <= by_sidecar.keys()
        and _is_one_to_one({(label.text, by_sidecar[place].text) for place, label in rows.items()})
    )
    if not is_numbering:
        _require_agreement(tree, by_sidecar, rows, choice)
    return by_table | by_sidecar


def _with_folders(labels: _Labels, by_folder: _Labels) -> _Labels:
    """Labels that only repeat the folders' names may skip images, which the folders then label."""
    are_repeats = all(n in by_folder and by_folder[n].text == labels[n].text for n in labels)
    return by_folder | labels if labels and are_repeats else labels


def _rivals(labels: _Labels, others: _Labels) -> _Labels:
    """The others, if they name any of the same classes. Names of sites or batches are no rivals."""
    return others if _names(labels) & _names(others) else {}


def _partly_labelled(labels: _Labels, by_folder: _Labels) -> _Labels:
    """Of the folders in which some image has no other label, and would so go by its folder."""
    names = {label.text for place, label in by_folder.items() if place not in labels}
    return {place: label for place, label in by_folder.items() if label.text in names}


def _require_agreement(tree: Tree, first: _Labels, second: _Labels, choice: LabelChoice) -> None:
    for place, one in first.items():
        if one.text and (other := second.get(place, one)).text != one.text:
            sources = dict.fromkeys([one.source, other.source])
            flags = (f"--label-column {choice.of_source(source)}" for source in sources)
            raise InputError(
                f'{posixpath.join(tree.where, tree.files[place].name)} is labelled "{one.text}" by '
                f'{one.origin}, but "{other.text}" by {other.origin}. Correct one, or choose with '
                f"{' or '.join(flags)}."
            )


def _refuse_unread_labels(
    description: _Description, known: Mapping[str, _Label], choice: LabelChoice, within: str
) -> None:
    """Refuse a table that gave no labels and seems to hold some, unless it repeats those `known`.

    A table above `within` may be about other images.
    """
    file, table, _, rows = description
    columns = table.label_names(choice.column)
    source = next((label.source for label in known.values()), FOLDERS)
    if not any(rows):
        if columns and _is_metadata(file) and file.name.startswith(within) and source != SIDECARS:
            raise InputError(
                f"{table.file} has labels, but names none of the images beside it. Give their "
                f"paths in a column file_name, or pass --label-column {FOLDERS} to pass over it."
            )
        return
    if columns:
        named = zip(rows, table.labels(columns[0]), strict=True)
        pairs = {(known[r[0]].text if r[0] in known else None, x) for r, x in named if len(r) == 1}
        is_passed_over = bool(known) and _is_one_to_one(pairs)
    elif choice.source or choice.column:
        is_passed_over = source == SIDECARS
    else:
        is_passed_over = bool(known) or not table.may_hold_classes
    if not is_passed_over:
        raise InputError(
            f"{table.file} describes the images, in the columns {table.inventory}. Pass "
            f"--label-column {TABLES + ':' if source == SIDECARS else ''}"
            f"{columns[0] if columns else 'with one of those'} to take the labels from it, or "
            f"--label-column {source} to pass over it."
        )


def table_with_labels(tree: Tree, images: Sequence[File], label_column: str | None) -> str | None:
    """The first table that names any of the images, and has a column of labels."""
    choice = LabelChoice.of(label_column)
    found = _descriptions(tree, dict(enumerate(images)), choice, "")
    tables = (each.table for each in found if any(each.rows))
    return next((table.file for table in tables if table.label_names(choice.column)), None)


def _is_metadata(file: File) -> bool:
    return stem_of(file.name).lower() == "metadata"


def _descriptions(
    tree: Tree, images: Mapping[int, File], choice: LabelChoice, within: str
) -> Iterator[_Description]:
    """Every table above any of the images, except one image's own, and another split's.

    In a class's folder, only `metadata.*` counts, unless the user has asked for a column or tables.
    """
    files = [f for f in tree.files if f.name.lower().endswith(TABLE_SUFFIXES) and f.size]
    if not files:
        return
    names = sorted({image.name for image in images.values()})
    stems, folders = set(map(stem_of, names)), {image.folder for image in images.values()} - {""}
    depth, split = len(ClassFolders.of(folders).trunk), posixpath.basename(within.rstrip("/"))
    for file in sorted(files, key=lambda f: (not _is_metadata(f), f.name.count("/"), f.name)):
        is_in_class = file.folder in folders and file.folder.count("/") >= depth
        is_passed_over = (
            stem_of(file.name) in stems
            or (is_in_class and not (choice.source or choice.column))
            or (not file.name.startswith(within) and are_other_splits(stem_of(file.name), split))
        )
        if is_passed_over and not _is_metadata(file):
            continue
        above = posixpath.join(posixpath.dirname(file.name), "")
        start, end = (bisect.bisect_left(names, above + last) for last in ("", "\U0010ffff"))
        if (below := names[start:end]) and (table := _read_table(tree, file, choice.column)):
            rows = named_images(table, (n[len(above) :] for n in below)) if table.has_paths else []
            yield _Description(file, table, below, [[above + n for n in row] for row in rows])


def _read_table(tree: Tree, file: File, column: str | None) -> LabelTable | None:
    """None if the file is no table, unless it is `metadata.*`."""
    name, suffix = posixpath.join(tree.where, file.name), posixpath.splitext(file.name)[1].lower()
    try:
        if file.size > MAX_BYTES or len(content := tree.read(file)) >= MAX_BYTES:
            raise InputError(f"{name}: too large to be read beside its images. Give it as IMAGES.")
        return read_table(name, io.BytesIO(content), suffix, column)
    except InputError:
        if _is_metadata(file):
            raise
        return None
