"""`--where`: a SQL condition on a file's columns, which DuckDB tests a block at a time."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from orbitlib.readers.clouds.table import Column, FormatError, listing

LONGEST_CONDITION = 20_000
_POSITION = "position in the block"
_SEALED: dict[str, Any] = {
    "enable_external_access": False,
    "autoinstall_known_extensions": False,
    "autoload_known_extensions": False,
    "python_enable_replacements": False,
    "threads": 1,
}


def mentioned(condition: str, columns: Sequence[Column]) -> list[str]:
    """The columns whose names occur in the condition. One too many only costs its reading."""
    text = condition.replace('""', '"').casefold()
    return [
        column.name
        for column in columns
        if column.name
        and column.kind != "other"
        and column.name.casefold() in text
        and re.search(rf"(?<!\w){re.escape(column.name.casefold())}(?!\w)", text)
    ]


def satisfied(
    condition: str, values: Mapping[str, pa.Array], count: int, columns: Sequence[Column]
) -> NDArray[np.bool_]:
    """Which of `count` rows meet the condition. As in SQL, a null meets no comparison."""
    import duckdb

    table = pa.table({n: _widened(v) for n, v in values.items()} | {_POSITION: np.arange(count)})
    try:
        with duckdb.connect(config=_SEALED) as connection:
            # Parsed as one expression, the text cannot hold a statement or a further clause.
            kept = connection.from_arrow(table).filter(duckdb.SQLExpression(f"({condition}\n)"))
            rows = kept.select(f'"{_POSITION}"').fetchnumpy()[_POSITION]
    except duckdb.Error as error:
        cause = re.sub(r"^[\w ]+ Error: ", "", str(error)).partition("\n")[0].rstrip(".!")
        cause = re.sub(r" in FROM clause| and no FROM clause", "", cause)
        names = listing([column.name for column in columns], limit=40)
        raise FormatError(f"--where: {cause}. Give a SQL condition on {names}.") from None
    is_kept = np.zeros(count, bool)
    is_kept[rows] = True
    return is_kept


def _widened(values: pa.Array) -> pa.Array:
    """The values in a wide type, with NaN as null.

    In DuckDB a sum of two bytes overflows, and NaN is greater than every number.
    """
    if pa.types.is_integer(values.type) and values.type.bit_width < 64:
        return values.cast(pa.int64())
    if pa.types.is_floating(values.type):
        values = values.cast(pa.float32()) if pa.types.is_float16(values.type) else values
        return pc.if_else(pc.is_nan(values), None, values)
    return values
