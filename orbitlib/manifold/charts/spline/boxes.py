"""Which of many boxes, of any sizes, hold each of many points."""

from __future__ import annotations

import itertools

import numpy as np

_PRIMES = np.array([0x1E3779B97F4A7C15, 0x3F58476D1CE4E5B9, 0x14D049BB133111EB])


class Boxes:
    """Boxes from corners `low` to `high` (n, d). Those of like size share a hashed grid."""

    def __init__(self, low: np.ndarray, high: np.ndarray) -> None:
        sizes = (high - low).max(axis=1)
        scales = np.rint(np.log(sizes / np.median(sizes)) / np.log(8))
        self._low, self._high, self._grids = low.T.copy(), high.T.copy(), []
        for scale in np.unique(scales):
            boxes = np.flatnonzero(scales == scale)
            side = np.median(sizes[boxes]) / 4
            first, last = (np.floor(ends[boxes] / side).astype(np.int64) for ends in (low, high))
            spans = last - first + 1
            owners, rest = runs(spans.prod(axis=1))
            cells = first[owners]
            for axis in range(low.shape[1]):
                rest, offsets = np.divmod(rest, spans[owners, axis])
                cells[:, axis] += offsets
            bits = int(np.log2(len(cells))) + 3
            slots, owners = np.divmod(
                np.unique(_hashed(cells, bits) * len(low) + boxes[owners]), len(low)
            )
            starts = np.concatenate([[0], np.bincount(slots, minlength=2**bits).cumsum()])
            self._grids.append((side, bits, starts.astype(np.int32), owners.astype(np.int32)))

    def holding(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Rows of the points (n, d), each with a box that holds it."""
        found = []
        for side, bits, starts, owners in self._grids:
            slots = _hashed(np.floor(points / side).clip(-(2**62), 2**62).astype(np.int64), bits)
            first = starts.take(slots)
            rows, ranks = runs(starts.take(slots + 1) - first)
            found.append((rows, owners.take(first.take(rows) + ranks)))
        rows, boxes = map(np.concatenate, zip(*found, strict=True))
        is_within = np.ones(len(rows), bool)
        for values, low, high in zip(points.T, self._low, self._high, strict=True):
            values = values.take(rows)
            is_within &= (low.take(boxes) < values) & (values < high.take(boxes))
        return rows[is_within], boxes[is_within].astype(np.intp)


def blocks_under(
    low: np.ndarray, high: np.ndarray, side: np.ndarray | float
) -> set[tuple[int, ...]]:
    """The blocks of that side, counted from the origin, that any of these boxes (n, 2) touch."""
    first, last = (np.floor(ends / side).astype(int) for ends in (low, high))
    spans = np.unique(np.hstack([first, last + 1]), axis=0).tolist()
    return {block for s in spans for block in itertools.product(*map(range, s[:2], s[2:]))}


def runs(lengths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For runs of these lengths laid end to end, each item's run and its rank within it."""
    owners = np.repeat(np.arange(len(lengths)), lengths)
    return owners, np.arange(len(owners)) - (lengths.cumsum() - lengths).take(owners)


def _hashed(cells: np.ndarray, bits: int) -> np.ndarray:
    mixed = sum(column * prime for column, prime in zip(cells.T, _PRIMES, strict=False))
    return (mixed >> (63 - bits)) & (2**bits - 1)
