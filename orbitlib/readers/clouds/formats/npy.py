"""NumPy's NPY and NPZ, read a range of rows at a time and never through pickle."""

from __future__ import annotations

import contextlib
import io
import math
import tokenize
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass, replace
from lzma import LZMAError
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy_format
from numpy.typing import NDArray

from orbitlib.files.locations import Location
from orbitlib.readers.clouds.formats import records
from orbitlib.readers.clouds.table import (
    MOST_COLUMNS,
    SAMPLE_ROWS,
    Column,
    FormatError,
    RawChunk,
    Request,
    Table,
    as_arrow,
    block_rows,
    cut,
    damaged,
    require_at_most,
    truncated,
)

_HEADER_BYTES = 10_100
_SPARSE_BYTES = 2**29
_SPARSE_COLUMN = "matrix"


@dataclass(frozen=True)
class _Array:
    shape: tuple[int, ...]
    fortran: bool
    dtype: np.dtype[Any]
    offset: int

    @classmethod
    def parse(cls, file: IO[bytes], size: int) -> _Array:
        head = io.BytesIO(file.read(min(size, _HEADER_BYTES)))
        try:
            if npy_format.read_magic(head) == (1, 0):
                shape, fortran, dtype = npy_format.read_array_header_1_0(head)
            else:
                shape, fortran, dtype = npy_format.read_array_header_2_0(head)
        except (SyntaxError, tokenize.TokenError, TypeError, RecursionError, MemoryError) as error:
            raise damaged(ValueError("its header is not that of an array")) from error
        if min(shape, default=0) < 0 or not dtype.itemsize:
            raise damaged(ValueError(f"its header gives {shape} of {dtype}"))
        needed = head.tell() + math.prod(shape) * dtype.itemsize
        if size < needed and not dtype.hasobject:
            raise truncated(f"an array of shape {shape} needs {needed} bytes, and it has {size}")
        return cls(shape, fortran, dtype, head.tell())

    @property
    def width(self) -> int:
        return math.prod(self.shape[1:])

    def read(self, file: IO[bytes], rows: range) -> NDArray[Any]:
        """Those rows, as (len(rows), width)."""

        def run(start: int, count: int) -> NDArray[Any]:
            file.seek(self.offset + start * self.dtype.itemsize)
            return np.frombuffer(file.read(count * self.dtype.itemsize), self.dtype, count)

        if self.fortran:
            starts = [column * self.shape[0] + rows.start for column in range(self.width)]
            return np.column_stack([run(start, len(rows)) for start in starts])
        return run(rows.start * self.width, len(rows) * self.width).reshape(-1, self.width)


def _parse_file(location: Location) -> _Array:
    with location.open() as file:
        array = _Array.parse(file, file.size())
    if array.dtype.hasobject:
        raise FormatError(
            "holds pickled Python objects, which are never loaded. "
            "Save it after .astype(float), or .astype(str) for labels."
        )
    return array


def _require_table(shape: tuple[int, ...]) -> None:
    if len(shape) not in (1, 2) or 0 in shape[1:] or math.prod(shape[1:]) > MOST_COLUMNS:
        raise FormatError(
            f"has shape {shape}, not (points, coordinates). Reshape or transpose it first."
        )


@dataclass(frozen=True, kw_only=True)
class NpyTable(Table):
    array: _Array

    def spans(self, rows_per_span: int) -> list[range | None]:
        return list(cut(range(self.array.shape[0]), rows_per_span))

    def blocks(self, request: Request, span: range | None) -> Iterator[RawChunk]:
        taken = [int(name) for name in request.coordinates]
        with self.location.open() as file:
            for rows in cut(span or range(self.array.shape[0]), block_rows(8 * self.array.width)):
                values = self.array.read(file, rows)
                others = {name: as_arrow(values[:, int(name)]) for name in request.attributes}
                yield RawChunk(values.take(taken, axis=1).astype(np.float64, copy=False), others)


def inspect(location: Location) -> Table:
    array = _parse_file(location)
    _require_table(array.shape)
    rows = array.shape[0]
    if array.dtype.names and array.width == 1:
        return records.binary(location, array.dtype, array.offset, rows)
    if array.dtype.kind not in "iufb":
        raise FormatError(f"holds {array.dtype}, not real numbers. Save it after .astype(float).")
    with location.open() as file:
        sample = array.read(file, range(min(rows, SAMPLE_ROWS, block_rows(8 * array.width))))
    whole = array.dtype.kind != "f"
    columns = tuple(
        Column.of_numbers(str(i), sample[:, i], whole=whole, first=i == 0)
        for i in range(array.width)
    )
    return NpyTable(location=location, columns=columns, rows=rows, numbered=True, array=array)


def vector_batches(location: Location, size: int) -> Iterator[NDArray[Any]]:
    """The values of a file that has one for each row."""
    array = _parse_file(location)
    if not array.shape or array.width != 1 or array.dtype.names:
        raise FormatError(f"has shape {array.shape}. Save one label per row, with shape (n,).")
    with location.open() as file:
        for rows in cut(range(array.shape[0]), size):
            yield array.read(file, rows)


