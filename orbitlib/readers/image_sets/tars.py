"""Plain tar files: WebDataset shards, packed class folders, and tars of one tar to a class."""

from __future__ import annotations

import io
import itertools
import json
import posixpath
import re
import tarfile
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import pyarrow as pa

from orbitlib.errors import UnusableImage
from orbitlib.readers.image_sets.entries import (
    GAP_BYTES,
    LABEL_NAMES,
    MAX_BYTES,
    MEMBERS,
    RANGE_BYTES,
    SPLITS,
    TOO_LONG,
    Entry,
    Read,
    has_image_name,
    is_hidden,
    read_range,
)

_LABEL_SUFFIXES = (".cls", ".label", ".json")
_METADATA_BYTES = 2**20
_DEEPEST = 3
_SHARD = re.compile(
    r"(?!class|label)(.*[-_. ])?(shard|part|chunk|batch|split|data|images?|train|val|test)?\d+",
    re.IGNORECASE,
)


def class_of(name: str) -> str | None:
    """The class that a tar is named after, unless it is named as a shard or a split."""
    stem = posixpath.splitext(posixpath.basename(name))[0]
    return None if _SHARD.fullmatch(stem) or stem.lower() in SPLITS else stem


class _File(NamedTuple):
    """A member that is an image, or that holds a `label`. An inner tar counts as a folder."""

    name: str
    folders: tuple[str, ...]
    offset: int
    size: int
    fault: str | None = None
    label: str | None = None


class _Header(tarfile.TarInfo):
    def _proc_member(self, archive: tarfile.TarFile) -> tarfile.TarInfo:
        # tarfile would read a long name or an extended header of any claimed size into memory.
        is_metadata = self.type in (b"L", b"K", b"x", b"X", b"g")
        if self.size < 0 or (is_metadata and self.size > _METADATA_BYTES):
            raise tarfile.ReadError
        return super()._proc_member(archive)  # type: ignore[misc]


def _walk(
    source: Any, start: int, end: int, outer: _File, keys: Sequence[str], depth: int = 0
) -> Iterator[_File]:
    """The files of the tar that lies between two bytes. Raises `TarError` where it breaks off."""
    source.seek(start)
    options: dict[str, Any] = {"errors": "backslashreplace", "tarinfo": _Header}
    with tarfile.open(fileobj=source, mode="r:", **options) as tar:
        while tar.offset <= end and (member := tar.next()):
            tar.members.clear()  # type: ignore[attr-defined]
            if member.offset_data + member.size > end and not member.sparse:
                raise tarfile.ReadError
            name = posixpath.normpath(member.name).lstrip("/")
            if member.isdir() or is_hidden(name):
                continue
            folders = (*outer.folders, *name.split("/")[:-1])
            file = _File(outer.name + name, folders, member.offset_data, member.size)
            suffix = posixpath.splitext(name)[1].lower()
            is_plain = member.isreg() and not member.sparse
            if has_image_name(name):
                fault = TOO_LONG if member.size > MAX_BYTES else None
                kind = "a sparse file" if member.sparse else "a link"
                yield file._replace(
                    fault=fault if is_plain else f"unreadable: {kind} inside an archive"
                )
            elif is_plain and suffix in _LABEL_SUFFIXES and member.size < _METADATA_BYTES:
                source.seek(file.offset)
                yield file._replace(label=_label(suffix, source.read(file.size), keys))
            elif is_plain and suffix == ".tar" and depth < _DEEPEST:
                own = filter(None, [class_of(name)])
                inner = file._replace(name=f"{file.name}/", folders=(*folders, *own))
                yield from _walk(
                    source, file.offset, file.offset + file.size, inner, keys, depth + 1
                )
            elif name.lower().endswith((".tar", ".tar.gz", ".tgz", ".zip")):
                yield file._replace(fault="unreadable: a compressed or deeply nested archive")
        # tarfile takes a cut or damaged header for the end of the archive.
        source.seek(min(tar.offset, end))
        if tar.offset + 512 > end or source.read(512) != bytes(512):
            raise tarfile.ReadError


def _files(archive: Entry, keys: Sequence[str], buffer: int) -> Iterator[_File]:
    """A last file without a name says that the archive breaks off."""
    with archive.file.open() as raw:
        source = io.BufferedReader(raw, 2**13 if archive.file.is_local else buffer)
        try:
            yield from _walk(source, 0, raw.size(), _File("", (), 0, 0), keys)
        except (tarfile.TarError, ValueError, IndexError, RecursionError):
            yield _File("", (), 0, 0, "corrupt or truncated: the archive breaks off")


def first_images(archive: Entry) -> Iterator[Entry]:
    """Its images one by one, without labels, for a look that reads little."""
    for file in _files(archive, (), 2**16):
        if not file.fault and has_image_name(file.name):
            path = f"{archive.path}#{file.name}"
            yield Entry(path, None, archive.stamp, archive.file, file.size, file.offset)


