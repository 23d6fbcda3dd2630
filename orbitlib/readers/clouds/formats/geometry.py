"""GeoParquet's points, stored as WKB or as a struct of coordinates."""

from __future__ import annotations

import json
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from orbitlib.elevation import crs
from orbitlib.readers.clouds.table import SAMPLE_ROWS, FormatError

_DEFAULT_SYSTEM = "OGC:CRS84"


@dataclass(frozen=True)
class Geometry:
    """A file's primary geometry. Its coordinates become the columns `axes`, unless it has shapes
    other than points."""

    column: str
    axes: tuple[str, ...]
    crs: str | None


def geometry_of(parquet: pq.ParquetFile) -> Geometry | None:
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
        found = coordinates(batch[column], faults)
        if faults or np.isfinite(found).any():
            break
    axes = "xyz"[: np.isfinite(found).any(axis=0).sum()]
    is_taken = {name.casefold() for name in names} & set(axes)
    text = system if isinstance(system, str) else json.dumps(system) if system else ""
    return Geometry(
        column, tuple(f"{column}.{a}" if is_taken else a for a in axes), crs.normalised(text)
    )


def coordinates(shapes: pa.Array, faults: dict[int, str]) -> np.ndarray:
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
