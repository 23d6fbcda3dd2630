"""The bytes of images: of a few entries, or of a stream with many requests in flight."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import NamedTuple

from orbitlib.errors import InputError, UnusableImage
from orbitlib.files.locations import Location, denials
from orbitlib.readers.images import archives
from orbitlib.readers.images.archives import FORMATS, first_images, list_archive
from orbitlib.readers.images.entries import MAX_BYTES, TOO_LONG, Entry, Listing, Read, Reject
from orbitlib.readers.images.files import archive_around, file_entry
from orbitlib.readers.images.labels import FOLDERS
from orbitlib.readers.prefetch import prefetched

_Content = bytes | UnusableImage | FileNotFoundError | PermissionError


def plan_requests(entries: Iterable[Entry]) -> Iterator[Read]:
    """Reads that give each entry's bytes, in order. Neighbours in an archive share one."""
    for file, group in itertools.groupby(entries, lambda entry: entry.file):
        members = list(group)
        if members[0].offset is None:
            yield from (Read([e], e.size, partial(_read_file, e)) for e in members)
            continue
        done = 0
        try:
            with denials():
                for request in FORMATS[file.suffix].requests(members):
                    yield request
                    done += len(request.entries)
        except (FileNotFoundError, PermissionError, UnusableImage) as error:
            yield Read(members[done:], 0, partial(_fail, error))


def _read_file(entry: Entry) -> list[bytes | UnusableImage]:
    with entry.file.open() as source:  # it may have grown since it was listed
        return [UnusableImage(TOO_LONG) if source.size() > MAX_BYTES else source.read()]


def _fail(error: Exception) -> list[bytes]:
    raise error


def read_entries(entries: Iterable[Entry]) -> Iterator[bytes]:
    """Each entry's bytes, in order."""
    for request in plan_requests(entries):
        for content in request.read():
            if isinstance(content, UnusableImage):
                raise content
            yield content


class Fetched(NamedTuple):
    entry: Entry
    content: _Content
    ends_shard: bool


def fetch_shards(shards: Iterable[Sequence[Entry]], readers: int, budget: int) -> Iterator[Fetched]:
    """Every entry in order, read by that many threads, at most about `budget` bytes ahead.

    Reading runs on into the next shard. A fault that may pass, unlike a missing file, is raised.
    """
    pool = ThreadPoolExecutor(readers)

    def started() -> Iterator[tuple[Read, Entry, Future[Sequence[_Content]]]]:
        for shard in shards:
            last = shard[-1]
            for request in plan_requests(shard):
                yield request, last, pool.submit(_read, request)

    least = budget / (4 * readers)
    try:
        for request, last, reading in prefetched(
            started(), budget, lambda r: max(r[0].size, least)
        ):
            for entry, content in zip(request.entries, reading.result(), strict=True):
                yield Fetched(entry, content, entry == last)
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def _read(request: Read) -> Sequence[_Content]:
    try:
        with denials():
            return request.read()
    except (FileNotFoundError, PermissionError, UnusableImage) as error:
        return [error] * len(request.entries)


def read_stored_paths(images: str | Location, paths: Iterable[str]) -> dict[str, bytes]:
    """The bytes behind values of a run's `path` column, leaving out what can no longer be read."""
    source = Location.of(images)
    source = around.file if (around := archive_around(source)) else source
    folder = source if source.is_folder() else source.parent
    members: dict[str, Entry] = {}
    opened, found = set(), {}
    for path in paths:
        try:
            file = Location.of(path) if "://" in path else folder / path
            if file.info().is_file:
                found[path] = file.read()
                continue
            for name in (path[:i] for i, mark in enumerate(path) if mark == "#"):
                if archives.is_archive(name) and name not in opened:
                    opened.add(name)
                    info = (folder / name).info()
                    archive = file_entry(folder / name, info.size or 0, info.mtime_ns)
                    archive = archive._replace(path=name)
                    members |= {
                        entry.path: entry for entry in list_archive(archive, FOLDERS).entries
                    }
            if path in members:
                found[path] = next(read_entries([members[path]]))
        except (OSError, InputError):
            continue
    return found


def require_an_image(listing: Listing, source: str, label_column: str | None) -> None:
    """Decode images until one works, or refuse the set with the first reason."""
    from orbitlib.readers.images.decoding import decode_image  # this brings in torch

    reasons = [f"{reject.source}: {reject.reason}" for reject in listing.rejects[:1]]

    def members(archive: Entry) -> Iterator[Entry]:
        try:
            with denials():
                yield from first_images(archive) if archive.file.suffix == ".tar" else ()
            inside = list_archive(archive, label_column)
        except PermissionError:
            inside = Listing(rejects=[Reject(archive.path, "unreadable: Permission denied")])
        reasons.extend(f"{reject.source}: {reject.reason}" for reject in inside.rejects[:1])
        yield from inside.entries if archive.file.suffix != ".tar" else ()

    loose = sorted(listing.entries, key=lambda entry: not entry.is_meant_as_image)
    if any(a.file.suffix == ".parquet" and not a.file.is_local for a in listing.archives):
        return  # to see one image would be to download its whole row group
    packed = itertools.chain.from_iterable(map(members, listing.archives))
    for entry in itertools.chain(packed, loose):
        try:
            with denials():
                decode_image(next(read_entries([entry])))
        except (UnusableImage, PermissionError, FileNotFoundError) as error:
            reasons = [*reasons[:1], f"{entry.path}: {error}"]
        else:
            return
    raise InputError(
        f"{source}: no usable image" + (f" ({reasons[0]})." if reasons else "; it is empty.")
    )
