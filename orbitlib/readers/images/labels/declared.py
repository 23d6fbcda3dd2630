"""Labels that are written down beside the images, in a folder, a tar or a zip alike."""

from __future__ import annotations

import io
import itertools
import json
import posixpath
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, NamedTuple

from orbitlib.errors import InputError
from orbitlib.readers.images.entries import LABEL_NAMES, MAX_BYTES, has_image_name, label_text
from orbitlib.readers.images.labels.folders import (
    FOLDERS,
    ClassFolders,
    are_other_splits,
    has_classes,
    stem_of,
)
from orbitlib.readers.images.labels.tables import (
    TABLE_SUFFIXES,
    LabelTable,
    labelled_twice,
    named_images,
    one_image_each,
    read_table,
)

_TEXT_SUFFIXES = (".csv", ".tsv", ".jsonl", ".json", ".txt", ".xml")
_ANNOTATIONS = re.compile(r"anno|label|class|truth|meta|train|val|test")
_MOST_FILES = 32
"""How many files are looked into, to see whether they say anything of the images."""
_GLANCE_BYTES = 4 * 2**20
_SUFFIXES = (".cls", ".label", ".json")
_MOST_BYTES = 2**20


class File(NamedTuple):
    """A file of a set. `folder` is what the rule for classes sees of its place.

    `size` and `offset` are those of its stored bytes, and `fault` says why an image cannot be read.
    """

    name: str
    folder: str
    size: int
    offset: int = 0
    fault: str | None = None
    label: str | None = None
    """What a sidecar says, if it was read already. Empty if it says nothing."""


@dataclass(frozen=True)
class Tree:
    """The files of a folder or an archive, which messages call `where`.

    `read` gives at most so many of a file's first bytes.
    """

    where: str
    files: Sequence[File]
    read: Callable[[File, int], bytes]


