"""The second-order stages of a fit, which find the manifold's shape in a few leading axes."""

from __future__ import annotations

import copy
from functools import cached_property
from typing import cast

import numpy as np
import torch
from scipy.stats import special_ortho_group
from torch import Tensor

from orbitlib.manifold.cloud import Cloud
from orbitlib.manifold.decoder import Decoder
from orbitlib.manifold.distillation import distil
from orbitlib.manifold.fields import Field, random_units
from orbitlib.manifold.growth import SHARPNESS, Effort, Sketch, follow, grow, ridge
from orbitlib.manifold.marquardt import passages
from orbitlib.manifold.model import Model
from orbitlib.manifold.projection import project
from orbitlib.manifold.settings import Settings
from orbitlib.manifold.unrolling import Chart, unroll

_CORE_AXES = 6
_MOST_COEFFICIENTS = 1000
EXACT = 1e-4
"""A sketch this close to its points, in working units, needs no rival."""


class Shaper:
    """Makes and improves models of one cloud. All of them have the many-celled encoder."""

    def __init__(self, cloud: Cloud, settings: Settings, dim: int, seed: list[int]) -> None:
        self.cloud, self.family, self.dim, self.seed = cloud, settings.family, dim, seed
        self.size = cloud.points.shape[1]
        variances = cloud.points.var(dim=0, correction=0)
        self.core = self.size
        if self.size > dim + 2:
            # Axes no wider than the narrowest ones hold noise, which has no shape to find.
            wide = int((variances > 2 * variances[-2]).sum()) if variances[-2] < 0.02 else self.size
            self.core = int(np.clip(wide, dim + 2, _CORE_AXES))
        lifts = self.family in ("mlp", "affine") or self.core == self.size
        learns = self.family in ("mlp", "affine", "recurrent")
        self.applies = learns and lifts and dim <= 3 and not settings.stable

    @cached_property
    def _chart(self) -> Chart:
        generator = np.random.default_rng(self.seed)
        return unroll(self._draw(6000, generator), self.dim, generator)

    def _draw(self, count: int, generator: np.random.Generator) -> Tensor:
        return self.cloud.draw(count, generator)[:, : self.core].contiguous()

    def _widths(self, most: int) -> list[int]:
        """Hidden units of each field. The first makes only a curve, and needs the fewest."""
        equations = len(self.cloud.points) * (self.core - self.dim)
        units = min(equations // 3, _MOST_COEFFICIENTS) // (2 * self.core + 1)
        shares = np.array([1.0, 3.0, 3.0][: self.dim])
        return [int(np.clip(units * share, 2, most)) for share in shares / shares.sum()]

    def from_charts(self, effort: Effort, generator: np.random.Generator) -> Model:
        """The best of the fields that follow the unrolled cloud, and its principal axes."""
        charts = [self._chart, Chart.flat(self._draw(800, generator), self.dim)]
        if self.dim > 1:
            charts.append(self._chart.turned(np.eye(self.dim)[::-1]))
        sketches: list[Sketch] = []
        for chart in charts:
            if not sketches or effort.grant(1):
                chart = chart.outwards(800)
                sketches.append(follow(chart, self.family, self._widths(24), effort, generator))
        return self._best(sketches, generator)

    def from_symmetry(self, effort: Effort, generator: np.random.Generator) -> Model:
        """The best of several grown affine orbits, which are exact for helices, spheres, tori."""
        tries = 1 if self.dim == 1 else 5 if self.family == "mlp" else 12
        family = "recurrent" if self.family == "recurrent" else "affine"
        sketches: list[Sketch] = []
        while len(sketches) < tries and (not sketches or effort.grant(1)):
            chart = self._turned(generator).outwards(500)
            sketches.append(grow(chart, family, [0] * self.dim, effort, generator))
            if sketches[-1].error < EXACT:
                break
        return self._best(sketches, generator)

    def from_growth(self, effort: Effort, generator: np.random.Generator) -> Model:
        chart = self._turned(generator).outwards(1000)
        sketch = grow(chart, self.family, self._widths(24), effort, generator)
        return self._best([sketch], generator)

    def improve(
        self, model: Model, count: int, width: int, effort: Effort, generator: np.random.Generator
    ) -> Model:
        """Iterate on `count` fresh points, with up to `width` hidden units in a field."""
        full = self.cloud.draw(count, generator)
        points = full[:, : self.core].contiguous()
        fields = [cast(Field, field).resized(self.core) for field in model.decoder.fields]
        if self.family == "mlp" and width:
            for index, wanted in enumerate(self._widths(width)):
                more = max(0, wanted - len(fields[index].inner))
                units = random_units(points, more, 2 * SHARPNESS, generator)
                fields[index] = fields[index].widened(units)
        decoder = Decoder(model.decoder.origin.data[: self.core], fields, model.decoder.steps)
        with torch.no_grad():
            times, lengths = project(decoder, points, model.encoder(full), 2)
        sketch = Sketch(decoder, points, times, float(lengths.mean()))
        sketch.improve(15, effort)
        return self._complete(sketch, 6000, generator)

    def encoded(self, model: Model, kind: str, generator: np.random.Generator) -> Model:
        """The same manifold, with an encoder of this kind distilled from many points."""
        points = self.cloud.draw(4000, generator)
        with torch.no_grad():
            sketch = Sketch(copy.deepcopy(model.decoder), points, model.encoder(points))
        count = 24_000 if kind == "mlp" else 6000
        encoder, times = distil(sketch, self._examples(count, generator), kind, generator)
        return Model.of(self.cloud.frame, encoder, sketch.decoder, times)

    def _turned(self, generator: np.random.Generator) -> Chart:
        if self.dim == 1:
            return self._chart
        return self._chart.turned(special_ortho_group.rvs(self.dim, random_state=generator))

    def _best(self, sketches: list[Sketch], generator: np.random.Generator) -> Model:
        fresh = self._draw(1000, generator)
        best = min(sketches, key=lambda sketch: float(sketch.locate(fresh)[1].mean()))
        return self._complete(best, 4000, generator)

    def _complete(self, sketch: Sketch, count: int, generator: np.random.Generator) -> Model:
        """The model, on all working axes and with an encoder, of a sketch on the leading ones."""
        _rebase(sketch)
        if self.core < self.size:
            sketch = _lifted(sketch, self.cloud.draw(4000, generator))
        sketch.decoder.confine(torch.cat([sketch.points, self.cloud.points]))
        encoder, times = distil(sketch, self._examples(count, generator), "mlp", generator)
        return Model.of(self.cloud.frame, encoder, sketch.decoder, times)

    def _examples(self, count: int, generator: np.random.Generator) -> Tensor:
        """Points to distil on. The decoder labels any point, so jittered copies pad a few out."""
        points = self.cloud.draw(count, generator)
        copies = min(count // len(points), 12) - 1
        if not copies:
            return points
        spacing = torch.cdist(points[:512], points)
        spacing = spacing.masked_fill_(spacing < 1e-3, 1.0).amin(dim=1).median()
        noise = torch.as_tensor(generator.normal(size=(copies, *points.shape))).to(points)
        return torch.cat([points, *(points + noise * spacing / self.size**0.5)])


@torch.no_grad()
def _rebase(sketch: Sketch) -> None:
    """Slide ξ along the first flow to beside a point, so that it is all but in the convex hull.

    The manifold stays the same, and mid-way along the first flow the times are shortest.
    """
    first = sketch.times[:, 0]
    low, high = first.quantile(0.01), first.quantile(0.99)
    along = torch.nn.functional.pad(first[:, None], (0, sketch.times.shape[1] - 1))
    places = sketch.decoder(along)
    aside = (places - sketch.points).norm(dim=1).nan_to_num(torch.inf)
    chosen = (aside * (1 + (8 * (first - (low + high) / 2) / (high - low + 1e-6)) ** 4)).argmin()
    sketch.decoder.origin.data = places[chosen].clone()
    sketch.times = sketch.times - along[chosen]


@torch.no_grad()
def _lifted(sketch: Sketch, points: Tensor) -> Sketch:
    """Extend a sketch to all axes of `points`.

    While the further axes do not act back on the leading ones, they are linear in the coefficients
    that drive them: one regression on the features' integrals along each path.
    """
    core, size = sketch.points.shape[1], points.shape[1]
    times = sketch.locate(points[:, :core].contiguous())[0]
    blocks = (passages(sketch.decoder, block) for block in times.split(512))
    integrals = torch.cat([torch.cat([flow.integral() for flow in path]).T for path in blocks])
    integrals = integrals.nan_to_num(0.0).clamp(-1e3, 1e3)
    rest, level = points[:, core:], integrals.mean(dim=0)
    drives = ridge(integrals - level, rest - rest.mean(dim=0), 0.1 / len(points))
    origin = torch.cat([sketch.decoder.origin.data, rest.mean(dim=0) - drives @ level])
    narrow = [cast(Field, field) for field in sketch.decoder.fields]
    fields = [field.resized(size) for field in narrow]
    parts = drives.split_with_sizes([field.outer.shape[1] for field in narrow], dim=1)
    for field, part in zip(fields, parts, strict=True):
        field.outer.data[core:, :core], field.outer.data[core:, size:] = part.tensor_split(
            [core], 1
        )
    return Sketch(Decoder(origin, fields, sketch.decoder.steps), points, times, sketch.error)
