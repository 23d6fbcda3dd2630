"""The bytes of a stream of entries, with many requests in flight."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

from orbitlib.errors import UnusableImage
from orbitlib.files.locations import denials
from orbitlib.readers.images.archives import plan_requests
from orbitlib.readers.images.entries import Entry, Read
from orbitlib.readers.prefetch import prefetched

_Content = bytes | UnusableImage | FileNotFoundError | PermissionError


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