@dataclass(frozen=True, kw_only=True)
class NpzTable(Table):
    """Each array is a column. A ZIP member is read from its start, so there is one span."""

    arrays: tuple[tuple[str, _Array], ...]

    def narrowed(self, request: Request) -> Table:
        arrays = [(name, array) for name, array in self.arrays if name in request.names]
        lengths = {array.shape[0] for _, array in arrays}
        if len(lengths) > 1:
            found = ", ".join(f"{name} has {array.shape[0]}" for name, array in arrays)
            raise FormatError(f"its arrays differ in rows: {found}. Choose ones that agree.")
        return replace(self, rows=lengths.pop())

    def exportable(self) -> list[Column]:
        rows = {name: array.shape[0] for name, array in self.arrays}
        return [column for column in super().exportable() if rows[column.name] == self.rows]

    def blocks(self, request: Request, span: range | None) -> Iterator[RawChunk]:
        arrays = {name: array for name, array in self.arrays if name in request.names}
        row_bytes = sum(array.width * max(8, array.dtype.itemsize) for array in arrays.values())
        with _archive(self.location) as archive, contextlib.ExitStack() as stack:
            members = {name: stack.enter_context(archive.open(f"{name}.npy")) for name in arrays}
            for rows in cut(range(self.rows or 0), block_rows(row_bytes)):
                yield RawChunk.of({n: a.read(members[n], rows) for n, a in arrays.items()}, request)


@dataclass(frozen=True, kw_only=True)
class SparseTable(Table):
    """A matrix of `scipy.sparse.save_npz`, whose rows are made dense a block at a time."""

    def blocks(self, request: Request, span: range | None) -> Iterator[RawChunk]:
        matrix = _sparse_matrix(self.location)
        for rows in cut(range(matrix.shape[0]), block_rows(8 * request.dimension)):
            yield RawChunk.of({_SPARSE_COLUMN: matrix[rows.start : rows.stop].toarray()}, request)


def _sparse_matrix(location: Location) -> Any:
    from scipy import sparse

    with _archive(location) as archive:
        size = sum(member.file_size for member in archive.infolist())
        require_at_most(size, _SPARSE_BYTES, "a sparse matrix")
    try:
        matrix = sparse.load_npz(io.BytesIO(location.read()))
    except (KeyError, TypeError, AttributeError, RuntimeError) as error:
        raise damaged(error) from error
    if matrix.ndim != 2 or matrix.dtype.kind not in "iufb" or matrix.shape[0] > _SPARSE_BYTES // 8:
        raise FormatError(
            f"is a sparse array of {matrix.dtype} and shape {matrix.shape}. Save a matrix of real "
            f"numbers, with at most {_SPARSE_BYTES // 8:,} rows."
        )
    if not 0 < matrix.shape[1] <= MOST_COLUMNS:
        raise FormatError(
            f"is a sparse matrix of {matrix.shape[1]:,} columns, and a point has 1 to "
            f"{MOST_COLUMNS:,} coordinates. Reduce it first, for example with TruncatedSVD."
        )
    if hasattr(matrix, "check_format"):  # SciPy's compiled code trusts the indices
        matrix.check_format()
    return matrix.tocsr()


@contextlib.contextmanager
def _archive(location: Location) -> Iterator[zipfile.ZipFile]:
    try:
        with io.BufferedReader(location.open()) as file, zipfile.ZipFile(file) as archive:
            yield archive
    except (RuntimeError, LZMAError) as error:  # such as a password, or an unknown compression
        raise damaged(error) from error


def inspect_archive(location: Location) -> Table:
    arrays, columns = {}, []
    with _archive(location) as archive:
        if {"format.npy", "shape.npy", "data.npy"} <= set(archive.namelist()):
            rows, width = _sparse_matrix(location).shape
            return SparseTable(
                location=location, columns=(Column(_SPARSE_COLUMN, "list", width),), rows=rows
            )
        for member in archive.infolist():
            if not member.filename.endswith(".npy"):
                continue
            name = member.filename.removesuffix(".npy")
            with archive.open(member) as file:
                array = _Array.parse(file, member.file_size)
                if array.shape:
                    arrays[name] = array
                    columns.append(_column(name, array, file))
    if not any(column.kind in ("number", "list") for column in columns):
        found = ", ".join(f"{name} is {a.dtype} {a.shape}" for name, a in arrays.items())
        raise FormatError(
            f"has no numeric array of shape (points, coordinates): {found or 'it is empty'}. "
            "Save one; pickled objects are never loaded."
        )
    return NpzTable(
        location=location, columns=tuple(columns), rows=None, arrays=tuple(arrays.items())
    )


def _column(name: str, array: _Array, file: IO[bytes]) -> Column:
    if array.dtype.kind in "USbM" and array.width == 1:
        return Column(name, "text")
    if array.dtype.kind not in "iuf" or len(array.shape) > 2 or not 0 < array.width <= MOST_COLUMNS:
        return Column(name, "other")
    if array.width > 1:
        return Column(name, "list", array.width)
    sample = array.read(file, range(min(array.shape[0], SAMPLE_ROWS))).ravel()
    return Column.of_numbers(name, sample, whole=array.dtype.kind != "f", first=False)
