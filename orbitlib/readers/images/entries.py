"""What a listing says about each input, before any of it is read."""

from __future__ import annotations

import hashlib
import posixpath
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import filterfalse
from typing import Any, NamedTuple, overload

import numpy as np
import pyarrow as pa

from orbitlib.errors import UnusableImage
from orbitlib.files.locations import Location

MAX_BYTES = 256 * 2**20
TOO_LONG = f"oversized: more than {MAX_BYTES // 2**20} MiB"
RANGE_BYTES = 16 * 2**20
"""Neighbours in an archive are read in one request, of up to this many bytes."""
GAP_BYTES = 2**19
"""Reading this much takes about as long as starting another request."""
LABEL_NAMES = ("label", "labels", "fine_label", "class", "cls", "target", "category")
_SUFFIXES = {
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".tif", ".tiff", ".bmp", ".gif"),
    *(".avif", ".pbm", ".pgm", ".ppm", ".pnm"),
}
_TEXT, _INT = pa.string(), pa.int64()
ENTRIES = pa.schema(
    {
        **dict.fromkeys(("path", "label", "stamp", "file", "storage", "options"), _TEXT),
        **dict.fromkeys(("size", "offset", "group"), _INT),
        "is_image": pa.bool_(),
    }.items()
)


def has_image_name(path: str) -> bool:
    return posixpath.splitext(path)[1].lower() in _SUFFIXES


def other_files(names: Iterable[str]) -> list[str]:
    """A few of the files that are no images, for a message: the top two of each kind."""
    kinds = defaultdict(list)
    for name in sorted(filterfalse(has_image_name, names), key=lambda n: (n.count("/"), n)):
        kinds[posixpath.splitext(name)[1]].append(name)
    return [name for kind in kinds.values() for name in kind[:2]][:12]


def label_text(value: Any) -> str | None:
    """A value from JSON as a label. Several labels of one image are joined into one."""
    if value is None:
        return None
    text = ", ".join(map(str, value)) if isinstance(value, list) else str(value)
    return text.encode(errors="backslashreplace").decode()


def stamp_of(file: Location, size: int, modified_ns: int | None, changed_ns: int | None) -> str:
    """A hash of the file's place, size, modification time and, on a disk, change time."""
    times = f"{modified_ns}" if changed_ns is None else f"{modified_ns}\0{changed_ns}"
    return hashlib.blake2b(f"{file}\0{size}\0{times}".encode(), digest_size=12).hexdigest()


@lru_cache(maxsize=16)
def _opened(file: Location, stamp: str) -> pa.NativeFile:
    return file.open()


def read_range(file: Location, stamp: str, start: int, end: int) -> bytes:
    """Bytes of an archive. One in a bucket is kept open, since opening it costs a request."""
    source = file.open() if file.is_local else _opened(file, stamp)
    return bytes(source.read_at(end - start, start)) if 0 <= start < source.size() else b""


class Entry(NamedTuple):
    """A file, or one image inside an archive.

    `offset` is the image's first byte in a tar or zip, or its row in Parquet. A Parquet row also
    has its row `group`, and as its `size` the mean of that group's rows.
    """

    path: str
    label: str | None
    stamp: str
    file: Location
    size: int
    offset: int | None = None
    group: int | None = None
    within: str = ""
    """Of an archive: the folder inside it that is the set, such as `train/`."""

    @property
    def is_meant_as_image(self) -> bool:
        """False for such things as the notes and annotations that lie among images."""
        return self.offset is not None or any(map(has_image_name, (self.path, self.file.path)))


class File(NamedTuple):
    """A file of a set. `folder` is the part of its place that may name its class.

    `size` and `offset` are those of its stored bytes, and `fault` says why an image cannot be read.
    """

    name: str
    folder: str
    size: int
    offset: int = 0
    fault: str | None = None
    label: str | None = None
    """What a sidecar says, if it was read already. Empty if it says nothing."""


class Tree(NamedTuple):
    """The files of a folder or an archive, which messages call `where`, and how to read one."""

    where: str
    files: Sequence[File]
    read: Callable[[File], bytes]


class Read(NamedTuple):
    """One read of about `size` bytes. It gives each entry's content, or why it has none."""

    entries: Sequence[Entry]
    size: int
    read: Callable[[], Sequence[bytes | UnusableImage]]


