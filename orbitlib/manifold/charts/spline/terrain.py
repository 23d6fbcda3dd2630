"""Whether a cloud is terrain, with one height at each place, and how terrain is cut into cells."""

from __future__ import annotations

import numpy as np
from scipy.spatial import KDTree

from orbitlib.manifold.charts.cells import Cut, fewest_points, gap_cut

_SIZES = (32_768, 4096, 512)
_ASKED = 2000
_OVERLAP = 8
"""In point spacings. A chart must see across any gap that is no hole."""


def is_terrain(sample: np.ndarray) -> bool:
    """Whether level charts suit these shuffled points.

    They are judged at the finest spacing at which they form sheets. Points that never do, such as
    those of trees, suit no chart, and level ones are the quickest.
    """
    for size in _SIZES:
        points = np.unique(sample[:size], axis=0)
        asked = points[:: 1 + len(points) // _ASKED]
        reaches, near = KDTree(points).query(asked, 16)
        offsets = points[near] - points[near].mean(axis=1, keepdims=True)
        variances = np.linalg.eigvalsh(offsets.transpose(0, 2, 1) @ offsets)
        if np.mean(variances[:, 0] > 0.1 * variances.sum(axis=1)) < 0.1:
            # On a wall or under a second layer, the neighbours in plan are far off in space.
            in_plan = KDTree(points[:, :2]).query(asked[:, :2], 5)[1]
            rises = np.abs(points[in_plan, 2] - asked[:, 2:]).max(axis=1)
            return bool(np.mean(rises > 1.5 * reaches[:, 8]) < 0.01)
    return bool(sample[:, 2].std() < 0.5 * sample[:, :2].std(axis=0).max())


def level_cut(points: np.ndarray, density: float = 1.0) -> tuple[Cut, list[float]] | None:
    """The upright cut that halves shuffled points across their longer side, and the halves' counts.

    The cloud has `density` points for each of these.
    """
    if len(points) < 2 * fewest_points(2):
        return None
    if apart := gap_cut(points, 2):
        return apart
    judged = points[:4096, :2]
    axis = int(np.argmax(_sides(judged)))
    values = np.unique(judged[:, axis])
    if len(values) < 2:
        return None
    # Between two points' values, so that rounding moves no row of a grid to the other side.
    at = np.clip(np.searchsorted(values, np.median(judged[:, axis])), 1, len(values) - 1)
    offset = float(values[at - 1 : at + 1].mean())
    margins, counts = [], []
    for half in (judged[judged[:, axis] < offset], judged[judged[:, axis] > offset]):
        sides, count = _sides(half), len(points) * len(half) / len(judged)
        spacing = np.sqrt(sides.prod() / (count * density))
        margins.append(float(np.clip(_OVERLAP * spacing, 0.02 * sides.max(), 0.5 * sides.max())))
        counts.append(count)
    return Cut(np.eye(3)[axis], offset, (margins[0], margins[1])), counts


def _sides(places: np.ndarray) -> np.ndarray:
    low, high = np.quantile(places, [0.02, 0.98], axis=0)
    return high - low
