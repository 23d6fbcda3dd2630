"""The first-order stages of a fit: Adam on the encoder, the fields and the origin together.

They suit any field, any constraint and many dimensions, but only improve the shape they are given.
"""

from __future__ import annotations

import copy
from collections.abc import Callable
from functools import partial
from typing import cast

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils import parameters_to_vector, vector_to_parameters

from orbitlib.manifold.cloud import Cloud
from orbitlib.manifold.decoder import Decoder
from orbitlib.manifold.distillation import HIDDEN_UNITS
from orbitlib.manifold.encoder import Encoder, nearest
from orbitlib.manifold.fields import Field, first_speed, random_units
from orbitlib.manifold.growth import ridge
from orbitlib.manifold.integrators import checked_velocity
from orbitlib.manifold.model import Model
from orbitlib.manifold.projection import project
from orbitlib.manifold.settings import Settings

BATCH = 256
_FIELD_UNITS = 48
_TRAINING_TOLERANCE = 1e-5


class Adam:
    """Adam on one vector that the parameters are views of, so that a step is a few operations."""

    def __init__(self, *modules: nn.Module) -> None:
        self.learnt = [p for module in modules for p in module.parameters() if p.requires_grad]
        self.vector = parameters_to_vector(self.learnt).detach()
        vector_to_parameters(self.vector, self.learnt)
        self.mean, self.square = torch.zeros_like(self.vector), torch.zeros_like(self.vector)
        self.count = 0

    def step(self, loss: Tensor, rate: float) -> None:
        parts = torch.autograd.grad(loss, self.learnt, materialize_grads=True)
        gradient = torch.cat([part.reshape(-1) for part in parts]).nan_to_num_(0.0, 0.0, 0.0)
        gradient /= gradient.norm().clamp(min=1)
        self.count += 1
        self.mean.lerp_(gradient, 0.1)
        self.square.lerp_(gradient.square(), 0.01)
        rate *= (1 - 0.99**self.count) ** 0.5 / (1 - 0.9**self.count)
        self.vector.addcdiv_(self.mean, self.square.sqrt().add_(1e-9), value=-rate)


def risk(
    encoder: Encoder, decode: Callable[[Tensor], Tensor], points: Tensor, heights: Tensor
) -> Tensor:
    """The mean of |x − G(x)|, for points that lie `heights` off the working subspace."""
    squares = (points - decode(encoder(points))).square().sum(dim=1)
    return (squares + heights.square() + 1e-12).sqrt().mean()


def straight(cloud: Cloud, settings: Settings, dim: int, generator: np.random.Generator) -> Model:
    """Straight flows in the subspace that fits best, with the encoder that projects onto it."""
    points = cloud.points
    origin = points.mean(dim=0)
    directions = torch.eye(dim, points.shape[1]).to(points)
    if settings.family == "constant":
        directions = _least_squares_subspace(points - origin, dim, generator)
    elif settings.modules:
        directions = torch.linalg.svd(points[:4096] - origin, full_matrices=False)[2][:dim]
    speed = first_speed(settings.family)
    hidden = HIDDEN_UNITS["linear" if settings.encoder == "linear" else "smooth"]
    encoder = Encoder.projecting(directions / speed, random_units(points, hidden, 2.0, generator))
    if settings.stable:
        # Times only run forwards, so start from a corner.
        origin = origin + (points @ directions.T).quantile(0.01, dim=0) @ directions
    encoder.heads.data[0, points.shape[1]] = -directions @ origin / speed

    fields: list[nn.Module] = [copy.deepcopy(m).to(points).eval() for m in settings.modules]
    for direction in directions[len(fields) :]:
        units = random_units(points, _FIELD_UNITS, 2.0, generator)
        fields.append(Field.along(settings.family, speed * direction, units))
    decoder = Decoder(origin, fields)
    if settings.modules:
        _seat(encoder, decoder, cloud.draw(2000, generator))
    return settled(cloud, settings, encoder, decoder, _TRAINING_TOLERANCE)


