"""Fits of large clouds: their time, memory and error."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.manifold.clouds import cloud, wide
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


def columns(folder: Path) -> Iterator[str]:
    """100,000 points of 2,048 columns on two workers, as one orbit and as an atlas."""
    np.save(file := folder / "wide.npy", wide(100_000, 2048))
    for job, options in (("orbit", ()), ("atlas", ("--charts", 128))):
        usage = orbit(folder, "fit", file, "--dim", 3, "--workers", 2, "--job", job, *options)
        with connect(folder / "store", job) as store:
            ((error, planes),) = store.sql(
                "SELECT test_error / radius, local_pca_error / radius FROM fits"
            ).fetchall()
        yield (
            f"100,000 × 2,048 as an {job}: {usage.seconds:.0f} s, relative error {error:.3f} "
            f"against local PCA's {planes:.3f}, driver {usage.driver:.2f} GB, "
            f"other processes at most {usage.others:.2f} GB"
        )


def _heights(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Hills on a square kilometre, with waves from 500 m down to 4 m long, and like slopes."""
    generator, heights = np.random.default_rng(0), np.zeros(len(x))
    for length in np.geomspace(500, 4, 24):
        angle, phase = generator.uniform(0, 2 * np.pi, 2)
        along = x * np.cos(angle) + y * np.sin(angle)
        heights += length / 150 * np.sin(2 * np.pi * along / length + phase)
    return heights


def _write_tile(tiles: Path, number: int, count: int, pile: float = 0) -> None:
    """One of 10 × 5 that make up the square kilometre, with 1 cm of noise."""
    generator, (row, column) = np.random.default_rng([count, number]), divmod(number, 10)
    across, along = generator.random((2, count))
    x, y = 100 * (column + across), 200 * (row + along)
    z = _heights(x, y) + generator.normal(0, 0.01, count)
    z += pile * np.maximum(1 - np.hypot(100 * across - 50, 200 * along - 100) / 20, 0)
    pq.write_table(pa.table({"x": x + 5e5, "y": y + 4e6, "z": z}), tiles / f"{number}.parquet")


def terrain(folder: Path, millions: int = 50) -> Iterator[str]:
    """The default fit, the night after a pile has come to one tile, and an elevation model."""
    (tiles := folder / "tiles").mkdir()
    for number in range(50):
        _write_tile(tiles, number, 20_000 * millions)
    for night in ("fitted", "with a pile of 3,351 m³ in one tile"):
        usage = orbit(folder, "fit", tiles, "--job", "terrain")
        with connect(folder / "store", "terrain") as store:
            ((rmse, charts, reused, fill),) = store.sql(
                "SELECT vertical_rmse, charts, charts_reused, (SELECT fill FROM volumes) FROM fits"
            ).fetchall()
        yield (
            f"{millions} million points of terrain, {night}: {usage.seconds:.0f} s, held-out RMSE "
            f"{1e3 * rmse:.1f} mm, {reused} of {charts} charts reused, fill {fill or 0:,.0f} m³, "
            f"driver {usage.driver:.2f} GB, other processes at most {usage.others:.2f} GB"
        )
        _write_tile(tiles, 24, 20_000 * millions, pile=8)
    dem = folder / "dem.tif"
    usage = orbit(folder, "export", folder / "store", "--output", dem, "--resolution", 0.1)
    yield (
        f"{usage.log.strip()} It took {usage.seconds:.0f} s and "
        f"{max(usage.driver, usage.others):.2f} GB, and has {dem.stat().st_size / 1e6:.0f} MB"
    )
