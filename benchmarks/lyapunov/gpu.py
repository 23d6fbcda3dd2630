"""The Triton back end's speed and accuracy, and a worker's. On a CPU, a small rehearsal."""

import copy
import faulthandler
import os
import pickle
import tempfile
from collections.abc import Iterator
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor, nn
from torch.nn import functional

import orbitlib
from benchmarks.lyapunov.speed import peer_row, photographs, seeded_resnet101
from benchmarks.pipeline.storage import jpegs, write_files
from benchmarks.table import Row, fastest, timed
from orbitlib.files.locations import Location
from orbitlib.lyapunov.jacobians.operators import Network
from orbitlib.lyapunov.measure.evaluator import Evaluator
from orbitlib.lyapunov.measure.method import Method
from orbitlib.lyapunov.measure.options import Options
from orbitlib.lyapunov.models.networks import as_network
from orbitlib.lyapunov.models.preprocessing import Preprocessing
from orbitlib.readers.images.listing import list_images
from orbitlib.store.parts import list_parts, read_part
from orbitlib.store.reuse.known import EXPONENTS, Known
from tasks.cluster.context import Context, Usage
from tasks.lyapunov.worker import ImageWork, compute_images


@dataclass(frozen=True, eq=False)
class Stored:
    """In place of a reference into Ray's object store."""

    value: Any

    def future(self) -> Future[Any]:
        future: Future[Any] = Future()
        future.set_result(pickle.dumps(self.value))
        return future


def run_worker(
    network: Stored, folder: Path, device: str, backend: str, size: int = 224
) -> tuple[pa.Table, Usage]:
    """The rows that a worker's own code makes of a folder's images, in shards of 2,048."""
    entries = list_images(folder).entries
    shards = [entries[start : start + 2048] for start in range(0, len(entries), 2048)]
    method = Method(
        "seeded",
        "",
        Preprocessing.of(None).settled(size),
        network.value.depth,
        Options(backend=backend),
    )
    context, threads = (
        Context(device, len(os.sched_getaffinity(0)), 3600, None),
        torch.get_num_threads(),
    )
    with tempfile.TemporaryDirectory() as parts:
        try:
            work = ImageWork(method, network, Location.of(parts))
            list(compute_images(shards, context, work, Known({EXPONENTS: np.array([], "S24")})))
        finally:
            faulthandler.cancel_dump_traceback_later()
            torch.set_num_threads(threads)
        table = pa.concat_tables(map(read_part, list_parts(Location.of(parts))))
    return table.sort_by("path"), context.usage


def _images(count: int, device: str) -> tuple[Tensor, str]:
    batch, source = photographs(count if device == "cuda" else 2)
    return batch if device == "cuda" else functional.interpolate(batch, 32), source


def _rate(network: Network, batch: Tensor, **options: Any) -> float:
    """Images a second, from prepared inputs in the host's memory, once the kernels are compiled."""
    solve = partial(orbitlib.lyapunov_exponents, network, batch, **options)
    assert solve().backend == options["backend"]
    return len(batch) / timed(solve)


def speed_rows(device: str) -> Iterator[Row]:
    batch, source = _images(2048, device)
    model = seeded_resnet101(batch[:: max(len(batch) // 8, 1)])
    network = as_network(model.to(device))
    rate = _rate(network, batch, backend="triton")
    work = f"λ₁ on Triton, seeded ResNet-101, {source}: {rate:,.0f}/s"
    peers = {
        f"torch, {precision}": _rate(network, batch[:512], backend="torch", precision=precision)
        for precision in ("float32", "float16")
    }
    half = copy.deepcopy(model).to(device, torch.float16, memory_format=torch.channels_last)
    some = batch[:256].to(device, torch.float16, memory_format=torch.channels_last)
    peers["plain float16 inference"] = len(some) / fastest([lambda: half(some)], 5)[0]
    for name, theirs in peers.items():
        yield Row(work, f"{name}: {theirs:,.0f}/s", f"{rate / theirs:.3g}×", "")
    yield _feeding_row(network, device)


def _feeding_row(network: Network, device: str) -> Row:
    count, size = (8192, 224) if device == "cuda" else (2, 32)
    contents, stored = jpegs(min(count, 512)), Stored(network)
    with tempfile.TemporaryDirectory() as folder:
        few = write_files(Path(folder, "few"), contents)
        many = write_files(Path(folder, "many"), contents * (count // len(contents)))
        images = map(orbitlib.read_image, sorted(few.glob("*/*")))
        batch = orbitlib.prepare_images(images, image_size=size).to(device)
        kernel = Evaluator(network, Options(backend="triton"))
        bare = len(batch) / fastest([partial(kernel, batch)], 2)[0]
        runs = [run_worker(stored, few, device, "triton", size)]
        rate = count / timed(lambda: runs.append(run_worker(stored, many, device, "triton", size)))
    waited = ", ".join(f"{s:.1f} s for {name}" for name, s in runs[-1][1].waiting.items())
    return Row(
        f"A worker, from {count:,} JPEG files to rows: {rate:,.0f}/s",
        f"the bare kernel: {bare:,.0f}/s",
        f"{rate / bare:.0%}",
        f"it waited {waited}",
    )


def pretrained_rows(model: nn.Module, device: str) -> Iterator[Row]:
    batch, source = _images(128, device)
    found = orbitlib.lyapunov_exponents(model, batch, backend="triton")
    exact = copy.deepcopy(model).double()
    truth = orbitlib.lyapunov_exponents(exact, batch.double(), tolerance=2e-4, seed=1)
    gaps = (found.log_growth - truth.log_growth).abs()
    near = (gaps <= 5e-3).double().mean()
    yield Row(
        f"ln σ₁ on {found.backend}, ResNet-50, {source}",
        "float64",
        "",
        f"off by {gaps.median():.0e} at the median; {near:.1%} within 5e-3",
    )
    folder = Path(os.environ.get("ORBIT_TEST_DATA", ""), "caltech101")
    if folder.exists() and device == "cuda":
        runs = [run_worker(Stored(as_network(model)), folder, device, b) for b in ("auto", "torch")]
        gap = np.abs(np.subtract(*(table["log_growth"].to_numpy() for table, _ in runs))).max()
        yield Row(
            f"A worker under auto, {len(runs[0][0])} Caltech files to a part, on "
            + ", ".join(runs[0][1].backends),
            "the same on torch",
            "",
            f"ln σ₁ within {gap:.0e}",
        )
    yield peer_row(
        model, 64 if device == "cuda" else 1, 1, "triton" if device == "cuda" else "torch"
    )
