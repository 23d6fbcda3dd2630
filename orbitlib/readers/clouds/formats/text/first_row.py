"""Whether a first row of numbers is a point, or names the columns, as `0,1,2` does for pandas."""

from __future__ import annotations

import numpy as np

from orbitlib.readers.clouds.formats.text.sample import Row, Sample
from orbitlib.readers.clouds.formats.text.spelling import is_number, is_whole, value_of
from orbitlib.readers.clouds.formats.text.stream import SPACES
from orbitlib.readers.clouds.table import FormatError

_TEXT_NAMES = {"id", "name", "label", "class", "sample", "target", "species", "category"}


def names_columns(first: Row, sample: Sample, numeric: list[int]) -> bool:
    """Judge the row by the numbers below it, and refuse where those leave it open."""
    held = [i for i in numeric if is_number(first.cells[i])]
    below = [row.cells for row in sample.body if row.start > first.start]
    complete = [row for row in below if all(np.isfinite(value_of(row[i])) for i in held)]
    if len(held) < 2 or not complete:
        return False
    spelt = [[row[i] for i in held] for row in (first.cells, *complete)]
    values = np.array([list(map(value_of, row)) for row in spelt])
    wholes = np.array([list(map(is_whole, row)) for row in spelt])
    if sample.delimiter != SPACES and spelt[0] == [str(n) for n in range(len(held))]:
        is_rounded = all(len(cell.lstrip("-0.")) <= 7 for row in spelt for cell in row)
        verdict = not first.cells[0] or _are_positions(values, wholes, is_rounded)
    else:
        words = {cell for cell in first.cells if cell.casefold() in _TEXT_NAMES}
        verdict = _are_names(values, wholes, bool(words.difference(*below)))
    if verdict is None:
        raise FormatError(
            f'line {first.start + 1}, "{" ".join(",".join(first.cells).split())[:40]}", may name '
            "the columns or be a point. Pass --header or --no-header."
        )
    return verdict


def _lies_apart(values: np.ndarray, spreads: float) -> np.ndarray:
    """For each column, whether the first row lies that many spreads beyond the others."""
    low, high = values[1:].min(axis=0), values[1:].max(axis=0)
    return np.maximum(low - values[0], values[0] - high) > spreads * (high - low)


def _are_positions(values: np.ndarray, wholes: np.ndarray, is_rounded: bool) -> bool | None:
    """Whether a first row 0, 1, 2, … is pandas' header; None if it may as well be a point."""
    with_points = ~wholes[1:].any(axis=0)
    # A writer that spells seven as 7.0 would not have begun with 0, and one that mixes 7 with 7.5
    # in a column is not pandas.
    if values.shape[1] > 4 or (values[1:, with_points] % 1 == 0).any():
        return True
    if (~with_points & ~wholes[1:].all(axis=0)).any():
        return False
    step = np.abs(np.diff(values[1:], axis=0)).max(axis=0, initial=0)
    is_ordered = (4 * step < np.ptp(values[1:], axis=0)).any()
    if is_ordered and (np.abs(values[1] - values[0]) <= 2 * step).all():
        return False if is_rounded else None
    is_unlike = with_points.any() and (values.shape[1] > 2 or not is_rounded)
    return True if is_unlike or (len(values) > 8 and _lies_apart(values, 1).any()) else None


def _are_names(values: np.ndarray, wholes: np.ndarray, has_heading: bool) -> bool | None:
    """Whether numbers such as wavelengths or years are names; None if they may be a point.

    `has_heading` says that a word such as `sample` stands beside them, and in no other row.
    """
    steps = np.diff(values[0])
    is_ordered = (steps > 0).all() or (steps < 0).all()
    is_apart = len(values) > 2 and _lies_apart(values, 10).all()
    is_unlike = wholes[0].all() and not wholes[1:].all(axis=0).any()
    if not has_heading:
        return None if is_ordered and is_apart and (is_unlike or len(steps) > 6) else False
    if is_apart or is_unlike or (is_ordered and len(steps) > 6):
        return True
    return None if is_ordered else False
