"""Fit a chart to each of many cells, a batch at a time, on a CPU or a GPU.

The phases are an orbit's. *Initialise* lays a flat chart in a cell's principal axes. *Refine* bends
it by ridge regression, at the penalty with the least leave-one-out error, and reweights the points
so that the loss is the distance and not its square. *Polish* takes in every point of a large cell.
*Verify* rounds the chart as it will be saved, and finds where that lies on the data.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from scipy.spatial import KDTree
from torch import Tensor
from torch.nn.functional import softplus
from torch.nn.utils.rnn import pad_sequence

from orbitlib.manifold.charts.cells import Cell, digest_of, is_stray, principal_axes
from orbitlib.manifold.charts.softplus.chart import (
    Chart,
    hidden_units,
    monomials,
    polynomial_terms,
    unit_inputs,
)
from orbitlib.manifold.ridge import best_ridges

REFINED_POINTS = 2048
_ROUNDED_POINTS = 512
_MOST_HEIGHTS = 12
_MOST_GRID_CELLS = 2**14
_BATCH_VALUES = {"cpu": 2**20, "cuda": 2**26}
_PENALTIES = 10.0 ** np.arange(-14, 0.1, 0.5)
_REACH = 1.6
"""A domain reaches this many times the 99th percentile of the spacing from the nearest point."""
_LARGEST = np.iinfo(np.int16).max
_DAMPING = 1e-4
"""A price on moving a coefficient, which keeps the surface still between the points too."""


@dataclass
class Patch:
    """A chart that is being fitted. `local` are the cell's points as (times, heights).

    `residuals` are the leave-one-out gaps of its first few own points, in working coordinates.
    """

    cell: Cell
    centre: np.ndarray
    axes: np.ndarray
    half: np.ndarray
    reach: float
    local: np.ndarray
    is_own: np.ndarray
    coefficients: Tensor
    penalty: float = 0.0
    softness: float = 0.0
    residuals: np.ndarray | None = None

    @property
    def units(self) -> int:
        """How many hidden units the chart gets. More than it has points would only cost bytes."""
        most = 64 if len(self.half) == 1 else 256
        return int(np.clip(32 * np.ceil(len(self.local) / 24), 32, most))


class Solver:
    """Fits charts in batches. It calls `alive` now and then, as a heartbeat."""

    def __init__(
        self, dim: int, device: torch.device, alive: Callable[[], None] = lambda: None
    ) -> None:
        self.dim, self._device, self._alive = dim, device, alive
        self._units = self._tensor(hidden_units(dim))
        # These prior sizes make the sum of units a cubic spline, and leave the quadratic free.
        sizes = self._units[:, :-1].norm(dim=1) ** -1.5
        self._prior = torch.cat([30 * sizes[:1].expand(polynomial_terms(dim)), sizes])

    def _tensor(self, values: np.ndarray) -> Tensor:
        return torch.tensor(values, dtype=torch.float64, device=self._device)

    def _features(self, times: Tensor, units: int) -> Tensor:
        hidden = softplus(unit_inputs(times, self._units[:units]))
        features = torch.cat([monomials(times), hidden], -1)
        return features.mul_(self._prior[: features.shape[-1]])

    def initialise(self, cell: Cell) -> Patch:
        is_kept = cell.outside > 0
        is_kept[cell.outside == 0] = ~is_stray(cell.own)
        dim, own = self.dim, cell.points[is_kept & (cell.outside == 0)]
        centre, deviations, axes = principal_axes(own, dim + _MOST_HEIGHTS)
        axes = axes.astype(np.float32).astype(np.float64)
        spread = (own - centre) @ axes.T
        sample = spread[:REFINED_POINTS]
        spacing = KDTree(spread, balanced_tree=False).query(sample, [min(2, len(own))])[0]
        # The median limits the reach where a few outliers would set the percentile.
        reach = _REACH * min(np.quantile(spacing, 0.99), 8 * np.median(spacing))
        reach = max(reach, 1e-6 * deviations[0], 1e-12 * np.abs(centre).max(), 1e-30)
        low, high = spread[:, :dim].min(axis=0), spread[:, :dim].max(axis=0)
        centre = centre + (low + high) / 2 @ axes[:dim]
        half = ((high - low) / 2 + reach).astype(np.float32).astype(np.float64)
        local = (cell.points - centre) @ axes.T
        local[:, :dim] /= half
        is_own = cell.outside == 0
        kept = is_kept & (is_own | (np.abs(local[:, :dim]).max(axis=1) <= 1.05))
        return Patch(cell, centre, axes, half, reach, local[kept], is_own[kept], torch.empty(0))

    def refine(self, patches: Sequence[Patch]) -> None:
        for batch in self._batches(patches):
            local = pad_sequence([self._tensor(p.local[:REFINED_POINTS]) for p in batch], True)
            flags = [self._tensor(patch.is_own[:REFINED_POINTS]) for patch in batch]
            is_own = pad_sequence(flags, batch_first=True, padding_value=-1)
            features = self._features(local[..., : self.dim], batch[0].units)
            heights = local[..., self.dim :]
            weights = torch.where(is_own > 0, 1.0, 0.01 * (is_own == 0)).to(local)
            for _ in range(2):
                coefficients, penalties, gaps = best_ridges(
                    features, heights, weights, is_own > 0, _PENALTIES
                )
                lengths = gaps.norm(dim=2)
                typical = lengths.masked_fill(is_own <= 0, torch.nan).nanmedian(1, keepdim=True)[0]
                softness = 2 * typical + 1e-9 * lengths.amax(1, keepdim=True) + 1e-100
                weights = _weights(lengths / softness, is_own > 0) * (is_own >= 0)
            gaps, is_own = gaps.cpu(), is_own.cpu()
            for row, patch in enumerate(batch):
                patch.coefficients, patch.penalty = coefficients[row], float(penalties[row])
                patch.softness = float(softness[row])
                patch.residuals = gaps[row, is_own[row] > 0].numpy() @ patch.axes[self.dim :]
            self._alive()

    def _batches(self, patches: Sequence[Patch]) -> Iterator[list[Patch]]:
        """The patches in batches of like sizes, so that little is padding."""
        batch: list[Patch] = []
        most = _BATCH_VALUES[self._device.type]
        for patch in sorted(patches, key=lambda patch: len(patch.local)):
            values = (len(batch) + 1) * min(len(patch.local), REFINED_POINTS) * patch.units
            if batch and (patch.units != batch[0].units or values > most):
                yield batch
                batch = []
            batch.append(patch)
        yield from [batch] if batch else []

    def polish(self, patch: Patch) -> None:
        if len(patch.local) <= REFINED_POINTS:
            return
        size = _BATCH_VALUES[self._device.type] // patch.units
        gram = patch.penalty * torch.eye(len(patch.coefficients)).to(patch.coefficients)
        right_side = -patch.penalty * patch.coefficients
        points, flags = self._tensor(patch.local), self._tensor(patch.is_own)
        for local, is_own in zip(points.split(size), flags.split(size), strict=True):
            features = self._features(local[:, : self.dim], patch.units)
            gaps = local[:, self.dim :] - features @ patch.coefficients
            weighted = features.T * _weights(gaps.norm(dim=1) / patch.softness, is_own > 0)
            gram.addmm_(weighted, features)
            right_side.addmm_(weighted, gaps)
        gram.diagonal().add_(1e-15 * gram.trace())
        patch.coefficients = patch.coefficients + torch.linalg.solve(gram, right_side)
        self._alive()

    def verify(self, patch: Patch) -> Chart:
        prior = self._prior[: len(patch.coefficients), None]
        times = self._tensor(patch.local[:_ROUNDED_POINTS, : self.dim])
        polynomial, weights, step = rounded(
            self._features(times, patch.units) / prior.T,
            patch.coefficients * prior,
            polynomial_terms(self.dim),
        )
        saved = self._tensor(np.concatenate([polynomial, step * weights]))
        return Chart(
            centre=patch.centre,
            axes=patch.axes.astype(np.float32),
            half=patch.half.astype(np.float32),
            polynomial=polynomial,
            weights=weights,
            step=step,
            domain=self._domain(patch, saved / prior),
            count=int(patch.is_own.sum()),
            digest=digest_of(patch.cell),
        )

    def _domain(self, patch: Patch, coefficients: Tensor) -> np.ndarray:
        """A grid with about as many cells as there are points, true near one of the cell's own."""
        dim, own = self.dim, patch.local[patch.is_own]
        logs = np.log(patch.half)
        cells = np.exp(logs - logs.mean()) * min(1.5 * len(own), _MOST_GRID_CELLS) ** (1 / dim)
        shape, times = np.ones(dim, int), np.zeros((1, dim))
        if dim <= 3:
            shape = cells.clip(1, _MOST_GRID_CELLS ** (1 / dim)).astype(int)
            times = (np.indices(shape.tolist()).reshape(dim, -1).T + 0.5) / shape * 2 - 1
        heights = (self._features(self._tensor(times), patch.units) @ coefficients).cpu().numpy()
        scale = np.concatenate([patch.half, np.ones(heights.shape[1])])
        # Where the grid is coarser than the points, a cell's own can be far from its middle.
        reach = max(patch.reach, float(np.linalg.norm(patch.half / shape)))
        places = np.hstack([times, heights]) * scale
        gaps = KDTree(own * scale, balanced_tree=False).query(places)[0]
        return (gaps <= max(reach, gaps.min())).reshape(shape[:3])