class Reject(NamedTuple):
    """An input that cannot be used. One with a `stamp` is not tried again until it changes."""

    source: str
    reason: str
    is_meant_as_image: bool = True
    row: int | None = None
    stamp: str | None = None


@dataclass
class Listing:
    """What a set holds. The images inside its `archives` have not been listed yet."""

    entries: list[Entry] = field(default_factory=list)
    archives: list[Entry] = field(default_factory=list)
    rejects: list[Reject] = field(default_factory=list)

    def add(self, entry: Entry) -> None:
        if entry.size > MAX_BYTES:
            self.rejects.append(Reject(entry.path, TOO_LONG, entry.is_meant_as_image))
        else:
            self.entries.append(entry)


MEMBERS = pa.schema(
    {
        "member": pa.string(),
        "label": pa.string(),
        "folder": pa.string(),
        "link": pa.string(),
        "size": pa.int64(),
        "offset": pa.int64(),
        "group": pa.int64(),
        "reason": pa.string(),
        "is_meant_as_image": pa.bool_(),
    }.items()
)
"""The columns of an archive's table of contents, with a row for each image.

An image's path is the archive's followed by `member`. A null `label` is left to the rule for
classes, which goes by `folder`; an empty one means that the image has none. A row with a `link`
stands for that file outside the archive, and a row with a `reason` is a reject. The table's
metadata has the archive's `other_files` under "others", as JSON."""


def entries_table(entries: Sequence[Entry]) -> pa.Table:
    rows = (
        (*e[:3], e.file.path, e.file.storage, e.file.options, *e[4:7], e.is_meant_as_image)
        for e in entries
    )
    columns = list(zip(*rows, strict=True)) or [()] * len(ENTRIES)
    return pa.table([pa.array(c, f.type) for c, f in zip(columns, ENTRIES, strict=True)], ENTRIES)


class EntryTable(Sequence[Entry]):
    """A table of `ENTRIES` as a sequence. A slice is a table too, and pickles only its own rows."""

    def __init__(self, table: pa.Table) -> None:
        self.table = table

    def __len__(self) -> int:
        return len(self.table)

    @overload
    def __getitem__(self, index: int) -> Entry: ...
    @overload
    def __getitem__(self, index: slice) -> EntryTable: ...
    def __getitem__(self, index: int | slice) -> Entry | EntryTable:
        if isinstance(index, slice):
            return EntryTable(self.table[index])
        return next(iter(EntryTable(self.table.slice(range(len(self))[index], 1))))

    def __iter__(self) -> Iterator[Entry]:
        for batch in self.table.select(ENTRIES.names[:-1]).to_batches(4096):
            for row in zip(*(column.to_pylist() for column in batch.columns), strict=True):
                yield Entry._make((*row[:3], Location(*row[3:6]), *row[6:], ""))

    def __reduce__(self) -> tuple[Any, ...]:
        own = self.table.select(ENTRIES.names).cast(ENTRIES).take(np.arange(len(self)))
        return EntryTable, (own,)

    def row_group_starts(self) -> np.ndarray | None:
        """Where the entries can be cut without dividing a row group; None if none is Parquet's."""
        groups, rows = (self.table[name].fill_null(-1).to_numpy() for name in ("group", "offset"))
        if groups.max(initial=-1) < 0:
            return None
        return np.flatnonzero((groups[1:] < 0) | (np.diff(groups) != 0) | (np.diff(rows) <= 0)) + 1


def sample_across_classes(entries: list[Entry], limit: int, seed: int) -> list[Entry]:
    """Draw `limit` images, one from each class in turn.

    An image's rank depends on its path alone, so a larger limit or set keeps most of a sample.
    """

    def random_key(entry: Entry) -> bytes:
        return hashlib.blake2b(f"{seed}\0{entry.path}".encode(), digest_size=8).digest()

    classes = defaultdict(list)
    for entry in entries:
        classes[entry.label].append((not entry.is_meant_as_image, random_key(entry), entry.path))
    turns = sorted(
        (stray, turn, key, path)
        for members in classes.values()
        for turn, (stray, key, path) in enumerate(sorted(members))
    )
    chosen = {path for *_, path in turns[:limit]}
    return [entry for entry in entries if entry.path in chosen]
