"""Whether a table ends in a spreadsheet's rows of sums or means, which are no points."""

import re
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

_NAME = re.compile(r"(grand |sub)?totals?:?|sum|summe|gesamt|mean|average", re.IGNORECASE)
_MOST_ROWS = 3
_ROWS_WITHOUT_CHANCE = 8
"""In a shorter table, a point may be the sum of the others by chance."""


@dataclass(frozen=True)
class Tally:
    """The count and the sums of the complete rows so far, and the latest of those rows."""

    count: int = 0
    sums: NDArray[np.float64] | float = 0.0
    recent: NDArray[np.float64] | None = None

    def plus(self, points: NDArray[np.float64]) -> "Tally":
        if not np.isfinite(points).all():
            points = points[np.isfinite(points).all(axis=1)]
        recent = points[-200:] if self.recent is None else np.vstack([self.recent, points[-200:]])
        sums = self.sums + np.einsum("ij->j", points)
        return Tally(self.count + len(points), sums, recent[-200:])

    def is_summed_up_by(self, point: NDArray[np.float64], is_named: bool) -> bool:
        """A sum needs no name. A mean lies among the points, so it must also be called one."""
        if self.recent is None or self.count < 2:
            return False
        low, high = self.recent.min(axis=0), self.recent.max(axis=0)
        beyond = np.maximum(low - point, point - high)
        is_sum = np.allclose(point, self.sums, 1e-5, (high - low) / 100)
        if not is_named:
            is_far = bool((beyond > high - low).any())
            return is_sum and is_far and self.count >= _ROWS_WITHOUT_CHANCE
        is_mean = np.allclose(point, self.sums / self.count, 0, (high - low) / 100)
        # A spreadsheet also adds up the rows that are incomplete, or have since been removed.
        is_large = self.count >= _ROWS_WITHOUT_CHANCE and (beyond > 2 * (high - low)).all()
        return is_sum or is_mean or bool(is_large)


def closing_totals(above: Tally, points: NDArray[np.float64], rows: list[list[str]]) -> range:
    """Which of a file's last rows sum up all that come before them."""
    for start in range(max(len(rows) - _MOST_ROWS, 0), len(rows)):
        tally = above.plus(points[:start])
        earlier = {cell for row in rows[:start] for cell in row}
        is_named = [any(map(_NAME.fullmatch, set(row) - earlier)) for row in rows[start:]]
        with np.errstate(all="ignore"):
            if all(map(tally.is_summed_up_by, points[start:], is_named)):
                return range(start, len(rows))
    return range(0)
