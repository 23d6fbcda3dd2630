"""What a listing says about each input, before any of it is read."""

from __future__ import annotations

import hashlib
import posixpath
from dataclasses import dataclass, field
from typing import NamedTuple

from orbitlib.locations import Location

MAX_BYTES = 256 * 2**20
TOO_LONG = f"oversized: more than {MAX_BYTES // 2**20} MiB"
_SUFFIXES = {".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".tif", ".tiff", ".bmp", ".gif"}


def has_image_name(path: str) -> bool:
    return posixpath.splitext(path)[1].lower() in _SUFFIXES


def is_hidden(path: str) -> bool:
    return any(part.startswith(".") or part == "__MACOSX" for part in path.split("/"))


def stamp_of(file: Location, size: int, modified_ns: int | None) -> str:
    """Changes when the file's place, size or modification time does."""
    return hashlib.blake2b(f"{file}\0{size}\0{modified_ns}".encode(), digest_size=12).hexdigest()


class Entry(NamedTuple):
    """A file, or one image inside an archive: `offset` is its byte in a tar, or its Parquet row."""

    path: str
    label: str | None
    stamp: str
    file: Location
    size: int
    offset: int | None = None

    @property
    def is_meant_as_image(self) -> bool:
        """False for such things as the notes and annotations that lie among images."""
        return self.offset is not None or has_image_name(self.path)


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
