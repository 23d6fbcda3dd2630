"""A seeded sample of a run's points, in memory that does not grow with the cloud."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from orbitlib.files.locations import Location
from orbitlib.store.parts import opened
from orbitlib.store.schemas import SCHEMAS, conform
from orbitlib.verdict.files import SCANNED_VALUES

_NAMES = ("fit_id", "source", "row", "label", "coordinates", "times", "error", "chart")
_SCHEMA = pa.schema([SCHEMAS["points"].field(name) for name in _NAMES])
_BATCH_VALUES = 2**21


@dataclass(frozen=True)
class Sample:
    """Rows whose `draw` is below a rate are a uniform sample at that rate; outliers are extra."""

    rows: pa.Table
    draws: np.ndarray
    parts_read: int
    parts: int


def sample_points(
    parts: list[Location],
    values: int,
    width: int,
    rate: float,
    fit_rates: Mapping[str, float],
    outlying: float,
) -> Sample:
    """Keep `rate` of all points, more of some fits, and those whose error is above `outlying`.

    A cloud of more than `SCANNED_VALUES` coordinates is read from evenly spaced parts only.
    """
    chosen = parts[:: max(1, math.ceil(values / SCANNED_VALUES))]
    share = len(chosen) / len(parts) if parts else 1.0
    generator = np.random.default_rng(0)
    ids = pa.array(list(fit_rates), pa.string())
    rates = np.maximum([*fit_rates.values(), rate], rate)
    kept, draws = [_SCHEMA.empty_table()], [np.empty(0)]
    for batch in _batches(chosen, max(1, _BATCH_VALUES // width)):
        draw = generator.random(len(batch)) * share
        fit = pc.index_in(batch["fit_id"], ids).fill_null(len(ids)).to_numpy()
        error = batch["error"].to_numpy()
        wanted = (draw < rates[fit]) | (np.isfinite(error) & (error > outlying))
        rows = np.flatnonzero(wanted & batch["coordinates"].is_valid().to_numpy())
        kept.append(batch.take(rows))
        draws.append(draw[rows])
    return Sample(pa.concat_tables(kept), np.concatenate(draws), len(chosen), len(parts))


def _batches(parts: list[Location], size: int) -> Iterator[pa.Table]:
    for part in parts:
        with opened(part) as parquet:
            names = [name for name in _NAMES if name in parquet.schema_arrow.names]
            for batch in parquet.iter_batches(size, columns=names):
                yield conform(pa.Table.from_batches([batch]), _SCHEMA)


def matrix_of(lists: pa.ChunkedArray, width: int) -> np.ndarray:
    """The first `width` entries of each list, with NaN for those that are missing."""
    padded = pc.list_slice(lists, 0, width, return_fixed_size_list=True).combine_chunks()
    matrix = np.full((len(lists), width), np.nan)
    present = padded.is_valid().to_numpy(zero_copy_only=False)
    matrix[present] = padded.flatten().to_numpy(zero_copy_only=False).reshape(-1, width)
    return matrix
