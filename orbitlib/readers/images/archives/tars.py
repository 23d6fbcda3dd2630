"""Plain tar files: WebDataset shards, packed class folders, and tars of one tar to a class."""

from __future__ import annotations

import io
import posixpath
import tarfile
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import pyarrow as pa

from orbitlib.files.patterns import is_hidden
from orbitlib.readers.images.archives import packed
from orbitlib.readers.images.entries import (
    MAX_BYTES,
    RANGE_BYTES,
    TOO_LONG,
    Entry,
    File,
    Read,
    Tree,
    has_image_name,
    read_range,
)
from orbitlib.readers.images.labels import FOLDERS, LabelChoice
from orbitlib.readers.images.labels.folders import archive_folders
from orbitlib.readers.images.labels.sidecars import is_sidecar, read_label

_METADATA_BYTES = 2**20
_DEEPEST = 3


class _Header(tarfile.TarInfo):
    def _proc_member(self, archive: tarfile.TarFile) -> tarfile.TarInfo:
        # tarfile would read a long name or an extended header of any claimed size into memory.
        is_metadata = self.type in (b"L", b"K", b"x", b"X", b"g")
        if self.size < 0 or (is_metadata and self.size > _METADATA_BYTES):
            raise tarfile.ReadError
        return super()._proc_member(archive)  # type: ignore[misc]


def _walk(
    source: Any, start: int, end: int, choice: LabelChoice, outer: Sequence[str] = ()
) -> Iterator[File]:
    """The files of the tar that lies between two bytes, inside the tars that `outer` names.

    Raises `TarError` where it breaks off.
    """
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
            path = "/".join([*outer, name])
            file = File(path, posixpath.dirname(path), member.size, member.offset_data)
            is_plain = member.isreg() and not member.sparse
            if has_image_name(name):
                fault = TOO_LONG if member.size > MAX_BYTES else None
                kind = "a sparse file" if member.sparse else "a link"
                yield file._replace(
                    fault=fault if is_plain else f"unreadable: {kind} inside an archive"
                )
            elif is_plain and is_sidecar(file, choice):
                # Read in passing, since to come back for each would cost a request to a bucket.
                source.seek(file.offset)
                label = read_label(name, source.read(file.size), choice.column)
                yield file._replace(label=label or "")
            elif is_plain and name.lower().endswith(".tar") and len(outer) < _DEEPEST:
                yield file
                inner = (*outer, name)
                yield from _walk(source, file.offset, file.offset + file.size, choice, inner)
            elif name.lower().endswith(packed.ARCHIVE_SUFFIXES):
                yield file._replace(fault=packed.NESTED)
            elif is_plain:
                yield file
        # tarfile takes a cut or damaged header for the end of the archive.
        source.seek(min(tar.offset, end))
        if tar.offset + 512 > end or source.read(512) != bytes(512):
            raise tarfile.ReadError


def _files(archive: Entry, label_column: str | None, buffer: int) -> Iterator[File]:
    with archive.file.open() as raw:
        source = io.BufferedReader(raw, 2**13 if archive.file.is_local else buffer)
        try:
            yield from _walk(source, 0, raw.size(), LabelChoice.of(label_column))
        except (tarfile.TarError, ValueError, IndexError, RecursionError):
            yield packed.BROKEN


def first_images(archive: Entry) -> Iterator[Entry]:
    """Its images one by one, without labels, reading as little as it can."""
    return filter(None, (packed.image_entry(archive, f) for f in _files(archive, FOLDERS, 2**16)))


def members(archive: Entry, label_column: str | None, alive: Callable[[], None]) -> pa.Table:
    files = []
    for file in _files(archive, label_column, RANGE_BYTES):
        files.append(file)
        if len(files) % 256 == 0:
            alive()

    def read(file: File) -> bytes:
        return read_range(archive.file, archive.stamp, file.offset, file.offset + file.size)

    tree = Tree(str(archive.file), _with_tars_as_folders(files), read)
    return packed.members(archive, tree, label_column)


def _with_tars_as_folders(files: list[File]) -> list[File]:
    """An inner tar counts as a folder of its name, unless it is a shard."""
    tars = [file.name for file in files if file.name.lower().endswith(".tar") and not file.fault]
    if not tars:
        return files
    standing_for = dict(zip(tars, archive_folders(tars), strict=True))

    def plain(folder: str) -> str:
        if not folder.strip("/"):
            return ""
        above, name = posixpath.split(folder)
        if folder in standing_for:
            name = standing_for[folder][len(above) :].lstrip("/")
        return posixpath.join(plain(above), name).rstrip("/")

    folders = {folder: plain(folder) for folder in {file.folder for file in files}}
    return [file._replace(folder=folders[file.folder]) for file in files]


def requests(entries: Sequence[Entry]) -> Iterator[Read]:
    return packed.requests(entries, lambda content, size: bytes(content[:size]))
