"""First guesses at every point's times, by rolling the cloud out flat.

Small patches are laid down one by one, outwards from the middle, each turned to match those before
it. Where two fronts meet, as on a closed curve or surface, they disagree and are left apart: that
is the cut. Separate pieces are laid side by side along the first axis.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import torch
from scipy.sparse import csgraph
from scipy.spatial import KDTree
from scipy.spatial.distance import cdist
from torch import Tensor

from orbitlib.manifold.orbit.model.encoder import cell_means, centres_of

_FLAT = 0.06
"""A patch has a clear tangent space when its variance across is this share of that along."""


@dataclass(frozen=True)
class Unrolling:
    """Points (n, k), their times (n, m), and the velocities (n, m, k) along each time."""

    points: Tensor
    times: Tensor
    velocities: Tensor

    def turned(self, rotation: np.ndarray) -> Unrolling:
        matrix = torch.as_tensor(rotation.copy()).to(self.times)
        return Unrolling(self.points, self.times @ matrix.T, matrix @ self.velocities)

    def outwards(self, count: int) -> Unrolling:
        """The first `count` points in order from the most central, whose times become zero."""
        times = self.times[:count]
        times = times - times[times.norm(dim=1).argmin()]
        order = times.norm(dim=1).argsort(stable=True)
        return Unrolling(self.points[order], times[order], self.velocities[order])


@dataclass(frozen=True)
class _Patches:
    """Cell centres, tangent frames (cells, m, k), neighbours, and each point's cell."""

    centres: np.ndarray
    frames: np.ndarray
    touching: np.ndarray
    cells: np.ndarray
    thickness: float

    @classmethod
    def of(cls, points: Tensor, count: int, dim: int, generator: np.random.Generator) -> _Patches:
        centres = centres_of(points, count, generator).numpy()
        count = len(centres)
        touching = np.eye(count, dtype=bool)
        pairs = KDTree(centres).query(points.numpy(), k=[1, min(2, count)])[1]
        # Cells touch where a point has them as its nearest two, which rarely jumps between sheets.
        touching[pairs[:, 0], pairs[:, 1]] = touching[pairs[:, 1], pairs[:, 0]] = True
        cells = torch.as_tensor(pairs[:, 0])
        shares = (touching + 2 * np.eye(count)) * np.bincount(pairs[:, 0], minlength=count)
        shares /= shares.sum(axis=1, keepdims=True).clip(min=1)
        means = shares @ cell_means(points, cells, count).numpy()
        products = cell_means(points[:, :, None] * points[:, None], cells, count).numpy()
        spreads = np.tensordot(shares, products, 1) - means[:, :, None] * means[:, None]
        values, vectors = np.linalg.eigh(spreads)
        thickness = np.median((values[:, -dim - 1] + 1e-12) / (values[:, -dim] + 1e-12))
        return cls(centres, vectors[:, :, -dim:].mT, touching, pairs[:, 0], float(thickness))