def _least_squares_subspace(points: Tensor, dim: int, generator: np.random.Generator) -> Tensor:
    """Constant fields from a random start, solving in turn for the times and for the fields."""
    spread = (points.double().T @ points.double()).cpu().numpy()
    fields = np.linalg.qr(generator.normal(size=(len(spread), dim)))[0]
    for _ in range(5000):
        before, fields = fields, np.linalg.qr(spread @ fields)[0]
        if np.linalg.norm(fields - before @ (before.T @ fields)) < 1e-10:
            break
    return torch.as_tensor(fields.T.copy()).to(points)


@torch.no_grad()
def _seat(encoder: Encoder, decoder: Decoder, points: Tensor) -> None:
    """Start a user's fields at a point of the cloud, with times that suit them as they are."""
    for field in decoder.fields:
        checked_velocity(field, points)
    decoder.origin.data = points[(points - decoder.origin).norm(dim=1).argmin()].clone()
    decoder.steps = [8] * len(decoder.steps)
    times = project(decoder, points, points.new_zeros(len(points), len(decoder.steps)), 12)[0]
    features = encoder.features(points, nearest(points, encoder.centres))
    encoder.heads.data[0] = ridge(features, times, 1e-4).T


def within_bounds(model: Model, settings: Settings) -> tuple[Encoder, Decoder]:
    """Copies to train. Under norm bounds they trace the same manifold, but more slowly."""
    encoder, decoder = copy.deepcopy(model.encoder), copy.deepcopy(model.decoder)
    if settings.bounded and not settings.stable and settings.family != "recurrent":
        for index, module in enumerate(decoder.fields):
            field = cast(Field, module)
            excess = max(1.0, field.lipschitz(), float(field.parts()[1].norm()))
            field.outer.data /= excess
            for tensor in (encoder.heads.data, encoder.low, encoder.high):
                tensor[..., index] *= excess
    return encoder, decoder


def descend(
    model: Model,
    cloud: Cloud,
    settings: Settings,
    steps: int,
    rate: float,
    tolerance: float,
    generator: np.random.Generator,
) -> Model:
    """The average of the later iterates of `steps` Adam steps, which is steadier than the last."""
    encoder, decoder = copy.deepcopy(model.encoder), copy.deepcopy(model.decoder)
    if len(encoder.centres) == 1:
        _release(encoder, settings)
    decode: Callable[[Tensor], Tensor] = decoder
    if settings.integrator == "dopri5":
        decode = partial(decoder.adaptive, tolerance=_TRAINING_TOLERANCE)
    adam = Adam(encoder, decoder)
    average, total = adam.vector.clone(), len(cloud.points)
    batches = torch.as_tensor(generator.integers(total, size=(steps, min(total, BATCH))))
    with torch.enable_grad():
        for step, rows in enumerate(batches.to(settings.device)):
            loss = risk(encoder, decode, cloud.points[rows], cloud.heights[rows])
            adam.step(loss, rate * min(1.0, (step + 1) / 10))
            _constrain(decoder, settings)
            average.lerp_(adam.vector, 1 / max(1, step + 1 - steps // 2))
    adam.vector.copy_(average)
    return settled(cloud, settings, encoder, decoder, tolerance)


@torch.no_grad()
def settled(
    cloud: Cloud, settings: Settings, encoder: Encoder, decoder: Decoder, tolerance: float
) -> Model:
    """The model that these parts make once every constraint holds."""
    _constrain(decoder, settings)
    decoder.confine(cloud.points)
    points = cloud.points[:16_384]
    if len(encoder.centres) == 1:
        _release(encoder, settings)
        encoder.limit(encoder(points), nearest(points, encoder.centres), settings.time_limits)
    else:
        encoder.low.clamp_(*settings.time_limits)
        encoder.high.clamp_(*settings.time_limits)
    times = encoder(points)
    decoder.calibrate(times[:256], tolerance)
    return Model.of(cloud.frame, encoder, decoder, times)


def _release(encoder: Encoder, settings: Settings) -> None:
    encoder.low.fill_(settings.time_limits[0])
    encoder.high.fill_(settings.time_limits[1])


def _constrain(decoder: Decoder, settings: Settings) -> None:
    for field in decoder.fields:
        if isinstance(field, Field):
            field.constrain(settings.stable, settings.bounded)
