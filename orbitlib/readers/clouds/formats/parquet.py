"""Parquet, with the coordinates in columns, in a list column or as GeoParquet's points."""

from __future__ import annotations

import json
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate
from urllib.parse import unquote

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from orbitlib.elevation import crs
from orbitlib.files.locations import Location
from orbitlib.readers.clouds.formats import vectors
from orbitlib.readers.clouds.table import (
    SAMPLE_ROWS,
    Column,
    FormatError,
    RawChunk,
    Request,
    Table,
    as_arrow,
    block_rows,
    truncated,
)

_DEFAULT_SYSTEM = "OGC:CRS84"


@dataclass(frozen=True)
class Geometry:
    """A file's primary geometry. Its coordinates become the columns `axes`, unless it has shapes
    other than points."""

    column: str
    axes: tuple[str, ...]
    crs: str | None


@dataclass(frozen=True, kw_only=True)
class ParquetTable(Table):
    group_starts: tuple[int, ...]
    """The first row of each row group, and then the number of rows."""
    partitions: tuple[tuple[str, str | None], ...]
    geometry: Geometry | None

    def spans(self, rows_per_span: int) -> list[range | None]:
        spans: list[range] = []
        for start, stop in zip(self.group_starts, self.group_starts[1:], strict=False):
            if spans and stop - spans[-1].start <= rows_per_span:
                spans[-1] = range(spans[-1].start, stop)
            elif stop > start:
                spans.append(range(start, stop))
        return list(spans)

    def blocks(self, request: Request, span: range | None) -> Iterator[RawChunk]:
        groups = [i for i, row in enumerate(self.group_starts[:-1]) if span is None or row in span]
        constants, geometry = dict(self.partitions), self.geometry
        columns = {column.name: column for column in self.columns}
        axes = [name for name in self.axes or () if name in request.names]
        stored = [name for name in request.names if name not in constants and name not in axes]
        stored += [geometry.column] if geometry and axes else []
        with self.location.open() as file:
            size = block_rows(8 * max(request.dimension, len(stored)))
            for batch in _open(file).iter_batches(size, groups, stored, use_threads=False):
                faults: dict[int, str] = {}
                values = dict(zip(batch.schema.names, batch.columns, strict=True))
                for name in constants.keys() & set(request.attributes):
                    values[name] = pa.repeat(pa.scalar(constants[name], pa.string()), len(batch))
                if geometry and axes:
                    places = _coordinates(values[geometry.column], faults).T
                    values |= dict(zip(geometry.axes, map(as_arrow, places), strict=False))
                if all(columns[name].width for name in request.coordinates):
                    parts = [_matrix(values[n], columns[n], faults) for n in request.coordinates]
                    points = np.hstack(parts)
                else:
                    points = np.full((len(batch), request.dimension), np.nan)
                yield RawChunk(points, {name: values[name] for name in request.attributes}, faults)


def inspect(location: Location) -> Table:
    with location.open() as file:
        parquet = _open(file)
        schema, metadata = parquet.schema_arrow, parquet.metadata
        sizes = [metadata.row_group(i).num_rows for i in range(metadata.num_row_groups)]
        columns = _columns(parquet) if metadata.num_rows else []
        geometry = _geometry_of(parquet) if metadata.num_rows else None
    if geometry:
        columns = [c for c in columns if c.name != geometry.column]
        columns = [*(Column(name, "number") for name in geometry.axes), *columns]
    partitions = {k: v for k, v in _partitions(location).items() if k not in schema.names}
    return ParquetTable(
        location=location,
        columns=(*columns, *(Column(name, "text") for name in partitions)),
        rows=metadata.num_rows,
        axes=geometry.axes if geometry else None,
        crs=geometry.crs if geometry else None,
        group_starts=tuple(accumulate(sizes, initial=0)),
        partitions=tuple(partitions.items()),
        geometry=geometry,
    )


def _open(file: pa.NativeFile) -> pq.ParquetFile:
    # Without these two settings a whole row group is fetched at once, however large it is.
    return pq.ParquetFile(file, pre_buffer=False, buffer_size=2**18)


def _partitions(location: Location) -> dict[str, str | None]:
    """Columns that a Hive layout keeps in folder names, as in `class=oak/part-0.parquet`."""
    pairs = [part.split("=", 1) for part in location.parent.path.split("/") if "=" in part]
    return {
        unquote(key): None if value == "__HIVE_DEFAULT_PARTITION__" else unquote(value)
        for key, value in pairs
    }


