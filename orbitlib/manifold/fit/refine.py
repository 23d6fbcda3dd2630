"""The second phase: rounds of Levenberg–Marquardt on fresh points, with ever wider fields."""

from __future__ import annotations

from functools import partial

import numpy as np
import torch

from orbitlib.manifold.fit.leading_axes import LeadingAxes
from orbitlib.manifold.fit.sketch import Sketch
from orbitlib.manifold.fit.training import Training
from orbitlib.manifold.model.decoder import Decoder
from orbitlib.manifold.model.fields import random_units
from orbitlib.manifold.model.orbit import Model
from orbitlib.manifold.model.projection import project

_ROUNDS = {11: (2500, 64), 12: (3000, 80), 13: (4000, 96), 14: (4000, 96)}
"""By round number, its points and the most hidden units of a field."""


def refine(training: Training, model: Model) -> Model:
    """Improve the model in rounds, until two in a row have gained less than 3%."""
    stalls = 0
    for number, (count, width) in _ROUNDS.items() if LeadingAxes(training).suffice else ():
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
