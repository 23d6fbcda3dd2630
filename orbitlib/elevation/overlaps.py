"""Where two files give the same ground different heights, as an old tile and a new one do."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np
from scipy.spatial import KDTree

from orbitlib.manifold.sides import has_one_height, is_surrounded

_NEIGHBOURS = 10
_ASKED = 20_000
_APART = 5
"""Heights disagree beyond this many times the scatter of the points."""


class Disagreement(NamedTuple):
    """At so many `points` within the corners `low` and `high`, the `first` file lies above the
    `second`, by a median `rise`. It is negative for one below."""

    first: str
    second: str
    rise: float
    low: np.ndarray
    high: np.ndarray
    points: int


def disagreements(files: Mapping[str, np.ndarray]) -> list[Disagreement]:
    """Of each file's shuffled points (n, 3), the widest first. Only terrain can disagree: the
    files of a statue's front and back do not."""
    files = {name: points for name, points in files.items() if len(points) > 2 * _NEIGHBOURS}
    found = []
    for first, second, low, high in _overlapping(files):
        pair = [files[first], files[second]]
        pair = [p[((low <= p[:, :2]) & (p[:, :2] <= high)).all(axis=1)] for p in pair]
        if len(pair[0]) > len(pair[1]):  # the denser file is the better judge
            first, second, pair = second, first, pair[::-1]
        if len(pair[0]) <= _NEIGHBOURS:
            continue
        places, rises = _apart(*pair)
        if len(rises) and all(has_one_height(files[name], 0.01) for name in (first, second)):
            ends = places.min(axis=0), places.max(axis=0)
            rise = float(np.quantile(rises, 0.5, method="nearest"))
            found.append(Disagreement(first, second, rise, *ends, len(rises)))
    return sorted(found, key=lambda each: -each.points)


def _overlapping(
    files: Mapping[str, np.ndarray],
) -> Iterator[tuple[str, str, np.ndarray, np.ndarray]]:
    """Pairs of files, with the corners of the box that both of theirs hold."""
    names = list(files)
    low = np.array([points[:, :2].min(axis=0) for points in files.values()])
    high = np.array([points[:, :2].max(axis=0) for points in files.values()])
    for number, name in enumerate(names):
        starts, ends = (
            np.maximum(low[:number], low[number]),
            np.minimum(high[:number], high[number]),
        )
        for other in np.flatnonzero((starts < ends).all(axis=1)):
            yield name, names[other], starts[other], ends[other]


def _apart(points: np.ndarray, others: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The places at which points, and nearly all their neighbours, lie off the ground of the
    `others`, and by how much."""
    asked = points[:_ASKED]
    rises, scatters, is_among = _above(asked, others)
    scatters = np.maximum(scatters, np.median(scatters))
    # The asked points may be the noisier ones, but chance does not move neighbours alike.
    signs = np.sign(rises) * (is_among & (np.abs(rises) > _APART * scatters + 1e-9))
    near = KDTree(asked[:, :2]).query(asked[:, :2], _NEIGHBOURS)[1]
    is_sure = np.abs(rises[near].mean(axis=1)) > 2 * rises[near].std(axis=1)
    is_apart = is_sure & (signs * signs[near].sum(axis=1) >= _NEIGHBOURS - 1)
    return asked[is_apart, :2], rises[is_apart]


def _above(points: np.ndarray, ground: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each point's height above the plane of its neighbours in the `ground`, their scatter about
    it, and whether they lie close around it, and not across a gap."""
    reaches, near = KDTree(ground[:, :2]).query(points[:, :2], _NEIGHBOURS)
    offsets = ground[near] - points[:, None]
    terms = np.insert(offsets[..., :2], 0, 1, axis=2)
    planes = np.linalg.pinv(terms) @ offsets[..., 2:]
    scatters = (offsets[..., 2:] - terms @ planes)[..., 0].std(axis=1, ddof=3)
    is_among = is_surrounded(offsets) & (reaches[:, 0] < 0.7 * reaches[:, -1])
    return -planes[:, 0, 0], scatters, is_among