def _columns(parquet: pq.ParquetFile) -> list[Column]:
    schema = parquet.schema_arrow
    index = (schema.pandas_metadata or {}).get("index_columns", [])
    # Only these can be row counters or vectors as text, and there may be thousands of others.
    texts = [f.name for f in schema if "string" in str(f.type) and not pa.types.is_nested(f.type)]
    suspects = [f.name for f in schema if pa.types.is_integer(f.type)] + schema.names[:1] + texts
    batches = parquet.iter_batches(SAMPLE_ROWS, columns=list(dict.fromkeys(suspects)))
    if (sample := next(batches, None)) is None:
        raise truncated("it promises rows, and holds none")
    sampled = dict(zip(sample.schema.names, sample.columns, strict=True))
    columns = []
    for position, field in enumerate(schema):
        name, kind = field.name, getattr(field.type, "storage_type", field.type)
        if vectors.is_numeric(kind) and name in index:
            columns.append(Column(name, "number", counter=True))
        elif vectors.is_numeric(kind):
            values = vectors.as_floats(sampled[name]) if name in sampled else np.empty(0)
            whole = pa.types.is_integer(kind)
            columns.append(Column.of_numbers(name, values, whole=whole, first=position == 0))
        elif vectors.is_list(kind) and vectors.is_numeric(kind.value_type):
            columns.append(Column(name, "list", _usual_length(parquet, name)))
        elif pa.types.is_nested(kind):
            columns.append(Column.of_vectors(name, "other", _usual_length(parquet, name)))
        else:
            cells = filter(None, sampled[name].to_pylist()) if name in texts else ()
            columns.append(Column.of_vectors(name, "text", vectors.usual_length(cells)))
    return columns


def _usual_length(parquet: pq.ParquetFile, name: str) -> int:
    for batch in parquet.iter_batches(SAMPLE_ROWS, columns=[name], use_threads=False):
        if not (found := vectors.lists_in(batch[name], name)):
            break
        lengths = np.max([vectors.lengths_of(lists) for lists in found], axis=0)
        if lengths.any():
            return int(np.bincount(lengths[lengths > 0]).argmax())
    return 0


def _matrix(values: pa.Array, column: Column, faults: dict[int, str]) -> NDArray[np.float64]:
    if column.is_vector:
        return vectors.as_matrix(values, column.name, column.width, faults)
    return vectors.as_floats(getattr(values, "storage", values))[:, None]


def _geometry_of(parquet: pq.ParquetFile) -> Geometry | None:
    names = parquet.schema_arrow.names
    if described := (parquet.metadata.metadata or {}).get(b"geo"):
        try:
            column = (geo := json.loads(described))["primary_column"]
            system = geo["columns"][column].get("crs", _DEFAULT_SYSTEM)
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            raise FormatError("its GeoParquet metadata is damaged. Export it again.") from None
    else:  # Parquet has geometry types of its own too
        types = {c.path: json.loads(c.logical_type.to_json()) for c in parquet.schema}
        column = next((n for n, t in types.items() if t["Type"] in ("Geometry", "Geography")), None)
        system = column and types[column].get("crs", _DEFAULT_SYSTEM)
    if column not in names:
        return None
    found, faults = np.empty((0, 3)), dict[int, str]()
    for batch in parquet.iter_batches(SAMPLE_ROWS, columns=[column], use_threads=False):
        found = _coordinates(batch[column], faults)
        if faults or np.isfinite(found).any():
            break
    axes = "xyz"[: np.isfinite(found).any(axis=0).sum()]
    is_taken = {name.casefold() for name in names} & set(axes)
    text = system if isinstance(system, str) else json.dumps(system) if system else ""
    return Geometry(
        column, tuple(f"{column}.{a}" if is_taken else a for a in axes), crs.normalised(text)
    )


def _coordinates(shapes: pa.Array, faults: dict[int, str]) -> np.ndarray:
    """Coordinates (n, 3), with NaN for a missing one. `faults` gets each shape but a point."""
    import shapely

    shapes = getattr(shapes, "storage", shapes)
    found = np.full((len(shapes), 3), np.nan)
    if pa.types.is_struct(shapes.type):
        for field, values in zip(shapes.type, shapes.flatten(), strict=True):
            if field.name in ("x", "y", "z"):
                found[:, "xyz".index(field.name)] = values.to_numpy(zero_copy_only=False)
    elif pa.types.is_nested(shapes.type) or pa.types.is_primitive(shapes.type):
        faults |= dict.fromkeys(range(len(shapes)), "its geometry is not a point")
    else:
        parsed = shapely.from_wkb(shapes.to_numpy(zero_copy_only=False), on_invalid="ignore")
        is_point = shapely.get_num_coordinates(parsed) == 1
        found[is_point] = shapely.get_coordinates(parsed[is_point], include_z=True)
        for row in np.flatnonzero(shapely.get_num_coordinates(parsed) > 1).tolist():
            faults[row] = f"its geometry is a {parsed[row].geom_type}, not a point"
    return found
