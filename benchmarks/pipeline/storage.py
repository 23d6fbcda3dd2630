"""What reading images from a bucket costs: requests, bytes, and files a second."""

import io
import os
import subprocess
import sys
import tarfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from benchmarks.bucket import KEYS, served
from benchmarks.loopback import QUIET
from benchmarks.pipeline.processes import orbit

_FETCH = """
import sys, time
from orbitlib.readers.images.listing import list_images
entries = list_images(sys.argv[1]).entries
shards = [entries[start : start + 500] for start in range(0, len(entries), 500)]
from orbitlib.readers.images.fetching import fetch_shards
started = time.perf_counter()
count = sum(isinstance(each.content, bytes) for each in fetch_shards(shards, 64, 2**29))
print(count / (time.perf_counter() - started))
"""


def jpegs(count: int) -> list[bytes]:
    """Textured pictures with ImageNet's usual 500×375 pixels, and about its 100 kB."""
    found = []
    for number in range(count):
        pixels = np.random.default_rng(number).integers(0, 256, (60, 80, 3), dtype=np.uint8)
        Image.fromarray(pixels).resize((500, 375)).save(content := io.BytesIO(), "JPEG", quality=92)
        found.append(content.getvalue())
    return found


def write_files(folder: Path, contents: list[bytes]) -> Path:
    for number, content in enumerate(contents):
        (folder / f"{number % 10}").mkdir(parents=True, exist_ok=True)
        (folder / f"{number % 10}/{number}.jpg").write_bytes(content)
    return folder


def archives(folder: Path) -> Iterator[str]:
    """Whole runs, from listing to publishing. Only the input is in the bucket."""
    os.environ.update(KEYS)
    contents, inputs = jpegs(600), folder / "bucket"
    inputs.mkdir()
    with tarfile.open(inputs / "one.tar", "w") as tar:
        tar.add(write_files(folder / "files", contents), "")
    table = pa.table({"image": [{"bytes": c} for c in contents], "label": np.arange(600) % 10})
    pq.write_table(table, inputs / "groups-of-100.parquet", row_group_size=100)
    pq.write_table(table, inputs / "one-group.parquet")
    with served(inputs) as bucket:
        for file in sorted(inputs.iterdir()):
            orbit(folder, "lyapunov", bucket.uri(file.name), "--model", "timm/resnet18.a1_in1k")
            requests, sent = bucket.traffic()
            yield (
                f"600 images in {file.name} on S3: {requests} requests, "
                f"{sent / file.stat().st_size:.2f} times its bytes"
            )


def latency(folder: Path) -> Iterator[str]:
    os.environ.update(KEYS | QUIET)
    write_files(folder / "files", jpegs(3000))
    with served(folder, latency=0.02) as bucket:
        rate = float(subprocess.check_output([sys.executable, "-c", _FETCH, bucket.uri("files")]))
    yield f"3,000 loose files behind 20 ms, one worker, fetching only: {rate:,.0f}/s"