def unroll(points: Tensor, dim: int, generator: np.random.Generator) -> Unrolling:
    """An unrolling of the points, less outliers, whose first time runs along the cloud's length."""
    dense = _without_outliers(points.double().cpu())
    # Patches smaller than the noise have no tangent, so coarsen until they do.
    count = int(np.clip(len(dense) // 6, 1, 128 if dim == 1 else 384))
    scales = [_Patches.of(dense, count, dim, generator)]
    while scales[-1].thickness > _FLAT and count >= 16:
        count //= 2
        scales.append(_Patches.of(dense, count, dim, generator))
    patches = min(scales, key=lambda scale: scale.thickness)

    times, frames, laid = _lay_out(patches)
    kept = laid[patches.cells]
    cells, dense = patches.cells[kept], dense[kept]
    offsets = dense.numpy() - patches.centres[cells]
    parts = dense, times[cells] + np.einsum("nmk,nk->nm", frames[cells], offsets), frames[cells]
    return Unrolling(*(torch.as_tensor(part).to(points) for part in parts))


def _without_outliers(points: Tensor) -> Tensor:
    spacing = KDTree(points.numpy()).query(points.numpy(), k=[min(8, len(points))])[0][:, 0]
    return points[spacing <= max(3 * np.median(spacing), np.quantile(spacing, 0.85))]


def _lay_out(patches: _Patches) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each patch's times and turned frame, and whether it was laid at all."""
    lengths = cdist(patches.centres, patches.centres) + 1e-6
    typical = np.median(np.sort(lengths, axis=1)[:, min(1, len(lengths) - 1)])
    # Short gaps are chance, in the sampling; long ones part real pieces.
    tree = csgraph.minimum_spanning_tree(lengths).toarray() > 0
    joined = patches.touching | (tree | tree.T) & (lengths < 2.5 * typical)
    graph = lengths * joined
    pieces = csgraph.connected_components(graph, directed=False)[1]
    sizes = np.bincount(pieces[patches.cells], minlength=pieces.max() + 1)

    times, frames = np.zeros(patches.frames.shape[:2]), patches.frames.copy()
    laid = np.zeros(len(times), dtype=bool)
    for piece in np.argsort(-sizes, kind="stable"):
        if laid.any() and sizes[piece] < 0.02 * sizes.sum():
            break
        own = pieces == piece
        times[own], frames[own] = _develop(patches.centres[own], frames[own], graph[own][:, own])
        if laid.any():
            _append(np.flatnonzero(own), np.flatnonzero(laid), lengths, times, frames)
        laid |= own
    times[:, 0] -= (times[laid, 0].min() + times[laid, 0].max()) / 2
    return times, frames, laid


def _develop(
    centres: np.ndarray, frames: np.ndarray, graph: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Times and frames of one connected piece, by parallel transport along shortest paths."""
    paths, parents = csgraph.dijkstra(graph, directed=False, return_predecessors=True)
    root = int(np.argmin((paths**2).sum(axis=1)))
    times = np.zeros(frames.shape[:2])
    done = np.arange(len(centres)) == root
    for patch in np.argsort(paths[root])[1:]:
        parent, before = parents[root, patch], np.flatnonzero(done & (graph[patch] > 0))
        frames[patch] = _aligned(frames[patch], frames[parent])
        chords = centres[patch] - centres[before]
        moves = np.einsum("nmk,nk->nm", frames[before] + frames[patch], chords) / 2
        guesses = times[before] + moves
        apart = np.linalg.norm(guesses - guesses[before == parent], axis=1)
        agree = apart <= graph[patch, parent]
        frames[patch] = _aligned(frames[patch], frames[before[agree]].sum(axis=0))
        times[patch], done[patch] = guesses[agree].mean(axis=0), True
    times -= times.mean(axis=0)
    axes = np.linalg.eigh(times.T @ times)[1][:, ::-1]
    return times @ axes, axes.T @ frames


def _aligned(frame: np.ndarray, target: np.ndarray) -> np.ndarray:
    """The orthonormal frame of the same span that is nearest to `target`."""
    left, _, right = np.linalg.svd(target @ frame.T)
    return left @ right @ frame


def _append(
    piece: np.ndarray, laid: np.ndarray, lengths: np.ndarray, times: np.ndarray, frames: np.ndarray
) -> None:
    """Put a piece beyond whichever end of those laid is nearest to one of its own ends."""

    def end(patches: np.ndarray, side: int) -> int:
        return patches[np.argmax(side * times[patches, 0] - np.abs(times[patches, 1:]).sum(axis=1))]

    ways = [(side, own) for side in (1, -1) for own in (1, -1)]
    side, own = min(ways, key=lambda way: lengths[end(laid, way[0]), end(piece, way[1])])
    last, first = end(laid, side), end(piece, own)
    signs = np.where(np.sum(frames[last] * frames[first], axis=1) < 0, -1.0, 1.0)
    signs[0] = -side * own
    times[piece] *= signs
    frames[piece] *= signs[:, None]
    overlap = (side * times[laid, 0]).max() - (side * times[piece, 0]).min()
    times[piece, 0] += side * (overlap + 1.3 * lengths[last, first])
