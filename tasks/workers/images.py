"""One shard of images: read, recognise by content, compute what is new, and write one part."""

from __future__ import annotations

import hashlib
import socket
import time
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import numpy as np
import pyarrow as pa
import ray
import torch

from orbitlib.errors import OrbitError
from orbitlib.locations import Location
from orbitlib.lyapunov.batches import batch_size
from orbitlib.lyapunov.method import Method
from orbitlib.lyapunov.operators import Network
from orbitlib.readers.image_sets import Entry, read_entries
from orbitlib.readers.images import UnusableImage, decode_channels
from orbitlib.store.ledger import SHARD_SCHEMA
from orbitlib.store.parts import write_part
from orbitlib.store.schemas import conform
from tasks.workers.runtime import SHARD_SECONDS, Context

_READ_TOGETHER = 4
_networks: dict[Any, Network] = {}


@dataclass(frozen=True)
class ImageWork:
    """`network` stays in Ray's object store until a worker has something to compute."""

    method: Method
    network: Any
    folder: Location


@dataclass(frozen=True)
class _Image:
    entry: Entry
    sha256: str | None = None
    input: torch.Tensor | None = None
    reason: str | None = None


def compute_images(
    entries: Sequence[Entry], context: Context, work: ImageWork, known: np.ndarray
) -> list[str | None]:
    """`known` holds, in order, the hashes whose numbers are stored already.

    The result for a file that would not open is this node's name: whether the file is gone, or
    only hidden from this node, is for the driver to say.
    """
    device = context.torch_device()
    deadline = time.monotonic() + min(SHARD_SECONDS, context.timeout / 2)
    size = 0
    results: list[str | None] = []
    waiting: list[_Image] = []
    uncomputed: list[_Image] = []
    tables = []
    for image in _decoded(entries, work.method, known, context):
        results.append(None if image.sha256 or image.reason else socket.gethostname())
        if image.input is not None:
            waiting.append(image)
            size = (
                size
                or work.method.batch_size
                or batch_size(_network(work, device), image.input.numel(), work.method.top_k)
            )
        elif results[-1] is None:
            uncomputed.append(image)
        if waiting and len(waiting) == size:
            tables.append(_compute(waiting, work, device))
            waiting = []
            context.alive()
        if not waiting and time.monotonic() > deadline:
            break
    if waiting:
        tables.append(_compute(waiting, work, device))
    tables.append(conform(_identities(uncomputed), SHARD_SCHEMA))
    name = hashlib.sha256(repr([(e.path, e.stamp) for e in entries[: len(results)]]).encode())
    write_part(work.folder / f"shard-{name.hexdigest()[:24]}.parquet", pa.concat_tables(tables))
    return results


def _network(work: ImageWork, device: torch.device) -> Network:
    if (work.network, device) not in _networks:
        _networks.clear()
        network = ray.get(work.network)
        _networks[work.network, device] = network.to(device, network.dtype)
    return _networks[work.network, device]


def _identities(images: list[_Image]) -> dict[str, Any]:
    return {
        "path": [image.entry.path for image in images],
        "stamp": [image.entry.stamp for image in images],
        "sha256": [image.sha256 for image in images],
        "reason": [image.reason for image in images],
    }


def _compute(images: list[_Image], work: ImageWork, device: torch.device) -> pa.Table:
    inputs = torch.stack([image.input for image in images if image.input is not None])
    try:
        columns = work.method.columns(_network(work, device), inputs)
    except torch.OutOfMemoryError:
        raise OrbitError(
            "One image does not fit in the GPU's memory. Lower --image-size or --top-k, or free "
            "the GPU of other work."
        ) from None
    return conform(_identities(images) | columns, SHARD_SCHEMA)


@cache
def _decoders(threads: int) -> ThreadPoolExecutor:
    """One pool for all of a worker's shards. glibc gives each new thread another heap, and keeps
    the freed pixels of large photographs in every one."""
    return ThreadPoolExecutor(threads)


def _decoded(
    entries: Sequence[Entry], method: Method, known: np.ndarray, context: Context
) -> Iterator[_Image]:
    """Images in order, read and decoded by threads that stay a little ahead of the kernel."""
    threads, ahead = (context.threads, 128) if context.device == "cuda" else (1, 2)

    def decode(entry: Entry, content: bytes) -> _Image:
        image = _Image(entry, hashlib.sha256(content).hexdigest())
        digest = str(image.sha256).encode()
        if digest in known[(at := np.searchsorted(known, digest)) : at + 1]:
            return image
        try:
            return replace(image, input=method.preprocessing(decode_channels(content)))
        except UnusableImage as error:
            return _Image(entry, reason=str(error))

    def read(group: Sequence[Entry]) -> list[_Image]:
        try:
            return list(map(decode, group, read_entries(group)))
        except (FileNotFoundError, PermissionError):
            return [read([entry])[0] for entry in group] if group[1:] else [_Image(group[0])]

    # Rows of Parquet are costly to seek to, so an archive is read in longer runs.
    run = _READ_TOGETHER if entries[0].offset is None else 16 * _READ_TOGETHER
    pool = _decoders(threads)
    pending: deque[Future[list[_Image]]] = deque()
    try:
        for start in range(0, len(entries), run):
            pending.append(pool.submit(read, entries[start : start + run]))
            if len(pending) * run > max(ahead * _READ_TOGETHER, threads * run):
                yield from pending.popleft().result()
        while pending:
            yield from pending.popleft().result()
    finally:
        for unwanted in pending:
            unwanted.cancel()