def members(archive: Entry, label_column: str | None, alive: Callable[[], None]) -> pa.Table:
    files = []
    for file in _files(archive, [label_column] if label_column else LABEL_NAMES, RANGE_BYTES):
        files.append(file)
        if len(files) % 256 == 0:
            alive()
    labels = _labels_by_place(files, (".json",) if label_column else _LABEL_SUFFIXES)
    # A folder that is only named after its shard, or after a split, says nothing of the class.
    own = None if class_of(archive.file.name) else posixpath.splitext(archive.file.name)[0]
    left = Counter(file.name for file in files)
    rows: list[dict[str, Any]] = []
    for place, file in enumerate(files):
        left[file.name] -= 1
        # The last of a repeated name keeps it, as it would when unpacked.
        member = f"#{file.name}" + (f"#{left[file.name]}" if left[file.name] else "")
        if not file.name:
            reason = f"{file.fault} after {len(rows)} images"
            rows.append({"member": "", "reason": reason, "is_meant_as_image": True})
        elif file.fault:
            rows.append({"member": member, "reason": file.fault, "is_meant_as_image": True})
        elif place in labels:
            named = (name for name in file.folders if name != own and name.lower() not in SPLITS)
            found = {"label": labels[place], "folder": "/".join(named)}
            rows.append({"member": member, "size": file.size, "offset": file.offset, **found})
    return pa.Table.from_pylist(rows, MEMBERS)


def _labels_by_place(files: list[_File], suffixes: Sequence[str]) -> dict[int, str | None]:
    """Each image's label, from the files of its sample.

    WebDataset ends a sample's name at the first dot, as in `a.left.jpg` and `a.cls`. But people
    also write `img.001.jpg` and `img.001.cls`, so the longest name in common decides.
    """
    stems = [posixpath.splitext(file.name)[0] for file in files]
    images = [place for place, file in enumerate(files) if has_image_name(file.name)]
    found: dict[int, str | None] = dict.fromkeys(images)
    twins = defaultdict(list)
    for place in images:
        twins[files[place].name].append(place)
    pictured = {stems[place] for place in images}
    changes = (a != b for a, b in itertools.pairwise(["", *stems]))
    runs = list(itertools.accumulate(changes))
    for suffix in reversed(suffixes):
        exact, loose = defaultdict(list), defaultdict(list)
        for place, file in enumerate(files):
            if file.name.lower().endswith(suffix):
                exact[stems[place]].append(place)
                if stems[place] not in pictured:
                    loose[_shorter(stems[place])[-1]].append(place)
        for places in twins.values() if exact else ():
            names = _shorter(stems[places[0]])
            owners = next((exact[name] for name in names if name in exact), loose[names[-1]])
            for turn, place in enumerate(places):
                # A repeated name takes the label of the same turn, or else one that lies beside it.
                beside = (owner for owner in owners if runs[owner] == runs[place])
                owner = owners[turn] if len(owners) == len(places) else next(beside, None)
                if owner is not None and files[owner].label:
                    found[place] = files[owner].label
    return found


def _shorter(stem: str) -> list[str]:
    """`v1.0/a.b` gives itself and `v1.0/a`."""
    folder, base = posixpath.split(stem)
    parts = base.split(".")
    return [posixpath.join(folder, ".".join(parts[:n])) for n in range(len(parts), 0, -1)]


def _label(suffix: str, content: bytes, keys: Sequence[str]) -> str | None:
    try:
        text = content.decode("utf-8-sig")
        if suffix != ".json":
            return text.strip()
        record = json.loads(text)
    except (ValueError, RecursionError):
        return None
    values = [record.get(key) for key in keys] if isinstance(record, dict) else []
    value = next((value for value in values if value is not None), "")
    label = ", ".join(map(str, value)) if isinstance(value, list) else str(value)
    return label.encode(errors="backslashreplace").decode()


def requests(entries: Sequence[Entry]) -> Iterator[Read]:
    """For entries that are all in one archive: neighbours come in one range."""
    first = 0
    for after, (last, entry) in enumerate(itertools.pairwise([*entries, None]), 1):
        assert last
        start, end = entries[first].offset or 0, (last.offset or 0) + last.size
        if entry and 0 <= (entry.offset or 0) - end <= GAP_BYTES and end - start < RANGE_BYTES:
            continue
        run = entries[first:after]
        yield Read(run, end - start, partial(_read, run, start, end))
        first = after


def _read(entries: Sequence[Entry], start: int, end: int) -> list[bytes | UnusableImage]:
    content = read_range(entries[0].file, entries[0].stamp, start, end)
    return [content[(at := (entry.offset or 0) - start) : at + entry.size] for entry in entries]
