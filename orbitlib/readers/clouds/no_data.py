"""The numbers that grids and instruments write where they have no height."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from orbitlib.readers.clouds.table import NO_DATA, RawChunk

_NINES = [nines + rest for nines in (999, 9999, 99_999, 999_999) for rest in (0, 0.9, 0.99, 0.999)]
_MARKERS = np.array([*np.negative(_NINES), *_NINES[4:], -32_768, -32_767, 32_767, -(2**31)])
_HUGE = 1e30
"""Beyond it lie the ends of float32 and float64, netCDF's fill value and Surfer's blank."""


def without_no_data(block: RawChunk, axes: Sequence[int]) -> RawChunk:
    """The block without the points of a survey that have such a marker for a coordinate.

    A marker stands apart. Where other values come within 1% of it, as on a summit of 9,999 ft, it
    is a measurement.
    """
    for axis in axes if len(axes) == 3 else ():
        values = block.points[:, axis]
        low, high = np.fmin.reduce(values, initial=np.inf), np.fmax.reduce(values, initial=-np.inf)
        is_absent = np.isfinite(values) & (np.abs(values) >= _HUGE)
        for marker in _MARKERS[(low - 1 <= _MARKERS) & (high + 1 >= _MARKERS)]:
            distances = np.abs(values - marker)
            # Rounding to float32, or to a LAS file's grid, moves it a little.
            is_marker = distances <= max(5e-4, 1e-7 * abs(marker))
            if not (distances[~is_marker] < abs(marker) / 100).any():
                is_absent |= is_marker
        if is_absent.any():
            block = block.without(np.flatnonzero(is_absent), NO_DATA)
    return block
