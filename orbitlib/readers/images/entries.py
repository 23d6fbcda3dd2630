"""What a listing says about each input, before any of it is read."""

from __future__ import annotations

import hashlib
import posixpath
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple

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


def has_image_name(path: str) -> bool:
    return posixpath.splitext(path)[1].lower() in _SUFFIXES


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
stands for that file outside the archive, and a row with a `reason` is a reject."""
