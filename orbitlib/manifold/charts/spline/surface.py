"""A fitted surface in the input's units."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from scipy.ndimage import binary_erosion
from torch import Tensor, nn

from orbitlib.manifold.charts.atlas import Atlas, Kind, grid_times
from orbitlib.manifold.charts.spline.blend import Blend
from orbitlib.manifold.charts.spline.boxes import blocks_under
from orbitlib.manifold.charts.spline.chart import SplineChart
from orbitlib.manifold.charts.spline.search import Search
from orbitlib.manifold.fitted import UP, Elevations, MeshGrid, Projection
from orbitlib.manifold.frame import distances
from orbitlib.manifold.orbit.model.decoder import Decoder
from orbitlib.manifold.sides import Normals
from orbitlib.manifold.stream import in_batches

_BATCH = 2**16
_NOISE = 2.5
"""A place's variance is put down to noise up to this many times its chart's."""
_BLOCK = 256
_PLACES_A_CHART, _MOST_PLACES = 300, 500_000


@dataclass(eq=False)
class Surface(Atlas):
    """Spline charts, blended. `sides` orient them; terrain has none, since its charts are level."""

    sides: np.ndarray | None
    has_heights = True

    def __reduce__(self) -> tuple[object, ...]:
        """Without its caches."""
        return Surface, (self.frame, self.tree, self.leaves, self.sides)

    @property
    def kind(self) -> Kind:
        return "terrain" if self.is_terrain else "surface"

    @cached_property
    def blend(self) -> Blend:
        sides = np.ones(len(self.charts)) if self.sides is None else self.sides
        return Blend(self.charts, sides, self.is_terrain)

    @cached_property
    def _search(self) -> Search:
        return Search(self.blend)

    @property
    def is_terrain(self) -> bool:
        return self.sides is None

    def project(self, points: np.ndarray) -> Projection:
        return Projection(*in_batches(self._project, _BATCH, points))

    def _project(self, points: np.ndarray) -> tuple[np.ndarray, ...]:
        blend, working = self.blend, self.frame.lower(points)
        (places, normals, charts, covered), dz = self._search.feet(working)
        times = blend.local(places, charts)[:2].T / blend.halves[charts]
        if not self.is_terrain:
            rises = ((working - places) * normals).sum(axis=1)
            rises /= np.copysign(np.maximum(np.abs(normals[:, 2]), 1e-3), normals[:, 2])
            under, found = blend.onto_surface(
                working - rises[:, None] * UP, np.tile(UP, (len(dz), 1))
            )
            dz = np.where(found.charts < 0, np.nan, working[:, 2] - under[:, 2])
        nearest = self.frame.lift(places)
        errors = distances(points, nearest)
        signed = np.copysign(errors, np.einsum("nk,nk->n", working - places, normals))
        signed, dz = (np.where(covered, v, np.nan) for v in (signed, dz * self.frame.scale[2]))
        return times, charts, nearest, errors, signed, covered, dz

    def encode(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
        return self.project(points)[:2]

    def nearest(self, points: np.ndarray) -> np.ndarray:
        return self.project(points).nearest

    def decode(self, times: np.ndarray, charts: np.ndarray) -> np.ndarray:
        own = self.blend.on_charts(self.blend.confined(times, charts), charts)
        places, found = self.blend.onto_surface(own, self.blend.axes[charts, 2])
        return self.frame.lift(np.where(found.charts[:, None] < 0, own, places))

    def elevations(self, places: np.ndarray) -> Elevations:
        """Of the highest layer, at places (n, 2)."""
        blend, points = self.blend, self.frame.lower(np.pad(places, ((0, 0), (0, 1))))
        points[:, 2] = 0
        if self.is_terrain:
            found = blend(points)
            z, charts, errors = -found.values, found.charts, found.errors
            charts[~blend.is_scanned(points, charts)] = -1
        else:
            z, charts, errors = self._search.highest(points[:, :2])
        # Smoothing averages the noise out, but not relief that is too fine for the chart.
        rough = errors**2 - _NOISE * blend.noise[charts] ** 2
        surface_errors = np.sqrt(np.maximum(blend.leverages[charts] * errors**2, rough))
        areas = blend.areas(points, charts.clip(min=0)) * self.frame.scale[:2].prod()
        up = self.frame.scale[2]
        each = (self.frame.centre[2] + z * up, errors * up, surface_errors * up, *areas)
        return Elevations(*np.where(charts < 0, np.nan, each))

    @cached_property
    def footprints(self) -> np.ndarray:
        """The least and the greatest corners (2, n, 2) of a box round each chart, in plan."""
        low, high = self.blend.bounds
        if self.is_terrain:  # where the margin in which a chart fades can be left out
            shares = [
                [np.flatnonzero(c.domain.any(axis=1 - a))[[0, -1]] + [-0.5, 1.5] for a in (0, 1)]
                for c in self.charts
            ]
            ends = low[:, :2, None] + np.array(shares) * self.blend.cells[:, None, None]
            low, high = np.pad(ends, ((0, 0), (0, 1), (0, 0))).transpose(2, 0, 1)
        return self.frame.lift(np.array([low, high]))[..., :2]

    def shores(self) -> tuple[np.ndarray, np.ndarray]:
        """Places (n, 2) along the edge of every chart's scanned cells, and those cells' sides."""
        places, sides = [], []
        for number, chart in enumerate(self.charts):
            is_scanned = chart.domain & (chart.depths > 0)
            times = grid_times(chart, np.argwhere(is_scanned & ~binary_erosion(is_scanned)))
            places.append(self.blend.on_charts(times, np.full(len(times), number)))
            sides.append(np.full(len(times), self.blend.cells[number] * self.frame.scale[0]))
        return self.frame.lift(np.concatenate(places))[:, :2], np.concatenate(sides)

    @property
    def area(self) -> float:
        """About that of the scan."""
        return float(self.blend.domain_areas.sum() * self.frame.scale[:2].prod())

    @property
    def spacing(self) -> float:
        """The usual distance between the points that it was fitted to."""
        return float(np.median(self.blend.spacings) * self.frame.scale[:2].mean())

    def grids(self, most: float) -> Iterator[MeshGrid]:
        """Terrain on one even grid in plan, a block at a time."""
        blend, (low, high) = self.blend, self.blend.bounds
        most = min(most, max(6 * sum(chart.count for chart in self.charts), 100_000))
        side = min(np.quantile(blend.knot_spacings, 0.1) / 2, np.median(blend.cells))
        side = max(side, np.sqrt(blend.domain_areas.sum() / most))
        blocks = np.array(sorted(blocks_under(low[:, :2], high[:, :2], _BLOCK * side)))
        shape = (_BLOCK + 1, _BLOCK + 1)
        nodes = np.indices(shape).reshape(2, -1).T
        is_border = (nodes % _BLOCK == 0).any(axis=1)
        for block in blocks:
            at = nodes + block * _BLOCK
            places, found = blend.onto_surface(np.pad(at * side, ((0, 0), (0, 1))))
            keys = np.where(is_border, (at - blocks.min(axis=0) * _BLOCK) @ [2**31, 1], -1)
            kept = blend.is_scanned(places, found.charts)
            yield MeshGrid(
                kept.reshape(shape), self.frame.lift(places[kept]), found.charts[kept], keys[kept]
            )

    def decoder(self, chart: int) -> Decoder:
        fields = [_SlopeField(self.blend, chart, time) for time in range(2)]
        origin = self.blend.on_charts(np.zeros((1, 2)), np.array([chart]))
        normal = self.blend.axes[chart, 2] * self.blend.sides[chart]
        for _ in range(4):
            value, rate = fields[0].rates(origin, normal[None])
            origin -= (value / rate[0])[:, None] * normal
        steps = 8 * max(self.charts[chart].weights.shape)
        return Decoder(torch.tensor(origin[0] - self.charts[chart].centre), fields, [steps] * 2)

    def flow_error(self) -> float:
        number = int(np.argmax([chart.domain.mean() for chart in self.charts]))
        chart = self.charts[number]
        times = np.array([[1, 1], [-1, 1], [1, -1], [-1, -1]]) / chart.weights.shape
        flowed = self.decoder(number).adaptive(torch.tensor(times), 1e-8 * chart.half.max())
        closed = self.blend.on_charts(times, np.full(4, number))
        closed = self.blend.onto_surface(closed, np.tile(chart.axes[2], (4, 1)))[0]
        ends = self.frame.lift(chart.centre + flowed.detach().numpy())
        return float(distances(self.frame.lift(closed), ends).max())


def sides_of(charts: Sequence[SplineChart]) -> np.ndarray:
    """1 or −1 for each chart, so that all agree on which side of the surface is positive."""
    count, most = len(charts), int(np.clip(_MOST_PLACES / len(charts), 20, _PLACES_A_CHART))
    blend = Blend(charts, np.ones(count), is_terrain=False)
    times = [np.random.default_rng(0).permutation(grid_times(c))[:most] for c in charts]
    sizes = np.array(list(map(len, times)))
    owners = np.repeat(np.arange(count), sizes)
    places, spacings = blend.on_charts(np.concatenate(times), owners), blend.spacings[owners]
    own, areas = blend.above(places, owners), (blend.domain_areas / sizes)[owners]
    weights = 1 / (own.errors / spacings + 0.1)
    return Normals(places, own.gradients.T, owners, areas, weights, spacings).sides(
        least_upward=0.1
    )


class _SlopeField(nn.Module):
    """The field eᵢ + ∂ᵢh · n of a chart. It moves at unit rate in time i, and climbs as the blended
    surface does; across a hole, as the chart's own spline does."""

    def __init__(self, blend: Blend, chart: int, time: int) -> None:
        super().__init__()
        self._blend, self._chart, self._time = blend, chart, time

    def rates(self, points: np.ndarray, directions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The blend's values (n,), and their rates of change along each of the directions."""
        nudge = 1e-4 * self._blend.cells[self._chart]
        moves = nudge * np.vstack([np.zeros(3), directions, -directions])
        nudged = (moves[:, None] + points).reshape(-1, 3)
        found = self._blend(nudged)
        own = self._blend.above(nudged, np.full(len(nudged), self._chart))
        share = 1e-6 / (found.weights + 1e-6)
        values = (1 - share) * np.nan_to_num(found.values) + share * own.values
        values = values.reshape(len(moves), -1)
        ahead, behind = np.split(values[1:], 2)
        return values[0], (ahead - behind) / (2 * nudge)

    def forward(self, offsets: Tensor) -> Tensor:
        chart = self._blend.charts[self._chart]
        along, normal = directions = chart.axes[[self._time, 2]]
        forward, upward = self.rates(chart.centre + offsets.detach().cpu().numpy(), directions)[1]
        slopes = -forward / np.copysign(np.maximum(np.abs(upward), 1e-3), upward)
        return offsets.new_tensor(chart.half[self._time] * (along + slopes[:, None] * normal))
