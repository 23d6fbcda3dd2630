"""Lyapunov jobs: the pipeline's overhead, scaling and memory."""

import multiprocessing
import os
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import timm
import torch
from PIL import Image
from safetensors.torch import save_file

import orbitlib
from benchmarks.loopback import QUIET
from benchmarks.lyapunov.speed import photographs, seeded_resnet101
from benchmarks.pipeline.processes import orbit
from benchmarks.table import timed
from orbitlib.files.locations import Location
from orbitlib.lyapunov.models.networks import as_network
from orbitlib.readers.images.entries import Entry, EntryTable, entries_table
from orbitlib.store.layout import Store

_MODEL = "timm/resnet18.a1_in1k"
_CORES = len(os.sched_getaffinity(0))


def _write_images(folder: Path, numbers: range, side: int) -> Path:
    """Smooth random pictures in 100 classes."""
    for number in numbers:
        pixels = np.random.default_rng(number).integers(0, 256, (8, 8, 3), dtype=np.uint8)
        (folder / f"{number % 100}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).resize((side, side)).save(folder / f"{number % 100}/{number}.jpg")
    return folder


def _bare_kernel(files: list[Path]) -> float:
    """Images a second on one thread, once they are decoded and the kernel is warm."""
    torch.set_num_threads(1)
    network = as_network(orbitlib.load_model(_MODEL))
    batch = orbitlib.prepare_images(map(orbitlib.read_image, files))
    orbitlib.lyapunov_exponents(network, batch[:4])
    return len(files) / timed(lambda: orbitlib.lyapunov_exponents(network, batch))


def throughput(folder: Path) -> Iterator[str]:
    """The pipeline's clock runs from its first finished shard to its `runs` row."""
    images = _write_images(folder / "images", range(500), 300)
    files = sorted(images.glob("*/*"))
    with multiprocessing.get_context("spawn").Pool(_CORES) as pool:
        bare = sum(pool.map(_bare_kernel, [files[n::_CORES] for n in range(_CORES)]))
    with ThreadPoolExecutor(1) as threads:
        run = threads.submit(orbit, folder, "lyapunov", images, "--model", _MODEL)
        while not (run.done() or (shards := list(folder.glob("store/_work/*/*/shard-*.parquet")))):
            time.sleep(0.05)
        first, done = time.time(), sum(pq.read_metadata(shard).num_rows for shard in shards)
        usage = run.result()
    (finished,) = (run.finished for run in Store(Location.of(folder / "store")).runs())
    rate = (len(files) - done) / (finished.timestamp() - first)
    yield (
        f"500 images, ResNet-18: {rate:.2f}/s once started, {rate / bare:.0%} of the bare "
        f"kernel's {bare:.2f}/s; {usage.seconds:.0f} s from start to exit"
    )


def memory(folder: Path) -> Iterator[str]:
    weights = folder / "resnet101.safetensors"
    save_file(seeded_resnet101(photographs(4)[0]).state_dict(), weights)
    for count in (16, 400):
        images = _write_images(folder / f"{count}", range(count), 1500)
        usage = orbit(folder, "lyapunov", images, "--weights", weights)
        yield f"{count} images, seeded ResNet-101: the largest worker has {usage.others:.2f} GB"


def trivial_model(folder: Path) -> list[object]:
    """The flags for a tiny network on 8×8 pixels, stopped after one round."""
    name, weights = "test_resnet.r160_in1k", folder / "tiny.safetensors"
    save_file(timm.create_model(name).state_dict(), weights)
    flags = ["--model", f"timm/{name}", "--weights", weights, "--image-size", 8, "--depth", 1]
    return [*flags, "--max-iterations", 1]


def scaling(folder: Path) -> Iterator[str]:
    flags = trivial_model(folder)
    for count in (10_000, 100_000):
        images = _write_images(folder / f"{count}", range(count), 16)
        for state in ("new", "unchanged"):
            usage = orbit(folder, "lyapunov", images, *flags)
            yield f"{count:,} {state} images: {usage.seconds:.0f} s, driver {usage.driver:.2f} GB"


def _nothing(items: Sequence[object], context: object) -> list[None]:
    return [None] * len(items)


def shard_seconds(folder: Path) -> list[float]:
    """The driver's own processor time for a shard of 1 image and of 4,096, which do no work."""
    os.environ.update(QUIET)
    from tasks.cluster.connection import ray_scope
    from tasks.cluster.dispatcher import run_shards
    from tasks.cluster.placement import place
    from tasks.cluster.policy import Sizing
    from tasks.cluster.workload import Compute, Workload

    root, seconds = Location.of(folder), []
    entries = [Entry(f"a/{n}.jpg", "a", f"{n:024}", root / f"a/{n}.jpg", 1) for n in range(4096)]
    with ray_scope():
        placement = place(Compute("local", "cpu"))
        for size in (1, 4096):
            workload = Workload("Idling", "images", _nothing, sizing=Sizing(size, size, size))
            items = EntryTable(pa.concat_tables([entries_table(entries[:size])] * 500))
            run_shards(workload, items[: 20 * size], placement)
            started = time.process_time()
            run_shards(workload, items, placement)
            seconds.append((time.process_time() - started) / 500)
    return seconds


def shards(folder: Path) -> Iterator[str]:
    for size, seconds in zip((1, 4096), shard_seconds(folder), strict=True):
        yield f"A shard of {size:,} images costs the driver {1e3 * seconds:.1f} ms"
