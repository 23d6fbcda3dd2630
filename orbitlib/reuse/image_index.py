"""A set of images in partitions, each with a digest that changes only when its own images do.

A partition's rows are published as parts of their own. So a night can tell that one is unchanged,
and take its parts over, without reading a row of it.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import posixpath
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import pyarrow as pa

from orbitlib.errors import DamagedFile
from orbitlib.fingerprints import fingerprint
from orbitlib.locations import Location
from orbitlib.readers.image_sets import Entry, Listing, Reject, sample_across_classes
from orbitlib.readers.image_sets.archives import list_members, read_members
from orbitlib.readers.image_sets.tables import EntryTable, entries_table
from orbitlib.store.parts import list_parts, read_part

_LISTING_VERSION = 2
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
        return self.folder / f"{archive.stamp}-{self.method}.parquet"

    def lacking(self, archives: Sequence[Entry]) -> list[Entry]:
        indexed = set(list_parts(self.folder))
        return [archive for archive in archives if self.part(archive) not in indexed]

    def members(self, archive: Entry) -> pa.Table:
        with contextlib.suppress(FileNotFoundError, DamagedFile):
            return read_part(self.part(archive))
        return read_members(archive, self.label_column)

    def outlines(
        self, archives: Sequence[Entry], save: bool
    ) -> list[tuple[list[str] | None, bool]]:
        """For each archive, the folders that all its images share, and whether it links to files.

        These are kept in one file, so that an unchanged archive's table is not even read. To
        `save` also deletes the tables of archives that are gone.
        """
        file = self.folder / "outlines.json"
        try:
            known = json.loads(file.snapshot() or b"{}")
        except ValueError:
            known = {}
        found = {}
        for archive in archives:
            name = self.part(archive).name
            found[name] = known.get(name) or _outline(self.members(archive))
        if save and found.keys() != known.keys():
            file.write(json.dumps(found).encode())
        for part in list_parts(self.folder) if save else ():
            if part.name not in found:
                part.remove()
        return [found[self.part(archive).name] for archive in archives]


def _outline(members: pa.Table) -> tuple[list[str] | None, bool]:
    folders = [folder.split("/") for folder in members["folder"].unique().to_pylist() if folder]
    shared = list(posixpath.commonprefix(folders)) if folders else None
    return shared, members["link"].null_count < len(members)


@dataclass
class Partition:
    """Loose files, or archives. `depth` folders inside the set's archives are above its classes."""

    index: Index
    depth: int
    loose: list[Entry] = field(default_factory=list)
    archives: list[Entry] = field(default_factory=list)

    @cached_property
    def digest(self) -> str:
        digest = hashlib.sha256(f"{self.index.method} {self.depth}".encode() * bool(self.archives))
        digest.update(repr([entry[:3] for entry in (*self.loose, *self.archives)]).encode())
        return digest.hexdigest()[:20]

    def read(self) -> Iterator[tuple[pa.Table, list[Reject]]]:
        """Its entries and rejects, in pieces."""
        if self.loose:
            yield entries_table(self.loose), []
        for archive in self.archives:
            yield list_members(archive, self.index.members(archive), self.depth)


def partition(
    listing: Listing, index: Index, limit: int | None, seed: int, save: bool
) -> tuple[list[Partition], list[Reject]]:
    """The set's partitions, or those of a sample of it, and the rejects that belong to none."""
    outlines = index.outlines(listing.archives, save)
    shared = [folders for folders, _ in outlines if folders]
    depth = len(posixpath.commonprefix(shared))
    loose, rejects, archives = list(listing.entries), list(listing.rejects), []
    for archive, (_, has_links) in zip(listing.archives, outlines, strict=True):
        if not (has_links or limit):
            archives.append(archive)
            continue
        # A linked file can change while its archive does not, and a sample needs every entry.
        for table, refused in Partition(index, depth, archives=[archive]).read():
            loose += EntryTable(table)
            rejects += refused
    if limit is not None and limit < len(loose):
        loose, rejects = sample_across_classes(loose, limit, seed), []
    partitions = [Partition(index, depth, loose=run) for run in _runs(loose, _LOOSE_FILES)]
    partitions += [Partition(index, depth, archives=run) for run in _runs(archives, _ARCHIVES)]
    return partitions, rejects


def _runs(entries: list[Entry], mean: int) -> Iterator[list[Entry]]:
    """Runs end at paths that their own hash picks, so a new file moves no other run's ends."""
    start = 0
    for end, entry in enumerate(entries, 1):
        if (
            end == len(entries)
            or zlib.crc32(entry.path.encode()) * 2654435761 % 2**32 < 2**32 / mean
        ):
            yield entries[start:end]
            start = end
