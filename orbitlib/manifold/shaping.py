"""The second-order stages of a fit, which find the manifold's shape in a few leading axes."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator
from functools import cached_property, partial
from typing import cast

import numpy as np
import torch
from scipy.stats import special_ortho_group
from torch import Tensor

from orbitlib.manifold.cloud import Cloud
from orbitlib.manifold.decoder import Decoder
from orbitlib.manifold.distillation import distil
from orbitlib.manifold.fields import Field, first_speed, random_units
from orbitlib.manifold.growth import Effort, Sketch, bend, follow, grow, ridge
from orbitlib.manifold.marquardt import passages
from orbitlib.manifold.model import Model
from orbitlib.manifold.projection import project
from orbitlib.manifold.settings import Settings
from orbitlib.manifold.unrolling import Chart, unroll

STARTS = ("unrolled", "principal", "symmetric", "grown", "redrawn")

_CORE_AXES = 6
_MOST_COEFFICIENTS = 840
_EXACT = 1e-4
"""A sketch this close to its points, in working units, needs no rival."""
_CLOSE = 0.02
"""An error below this is never hopeless. A rival within half of it spares the costly starts."""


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
        return self._unroll(np.random.default_rng(self.seed))

    def _unroll(self, generator: np.random.Generator) -> Chart:
        return unroll(self._draw(6000, generator), self.dim, generator)

    def _draw(self, count: int, generator: np.random.Generator) -> Tensor:
        return self.cloud.draw(count, generator)[:, : self.core].contiguous()

    def _widths(self, most: int) -> list[int]:
        """Hidden units of each field. The first makes only a curve, and needs the fewest."""
        equations = len(self.cloud.points) * (self.core - self.dim)
        units = min(equations // 3, _MOST_COEFFICIENTS) // (2 * self.core + 1)
        shares = np.array([1.0, 4.0, 4.0][: self.dim])
        return [int(np.clip(units * share, 2, most)) for share in shares / shares.sum()]

    def start(
        self, name: str, rival: float, effort: Effort, generator: np.random.Generator
    ) -> Model | None:
        """A first model by one of `STARTS`, unless it falls far behind the `rival` error."""
        hopeless = max(2 * rival, _CLOSE)
        attempts: dict[str, Callable[..., Iterator[Sketch | None]]] = {
            "unrolled": self._unrolled,
            "principal": self._principal,
            "symmetric": partial(self._symmetric, hopeless),
            "grown": partial(self._grown, hopeless),
            "redrawn": partial(self._redrawn, hopeless),
        }
        fresh, found = self._draw(1000, generator), []
        for sketch in attempts[name](effort, generator):
            if sketch is not None:
                found.append((float(sketch.locate(fresh)[1].mean()), sketch))
            if not effort.grant(1) or (found and found[-1][0] < _EXACT):
                break
        if not found:
            return None
        error, best = min(found, key=lambda pair: pair[0])
        return None if error > 2 * hopeless else self._complete(best, 6000, generator)

    def _unrolled(self, effort: Effort, generator: np.random.Generator) -> Iterator[Sketch]:
        """Fields that follow the unrolled cloud, its length first and then its length last."""
        orders = (np.eye(self.dim), np.eye(self.dim)[::-1])
        for order in orders[: self.dim]:
            chart = self._chart.turned(order).outwards(800)
            yield follow(chart, self.family, self._widths(24), effort, generator)

    def _redrawn(
        self, hopeless: float, effort: Effort, generator: np.random.Generator
    ) -> Iterator[Sketch]:
        """The same on other samples: chance decides where a chart is cut, and what it drops."""
        for _ in range(4 if hopeless > _CLOSE else 0):
            chart = self._unroll(generator).outwards(800)
            yield follow(chart, self.family, self._widths(24), effort, generator)

    def _principal(self, effort: Effort, generator: np.random.Generator) -> Iterator[Sketch]:
        """A bent principal subspace, which suits range scans and terrain."""
        points = self._draw(1500, generator)
        axes = first_speed(self.family) * torch.eye(self.dim, self.core).to(points)
        units = (_detail(points, width, generator) for width in self._widths(40))
        fields = [Field.along(self.family, *pair) for pair in zip(axes, units, strict=True)]
        yield bend(points, fields, effort)

    def _symmetric(
        self, hopeless: float, effort: Effort, generator: np.random.Generator
    ) -> Iterator[Sketch | None]:
        """Affine orbits grown in several directions; helices, spheres and tori have exact ones."""
        family = "recurrent" if self.family == "recurrent" else "affine"
        for _ in range(1 if self.dim == 1 else 4 if self.family == "mlp" else 12):
            chart = self._turned(generator).outwards(500)
            yield grow(chart, family, [0] * self.dim, hopeless, effort, generator)

    def _grown(
        self, hopeless: float, effort: Effort, generator: np.random.Generator
    ) -> Iterator[Sketch | None]:
        if self.family == "mlp" and hopeless > _CLOSE:
            chart = self._turned(generator).outwards(1000)
            yield grow(chart, self.family, self._widths(24), hopeless, effort, generator)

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
                fields[index] = fields[index].widened(_detail(points, more, generator))
        decoder = Decoder(model.decoder.origin.data[: self.core], fields, model.decoder.steps)
        with torch.no_grad():
            times, lengths = project(decoder, points, model.encoder(full), 2)
        sketch = Sketch(decoder, points, times, float(lengths.mean()))
        sketch.improve(12, effort)
        return self._complete(sketch, 8000, generator)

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

    def _complete(self, sketch: Sketch, count: int, generator: np.random.Generator) -> Model:
        """The model, on all working axes and with an encoder, of a sketch on the leading ones."""
        _rebase(sketch)
        # The fields have bent, and the origin has moved, since their steps were chosen.
        sketch.calibrate()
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


def _detail(points: Tensor, count: int, generator: np.random.Generator) -> Tensor:
    """Hidden units as sharp as this many points can resolve."""
    return random_units(points, count, float(np.clip(len(points) ** 0.5 / 6, 2, 9)), generator)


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