def sidecar_labels(tree: Tree, label_column: str | None, threads: int = 1) -> dict[int, str]:
    """The labels that sidecars give, by each image's place among the files."""
    files = tree.files
    places = [n for n, f in enumerate(files) if is_sidecar(f.name, f.size, label_column)]
    pairs = pair_up([file.name for file in files], places)

    def label(place: int) -> str | None:
        if (file := files[place]).label is not None:
            return file.label
        return read_label(file.name, tree.read(file, MAX_BYTES), label_column)

    paired = sorted({place for owners in pairs.values() for place in owners})
    # JSON beside each image is often large, and about something else. Then a sample is enough.
    unread = [n for n in paired if files[n].label is None and files[n].name.endswith(".json")]
    skipped = set() if any(map(label, unread[:: len(unread) // 16 + 1])) else set(unread)
    wanted = [place for place in paired if place not in skipped]
    with ThreadPoolExecutor(threads) as pool:
        said = dict(zip(wanted, (pool.map if threads > 1 else map)(label, wanted), strict=True))
    labels = ((image, next(filter(None, map(said.get, own)), None)) for image, own in pairs.items())
    return {image: label for image, label in labels if label}


def table_labels(
    tree: Tree, images: Sequence[File], label_column: str | None, within: str = ""
) -> dict[str, str]:
    """The labels that tables give, by name. An image that its table leaves out has an empty one.

    `metadata.*` gives labels, and so does any table once `label_column` is named. Another file
    that seems to hold labels is refused by name, unless the folders say the same. The images
    lie below `within`, so a table above that may well be about others.
    """
    if label_column == FOLDERS or not images:
        return {}
    folders = {image.folder for image in images}
    classes = ClassFolders.of(folders)
    by_folder = {i.name: classes.label(i.folder) for i in images} if has_classes(folders) else {}
    labels: dict[str, str] = {}
    left_out: dict[str, str] = {}
    doubts: list[InputError] = []
    for file in _candidates(tree, images, classes):
        is_above = not file.name.startswith(within)
        if is_above and are_other_splits(stem_of(file.name), within.rstrip("/").split("/")[-1]):
            continue
        above = posixpath.join(posixpath.dirname(file.name), "")
        table, matches = _table(tree, file, images, label_column)
        if table is None or not any(matches):
            if table and _is_metadata(file) and table.label_names(label_column) and not is_above:
                doubts.append(_unmatched(table))
            elif not by_folder and _mentions(tree, file, images):
                doubts.append(_unread(tree, file))
        elif not table.label_names(label_column):
            if label_column or (not by_folder and _has_repeats(table)):
                doubts.append(_unasked(table, None))
        elif label_column or _is_metadata(file):
            left_out |= {image.name: "" for image in images if image.name.startswith(above)}
            rows = zip(one_image_each(table, matches), table.labels(label_column), strict=True)
            for name, label in ((above + name, label or "") for name, label in rows if name):
                if labels.setdefault(name, label) != label:
                    raise labelled_twice(table.file, name, labels[name], label)
        else:
            column = table.label_names(None)[0]
            named = zip(matches, table.labels(column), strict=True)
            pairs = {(by_folder.get(above + m[0]), label) for m, label in named if len(m) == 1}
            if not by_folder or not len(pairs) == len(dict(pairs)) == len({b for _, b in pairs}):
                doubts.append(_unasked(table, column))
    if not (by_folder or labels) and (unread := _annotation(tree, images)):
        doubts.append(_unread(tree, unread))
    if doubts and not labels:
        raise doubts[0]
    return left_out | labels


def table_with_labels(tree: Tree, images: Sequence[File], label_column: str | None) -> str | None:
    """The first table that names any of the images, and has a column of labels."""
    for file in _candidates(tree, images, ClassFolders()):
        table, matches = _table(tree, file, images, label_column)
        if table and any(matches) and table.label_names(label_column):
            return table.file
    return None


def _is_metadata(file: File) -> bool:
    stem, suffix = posixpath.splitext(posixpath.basename(file.name).lower())
    return stem == "metadata" and suffix in TABLE_SUFFIXES


def _candidates(tree: Tree, images: Sequence[File], classes: ClassFolders) -> list[File]:
    """Every `metadata.*`, and the first few other files that are not one image's or class's own."""
    suffixes = (*TABLE_SUFFIXES, *_TEXT_SUFFIXES)
    texts = [file for file in tree.files if file.name.lower().endswith(suffixes) and file.size]
    stems = {stem_of(image.name) for image in images} if texts else set()
    own = {image.folder for image in images if image.folder.count("/") >= len(classes.trunk)} - {""}
    others = [
        file
        for file in texts
        if not (_is_metadata(file) or file.folder in own or stem_of(file.name) in stems)
    ]
    others.sort(key=lambda f: (not f.name.lower().endswith(TABLE_SUFFIXES), f.name.count("/"), f))
    return [*sorted(filter(_is_metadata, texts)), *others[:_MOST_FILES]]


def _table(
    tree: Tree, file: File, images: Sequence[File], label_column: str | None
) -> tuple[LabelTable | None, list[list[str]]]:
    """The file as a table and the images of each row, as paths from the table's folder."""
    name, suffix = posixpath.join(tree.where, file.name), posixpath.splitext(file.name)[1].lower()
    above = posixpath.join(posixpath.dirname(file.name), "")
    below = [image.name[len(above) :] for image in images if image.name.startswith(above)]
    if suffix not in TABLE_SUFFIXES or not below:
        return None, []
    try:
        if file.size > MAX_BYTES or len(content := tree.read(file, MAX_BYTES)) == MAX_BYTES:
            raise InputError(f"{name}: too large to be read beside its images. Give it as IMAGES.")
        table = read_table(name, io.BytesIO(content), suffix, label_column)
    except InputError:
        if _is_metadata(file):
            raise
        return None, []
    return table, named_images(table, below) if table.has_paths else []


def _has_repeats(table: LabelTable) -> bool:
    """Whether a column could hold classes, as captions cannot. Unread columns of Parquet could."""
    columns = (table.columns[table.names.index(name)] for name in table.other_names)
    return any(not column or 1 < len(set(column)) < len(column) for column in columns)


def _mentions(tree: Tree, file: File, images: Sequence[File]) -> bool:
    """Whether a file that is called like annotations names images, and says more than the names."""
    name = file.name.lower()
    if not (name.endswith(_TEXT_SUFFIXES) and _ANNOTATIONS.search(name)):
        return False
    words = re.findall(r"[^\s\"',;:|<>{}\[\]]+", tree.read(file, _GLANCE_BYTES).decode("latin-1"))
    known = {posixpath.basename(image.name) for image in images}
    known |= {stem for stem in map(stem_of, known) if not stem.isdecimal()}
    named = [word for word in words if word.rpartition("/")[2] in known]
    return len(set(named)) > 1 and len(words) >= 2 * len(named)


def _annotation(tree: Tree, images: Sequence[File]) -> File | None:
    """A MATLAB file of labels, or one image's own annotation, as Pascal VOC and YOLO keep them."""
    files = [file for file in tree.files if file.name.lower().endswith((".mat", ".xml", ".txt"))]
    stems = {stem_of(image.name) for image in images} if files else set()
    owned = [file for file in files if stem_of(file.name) in stems][:_MOST_FILES]
    for file in (*owned, *(file for file in files if file.name.lower().endswith(".mat"))):
        name = file.name.lower()
        if name.endswith(".xml"):
            holds_labels: object = re.search(
                rb"<(annotation|object|label|class)", tree.read(file, 2**16)
            )
        else:  # text beside an image is usually its caption
            holds_labels = re.search(
                "anno|label|truth", name if ".mat" in name else file.folder.lower()
            )
        if holds_labels or (name.endswith(".mat") and file in owned):
            return file
    return None


def _unread(tree: Tree, file: File) -> InputError:
    return InputError(
        f"{posixpath.join(tree.where, file.name)} describes the images in a form that is not read. "
        "Write their labels to metadata.csv, with the columns file_name and label, or pass "
        f"--label-column {FOLDERS} to go without."
    )


def _unmatched(table: LabelTable) -> InputError:
    return InputError(
        f"{table.file} has labels, but names none of the images beside it. Give their paths in a "
        f"column file_name, or pass --label-column {FOLDERS} to pass over it."
    )


def _unasked(table: LabelTable, column: str | None) -> InputError:
    return InputError(
        f"{table.file} describes the images, in the columns {table.inventory}. Pass --label-column "
        f"{column or 'with one of those'} to take the labels from it, or --label-column {FOLDERS} "
        "to pass over it."
    )


def stated_labels(
    tree: Tree, label_column: str | None, within: str = "", threads: int = 1
) -> tuple[dict[int, str], dict[str, str]]:
    """What sidecars say of the images below `within`; and if they say nothing, what tables say."""
    if own := sidecar_labels(tree, label_column, threads):
        return own, {}
    images = [f for f in tree.files if has_image_name(f.name) and f.name.startswith(within)]
    labels = table_labels(tree, images, label_column, within)
    if label_column and not labels:
        _require_key(tree, images, label_column)
    return {}, labels


def _require_key(tree: Tree, images: Sequence[File], key: str) -> None:
    """A misspelt `--label-column` must not fall back on the folders."""
    stems = {posixpath.splitext(image.name)[0] for image in images}
    for file in tree.files:
        if is_sidecar(file.name, file.size, key) and file.name[: -len(".json")] in stems:
            if key not in (keys := record_of(tree.read(file, MAX_BYTES))):
                raise InputError(
                    f'{posixpath.join(tree.where, file.name)}: no key "{key}"; it has '
                    f"{ascii(list(keys))[:200]}. Pass one of those to --label-column."
                )
            return


def is_sidecar(name: str, size: int, label_column: str | None) -> bool:
    """Whether the file could hold an image's label. A named column can only be a JSON key."""
    suffixes = (".json",) if label_column else _SUFFIXES
    return label_column != FOLDERS and size < _MOST_BYTES and name.lower().endswith(suffixes)


def read_label(name: str, content: bytes, label_column: str | None) -> str | None:
    if not name.lower().endswith(".json"):
        try:
            return content.decode("utf-8-sig").strip()
        except ValueError:
            return None
    values = map(record_of(content).get, [label_column] if label_column else LABEL_NAMES)
    return label_text(next((value for value in values if value is not None), None))


def record_of(content: bytes) -> dict[str, Any]:
    """A JSON object, or an empty one for any other content."""
    try:
        record = json.loads(content.decode("utf-8-sig"))
    except (ValueError, RecursionError):
        return {}
    return record if isinstance(record, dict) else {}


def pair_up(names: Sequence[str], sidecars: Sequence[int]) -> dict[int, list[int]]:
    """For the place of each image in `names`, the places of its sidecars, the best first.

    WebDataset ends a sample's name at the first dot, as in `a.left.jpg` and `a.cls`. But people
    also write `img.001.jpg` and `img.001.cls`, so the longest name in common decides.
    """
    found: dict[int, list[int]] = defaultdict(list)
    if not sidecars:
        return found
    stems = [posixpath.splitext(name)[0] for name in names]
    twins = defaultdict(list)
    for place, name in enumerate(names):
        if has_image_name(name):
            twins[name].append(place)
    pictured = {stems[places[0]] for places in twins.values()}
    changes = (a != b for a, b in itertools.pairwise(["", *stems]))
    runs = list(itertools.accumulate(changes))
    for suffix in _SUFFIXES:
        exact, loose = defaultdict(list), defaultdict(list)
        for place in sidecars:
            if names[place].lower().endswith(suffix):
                exact[stems[place]].append(place)
                if stems[place] not in pictured:
                    loose[_sample_names(stems[place])[-1]].append(place)
        for places in twins.values() if exact else ():
            samples = _sample_names(stems[places[0]])
            owners = next((exact[name] for name in samples if name in exact), loose[samples[-1]])
            for turn, place in enumerate(places):
                # A repeated name takes the label of the same turn, or else one that lies beside it.
                beside = (owner for owner in owners if runs[owner] == runs[place])
                owner = owners[turn] if len(owners) == len(places) else next(beside, None)
                if owner is not None:
                    found[place].append(owner)
    return found


def _sample_names(stem: str) -> list[str]:
    """The names that a file's sample may have, the longest first: `v1.0/a.b`, then `v1.0/a`."""
    folder, base = posixpath.split(stem)
    parts = base.split(".")
    return [posixpath.join(folder, ".".join(parts[:n])) for n in range(len(parts), 0, -1)]
