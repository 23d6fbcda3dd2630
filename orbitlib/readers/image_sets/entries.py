"""What a listing says about each input, before any of it is read."""

from __future__ import annotations

import hashlib
import posixpath
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import NamedTuple

import pyarrow as pa

from orbitlib.errors import UnusableImage
from orbitlib.locations import Location

MAX_BYTES = 256 * 2**20
TOO_LONG = f"oversized: more than {MAX_BYTES // 2**20} MiB"
RANGE_BYTES = 16 * 2**20
"""The most that neighbours in an archive are joined to, for one request."""
GAP_BYTES = 2**19
"""Reading this much takes about as long as starting another request."""
LABEL_NAMES = ("label", "labels", "fine_label", "class", "cls", "target", "category")
SPLITS = {"train", "training", "val", "valid", "validation", "test", "testing"}
_SUFFIXES = {
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".tif", ".tiff", ".bmp", ".gif"),
    *(".avif", ".pbm", ".pgm", ".ppm", ".pnm"),
}


def has_image_name(path: str) -> bool:
    return posixpath.splitext(path)[1].lower() in _SUFFIXES


def is_hidden(path: str) -> bool:
    return any(part.startswith(".") or part == "__MACOSX" for part in path.split("/"))


def stamp_of(file: Location, size: int, modified_ns: int | None) -> str:
    """Changes when the file's place, size or modification time does."""
    return hashlib.blake2b(f"{file}\0{size}\0{modified_ns}".encode(), digest_size=12).hexdigest()


@lru_cache(maxsize=16)
def _opened(file: Location, stamp: str) -> pa.NativeFile:
    return file.open()


def read_range(file: Location, stamp: str, start: int, end: int) -> bytes:
    """Bytes of an archive. One in a bucket is kept open, since opening it costs a request."""
    source = file.open() if file.is_local else _opened(file, stamp)
    return bytes(source.read_at(end - start, start)) if 0 <= start < source.size() else b""


class Entry(NamedTuple):
    """A file, or one image inside an archive: `offset` is its byte in a tar, or its Parquet row.

    A Parquet row also has its row `group`, whose mean size stands for its own.
    """

    path: str
    label: str | None
    stamp: str
    file: Location
    size: int
    offset: int | None = None
    group: int | None = None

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
    """With a `stamp`, the verdict holds until the file changes."""

    source: str
    reason: str
    is_meant_as_image: bool = True
    row: int | None = None
    stamp: str | None = None


@dataclass
class Listing:
    """`archives` are tar and Parquet files whose images have not been listed yet."""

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
"""What an archive holds, wherever it lies. `member` follows its path. A row without a `label` of
its own may get one from its `folder`; one with a `link` stands for that file; one with a `reason`
is a reject."""
