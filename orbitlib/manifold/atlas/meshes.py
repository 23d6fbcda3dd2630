"""An atlas of a surface as triangles, over its domains only."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from orbitlib.manifold.atlas.chart import Chart
from orbitlib.manifold.atlas.model import Atlas
from orbitlib.manifold.atlas.stack import grid_times

_CHARTS_TOGETHER = 256


def mesh_pieces(atlas: Atlas) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """For a few charts at a time: the vertices' times, their charts, and triangles of them.

    Each chart is a grid, cut back to its own cell, so that neighbours meet without overlapping.
    """
    for first in range(0, len(atlas.charts), _CHARTS_TOGETHER):
        grids = [_grid(chart) for chart in atlas.charts[first : first + _CHARTS_TOGETHER]]
        sizes = [len(times) for times, _ in grids]
        times = np.concatenate([times for times, _ in grids])
        charts = first + np.repeat(np.arange(len(grids)), sizes)
        starts = np.cumsum([0, *sizes])
        triangles = np.concatenate(
            [own + start for (_, own), start in zip(grids, starts, strict=False)]
        )
        is_own = atlas.owners(times, charts)
        triangles = triangles[is_own[triangles].any(axis=1)]
        _pull_to_the_seam(atlas, times, charts, triangles, is_own)
        used, triangles = np.unique(triangles, return_inverse=True)
        yield times[used], charts[used], triangles.reshape(-1, 3)


def _grid(chart: Chart) -> tuple[np.ndarray, np.ndarray]:
    """The middles of the domain's cells, and the triangles between neighbours."""
    numbers = np.where(chart.domain, chart.domain.cumsum().reshape(chart.domain.shape) - 1, -1)
    a, b, c, d = (
        corner.ravel()
        for corner in (numbers[:-1, :-1], numbers[1:, :-1], numbers[1:, 1:], numbers[:-1, 1:])
    )
    triangles = np.concatenate([np.column_stack([a, b, c]), np.column_stack([a, c, d])])
    return grid_times(chart, np.argwhere(chart.domain)), triangles[triangles.min(axis=1) >= 0]


def _pull_to_the_seam(
    atlas: Atlas, times: np.ndarray, charts: np.ndarray, triangles: np.ndarray, is_own: np.ndarray
) -> None:
    """Move each vertex beyond its chart's cell towards its neighbours within, by bisection."""
    edges = triangles[:, [0, 1, 1, 2, 2, 0, 1, 0, 2, 1, 0, 2]].reshape(-1, 2)
    edges = edges[~is_own[edges[:, 0]] & is_own[edges[:, 1]]]
    beyond, which, counts = np.unique(edges[:, 0], return_inverse=True, return_counts=True)
    inner = np.zeros((len(beyond), 2))
    np.add.at(inner, which, times[edges[:, 1]] / counts[which, None])
    outer = times[beyond]
    for _ in range(6):
        middle = (inner + outer) / 2
        is_within = atlas.owners(middle, charts[beyond])[:, None]
        inner, outer = np.where(is_within, middle, inner), np.where(is_within, outer, middle)
    times[beyond] = outer
