"""A run's points with their errors, joined to their own rows of the input, a batch at a time."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from orbitlib.elevation import crs, reprojection
from orbitlib.errors import InputError
from orbitlib.manifold.splits import SPLITS
from orbitlib.readers.clouds import CloudPlan, Piece, plan_cloud, read_piece
from orbitlib.readers.clouds.headings import spatial_axes
from orbitlib.readers.clouds.plan import stamp_of
from orbitlib.store.layout import Run, Store
from orbitlib.store.notes import as_last_seen
from orbitlib.store.parts import read_part
from orbitlib.store.schemas import conform
from orbitlib.store.summaries import run_rows

_RESULTS = (
    "error",
    "cross_fitted_error",
    "signed_error",
    "dz",
    "covered",
    "chart",
    "split",
    "label",
    "id",
    "nearest_class",
)
_SPLIT_CODES = (*SPLITS, "applied")
_log = logging.getLogger("orbitlib")


@dataclass(frozen=True)
class Statistics:
    """What a first pass over the points finds, for a file's header.

    `ranges` has the least and greatest of each column of numbers, and `fractional` names those that
    hold anything but whole numbers.
    """

    count: int
    schema: pa.Schema
    ranges: dict[str, tuple[float, float]]
    fractional: set[str]


class Points:
    """The points as tables whose first columns are the `axes`.

    `plan` reads the input's own attributes, and is None if the input is gone.
    """

    def __init__(self, store: Store, run: Run) -> None:
        self._run, self._parts = as_last_seen(store, run), store.parts("points", run)
        if not self._parts:
            raise InputError(
                f'Job "{run.job}" stored no points. Run it again with --points errors.'
            )
        fit = run_rows(store, "fits", run).head(1).to_pylist()[0]
        self._has_coordinates = run.settings.get("points", "full") == "full"
        self._working: str | None = fit["crs"]
        self.crs: str | None = fit["input_crs"] or fit["crs"]
        self.plan = self._input(fit["columns"])
        first = None if self.plan else read_part(self._parts[0], ["coordinates"])[0][0]
        width = self.plan.dimension if self.plan else len(first or ())
        self.axes: list[str] = fit["columns"]
        if len(self.axes) != width:
            self.axes = [f"{self.axes[0]}_{number}" for number in range(width)]
        by_name = spatial_axes(self.axes, [1] * width)
        self._placed = self.plan.pieces[0].choice.axes if self.plan else by_name

    def _input(self, columns: list[str]) -> CloudPlan | None:
        settings, plan = self._run.settings, None
        try:
            plan = plan_cloud(
                settings["clouds"],
                columns,
                labels=settings.get("labels"),
                header=settings.get("header"),
                crs=settings.get("crs"),
            )
            own = plan.pieces[0].system
            plan = plan.converted(self.crs if crs.differ(own, self.crs) else own)
        except InputError as error:
            if not self._has_coordinates:
                raise InputError(
                    f"{error} The job stored no coordinates, so it needs its input."
                ) from None
            if settings["clouds"]:
                _log.warning("The input's attributes are left out: %s", error)
        if plan and not self._has_coordinates and stamp_of(plan) != self._run.input_stamp:
            raise self._changed("Its input")
        return plan

    def _changed(self, what: str) -> InputError:
        job = self._run.job
        return InputError(f'{what} has changed since job "{job}" ran. Run the job again first.')

    @cached_property
    def statistics(self) -> Statistics:
        count, schemas, ranges, fractional = 0, [], dict[str, tuple[float, float]](), set()
        for table in self._tables():
            count += len(table)
            schemas += [table.schema] * (table.schema not in schemas)
            for name, column in zip(table.column_names, table.columns, strict=True):
                if is_number(column.type):
                    values = column.to_numpy()
                    low, high = ranges.get(name, (np.inf, -np.inf))
                    ranges[name] = (min(low, values.min().item()), max(high, values.max().item()))
                    if values.dtype.kind == "f" and not (np.floor(values) == values).all():
                        fractional.add(name)
        names = dict.fromkeys(name for schema in schemas for name in schema.names)
        fields = [_common([s.field(name) for s in schemas if name in s.names]) for name in names]
        fractional |= {name for name in names if any(name not in s.names for s in schemas)}
        return Statistics(count, pa.schema(fields), ranges, fractional)

    def __iter__(self) -> Iterator[pa.Table]:
        """The tables, under one schema. A column that only some files have is null in the rest."""
        return (conform(table, self.statistics.schema) for table in self._tables())

    def _tables(self) -> Iterator[pa.Table]:
        wanted = ["source", "row", "coordinates", *_RESULTS]
        parts = (read_part(part, wanted) for part in self._parts)
        for source, own in groupby(parts, lambda part: part["source"][0].as_py()):
            pieces = [p for p in self.plan.pieces if p.file.name == source] if self.plan else []
            rows = _Rows(pieces)
            for batch in (b for part in own for b in part.to_batches(2**16)):
                stored = batch["coordinates"].flatten().to_numpy().reshape(len(batch), -1)
                if not self.plan:
                    own_system = reprojection.convert(stored, self._working, self.crs, self._placed)
                    yield self._joined(batch, own_system, {})
                    continue
                found = rows.take(batch["row"].to_numpy())
                if found is None or (self._has_coordinates and not self._agree(found[0], stored)):
                    raise self._changed(source)
                yield self._joined(batch, *found)

    def _agree(self, read: np.ndarray, stored: np.ndarray) -> bool:
        converted = reprojection.convert(read, self.crs, self._working, self._placed)
        rounding = 0 if self.crs == self._working and not self._run.settings.get("crs") else 1e-5
        return read.shape == stored.shape and np.allclose(converted, stored, 0, rounding)

    def _joined(
        self, results: pa.RecordBatch, points: np.ndarray, attributes: dict[str, pa.Array]
    ) -> pa.Table:
        columns = dict(zip(self.axes, map(pa.array, points.T), strict=True))
        # A label or an id that is a column of the input is there under its own name.
        known = {name.casefold() for name in attributes}
        repeated = [
            n for n in ("label", "id") if str(self._run.settings.get(n)).casefold() in known
        ]
        names = [n for n in _RESULTS if n in results.schema.names and n not in repeated]
        names = [n for n in names if n == "error" or results[n].null_count < len(results)]
        for name, values in attributes.items():
            while name in names or name in columns:
                name = f"input_{name}"
            columns |= _plain(name, values)
        for name in names:
            columns |= _plain(name, results[name])
        return pa.table(columns)


class _Rows:
    """Reads chosen rows of an input file in one pass, so they must be taken in rising order."""

    def __init__(self, pieces: list[Piece]) -> None:
        self._chunks = (c for piece in pieces for c in read_piece(piece.with_all_attributes()))
        self._chunk = next(self._chunks, None)

    def take(self, rows: np.ndarray) -> tuple[np.ndarray, dict[str, pa.Array]] | None:
        """The coordinates and attributes of these rows, or None if one of them is not there."""
        points, tables = [], []
        while len(rows):
            if (chunk := self._chunk) is None:
                return None
            end = np.searchsorted(rows, chunk.rows.max(initial=-1), "right")
            here, rows = rows[:end], rows[end:]
            if not np.array_equal(chunk.rows[at := np.searchsorted(chunk.rows, here)], here):
                return None
            points.append(chunk.points[at])
            tables.append(pa.table({name: v.take(at) for name, v in chunk.attributes.items()}))
            self._chunk = next(self._chunks, None) if len(rows) else chunk
        joined = pa.concat_tables(tables, promote_options="permissive")
        return np.concatenate(points), {n: joined[n].combine_chunks() for n in joined.column_names}


def is_number(kind: pa.DataType) -> bool:
    return bool(pa.types.is_integer(kind) or pa.types.is_floating(kind))


def _plain(name: str, values: pa.Array) -> dict[str, pa.Array]:
    """An attribute as columns of numbers or of text; a list gives one for each item."""
    values = getattr(values, "storage", values)
    kind = values.type
    if pa.types.is_nested(kind):
        width = pc.max(pc.list_value_length(values)).as_py() or 0
        lists = pc.if_else(pc.equal(pc.list_value_length(values), width), values, None)
        items = [_plain(f"{name}_{n}", pc.list_element(lists, n)) for n in range(width)]
        return {key: column for item in items for key, column in item.items()}
    if pa.types.is_boolean(kind):
        return {name: values.cast(pa.uint8())}
    if pa.types.is_decimal(kind) or pa.types.is_float16(kind):
        return {name: values.cast(pa.float64())}
    if "binary" in str(kind):
        return {}
    return {name: values if is_number(kind) else values.cast(pa.string())}


def _common(fields: list[pa.Field]) -> pa.Field:
    if all(is_number(field.type) for field in fields):
        kinds = [field.type.to_pandas_dtype() for field in fields]
        return fields[0].with_type(pa.from_numpy_dtype(np.result_type(*kinds)))
    return fields[0].with_type(pa.string())


def numeric_types(points: Points) -> dict[str, np.dtype]:
    """The columns that a format without text can hold. One with gaps needs floats, for NaN."""
    statistics, types, texts = points.statistics, dict[str, np.dtype](), []
    for field in statistics.schema:
        if field.name == "split":
            types["split"] = np.dtype(np.uint8)
        elif not is_number(field.type):
            texts.append(field.name)
        elif field.name in statistics.fractional and pa.types.is_integer(field.type):
            types[field.name] = np.dtype(np.float64)
        else:
            kind = np.int32 if field.name == "chart" else field.type.to_pandas_dtype()
            types[field.name] = np.dtype(kind)
    if texts:
        _log.warning(
            "This format holds no text, so %s is left out. CSV keeps it.", ", ".join(texts)
        )
    return types


def numbers_of(table: pa.Table, name: str) -> np.ndarray:
    column = pc.index_in(table[name], pa.array(_SPLIT_CODES)) if name == "split" else table[name]
    return np.asarray(column.to_numpy())
