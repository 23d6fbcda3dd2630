"""What every file format looks like to the rest of the package: a table read in blocks."""

from __future__ import annotations

import contextlib
import errno
import struct
import zipfile
import zlib
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from orbitlib.errors import InputError
from orbitlib.files.columns import list_column
from orbitlib.files.locations import Location
from orbitlib.readers.lines import LongLine

Kind = Literal["number", "list", "text", "empty", "other"]

SAMPLE_ROWS = 200
MOST_COLUMNS = 2**16
WITHHELD = "withheld, which in LAS means deleted"
NOISE = "classed as noise, which in LAS is class 7 or 18"
NO_DATA = "a no-data value, such as -9999"
DISOWNED = (WITHHELD, NOISE, NO_DATA)
"""The reasons for rejects that the file itself marks as no points, and that show no fault."""
_PASSING = (errno.EIO, errno.ESTALE, errno.ETIMEDOUT, errno.EAGAIN, errno.EHOSTUNREACH)
_BLOCK_BYTES = 16 * 2**20
_BLOCK_ROWS = 2**18
_INDEX_NAMES = {"", "#", "id", "idx", "index", "row", "unnamed: 0", "__index_level_0__"}


class FormatError(Exception):
    """What is wrong with a file, and the remedy. `naming` puts the file's name in front."""


@contextlib.contextmanager
def naming(location: Location) -> Iterator[None]:
    """Turn whatever goes wrong with a file into one line that names it."""
    try:
        yield
    except InputError:
        raise
    except (FormatError, LongLine) as error:
        raise InputError(f"{location}: {error}") from None
    except UnicodeDecodeError:
        raise InputError(f"{location}: its text is not UTF-8. Save it again as UTF-8.") from None
    except (
        OSError,
        EOFError,
        ValueError,
        pa.ArrowException,
        struct.error,
        zipfile.BadZipFile,
        zlib.error,
    ) as error:
        if _may_pass(error):
            raise
        raise InputError(f"{location}: {damaged(error)}") from error


def _may_pass(error: BaseException) -> bool:
    """Whether the storage is at fault, and not the file. pyarrow raises OSError for both."""
    if not isinstance(error, OSError):
        return False
    return (
        error.errno in _PASSING or isinstance(error, ConnectionError) or "AWS Error" in str(error)
    )


def damaged(error: BaseException) -> FormatError:
    cause = " ".join(str(error).split())[:240].rstrip(".")
    return FormatError(
        f"cannot be read ({cause}). Check that it is readable, and not truncated or damaged."
    )


def truncated(evidence: str) -> FormatError:
    return FormatError(f"is truncated: {evidence}. Copy or export it again.")


def require_at_most(size: int, limit: int, what: str) -> None:
    """Refuse a large file of a format that cannot be streamed."""
    if size > limit:
        raise FormatError(
            f"{what} is read whole, up to {limit // 2**20} MiB, and this one holds "
            f"{size / 2**20:.0f} MiB. Split it, or convert it to PLY, LAZ or Parquet."
        )


