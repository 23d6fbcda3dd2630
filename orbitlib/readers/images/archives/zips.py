"""Zip files. An entry's `offset` is that of its local header, and its `size` the compressed one.

So a worker unpacks an image from one range of bytes, and never reads the directory at the end.
"""

from __future__ import annotations

import contextlib
import io
import lzma
import posixpath
import stat
import struct
import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence

import pyarrow as pa

from orbitlib.errors import UnusableImage
from orbitlib.files.locations import is_storage_error
from orbitlib.files.patterns import is_hidden
from orbitlib.readers.images.archives import packed
from orbitlib.readers.images.entries import (
    MAX_BYTES,
    TOO_LONG,
    Entry,
    File,
    Read,
    Tree,
    has_image_name,
)

_LOCAL_HEADER = struct.Struct("<4s2xHH4xI8xHH")
_MARGIN = _LOCAL_HEADER.size + 2 * 2**16 + 8
"""A local header with the longest name and extra field, and a checksum after the data."""
_ENCRYPTED, _CHECKSUM_FOLLOWS, _UTF8 = 1, 1 << 3, 1 << 11
_METHODS = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA)
_DAMAGE = (
    *(zipfile.BadZipFile, zlib.error, lzma.LZMAError, struct.error),
    *(EOFError, OSError, ValueError, NotImplementedError),
)


def _files(archive: Entry) -> Iterator[File]:
    """In the order of their bytes, so that neighbours can be read together."""
    try:
        with archive.file.open() as source, zipfile.ZipFile(source) as directory:
            infos = directory.infolist()
    except _DAMAGE as error:
        if is_storage_error(error) or is_storage_error(error.__context__ or error):
            raise
        yield packed.BROKEN
        return
    for info in sorted(infos, key=lambda info: info.header_offset):
        # macOS and Linux write UTF-8 without saying so, and PowerShell writes backslashes.
        spelled = info.orig_filename.encode("utf-8" if info.flag_bits & _UTF8 else "cp437")
        path = spelled.replace(b"\\", b"/").decode(errors="backslashreplace")
        name = posixpath.normpath(path).lstrip("/")
        if path.endswith("/") or is_hidden(name):
            continue
        file = File(name, posixpath.dirname(name), info.compress_size, info.header_offset)
        if name.lower().endswith(packed.ARCHIVE_SUFFIXES):
            yield file._replace(fault=packed.NESTED)
        elif has_image_name(name) or not _fault(info):
            yield file._replace(fault=_fault(info))


def _fault(info: zipfile.ZipInfo) -> str | None:
    if info.flag_bits & _ENCRYPTED:
        return "unreadable: encrypted"
    if info.compress_type not in _METHODS:
        return f"unreadable: compressed by method {info.compress_type}; zip it again with deflate"
    if stat.S_ISLNK(info.external_attr >> 16):
        return "unreadable: a link inside an archive"
    if info.header_offset not in range(2**62):
        return "corrupt or truncated: it lies outside the archive"
    return TOO_LONG if max(info.file_size, info.compress_size) > MAX_BYTES else None


def first_images(archive: Entry) -> Iterator[Entry]:
    """Its images one by one, without labels."""
    return filter(None, (packed.image_entry(archive, file) for file in _files(archive)))


def members(archive: Entry, label_column: str | None, alive: Callable[[], None]) -> pa.Table:
    files = list(_files(archive))
    with archive.file.open() as raw:
        # Sidecars are read in the order of their bytes, so a bucket is asked for long ranges.
        source = io.BufferedReader(raw, 2**13 if archive.file.is_local else 2**22)

        def read(file: File) -> bytes:
            alive()
            source.seek(min(file.offset, archive.size))
            head = source.read(_LOCAL_HEADER.size)
            lengths = 0
            with contextlib.suppress(struct.error):
                lengths = sum(_LOCAL_HEADER.unpack(head)[-2:])
            content = _unpack(memoryview(head + source.read(lengths + file.size + 8)), file.size)
            return b"" if isinstance(content, UnusableImage) else content

        return packed.members(archive, Tree(str(archive.file), files, read), label_column)


def requests(entries: Sequence[Entry]) -> Iterator[Read]:
    return packed.requests(entries, _unpack, _MARGIN)


def _unpack(content: memoryview, size: int) -> bytes | UnusableImage:
    info = zipfile.ZipInfo()
    try:
        magic, flags, info.compress_type, info.CRC, *lengths = _LOCAL_HEADER.unpack_from(content)
        if magic != b"PK\3\4":
            raise zipfile.BadZipFile("its header in the archive is damaged")
        start = _LOCAL_HEADER.size + sum(lengths)
        if flags & _CHECKSUM_FOLLOWS:
            after = bytes(content[start + size : start + size + 8]).removeprefix(b"PK\7\x08")
            (info.CRC,) = struct.unpack_from("<I", after)
        info.compress_size, info.file_size = size, MAX_BYTES
        with zipfile.ZipExtFile(io.BytesIO(content[start : start + size]), "r", info) as file:
            return file.read(MAX_BYTES)
    except _DAMAGE as error:
        return UnusableImage(f"corrupt or truncated: {str(error).partition(' for file')[0]}")
