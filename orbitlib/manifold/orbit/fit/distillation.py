"""An encoder that predicts the times at which a decoder comes nearest to a point."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from orbitlib.manifold.orbit.fit.sketch import Sketch
from orbitlib.manifold.orbit.model.decoder import project
from orbitlib.manifold.orbit.model.encoder import Encoder, by_cell, cell_means, centres_of, nearest
from orbitlib.manifold.orbit.model.fields import random_units
from orbitlib.manifold.ridge import best_ridges

HIDDEN_UNITS = {"mlp": 16, "smooth": 128, "linear": 0}

_TIME_WEIGHT = 0.5
_PENALTIES = (1e-9, 1e-7, 1e-5, 1e-4, 1e-3, 1e-2, 1e-1)


@torch.no_grad()
def distil(
    sketch: Sketch, points: Tensor, kind: str, generator: np.random.Generator
) -> tuple[Encoder, Tensor]:
    """An encoder of this kind for the sketch's decoder, and its times for `points`."""
    decoder, size, hidden = sketch.decoder, points.shape[1], HIDDEN_UNITS[kind]
    most = 384 if kind == "mlp" else 1
    wanted = int(np.clip(len(points) // (2.5 * (size + 1 + hidden)), 1, most))
    times, lengths = sketch.locate(points)
    # Clustering the times too gives close sheets their own cells, and poles more of them.
    centres = centres_of(torch.cat([points, _TIME_WEIGHT * times], dim=1), wanted, generator)
    centres = centres[nearest(points, centres[:, :size]).unique(), :size]
    cells, count = nearest(points, centres), len(centres)
    offsets = points - centres[cells]
    widths = cell_means(offsets.square().sum(dim=1), cells, count).sqrt().clamp(min=1e-4)
    sharpness = 0.6 if kind == "mlp" else 2.0
    inner = random_units(offsets / widths[cells, None], hidden, sharpness, generator)
    encoder = Encoder.blank(centres, widths, inner, sketch.times.shape[1])
    features = encoder.features(points, cells)

    def misses(rows: Tensor | slice) -> Tensor:
        gaps = points[rows] - decoder(encoder.unclamped(points[rows], cells[rows]))
        return cell_means(gaps.norm(dim=1).nan_to_num(1e3).clamp(max=1e3), cells[rows], count)

    encoder.heads.data = _regress(features, times, lengths, cells, count)
    errors = misses(slice(None))

    # Where the times jump inside a cell, no smooth head fits them. Continuing the times from one
    # of the cell's points moves the jump to the cell's edge.
    for _ in range(3 if count > 1 else 0):
        torn = errors > 1.2 * cell_means(lengths, cells, count) + 1e-4
        rows = torn[cells].nonzero()[:, 0]
        if not len(rows):
            break
        chance = torch.as_tensor(generator.random(len(points))).to(points)
        remote = offsets.norm(dim=1) + lengths + widths[cells] * chance
        order = remote.argsort(stable=True)
        anchors = by_cell(times[order], cells[order], count, 1)[:, 0]
        continued, left = project(decoder, points[rows], anchors[cells[rows]], 4)
        before = encoder.heads.data
        encoder.heads.data = _regress(features[rows], continued, left, cells[rows], count)
        mended = misses(rows)
        better = torn & (mended < errors)
        encoder.heads.data = torch.where(better[:, None, None], encoder.heads.data, before)
        errors = torch.where(better, mended, errors)

    times = encoder.unclamped(points, cells)
    encoder.limit(times, cells, (-np.inf, np.inf))
    return encoder, times


def _regress(features: Tensor, times: Tensor, lengths: Tensor, cells: Tensor, count: int) -> Tensor:
    """Each cell's ridge regression, at the penalty with the least leave-one-out error."""
    # An outlier's times are as good as arbitrary.
    typical = 5 * lengths.quantile(0.8) + 1e-3
    weights = (1 / (1 + (lengths / typical).square()))[:, None].clamp(min=1e-3)
    level = cell_means(weights * times, cells, count)
    level /= cell_means(weights, cells, count).clamp(min=1e-6)
    rows = torch.cat([features, times - level[cells]], dim=1).mul(weights).double()
    most = 3 * len(rows) // len(cells.unique()) + 64
    inputs, targets = by_cell(rows, cells, count, most).split_with_sizes(
        [features.shape[1], times.shape[1]], dim=2
    )
    ones = torch.ones_like(inputs[:, :, 0])
    heads = best_ridges(inputs, targets, ones, ones, _PENALTIES)[0].to(features)
    constant = int((features == 1).all(dim=0).nonzero()[0])
    heads[:, constant] += level
    return heads