def block_rows(row_bytes: int) -> int:
    return max(1, min(_BLOCK_ROWS, _BLOCK_BYTES // max(1, row_bytes)))


@dataclass(frozen=True)
class Column:
    name: str
    kind: Kind
    width: int = 1
    """Coordinates per row; 0 for a list column that has no values."""
    counter: bool = False
    may_count: bool = False
    """It may hold point numbers, so it is a coordinate only if the user says so."""
    holds_vectors: bool = False
    """Its text, or its structs, can also be read as lists of `width` numbers."""

    @property
    def is_vector(self) -> bool:
        return self.kind == "list" or self.holds_vectors

    @classmethod
    def of_vectors(cls, name: str, kind: Kind, length: int) -> Column:
        """A column of text or structs, which holds vectors if it has a usual `length`."""
        return cls(name, kind, max(length, 1), holds_vectors=length > 1)

    @classmethod
    def of_numbers(cls, name: str, sample: NDArray[Any], *, whole: bool, first: bool) -> Column:
        """A numeric column, marked as a row counter if its name or its first values say so.

        `whole` means that it is stored or spelled as integers. Floats that count from 0 or 1 in
        the `first` column are what `np.column_stack` makes of a counter.
        """
        values = sample.astype(np.float64)
        counts = len(values) > 2 and bool((values[1:] == values[:-1] + 1).all())
        if whole:
            return cls(name, "number", counter=counts or name.casefold() in _INDEX_NAMES)
        return cls(name, "number", counter=counts and first and values[0] in (0, 1))


@dataclass(frozen=True)
class Request:
    """The columns to read, by their exact names in one file."""

    coordinates: tuple[str, ...]
    attributes: tuple[str, ...]
    dimension: int
    keeps_noise: bool = False
    """Whether noise and no-data values are read as points, as an older fit may have them."""

    @property
    def names(self) -> list[str]:
        return list(dict.fromkeys(self.coordinates + self.attributes))


@dataclass(frozen=True)
class RawChunk:
    """Consecutive rows. One that cannot be used holds a NaN, and may give a reason in `faults`."""

    points: NDArray[np.float64]
    attributes: Mapping[str, pa.Array]
    faults: Mapping[int, str] = field(default_factory=dict)

    @classmethod
    def of(cls, arrays: Any, request: Request) -> RawChunk:
        """From anything that gives a NumPy array for a column's name."""
        points = np.column_stack([np.asarray(arrays[name]) for name in request.coordinates])
        attributes = {name: as_arrow(np.asarray(arrays[name])) for name in request.attributes}
        with np.errstate(invalid="ignore"):  # of signalling NaNs
            return cls(points.astype(np.float64, copy=False), attributes)

    def without(self, rows: NDArray[np.intp], reason: str) -> RawChunk:
        self.points[rows] = np.nan
        return replace(self, faults={**self.faults, **dict.fromkeys(rows.tolist(), reason)})

    @classmethod
    def joined(cls, blocks: list[RawChunk]) -> RawChunk:
        faults: dict[int, str] = {}
        start = 0
        for block in blocks:
            faults |= {start + row: reason for row, reason in block.faults.items()}
            start += len(block.points)
        attributes = {
            name: pa.concat_arrays([block.attributes[name] for block in blocks])
            for name in blocks[0].attributes
        }
        return cls(np.concatenate([block.points for block in blocks]), attributes, faults)


def as_arrow(values: NDArray[Any]) -> pa.Array:
    """One value to a row, or a list of them."""
    if values.dtype.kind == "S":
        values = np.char.decode(values, "utf-8")
    values = values.astype(values.dtype.newbyteorder("="), copy=False)
    return pa.array(values.ravel()) if values.size == len(values) else list_column(values)


def as_text(values: NDArray[Any] | pa.Array) -> pa.Array:
    """Labels or ids as strings, null where they are NaN or empty."""
    if isinstance(values, np.ndarray):
        values = as_arrow(values)
    if pa.types.is_dictionary(values.type):
        values = values.dictionary_decode()
    text = values.cast(pa.string())
    absent = pc.equal(text, "nan" if pa.types.is_floating(values.type) else "")
    return pc.if_else(absent, None, text)


@dataclass(frozen=True, kw_only=True)
class Table(ABC):
    """What the header and first rows of a file say: enough to choose columns and to read them."""

    location: Location
    columns: tuple[Column, ...]
    rows: int | None
    numbered: bool = False
    """The file does not name its columns, so they go by their positions."""
    axes: tuple[str, ...] | None = None
    """The coordinates, where the file itself says which they are."""
    crs: str | None = None
    needs_axes: bool = False
    """The format keeps positions in x, y and z, so other columns are no cloud unless named."""

    def typed(self, name: str, values: pa.Array) -> pa.Array:
        """An attribute as numbers, if it is such a column and was read as text."""
        return values

    def exportable(self) -> list[Column]:
        plain = [column for column in self.columns if column.name and column.kind != "other"]
        return [column for column in plain if column.kind == "text" or 0 < column.width <= 3]

    def narrowed(self, request: Request) -> Table:
        """The table to read those columns from, after any checks that depend on them."""
        return self

    def spans(self, rows_per_span: int) -> list[range | None]:
        """Ranges of rows that can be read independently; `None` is the whole file."""
        return [None]

    @abstractmethod
    def blocks(self, request: Request, span: range | None) -> Iterator[RawChunk]:
        """Every row of the span, in order."""


def cut(rows: range, size: int) -> Iterator[range]:
    return (rows[start : start + size] for start in range(0, len(rows), size))


def listing(names: Sequence[str], limit: int = 8) -> str:
    shown = [" ".join(name.split()) or "(unnamed)" for name in names]
    if len(shown) > limit:
        return f"{', '.join(shown[: limit - 2])}, ..., {shown[-1]} ({len(shown)} columns)"
    return ", ".join(shown)
