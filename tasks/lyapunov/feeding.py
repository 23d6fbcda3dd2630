"""From shards to batches on the device: fetch, decode and send, each ahead of the next."""

from __future__ import annotations

import hashlib
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cache

import numpy as np
import torch

from orbitlib.errors import UnusableImage
from orbitlib.lyapunov.measure.batches import sent_ahead
from orbitlib.lyapunov.models.preprocessing import Preprocessing
from orbitlib.readers.images.decoding import channels_of, decode_image
from orbitlib.readers.images.entries import Entry
from orbitlib.readers.images.fetching import Fetched, fetch_shards
from orbitlib.readers.prefetch import prefetched
from tasks.cluster.context import Context

READERS = {"cuda": 64, "cpu": 4}
_BUDGET_BYTES = {"cuda": 512 * 2**20, "cpu": 16 * 2**20}
_LONGEST_BUNDLE = 4096


@dataclass(frozen=True)
class Image:
    """It has `pixels` if its numbers are wanted, and no hash or reason if it would not open."""

    entry: Entry
    sha256: str | None = None
    pixels: np.ndarray | None = None
    reason: str | None = None


@dataclass(frozen=True)
class Bundle:
    """Successive images of one shard. `batch` has the inputs of those at the places in `rows`."""

    images: list[Image]
    ends_shard: bool
    rows: Sequence[int] = ()
    batch: torch.Tensor | None = None


@cache
def _decoders(threads: int) -> ThreadPoolExecutor:
    """One pool for a process's life. glibc gives each new thread another heap, and keeps the freed
    pixels of large photographs in every one."""
    return ThreadPoolExecutor(threads)


@dataclass
class Feeder:
    """`is_wanted` says whether a hash and label lack numbers, and `size` how many make a batch."""

    context: Context
    preprocessing: Preprocessing
    is_wanted: Callable[[str, str | None], bool]
    size: Callable[[], int]
    readers: int | None = None
    decoders: int | None = None
    _decoding_seconds: float = 0.0

    def bundles(self, shards: Iterable[Sequence[Entry]], device: torch.device) -> Iterator[Bundle]:
        """The caller's wait for each, after the first, goes into the context's usage."""
        threads = self.decoders or (self.context.threads if device.type == "cuda" else 1)
        bundles = sent_ahead(self._send, self._bundled(self._decoded(shards, threads)), device)
        usage, asked, started = self.context.usage, None, time.monotonic()
        for bundle in bundles:
            if asked is not None:
                is_busy = self._decoding_seconds > threads * (time.monotonic() - started) / 2
                usage.waiting["decoders" if is_busy else "readers"] += time.monotonic() - asked
            else:
                self._decoding_seconds, started = 0.0, time.monotonic()
            given = time.monotonic()
            yield bundle
            asked = time.monotonic()
            usage.computing += asked - given

    def _decoded(
        self, shards: Iterable[Sequence[Entry]], threads: int
    ) -> Iterator[tuple[Image, bool]]:
        kind, pool = self.context.device, _decoders(threads)
        budget = _BUDGET_BYTES[kind]

        def weight(decoding: tuple[Fetched, Future[Image]]) -> float:
            return max(decoding[0].entry.size, budget / (4 * threads))

        fetched = fetch_shards(shards, self.readers or READERS[kind], budget)
        started = ((each, pool.submit(self._decode, each)) for each in fetched)
        for each, decoding in prefetched(started, budget, weight):
            yield decoding.result(), each.ends_shard

    def _decode(self, fetched: Fetched) -> Image:
        entry, content, _ = fetched
        if isinstance(content, Exception):
            return Image(entry, reason=str(content) if isinstance(content, UnusableImage) else None)
        started = time.monotonic()
        digest = hashlib.sha256(content).hexdigest()
        try:
            is_wanted = self.is_wanted(digest, entry.label)
            return Image(entry, digest, self._pixels(content) if is_wanted else None)
        except UnusableImage as error:
            return Image(entry, reason=str(error))
        finally:
            self._decoding_seconds += time.monotonic() - started

    def _pixels(self, content: bytes) -> np.ndarray:
        image = decode_image(content)
        return self.preprocessing.to_send(image, channels_of(image), self.context.device == "cuda")

    def _bundled(self, images: Iterable[tuple[Image, bool]]) -> Iterator[Bundle]:
        held: list[Image] = []
        rows: list[int] = []
        size = 0
        for image, ends_shard in images:
            if image.pixels is not None:
                size = size or self.size()
                rows.append(len(held))
            held.append(image)
            if ends_shard or 0 < size == len(rows) or len(held) == _LONGEST_BUNDLE:
                yield Bundle(held, ends_shard, rows)
                held, rows, size = [], [], 0

    def _send(self, bundle: Bundle, device: torch.device) -> Bundle:
        pixels = [image.pixels for image in bundle.images if image.pixels is not None]
        if not pixels:
            return bundle
        batch = self.preprocessing.on_device(pixels, device)
        return replace(bundle, images=[replace(i, pixels=None) for i in bundle.images], batch=batch)
