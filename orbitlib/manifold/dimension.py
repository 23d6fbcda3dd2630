"""A cloud's intrinsic dimension, and the number of flows that `dim="auto"` takes from it.

On a manifold of dimension m, the mean of ln(distance to the j-th neighbour) is ψ(j) / m plus a
constant, whatever the density. So each range of j, a *scale*, gives an estimate. Noise raises it at
fine scales and curvature at coarse ones, which leaves the least as the best.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator

import numpy as np
from numpy.typing import ArrayLike
from scipy.sparse.csgraph import connected_components
from scipy.special import digamma
from sklearn.metrics.pairwise import euclidean_distances
from sklearn.neighbors import kneighbors_graph
from sklearn.utils import check_array
from sklearn.utils.extmath import randomized_svd

from orbitlib.errors import InputError, first_line
from orbitlib.manifold.local_pca import local_pca_errors
from orbitlib.manifold.splits import distinct_rows

SAMPLE = 4096
"""The most points that an estimate looks at."""
FEWEST_POINTS = 20

_POINTS_A_DIMENSION = 4
_QUERIES = 512
_FARTHEST = 1e6
_SCALES = 2 ** np.arange(1, 9)
"""The scale k is that of the neighbours k to 3k."""
_DRIFT = 0.07
"""Edges alone lower the estimate, by up to about this power of the scale."""
_AXES = (32, 16, 8)
_AXES_A_DIMENSION = 6
"""A projection to fewer axes than this, for each dimension, may have flattened the manifold."""
_SCAN_LINES = 6
_MOST_FLOWS = 16
_UNDERSTATED = 1.3
"""The factor by which the estimate may fall short on a flat cloud of up to `_MOST_FLOWS`."""


def intrinsic_dimension(X: ArrayLike) -> float | None:
    """The dimension of the manifold near which points (n, d) lie, from their nearest neighbours.

    It is None for fewer than 20 distinct points, or than four to each dimension.
    """
    try:
        points = _sample(check_array(X, ensure_min_samples=0))
    except ValueError as error:
        cause = first_line(error).rstrip(".:")
        raise InputError(f"{cause}. Give finite numbers, one row a point.") from None
    if len(points) < FEWEST_POINTS:
        return None
    estimate = _estimate(points)
    return round(estimate, 2) if _POINTS_A_DIMENSION * estimate <= len(points) else None


def choose_dimension(
    cloud: np.ndarray, relative_error: Callable[[int], float], threshold: float
) -> int:
    """The number of flows for training points: their intrinsic dimension, or fewer if those
    already bring the `relative_error` of a fit down to `threshold`. Only they are fitted."""
    points = _sample(cloud)
    if len(points) < 8:
        return 1
    estimate = _estimate(points)
    most = min(points.shape[1] - 1, _MOST_FLOWS, max(1, (len(cloud) - 10) // 2))
    dim, axes = int(np.clip(round(estimate), 1, most)), _leading_axes(points)
    allowed = threshold * np.median(np.linalg.norm(points, axis=1))
    for fewer in range(1, dim):
        # Planes tell in a moment whether so few flows stand a chance.
        has_chance = local_pca_errors(axes[::2], axes[1::2], fewer, 32).mean() <= allowed
        if has_chance and relative_error(fewer) <= threshold:
            return fewer
    # The estimate falls short in many dimensions, and a flat cloud shows by how much.
    squares = np.square(points - points.mean(axis=0)).sum(axis=1)
    for flat in range(dim, min(int(_UNDERSTATED * estimate), most) + 1):
        rest = squares - np.square(axes[:, :flat]).sum(axis=1)
        if np.sqrt(rest.clip(0)).mean() <= allowed:
            return flat
    return dim


def _sample(points: np.ndarray) -> np.ndarray:
    """Distinct points in a random order, most of them about a unit from the origin."""
    if len(points) > SAMPLE:
        points = points[np.random.default_rng(0).choice(len(points), SAMPLE, replace=False)]
    points = points[distinct_rows(points)].astype(np.float64, copy=False)
    if len(points) > 1:
        points -= np.median(points[:64], axis=0)
        unit = np.quantile(np.abs(points).max(axis=1), 0.5, method="higher")
        points = points.clip(-_FARTHEST * unit, _FARTHEST * unit) / unit
    return points


def _leading_axes(points: np.ndarray) -> np.ndarray:
    """The points' coordinates on their leading principal axes."""
    count = min(_AXES[0], *points.shape)
    left, values, _ = randomized_svd(points - points.mean(axis=0), count, n_iter=2, random_state=0)
    return np.asarray(left * values)


