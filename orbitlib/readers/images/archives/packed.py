"""What tar and zip files have in common: a tree of files, each in one range of bytes."""

from __future__ import annotations

import itertools
import json
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import pyarrow as pa

from orbitlib.errors import UnusableImage
from orbitlib.readers.images.entries import (
    GAP_BYTES,
    MEMBERS,
    RANGE_BYTES,
    Entry,
    File,
    Read,
    Tree,
    has_image_name,
    other_files,
    read_range,
)
from orbitlib.readers.images.labels.declared import declared_labels
from orbitlib.readers.images.labels.folders import is_numbered, stem_of

ARCHIVE_SUFFIXES = (".tar", ".tar.gz", ".tgz", ".zip")
NESTED = "unreadable: a compressed or deeply nested archive"
BROKEN = File("", "", 0, fault="corrupt or truncated: the archive breaks off")
"""The last of the files of an archive that breaks off."""


def image_entry(archive: Entry, file: File) -> Entry | None:
    """The entry of a file that is a readable image of the set, without its label."""
    if file.fault or not (has_image_name(file.name) and file.name.startswith(archive.within)):
        return None
    path = f"{archive.path}#{file.name}"
    return Entry(path, None, archive.stamp, archive.file, file.size, file.offset)


def members(archive: Entry, tree: Tree, label_column: str | None) -> pa.Table:
    """A table of `MEMBERS`."""
    # A top folder that repeats a shard's name differs from shard to shard, and is no class.
    tops = {file.folder.partition("/")[0] for file in tree.files if has_image_name(file.name)}
    is_wrapped = is_numbered(archive.path) and tops == {stem_of(archive.path)}
    if above := archive.within.count("/") or int(is_wrapped):
        files = [f._replace(folder="/".join(f.folder.split("/")[above:])) for f in tree.files]
        tree = tree._replace(files=files)
    labels = declared_labels(tree, label_column, archive.within)
    left = Counter(file.name for file in tree.files)
    rows: list[dict[str, Any]] = []
    for place, file in enumerate(tree.files):
        left[file.name] -= 1
        # The last of a repeated name keeps it, as it would when unpacked.
        member = f"#{file.name}" + (f"#{left[file.name]}" if left[file.name] else "")
        if file == BROKEN:
            reason = f"{file.fault} after {len(rows)} images"
            rows.append({"member": "", "reason": reason, "is_meant_as_image": True})
        elif not file.name.startswith(archive.within):
            continue
        elif file.fault:
            rows.append({"member": member, "reason": file.fault, "is_meant_as_image": True})
        elif has_image_name(file.name):
            label = {"label": labels[place]} if place in labels else {"folder": file.folder}
            rows.append({"member": member, "size": file.size, "offset": file.offset, **label})
    others = other_files(file.name for file in tree.files if not file.fault)
    return pa.Table.from_pylist(rows, MEMBERS.with_metadata({"others": json.dumps(others)}))


Unpack = Callable[[memoryview, int], bytes | UnusableImage]
"""An image's content, from the archive's bytes at its offset, and its size there."""


def requests(entries: Sequence[Entry], unpack: Unpack, margin: int = 0) -> Iterator[Read]:
    """Reads for entries that are all in one archive. Neighbours come in one range.

    `margin` is the most that an entry's headers can add to its size.
    """
    first = 0
    for after, (last, entry) in enumerate(itertools.pairwise([*entries, None]), 1):
        assert last
        start, end = entries[first].offset or 0, (last.offset or 0) + last.size
        if entry and 0 <= (entry.offset or 0) - end <= GAP_BYTES and end - start < RANGE_BYTES:
            continue
        run = entries[first:after]
        yield Read(run, end - start, partial(_read, run, start, end + margin, unpack))
        first = after


def _read(
    entries: Sequence[Entry], start: int, end: int, unpack: Unpack
) -> list[bytes | UnusableImage]:
    content = memoryview(read_range(entries[0].file, entries[0].stamp, start, end))
    return [unpack(content[(entry.offset or 0) - start :], entry.size) for entry in entries]
