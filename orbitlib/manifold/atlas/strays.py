"""Points that lie far from a cloud, and alone."""

import numpy as np
from scipy.spatial import KDTree

FEWEST_POINTS = 8
"""Fewer points that lie apart from all others are strays."""

_JUDGED_POINTS = 4096


def is_stray(points: np.ndarray) -> np.ndarray:
    """Which of these shuffled points lie a whole width outside the rest, with few others near."""
    low, high = np.quantile(points[:_JUDGED_POINTS], [0.06, 0.94], axis=0, method="nearest")
    width = (high - low).max()
    is_far = ((points < low - width) | (points > high + width)).any(axis=1) & (width > 0)
    if is_far.sum() >= FEWEST_POINTS:
        rest, far = points[~is_far][:_JUDGED_POINTS], points[is_far]
        usual, own = (
            KDTree(p).query(q, [FEWEST_POINTS])[0] for p, q in ((rest, rest[:200]), (far, far))
        )
        is_far[is_far] = own[:, 0] > 4 * np.quantile(usual, 0.95, method="nearest")
    return is_far
