"""Growing a decoder outwards from its origin.

A small error in a field moves the far end of a long flow a long way, so fitting all points at once
ends in a poor minimum. Each ring of points, though, is close to what the rings within it predict.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from orbitlib.manifold.orbit.fit.levenberg_marquardt import minimise
from orbitlib.manifold.orbit.fit.unrolling import Unrolling
from orbitlib.manifold.orbit.model.decoder import Decoder, project
from orbitlib.manifold.orbit.model.encoder import nearest
from orbitlib.manifold.orbit.model.fields import Field, first_speed, random_units
from orbitlib.manifold.ridge import ridge

_SHARPNESS = 1.5
"""The slope of a first hidden unit, in a cloud of radius one."""


def flow_tolerance(error: float) -> float:
    """The integration error to allow while training, far below the fit's own error.

    An optimiser exploits a coarse integrator, and can multiply its error by ten between two
    calibrations.
    """
    return float(np.clip(error / 40, 1e-5, 2e-2))


@dataclass
class StepBudget:
    """Optimiser steps taken, and allowed."""

    taken: int
    allowed: float

    def grant(self, wanted: int) -> int:
        return int(max(0, min(wanted, self.allowed - self.taken)))


@dataclass
class Sketch:
    """A decoder, and the times at which it passes near some points. It has no encoder yet."""

    decoder: Decoder
    points: Tensor
    times: Tensor
    error: float = 0.1

    def calibrate(self) -> None:
        # A straight flow needs one step, but is about to bend.
        self.decoder.calibrate(self.times[-256:], flow_tolerance(self.error), fewest=3)

    def improve(self, iterations: int, budget: StepBudget, free: bool = True) -> None:
        self.calibrate()
        self.times, self.error, taken = minimise(
            self.decoder, self.points, self.times, budget.grant(iterations), free
        )
        budget.taken += taken

    def locate(self, points: Tensor, rounds: int = 2) -> tuple[Tensor, Tensor]:
        """Times of other points, and their distances, searching from the nearest known place."""
        with torch.no_grad():
            known = self.decoder(self.times).nan_to_num(1e6).clamp(-1e6, 1e6)
        return project(self.decoder, points, self.times[nearest(points, known)], rounds)


def follow(
    unrolling: Unrolling,
    family: str,
    widths: list[int],
    budget: StepBudget,
    generator: np.random.Generator,
) -> Sketch:
    """Fit fields to an unrolling's own times, ring by ring, and only then let the times move."""
    decoder, times = _tangent_decoder(unrolling, len(unrolling.points), family, widths, generator)
    for share in (0.2, 0.45, 0.7, 1.0):
        count = max(int(share * len(times)), min(len(times), 32))
        thinned = slice(0, count, 1 + count // 400)
        Sketch(decoder, unrolling.points[thinned], times[thinned]).improve(4, budget, free=False)
    sketch = Sketch(decoder, unrolling.points, times)
    sketch.improve(8, budget)
    return sketch


def grow(
    unrolling: Unrolling,
    family: str,
    give_up_at: float,
    budget: StepBudget,
    generator: np.random.Generator,
) -> Sketch | None:
    """Fit a patch at the middle, and let each ring find its own times from the last.

    The times then follow the fields, and can wrap round a closed surface. Gives up
    once the error passes `give_up_at`.
    """
    total = len(unrolling.points)
    counts = [max(int(share * total), min(total, 32)) for share in (0.12, 0.22, 0.36, 0.55, 0.8, 1)]
    widths = [0] * unrolling.times.shape[1]
    decoder, times = _tangent_decoder(unrolling, counts[0], family, widths, generator)
    sketch = Sketch(decoder, unrolling.points[: counts[0]], times[: counts[0]])
    sketch.improve(16, budget)
    for count in counts[1:]:
        if sketch.error > give_up_at:
            break
        points = unrolling.points[:count]
        sketch.points, sketch.times = points, sketch.locate(points, rounds=4)[0]
        sketch.improve(5, budget)
    return None if sketch.error > give_up_at else sketch


def _tangent_decoder(
    unrolling: Unrolling, count: int, family: str, widths: list[int], generator: np.random.Generator
) -> tuple[Decoder, Tensor]:
    """Fields regressed on the velocities of the first `count` points, and all points' times."""
    points, size = unrolling.points[:count], unrolling.points.shape[1]
    speed = first_speed(family)
    fields = []
    for velocities, width in zip(unrolling.velocities[:count].unbind(dim=1), widths, strict=True):
        units = random_units(unrolling.points, width, _SHARPNESS, generator)
        field = Field.along(family, points.new_zeros(size), units)
        features = field.features(points).detach()
        if family == "recurrent":
            field.inner.data[:] = ridge(features[:, : size + 1], (speed * velocities).atanh(), 1e-3)
        else:
            field.outer.data[:] = ridge(features, velocities, 1e-3)
        fields.append(field)
    return Decoder(points[0], fields), unrolling.times / speed
