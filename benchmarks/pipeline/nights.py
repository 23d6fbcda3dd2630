"""Nights over ten million images in shards: what they cost the driver."""

import io
import shutil
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from benchmarks.pipeline.images import trivial_model
from benchmarks.pipeline.processes import orbit
from orbitlib.files.columns import list_column
from orbitlib.files.locations import Location
from orbitlib.readers.images.entries import Entry
from orbitlib.readers.images.listing import list_images
from orbitlib.store.layout import Store
from orbitlib.store.parts import read_part, write_part
from orbitlib.store.reuse.known import SHARD_SCHEMA
from orbitlib.store.schemas import conform

_ROWS = 10_000
_CLASSES = 1000


def _write_shard(file: Path, rows: int) -> None:
    Image.new("RGB", (8, 8), "teal").save(content := io.BytesIO(), "PNG")
    table = pa.table({"image": [content.getvalue()] * rows, "label": np.arange(rows) % _CLASSES})
    pq.write_table(table, file, row_group_size=1000)


def _invented_rows(archive: Entry, real: pa.Table, random: np.random.Generator) -> pa.Table:
    """Like the one `real` row, but each with a hash and numbers of its own."""
    rows = real.take(np.zeros(_ROWS, int))
    columns = dict(zip(rows.column_names, rows.columns, strict=True))
    for name, value in real.to_pylist()[0].items():
        if isinstance(value, float):
            columns[name] = random.normal(size=_ROWS)
        elif isinstance(value, list):
            columns[name] = list_column(random.normal(size=(_ROWS, len(value))))
    columns["path"] = [f"{archive.path}#{row}" for row in range(_ROWS)]
    columns["stamp"] = pa.repeat(archive.stamp, _ROWS)
    columns["sha256"] = random.bytes(32 * _ROWS).hex(" ", 32).split()
    columns["converged"] = pa.repeat(True, _ROWS)
    return conform(columns, SHARD_SCHEMA)


def unchanged(folder: Path, millions: int = 10) -> Iterator[str]:
    """Computing so many would take days here. So the first night finds its workers' output ready,
    as after an interruption, and only that output is invented. Each night is a whole `orbit` run.
    """
    (shards := folder / "shards").mkdir()
    command = ["lyapunov", shards, *trivial_model(folder), "--job", "night"]
    _write_shard(shards / "first.parquet", 1)
    orbit(folder, *command)
    store = Store(Location.of(folder / "store"))
    (first,) = store.runs()
    real = read_part(*store.parts("lyapunov", first))
    _write_shard(model := folder / "model.parquet", _ROWS)
    for number in range(millions * 10**6 // _ROWS):
        shutil.copy(model, shards / f"train-{number:05d}.parquet")
    random, finished = np.random.default_rng(0), store.work("night") / first.fingerprint
    for archive in list_images(shards).archives[1:]:
        write_part(finished / f"shard-{archive.path}", _invented_rows(archive, real, random))

    def night(name: str) -> str:
        usage, run = orbit(folder, *command), store.runs()[-1]
        return (
            f"{run.rows:,} images in shards, {name}: {usage.seconds:.0f} s, or "
            f"{1e6 * usage.seconds / run.rows:.1f} s a million; the driver has "
            f"{usage.driver:.2f} GB and {usage.driver_seconds:.0f} s of processor time"
        )

    yield night("listed and published for the first time")
    yield night("unchanged")
    shutil.copy(model, shards / "train-00000a.parquet")
    yield night("of which one shard is new")
