"""Fits of large clouds: their time, memory and error."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.manifold.clouds import cloud
from benchmarks.pipeline.processes import orbit
from orbitlib.store.query import connect


def points(folder: Path) -> Iterator[str]:
    for millions in (1, 10):
        file = folder / f"{millions}.parquet"
        parts = [cloud("Swiss roll", seed, 1_000_000) for seed in range(millions)]
        pq.write_table(pa.table(dict(zip("xyz", np.concatenate(parts).T, strict=True))), file)
        usage = orbit(folder, "fit", file, "--dim", 2, "--job", f"roll{millions}")
        with connect(folder / "store", f"roll{millions}") as store:
            ((error,),) = store.sql("SELECT test_error / radius FROM fits").fetchall()
        yield (
            f"{millions} million points: {usage.seconds:.0f} s, relative error {error:.2g}, "
            f"driver {usage.driver:.2f} GB, other processes at most {usage.others:.2f} GB"
        )


def _heights(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Hills on a square kilometre, with waves from 500 m down to 4 m long, and like slopes."""
    generator, heights = np.random.default_rng(0), np.zeros(len(x))
    for length in np.geomspace(500, 4, 24):
        angle, phase = generator.uniform(0, 2 * np.pi, 2)
        along = x * np.cos(angle) + y * np.sin(angle)
        heights += length / 150 * np.sin(2 * np.pi * along / length + phase)
    return heights


def terrain(folder: Path) -> Iterator[str]:
    """The same ground with 1 cm of noise, scanned ever more densely: a chart to 10,000 points."""
    for millions in (5, 50):
        (tiles := folder / f"{millions}").mkdir()
        for seed in range(millions):
            generator = np.random.default_rng([millions, seed])
            x, y = generator.uniform(0, 1000, (2, 1_000_000))
            z = _heights(x, y) + generator.normal(0, 0.01, len(x))
            pq.write_table(
                pa.table({"x": x + 5e5, "y": y + 4e6, "z": z}), tiles / f"{seed}.parquet"
            )
        job = f"terrain{millions}"
        usage = orbit(folder, "fit", tiles, "--charts", 100 * millions, "--job", job)
        with connect(folder / "store", job) as store:
            ((error, p99),) = store.sql("SELECT test_error, p99_error FROM fits").fetchall()
        yield (
            f"An atlas of {millions} million points of terrain: {usage.seconds:.0f} s, held-out "
            f"error {1e3 * error:.1f} mm and {1e3 * p99:.0f} mm at the 99th percentile, "
            f"driver {usage.driver:.2f} GB, other processes at most {usage.others:.2f} GB"
        )
