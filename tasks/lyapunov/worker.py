"""Shards of images: recognise each by its content, compute what is new, and write parts."""

from __future__ import annotations

import pickle
import socket
import threading
import time
import uuid
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import pyarrow as pa
import torch

from orbitlib.errors import OrbitError
from orbitlib.files.locations import Location
from orbitlib.lyapunov.jacobians.packed import on_progress
from orbitlib.lyapunov.measure.evaluator import Evaluator
from orbitlib.lyapunov.measure.method import Method
from orbitlib.readers.images.entries import Entry
from orbitlib.store.parts import write_part
from orbitlib.store.reuse.known import EXPONENTS, SHARD_SCHEMA, Known
from orbitlib.store.schemas import conform
from tasks.cluster.context import SHARD_SECONDS, Context, fetch
from tasks.lyapunov.feeding import Bundle, Feeder, Image

_evaluators: dict[Any, Evaluator] = {}
_loading = threading.Lock()


@dataclass(frozen=True)
class ImageWork:
    """`network` is a pickle that stays in Ray's object store until there is work for it.

    Parts go into `folder`, and Triton's tuned tiles into `tiles`, where later nodes find them.
    """

    method: Method
    network: Any
    folder: Location
    tiles: Location | None = None
    readers: int | None = None
    decoders: int | None = None


def compute_images(
    shards: Iterable[Sequence[Entry]],
    context: Context,
    work: ImageWork,
    known: Known,
) -> Iterator[list[str | None]]:
    """Compute the columns that each content is not `known` to have.

    The result for a file that would not open is this node's name: whether the file is gone, or
    only hidden from this node, is for the driver to say.
    """
    device, method = context.torch_device(), work.method
    on_progress.set(context.alive)
    if context.follows_gpu_fault:  # Triton's kernels are the likeliest cause
        options = replace(method.options, backend="torch")
        work = replace(work, method=replace(method, options=options))

    def size() -> int:
        return _evaluator(work, device).batch_size(method.preprocessing.blank().numel())

    feeder = Feeder(
        context,
        method.preprocessing,
        lambda digest, label: bool(known.missing(digest, label)),
        size,
        work.readers,
        work.decoders,
    )
    images: list[Image] = []
    tables: list[pa.Table] = []
    written = time.monotonic()
    for bundle in feeder.bundles(shards, device):
        images += bundle.images
        tables += _rows(bundle, work, known, context, device)
        context.alive()
        if bundle.ends_shard or time.monotonic() - written > SHARD_SECONDS:
            # Never over an earlier try's part: the ledger may have noted its rows by number.
            part = work.folder / f"shard-{uuid.uuid4().hex[:24]}.parquet"
            write_part(part, pa.concat_tables(tables))
            yield [None if i.sha256 or i.reason else socket.gethostname() for i in images]
            images, tables, written = [], [], time.monotonic()


def _evaluator(work: ImageWork, device: torch.device) -> Evaluator:
    """One to a process, so that a worker loads its model and tries its back end once."""
    with _loading:
        if (key := (work.network, work.method.options.backend, device)) not in _evaluators:
            _evaluators.clear()
            network = pickle.loads(fetch(work.network))
            network = network.to(device, network.dtype)
            _evaluators[key] = Evaluator(network, work.method.options, work.tiles)
        return _evaluators[key]


def _rows(
    bundle: Bundle, work: ImageWork, known: Known, context: Context, device: torch.device
) -> list[pa.Table]:
    computed = set(bundle.rows)
    others = [
        i for n, i in enumerate(bundle.images) if n not in computed and (i.sha256 or i.reason)
    ]
    tables = [conform(_identities(others), SHARD_SCHEMA)]
    if bundle.batch is None:
        return tables
    evaluator, images = _evaluator(work, device), [bundle.images[row] for row in bundle.rows]
    missing = [known.missing(str(image.sha256), image.entry.label) for image in images]
    for names in dict.fromkeys(missing):
        rows = [n for n, own in enumerate(missing) if own == names]
        only = None if EXPONENTS in names else names
        batch = bundle.batch if len(rows) == len(images) else bundle.batch[torch.tensor(rows)]
        try:
            found = evaluator(batch, only, context.backlog)
        except torch.OutOfMemoryError:
            raise OrbitError(
                "One image does not fit in the GPU's memory. Lower --image-size or --top-k, or "
                "free the GPU of other work."
            ) from None
        own, probabilities = [images[row] for row in rows], found.pop("probabilities", None)
        is_multi_label = bool(found.pop("is_multi_label", torch.zeros(0)).any())
        columns = _identities(own) | work.method.stored(found, is_whole=only is None)
        if probabilities is not None:
            columns["label_outputs"] = [known.label_outputs(image.entry.label) for image in own]
            together = torch.max if is_multi_label else torch.sum
            columns["label_probability"] = [
                outputs and float(together(each[outputs]))
                for each, outputs in zip(probabilities, columns["label_outputs"], strict=True)
            ]
        tables.append(conform(columns, SHARD_SCHEMA))
    context.usage.backends.add(evaluator.backend)
    return tables


def _identities(images: list[Image]) -> dict[str, Any]:
    return {
        "path": [image.entry.path for image in images],
        "stamp": [image.entry.stamp for image in images],
        "sha256": [image.sha256 for image in images],
        "reason": [image.reason for image in images],
    }
