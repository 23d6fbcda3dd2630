"""The second phase: Levenberg–Marquardt on a few leading axes, and the way back to all axes."""

from __future__ import annotations

import copy
from functools import partial

import numpy as np
import torch
from torch import Tensor

from orbitlib.manifold.orbit.fit.distillation import distil
from orbitlib.manifold.orbit.fit.sketch import Sketch
from orbitlib.manifold.orbit.fit.training import Training, TrainingSet
from orbitlib.manifold.orbit.integrate.flows import rk4
from orbitlib.manifold.orbit.model.decoder import Decoder, project
from orbitlib.manifold.orbit.model.fields import Field, random_units
from orbitlib.manifold.orbit.model.reconstruction import Model
from orbitlib.manifold.ridge import ridge

_MOST_AXES = 6
_MOST_COEFFICIENTS = 840
_ROUNDS = {11: (2500, 64), 12: (3000, 80), 13: (4000, 96), 14: (4000, 96)}
"""By round number, its points and the most hidden units of a field."""


class LeadingAxes:
    """The first `count` working axes. They `are_usable` if Levenberg–Marquardt suits the fit."""

    def __init__(self, training: Training) -> None:
        self._data, self._dim, family = training.data, training.dim, training.options.family
        size, variances = self._data.points.shape[1], self._data.points.var(dim=0, correction=0)
        self.count = wide = size
        if size > self._dim + 2:
            # Axes no wider than the narrowest ones hold noise, which has no shape to find.
            wide = int((variances > 2 * variances[-2]).sum()) if variances[-2] < 0.02 else size
            self.count = int(np.clip(wide, self._dim + 2, _MOST_AXES))
        self.are_all, self.hold_the_shape = self.count == size, wide <= _MOST_AXES
        # Only fields that are linear in their output layer can be extended to further axes.
        extends = family in ("mlp", "affine") or (family == "recurrent" and self.are_all)
        self.are_usable = extends and self._dim <= 3 and not training.options.stable

    def draw(self, count: int, generator: np.random.Generator) -> Tensor:
        return self._data.draw(count, generator)[:, : self.count].contiguous()

    def widths(self, most: int) -> list[int]:
        """Hidden units of each field. The first makes only a curve, and needs the fewest."""
        equations = len(self._data.points) * (self.count - self._dim)
        units = min(equations // 3, _MOST_COEFFICIENTS) // (2 * self.count + 1)
        shares = np.array([1.0, 4.0, 4.0][: self._dim])
        return [int(np.clip(units * share, 2, most)) for share in shares / shares.sum()]

    def complete(self, sketch: Sketch, examples: int, generator: np.random.Generator) -> Model:
        """The model, on all working axes and with an encoder, of a sketch on the leading ones."""
        data = self._data
        _move_origin(sketch)
        # The fields have bent, and the origin has moved, since their steps were chosen.
        sketch.calibrate()
        if not self.are_all:
            sketch = _lifted(sketch, data.draw(4000, generator))
        sketch.decoder.confine(torch.cat([sketch.points, data.points]))
        encoder, times = distil(sketch, _examples(data, examples, generator), "mlp", generator)
        return Model.of(data.frame, encoder, sketch.decoder, times)


def with_encoder(
    data: TrainingSet, model: Model, kind: str, generator: np.random.Generator
) -> Model:
    """The same manifold, with an encoder of this kind distilled from many points."""
    points = data.draw(4000, generator)
    with torch.no_grad():
        sketch = Sketch(copy.deepcopy(model.decoder), points, model.encoder(points))
    examples = _examples(data, 24_000 if kind == "mlp" else 6000, generator)
    encoder, times = distil(sketch, examples, kind, generator)
    return Model.of(data.frame, encoder, sketch.decoder, times)


def _examples(data: TrainingSet, count: int, generator: np.random.Generator) -> Tensor:
    """Points to distil on. The decoder labels any point, so jittered copies pad a few out."""
    points = data.draw(count, generator)
    copies = min(count // len(points), 12) - 1
    if not copies:
        return points
    spacing = torch.cdist(points[:512], points)
    spacing = spacing.masked_fill_(spacing < 1e-3, 1.0).amin(dim=1).median()
    noise = torch.as_tensor(generator.normal(size=(copies, *points.shape))).to(points)
    return torch.cat([points, *(points + noise * spacing / points.shape[1] ** 0.5)])


@torch.no_grad()
def _move_origin(sketch: Sketch) -> None:
    """Slide ξ along the first flow until it is next to a point, and so nearly in the convex hull.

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
    integrals = _feature_integrals(sketch.decoder, times).nan_to_num(0.0).clamp(-1e3, 1e3)
    rest, level = points[:, core:], integrals.mean(dim=0)
    drives = ridge(integrals - level, rest - rest.mean(dim=0), 0.1 / len(points))
    origin = torch.cat([sketch.decoder.origin.data, rest.mean(dim=0) - drives @ level])
    narrow = sketch.decoder.built_in
    fields = [field.resized(size) for field in narrow]
    parts = drives.split_with_sizes([field.outer.shape[1] for field in narrow], dim=1)
    for field, part in zip(fields, parts, strict=True):
        field.outer.data[core:, :core] = part[:, :core]
        field.outer.data[core:, size:] = part[:, core:]
    return Sketch(Decoder(origin, fields, sketch.decoder.steps), points, times, sketch.error)


def _feature_integrals(decoder: Decoder, times: Tensor) -> Tensor:
    """∫ features dt along each flow in turn, integrated as further coordinates of the point."""
    here, size, integrals = decoder.origin.expand(len(times), -1), len(decoder.origin), []

    def velocity(field: Field, state: Tensor) -> Tensor:
        features = field.features(state[:, :size])
        return torch.cat([features @ field.outer.T, features], dim=1)

    for field, column, steps in zip(decoder.built_in, times.T, decoder.steps, strict=True):
        start = torch.nn.functional.pad(here, (0, field.outer.shape[1]))
        here, integral = rk4(partial(velocity, field), start, column, steps).tensor_split([size], 1)
        integrals.append(integral)
    return torch.cat(integrals, dim=1)


def refine(training: Training, model: Model) -> Model:
    """Improve the model in rounds, until two in a row have gained less than 3%."""
    stalls = 0
    for number, (count, width) in _ROUNDS.items() if LeadingAxes(training).are_usable else ():
        if training.is_finished or stalls == 2:
            break
        before = training.best.validation
        scored = training.round(number, partial(improved, training, model, count, width))
        model = scored.model if scored else model
        stalls = 0 if training.best.validation < 0.97 * before else stalls + 1
    return training.best.model


def improved(
    training: Training, model: Model, count: int, width: int, generator: np.random.Generator
) -> Model:
    """One round on `count` fresh points, with up to `width` hidden units in a field."""
    axes, full = LeadingAxes(training), training.data.draw(count, generator)
    points = full[:, : axes.count].contiguous()
    fields = [field.resized(axes.count) for field in model.decoder.built_in]
    if training.options.family == "mlp" and width:
        # The new hidden units are as sharp as this many points can resolve.
        sharpness = float(np.clip(len(points) ** 0.5 / 6, 2, 9))
        for index, wanted in enumerate(axes.widths(width)):
            more = max(0, wanted - len(fields[index].inner))
            fields[index] = fields[index].widened(random_units(points, more, sharpness, generator))
    decoder = Decoder(model.decoder.origin.data[: axes.count], fields, model.decoder.steps)
    with torch.no_grad():
        times, lengths = project(decoder, points, model.encoder(full), 2)
    sketch = Sketch(decoder, points, times, float(lengths.mean()))
    sketch.improve(12, training.budget)
    return axes.complete(sketch, 8000, generator)
