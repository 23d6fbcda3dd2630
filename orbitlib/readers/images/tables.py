"""Entries in Arrow: at millions of images, a Python object for each is too large and too slow."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, overload

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from orbitlib.files.locations import Location
from orbitlib.readers.images.classes import Classes
from orbitlib.readers.images.entries import Entry

_TEXT, _INT = pa.string(), pa.int64()
ENTRIES = pa.schema(
    {
        **dict.fromkeys(("path", "label", "stamp", "file", "storage", "options"), _TEXT),
        **dict.fromkeys(("size", "offset", "group"), _INT),
        "is_image": pa.bool_(),
    }.items()
)


def entries_table(entries: Sequence[Entry]) -> pa.Table:
    rows = (
        (*e[:3], e.file.path, e.file.storage, e.file.options, *e[4:7], e.is_meant_as_image)
        for e in entries
    )
    columns = list(zip(*rows, strict=True)) or [()] * len(ENTRIES)
    return pa.table([pa.array(c, f.type) for c, f in zip(columns, ENTRIES, strict=True)], ENTRIES)


def members_table(archive: Entry, members: pa.Table, classes: Classes) -> pa.Table:
    """The entries of an archive's plain members, with the first label that each has of these:
    its own, its folder's by `classes`, and the archive's."""
    folders = members["folder"].combine_chunks().dictionary_encode()
    named = pa.array([classes.label(folder) for folder in folders.dictionary.to_pylist()], _TEXT)
    labels = pc.coalesce(
        members["label"], named.take(folders.indices), pa.scalar(archive.label, _TEXT)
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
