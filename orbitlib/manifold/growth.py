"""Growing a decoder outwards from its origin.

A small error in a field moves the far end of a long flow a long way, so fitting all points at once
ends in a poor minimum. Each ring of points, though, is close to what the rings within it predict.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from orbitlib.manifold.decoder import Decoder
from orbitlib.manifold.encoder import nearest
from orbitlib.manifold.fields import Field, first_speed, random_units
from orbitlib.manifold.marquardt import minimise
from orbitlib.manifold.projection import project
from orbitlib.manifold.unrolling import Chart

_SHARPNESS = 1.5
"""The slope of a first hidden unit, in a cloud of radius one."""


def flow_tolerance(error: float) -> float:
    """An optimiser exploits a coarse integrator, and can multiply its error by ten between two
    calibrations, so start that far below the fit's."""
    return float(np.clip(error / 40, 1e-5, 2e-2))


@dataclass
class Effort:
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

    def improve(self, iterations: int, effort: Effort, free: bool = True) -> None:
        self.calibrate()
        self.times, self.error, taken = minimise(
            self.decoder, self.points, self.times, effort.grant(iterations), free
        )
        effort.taken += taken

    def locate(self, points: Tensor, rounds: int = 2) -> tuple[Tensor, Tensor]:
        """Times of other points, and their distances, searching from the nearest known place."""
        with torch.no_grad():
            known = self.decoder(self.times).nan_to_num(1e6).clamp(-1e6, 1e6)
        return project(self.decoder, points, self.times[nearest(points, known)], rounds)


def follow(
    chart: Chart, family: str, widths: list[int], effort: Effort, generator: np.random.Generator
) -> Sketch:
    """Fit fields to a chart's own times, ring by ring, and only then let the times move."""
    decoder, times = _tangent_decoder(chart, len(chart.points), family, widths, generator)
    for share in (0.2, 0.45, 0.7, 1.0):
        count = max(int(share * len(times)), min(len(times), 32))
        thinned = slice(0, count, 1 + count // 400)
        Sketch(decoder, chart.points[thinned], times[thinned]).improve(4, effort, free=False)
    sketch = Sketch(decoder, chart.points, times)
    sketch.improve(8, effort)
    return sketch


def bend(points: Tensor, fields: list[Field], effort: Effort) -> Sketch:
    """Start from the leading principal axes, along which `fields` run, and bend them."""
    times = points[:, : len(fields)]
    centre = times.norm(dim=1).argmin()
    speeds = torch.stack([field(points[centre]).norm() for field in fields]).detach()
    sketch = Sketch(Decoder(points[centre], fields), points, (times - times[centre]) / speeds)
    sketch.improve(14, effort)
    return sketch


def grow(
    chart: Chart,
    family: str,
    widths: list[int],
    hopeless: float,
    effort: Effort,
    generator: np.random.Generator,
) -> Sketch | None:
    """Fit a patch at the middle of a chart, and let each ring find its own times from the last.

    The times then follow the fields, not the chart, and can wrap round a closed surface. Gives up
    once the error passes `hopeless`.
    """
    total = len(chart.points)
    counts = [max(int(share * total), min(total, 32)) for share in (0.12, 0.22, 0.36, 0.55, 0.8, 1)]
    decoder, times = _tangent_decoder(chart, counts[0], family, widths, generator)
    sketch = Sketch(decoder, chart.points[: counts[0]], times[: counts[0]])
    sketch.improve(16, effort)
    for count in counts[1:]:
        if sketch.error > hopeless:
            break
        points = chart.points[:count]
        sketch.points, sketch.times = points, sketch.locate(points, rounds=4)[0]
        sketch.improve(5, effort)
    return None if sketch.error > hopeless else sketch


def _tangent_decoder(
    chart: Chart, count: int, family: str, widths: list[int], generator: np.random.Generator
) -> tuple[Decoder, Tensor]:
    """Fields regressed on the velocities of the chart's first points, and the chart's times."""
    points, size = chart.points[:count], chart.points.shape[1]
    speed = first_speed(family)
    fields = []
    for velocities, width in zip(chart.velocities[:count].unbind(dim=1), widths, strict=True):
        units = random_units(chart.points, width, _SHARPNESS, generator)
        field = Field.along(family, points.new_zeros(size), units)
        features = field.features(points).detach()
        if family == "recurrent":
            field.inner.data[:] = ridge(features[:, : size + 1], (speed * velocities).atanh(), 1e-3)
        else:
            field.outer.data[:] = ridge(features, velocities, 1e-3)
        fields.append(field)
    return Decoder(points[0], fields), chart.times / speed


def ridge(features: Tensor, targets: Tensor, penalty: float) -> Tensor:
    """The (targets, features) matrix that minimises the mean square + penalty × its own square."""
    wide = features.double()
    gram = wide.T @ wide / len(wide)
    gram.diagonal().add_(penalty + 1e-12 * gram.trace())
    return torch.linalg.solve(gram, wide.T @ targets.double() / len(wide)).T.to(features)