def _weights(lengths: Tensor, is_own: Tensor) -> Tensor:
    """Weights that turn squared residuals into distances.

    An overlap point that fits badly is taken to be of another sheet.
    """
    weights = (1 + lengths.square()).rsqrt()
    return torch.where(is_own, weights, weights / (1 + lengths.square() / 9))


def rounded(features: Tensor, exact: Tensor, terms: int) -> tuple[np.ndarray, np.ndarray, float]:
    """The polynomial, the weights and their step that keep `features @ exact` nearly as it is.

    The first `terms` rows of `exact` are the polynomial's.
    """
    gram = features.T @ features / len(features)
    gram.diagonal().add_(_DAMPING)
    factor = torch.linalg.cholesky(gram)
    shares = (factor / factor.diagonal()).cpu().numpy()
    step = float(np.float32(float(exact[terms:].abs().max()) / _LARGEST)) or 1.0
    wanted = exact.cpu().numpy() / step
    moves = np.zeros_like(wanted)
    for row in reversed(range(len(wanted))):
        best = wanted[row] - shares[:, row] @ moves
        if row >= terms:
            best = np.minimum(np.maximum(np.rint(best), -_LARGEST), _LARGEST)
        moves[row] = best - wanted[row]
    found = wanted + moves
    return (step * found[:terms]).astype(np.float32), np.rint(found[terms:]).astype(np.int16), step
