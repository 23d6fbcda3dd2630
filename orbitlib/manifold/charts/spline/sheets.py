"""Two sheets that lie too close together for any plane to part them, as a thin shell's faces do."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from orbitlib.manifold.charts.cells import Cell, Cut, fewest_points, monomials, principal_axes
from orbitlib.manifold.charts.spline.chart import spacing_of

SHEET_CUT = Cut(np.zeros(3), 0.0, (0.0, 0.0))
"""Stands in a tree where a cell was parted into its sheets. It cannot route points."""

_SAMPLE = 1024
_ROUNDS = 5
_GAIN = 0.3
"""Two sheets leave under this share of one's error. Slicing mere noise leaves a half or more."""
_CLOSE = 4
"""In spacings. Sheets that lie further apart are parted by planes."""


@dataclass(frozen=True)
class Sheets:
    """Two polynomials, `weights` (terms, 2), over the first two `axes` in units of `widths`."""

    centre: np.ndarray
    axes: np.ndarray
    widths: np.ndarray
    weights: np.ndarray

    @classmethod
    def of(cls, points: np.ndarray) -> Sheets | None:
        """Those of shuffled points, if they form two that lie over each other."""
        sample = points[:_SAMPLE]
        centre, deviations, axes = principal_axes(sample)
        local, widths = (sample - centre) @ axes.T, 2 * deviations[:2] + 1e-300
        design = monomials(local[:, :2] / widths, int(np.clip(len(sample) // 12, 3, 15))).T
        gaps = local[:, 2] - design @ np.linalg.lstsq(design, local[:, 2])[0]
        single, is_upper = np.abs(gaps).mean(), gaps > 0
        for _ in range(_ROUNDS):
            if min(is_upper.sum(), (~is_upper).sum()) < max(fewest_points(2), len(sample) / 5):
                return None
            fits = [np.linalg.lstsq(design[own], local[own, 2])[0] for own in (~is_upper, is_upper)]
            gaps = np.abs(local[:, 2:] - design @ np.transpose(fits))
            is_upper = gaps[:, 1] < gaps[:, 0]
        spacing = spacing_of(points, np.ones(len(points), bool))[0]
        is_close = 0.1 * spacing < np.median(np.abs(design @ np.subtract(*fits))) < _CLOSE * spacing
        # Two faces of a crease fit as well, but lie side by side.
        halves = [local[own, :2].mean(axis=0) / widths for own in (~is_upper, is_upper)]
        is_stacked = np.linalg.norm(np.subtract(*halves)) < 0.3
        is_better = gaps.min(axis=1).mean() < _GAIN * single
        is_real = is_close and is_stacked and is_better
        return cls(centre, axes, widths, np.transpose(fits)) if is_real else None

    def divide(self, cell: Cell) -> list[Cell]:
        local = (cell.points - self.centre) @ self.axes.T
        design = monomials(local[:, :2] / self.widths, len(self.weights)).T
        nearer = np.abs(local[:, 2:] - design @ self.weights).argmin(axis=1)
        return [Cell(*(each[nearer == sheet] for each in cell)) for sheet in (0, 1)]