def _estimate(points: np.ndarray) -> float:
    """Noise in many columns swamps every scale. A projection keeps the manifold and sheds most of
    the noise, and what it sheds tells how much is left."""
    scale, estimate = _least(points, _SCALES)
    if points.shape[1] == 3 and estimate < 1.5:
        scale, estimate = _least(points, _scales_across_lines(points))
    # With less noise no coarser scale is needed, and there a projection may hide a thin direction.
    scales = _SCALES[scale >= _SCALES] if _is_local(scale, estimate, len(points)) else _SCALES
    if counts := [count for count in _AXES if 2 * count <= min(points.shape)]:
        axes = _leading_axes(points)[:, : counts[0]]
        noise = _noise(points, axes)
    for count in counts:
        projected = _least(axes[:, :count], scales, count * noise)[1]
        if _AXES_A_DIMENSION * projected <= count:
            estimate = min(estimate, projected)
    return min(estimate, float(points.shape[1]))


def _noise(points: np.ndarray, axes: np.ndarray) -> float:
    """What noise adds to a squared distance for each axis: as much as neighbours differ along each
    of those beyond the leading `axes`."""
    others = euclidean_distances(axes[:_QUERIES], axes).argpartition(1)[:, 1]
    whole, leading = (np.square(x[:_QUERIES] - x[others]).sum(axis=1) for x in (points, axes))
    return float(np.median(whole - leading)) / (points.shape[1] - axes.shape[1])


def _is_local(scale: int, estimate: float, count: int) -> bool:
    """A ball that reaches half across the cloud sees its edges, and not its dimension."""
    return bool(estimate <= np.log2(count / (3 * scale)))


def _least(points: np.ndarray, scales: np.ndarray, noise: float = 0) -> tuple[int, float]:
    """The scale with the least estimate, and that estimate."""
    found = list(_by_scale(points, scales, noise))
    found[1:] = [pair for pair in found[1:] if _is_local(*pair, len(points))]
    return min(found, key=lambda pair: pair[1] * pair[0] ** _DRIFT, default=(1, np.inf))


def _by_scale(points: np.ndarray, scales: np.ndarray, noise: float) -> Iterator[tuple[int, float]]:
    """Each scale with its estimate, the finest first. `noise` is in every squared distance."""
    squares = euclidean_distances(points[:_QUERIES], points, squared=True)
    squares = np.sort(squares)[:, : 3 * _SCALES[-1] + 1]
    # The nearest neighbours are those whose noise happens to be alike, so less is taken from them.
    logs = np.log(np.maximum(squares - noise, squares / 2).clip(1e-15)) / 2
    for scale in scales[3 * scales < len(points)].tolist():
        ranks = np.arange(scale, 3 * scale + 1)
        steps = np.diff(logs[:, ranks])
        # By chance, the longest of N steps is about (ln N + 0.6) / N of their sum. Far more is
        # the gap around a cluster, or the step of a grid, and would pass for a low dimension.
        usual = (np.log(2 * scale) + 0.6) / (2 * scale)
        if steps.max(axis=1).sum() < (usual + 0.25) * steps.sum():
            yield scale, float(1 / np.polyfit(digamma(ranks), logs[:, ranks].mean(axis=0), 1)[0])


def _scales_across_lines(points: np.ndarray) -> np.ndarray:
    """Many separate curves in space are a scanner's lines. The scales that join them show the
    surface."""
    scales = _SCALES[(len(points) <= 256 * _SCALES) & (len(points) > 3 * _SCALES)]
    for first, scale in enumerate(scales):
        # Chance leaves gaps in any curve, which fewer than 12 neighbours would not bridge.
        graph = kneighbors_graph(points, min(max(scale, 12), len(points) - 1))
        if connected_components(graph, directed=False)[0] < _SCAN_LINES:
            return scales[first:]
    return _SCALES
