"""Columns that hold a vector in each row: as a list, as text, or as a struct."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from orbitlib.readers.clouds.headings import in_map_order
from orbitlib.readers.clouds.table import MOST_COLUMNS, FormatError

_BRACKETED = re.compile(r"(?!.*[\])}]\s*[;|])(array|tensor|POINT ?Z? ?)?[\[({].*[\])}]", re.DOTALL)
# These two are read by both `re` and Arrow.
_PUNCTUATION = r"np\.\w+|array|tensor|POINT ?Z?|(dtype|device|grad_fn)=[^,)]*|[\[\](){},;|]"
_NUMBER = r"(?i:[-+]?(?:(?:\d+(?:\.\d*)?|\.\d+)(?:e[-+]?\d+)?|nan|inf|infinity))"
_ELLIPSIS = "..."
_SPARK_FIELDS = ["type", "size", "indices", "values"]


def is_bracketed(cell: str) -> bool:
    """Whether it is one thing in brackets, and not several fields that were left undivided."""
    return _BRACKETED.fullmatch(cell) is not None


def length_of(cell: str) -> int:
    """How many numbers a vector has that JSON, NumPy, torch or `join` wrote, or else 0."""
    if not is_bracketed(cell) and not re.match(r"[-+]?\.?\d", cell):
        return 0
    items = re.sub(_PUNCTUATION, " ", cell).split()
    if not all(item == _ELLIPSIS or re.fullmatch(_NUMBER, item) for item in items):
        return 0
    if is_bracketed(cell):
        return len(items)
    # Without brackets, it must not pass for a telephone number, or a number in groups of digits.
    is_long = len(items) > 4 or sum("." in item for item in items) > 1
    return len(items) if is_long and not any(re.match(r"0\d", item) for item in items) else 0


def usual_length(cells: Iterable[str]) -> int:
    """The length of the vectors in a sample of text, or 0 unless most have the same."""
    lengths = Counter(map(length_of, cells))
    length, count = lengths.most_common(1)[0] if lengths else (0, 0)
    return length if length > 1 and 2 * count > lengths.total() else 0


def is_numeric(kind: pa.DataType) -> bool:
    return pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_decimal(kind)


def is_list(kind: pa.DataType) -> bool:
    return isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType)


def as_floats(values: pa.Array) -> NDArray[np.float64]:
    return values.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)


def lengths_of(lists: pa.Array) -> NDArray[np.int64]:
    return pc.list_value_length(lists).fill_null(0).to_numpy()


def as_matrix(values: pa.Array, name: str, width: int, faults: dict[int, str]) -> np.ndarray:
    """A column of vectors as (rows, width), with NaN for nulls and for those of another length."""
    if len(found := lists_in(values, name)) != 1:
        raise FormatError(f'column "{name}" holds several lists in a row. Give each a column.')
    lengths = lengths_of(found[0])
    fits = lengths == width
    for row in np.flatnonzero(~fits & (lengths > 0)).tolist():
        faults[row] = f"list of {lengths[row]} numbers, not {width}"
    matrix = np.full((len(values), width), np.nan)
    matrix[fits] = as_floats(found[0].filter(fits).flatten()).reshape(-1, width)
    return matrix


def lists_in(values: pa.Array, name: str) -> list[pa.Array]:
    """Each array of lists of numbers that a column holds, at any depth."""
    values = getattr(values, "storage", values)
    kind = values.type
    if pa.types.is_dictionary(kind):
        return lists_in(values.dictionary_decode(), name)
    if pa.types.is_string(kind) or pa.types.is_large_string(kind):
        return [_parsed(values, name)]
    if is_list(kind) and is_numeric(kind.value_type):
        return [values]
    if is_list(kind) and is_list(kind.value_type):  # such as a model's output of shape (1, d)
        rows = _starts(lengths_of(values))
        return [
            pa.LargeListArray.from_arrays(_starts(lengths_of(inner))[rows], inner.flatten())
            for inner in lists_in(values.flatten(), name)
        ]
    if not pa.types.is_struct(kind):
        return []
    fields = dict(zip(kind.names, values.flatten(), strict=True))
    if kind.names == _SPARK_FIELDS:
        return [_from_spark(*(fields[each] for each in _SPARK_FIELDS[1:]))]
    nested = [field for field in fields.values() if pa.types.is_nested(field.type)]
    if found := [lists for field in nested for lists in lists_in(field, name)]:
        return found
    numbers = in_map_order([each for each, field in fields.items() if is_numeric(field.type)])
    if len(numbers) < 2:
        return []
    matrix = np.column_stack([as_floats(fields[each]) for each in numbers])
    return [pa.FixedSizeListArray.from_arrays(matrix.ravel(), len(numbers))]


def _starts(lengths: np.ndarray) -> np.ndarray:
    return np.concatenate([[0], np.cumsum(lengths)])


def _parsed(texts: pa.Array, name: str) -> pa.Array:
    """Null where a text is no list of numbers."""
    bare = pc.ascii_trim_whitespace(pc.replace_substring_regex(texts, _PUNCTUATION, " "))
    if pc.any(pc.match_substring_regex(bare, r"\s\.\.\.\s+[-+]?\d")).as_py():
        raise FormatError(
            f'the vectors in column "{name}" were cut short with "{_ELLIPSIS}" when they were '
            "printed. Save them with .tolist(), or as Parquet."
        )
    is_vector = pc.match_substring_regex(bare, rf"^{_NUMBER}(\s+{_NUMBER})*$")
    return pc.ascii_split_whitespace(pc.if_else(is_vector, bare, None)).cast(pa.list_(pa.float64()))


def _from_spark(sizes: pa.Array, indices: pa.Array, values: pa.Array) -> pa.Array:
    """Spark ML's vectors. A dense one has only values, and a sparse one their places too."""
    is_sparse = sizes.is_valid().to_numpy(zero_copy_only=False)
    lengths = np.where(is_sparse, sizes.fill_null(0), lengths_of(values))
    if lengths.max(initial=0) > MOST_COLUMNS:
        return pa.nulls(len(sizes), values.type)
    starts = _starts(lengths)
    rows = np.repeat(np.arange(len(lengths)), lengths_of(values))
    places = np.arange(len(rows)) - np.searchsorted(rows, rows)
    places[is_sparse[rows]] = indices.filter(is_sparse).flatten()
    if ((places < 0) | (places >= lengths[rows])).any():
        raise ValueError("a sparse vector has an index beyond its size")
    dense = np.zeros(starts[-1])
    dense[starts[rows] + places] = as_floats(values.flatten())
    return pa.LargeListArray.from_arrays(starts, dense)
