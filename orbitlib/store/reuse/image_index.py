"""A set of images in partitions, each with a digest that changes only when its own images do.

A partition's rows are published as parts of their own. So a night can tell that one is unchanged,
and take its parts over, without reading a row of it.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import pyarrow as pa

from orbitlib.errors import DamagedFile
from orbitlib.files.locations import Location
from orbitlib.readers.images.archives import Outline, classes_inside, list_members, read_members
from orbitlib.readers.images.entries import (
    Entry,
    EntryTable,
    Listing,
    Reject,
    entries_table,
    sample_across_classes,
)
from orbitlib.readers.images.labels.folders import ClassFolders
from orbitlib.readers.images.listing import log_if_unlabelled
from orbitlib.settings import fingerprint
from orbitlib.store.parts import list_parts, read_part

_LISTING_VERSION = 4
"""Raised by every change to what an archive is found to hold, so that it is listed again."""

_LOOSE_FILES = 16_384
_ARCHIVES = 16
"""About how many of each make a partition."""


@dataclass(frozen=True)
class Index:
    """A folder with the table of members of each archive, kept for as long as the archive is."""

    folder: Location
    label_column: str | None

    @cached_property
    def method(self) -> str:
        return fingerprint(_LISTING_VERSION, self.label_column)[:8]

    def part(self, archive: Entry) -> Location:
        within = f"-{fingerprint(archive.within)[:8]}" if archive.within else ""
        return self.folder / f"{archive.stamp}-{self.method}{within}.parquet"

    def lacking(self, archives: Sequence[Entry]) -> list[Entry]:
        indexed = set(list_parts(self.folder))
        return [archive for archive in archives if self.part(archive) not in indexed]

    def members(self, archive: Entry) -> pa.Table:
        with contextlib.suppress(FileNotFoundError, DamagedFile):
            return read_part(self.part(archive))
        return read_members(archive, self.label_column)

    def outlines(self, archives: Sequence[Entry], save: bool) -> list[Outline]:
        """The outline of each archive.

        These are kept in one file, so that an unchanged archive's table is not even read. To
        `save` also deletes the tables of archives that are gone.
        """
        file = self.folder / "outlines.json"
        try:
            known = json.loads(file.read_if_present() or b"{}")
        except ValueError:
            known = {}
        found = {}
        for archive in archives:
            name = self.part(archive).name
            found[name] = known.get(name) or Outline.of(self.members(archive))
        if save and found.keys() != known.keys():
            file.write(json.dumps(found).encode())
        for part in list_parts(self.folder) if save else ():
            if part.name not in found:
                part.remove()
        return [Outline(*found[self.part(archive).name]) for archive in archives]


@dataclass
class Partition:
    """Loose files, or archives. `classes` is the rule for the folders inside the set's archives."""

    index: Index
    classes: ClassFolders
    loose: list[Entry] = field(default_factory=list)
    archives: list[Entry] = field(default_factory=list)

    @cached_property
    def digest(self) -> str:
        digest = hashlib.sha256()
        if self.archives:
            digest.update(f"{self.index.method} {self.classes} {self.archives[0].within}".encode())
        digest.update(repr([entry[:3] for entry in (*self.loose, *self.archives)]).encode())
        return digest.hexdigest()[:20]

    def read(self) -> Iterator[tuple[pa.Table, list[Reject]]]:
        """Its entries and rejects, in pieces."""
        if self.loose:
            yield entries_table(self.loose), []
        for archive in self.archives:
            yield list_members(archive, self.index.members(archive), self.classes)


def partition(
    listing: Listing, index: Index, limit: int | None, seed: int, save: bool, quiet: bool = False
) -> tuple[list[Partition], list[Reject]]:
    """The set's partitions, or those of a sample of it, and the rejects that belong to none."""
    outlines = index.outlines(listing.archives, save)
    classes = classes_inside(listing.archives, outlines, index.label_column)
    if not quiet:
        log_if_unlabelled(listing, outlines, classes)
    loose, rejects, archives = list(listing.entries), list(listing.rejects), []
    for archive, outline in zip(listing.archives, outlines, strict=True):
        if not (outline.has_links or limit):
            archives.append(archive)
            continue
        # A linked file can change while its archive does not, and a sample needs every entry.
        for table, refused in Partition(index, classes, archives=[archive]).read():
            loose += EntryTable(table)
            rejects += refused
    if limit is not None and limit < len(loose):
        loose, rejects = sample_across_classes(loose, limit, seed), []
    partitions = [Partition(index, classes, loose=own) for own in _cut(loose, _LOOSE_FILES)]
    partitions += [Partition(index, classes, archives=own) for own in _cut(archives, _ARCHIVES)]
    return partitions, rejects


def _cut(entries: list[Entry], mean: int) -> Iterator[list[Entry]]:
    """Cut the entries into stretches of about `mean`.

    A path's hash decides whether one ends there, so a new file changes only its own.
    """
    start = 0
    for end, entry in enumerate(entries, 1):
        if (
            end == len(entries)
            or zlib.crc32(entry.path.encode()) * 2654435761 % 2**32 < 2**32 / mean
        ):
            yield entries[start:end]
            start = end
