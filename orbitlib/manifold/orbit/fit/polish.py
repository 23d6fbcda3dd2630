"""The third phase: Adam on the encoder, the fields and the origin together.

It suits any field, any constraint and many dimensions, but only improves the shape it is given.
"""

from __future__ import annotations

import copy
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils import parameters_to_vector, vector_to_parameters

from orbitlib.manifold.options import FitOptions
from orbitlib.manifold.orbit.fit.distillation import HIDDEN_UNITS
from orbitlib.manifold.orbit.fit.refine import LeadingAxes, with_encoder
from orbitlib.manifold.orbit.fit.sketch import flow_tolerance
from orbitlib.manifold.orbit.fit.training import Training, TrainingSet
from orbitlib.manifold.orbit.integrate.flows import checked_velocity
from orbitlib.manifold.orbit.model.decoder import Decoder, project
from orbitlib.manifold.orbit.model.encoder import Encoder, nearest
from orbitlib.manifold.orbit.model.fields import Field, first_speed, random_units
from orbitlib.manifold.orbit.model.reconstruction import Model
from orbitlib.manifold.ridge import ridge

BATCH = 256
_FIELD_UNITS = 48
_TRAINING_TOLERANCE = 1e-5


def polish(training: Training, model: Model) -> Model:
    """Rounds of Adam. The rate falls after a round that gains under 1%; three such end it."""
    options, axes = training.options, LeadingAxes(training)
    if axes.are_usable:
        # Earlier models had the default encoder and no bounds, so none of them may stay the best.
        curve = [] if options.constrained or options.encoder != "mlp" else training.history
        work = partial(_best_allowed, training, model, flow_tolerance(training.relative_error))
        training.history = []
        training.round(15, work)
        training.history[:0] = curve
    current = training.best.model
    has_cells = len(current.encoder.centres) > 1
    if has_cells and axes.are_all and not options.constrained and options.integrator == "rk4":
        return current  # Levenberg–Marquardt has fitted every coefficient better than Adam would
    rate, stalls = 3e-4 if has_cells else 4e-3, 0
    for number in range(16, 40):
        if training.is_finished or stalls == 3:
            break
        before = training.best.validation
        scored = training.round(number, partial(_descend, training, current, rate))
        if scored and training.best.validation <= 0.99 * before:
            current = scored.model
        else:
            current, rate, stalls = training.best.model, rate / 3, stalls + 1
    return training.best.model


def _best_allowed(
    training: Training, model: Model, tolerance: float, generator: np.random.Generator
) -> Model:
    """The best model that has the encoder and the bounds that were asked for."""
    data, options = training.data, training.options
    candidates = [flat_model(training, generator)]
    kept = [model] if options.encoder == "mlp" else []
    for shaped in (*kept, with_encoder(data, model, options.encoder, generator)):
        candidates.append(_to_model(data, options, *within_bounds(shaped, options), tolerance))
    return min(candidates, key=lambda candidate: training.errors(candidate)[1])


def risk(
    encoder: Encoder, decode: Callable[[Tensor], Tensor], points: Tensor, heights: Tensor
) -> Tensor:
    """The mean of |x − G(x)|, for points that lie `heights` off the working subspace."""
    squares = (points - decode(encoder(points))).square().sum(dim=1)
    return (squares + heights.square() + 1e-12).sqrt().mean()


def flat_model(training: Training, generator: np.random.Generator) -> Model:
    """Straight flows along the principal axes, with the encoder that projects onto them."""
    cloud, options, points = training.data, training.options, training.data.points
    origin = points.mean(dim=0)
    directions = torch.eye(training.dim, points.shape[1]).to(points)
    if options.modules:  # these see the input's own axes
        axes = torch.linalg.svd(points[:4096] - origin, full_matrices=False).Vh
        directions = axes[: training.dim]
    speed = first_speed(options.family)
    hidden = HIDDEN_UNITS["linear" if options.encoder == "linear" else "smooth"]
    encoder = Encoder.projecting(directions / speed, random_units(points, hidden, 2.0, generator))
    if options.stable:
        # Times only run forwards, so start from a corner.
        origin = origin + (points @ directions.T).quantile(0.01, dim=0) @ directions
    encoder.heads.data[0, points.shape[1]] = -directions @ origin / speed

    fields: list[nn.Module] = [copy.deepcopy(m).to(points).eval() for m in options.modules]
    for direction in directions[len(fields) :]:
        units = random_units(points, _FIELD_UNITS, 2.0, generator)
        fields.append(Field.along(options.family, speed * direction, units))
    decoder = Decoder(origin, fields)
    if options.modules:
        _place_own_fields(encoder, decoder, cloud.draw(2000, generator))
    return _to_model(cloud, options, encoder, decoder, _TRAINING_TOLERANCE)


@torch.no_grad()
def _place_own_fields(encoder: Encoder, decoder: Decoder, points: Tensor) -> None:
    """Start a user's fields at a point of the cloud, with times that suit them as they are."""
    for field in decoder.fields:
        checked_velocity(field, points)
    decoder.origin.data = points[(points - decoder.origin).norm(dim=1).argmin()].clone()
    decoder.steps = [8] * len(decoder.steps)
    times = project(decoder, points, points.new_zeros(len(points), len(decoder.steps)), 12)[0]
    features = encoder.features(points, nearest(points, encoder.centres))
    encoder.heads.data[0] = ridge(features, times, 1e-4).T


def within_bounds(model: Model, options: FitOptions) -> tuple[Encoder, Decoder]:
    """Copies of the model to train, slowed to meet any norm bounds on the same manifold."""
    encoder, decoder = copy.deepcopy(model.encoder), copy.deepcopy(model.decoder)
    if options.bounded and not options.stable and options.family != "recurrent":
        for index, field in enumerate(decoder.built_in):
            excess = max(1.0, field.lipschitz(), float(field.parts()[1].norm()))
            field.outer.data /= excess
            for tensor in (encoder.heads.data, encoder.low, encoder.high):
                tensor[..., index] *= excess
    return encoder, decoder


def _descend(
    training: Training, model: Model, rate: float, generator: np.random.Generator
) -> Model:
    """The average of the later iterates of one round, which is steadier than the last."""
    data, options, total = training.data, training.options, len(training.data.points)
    # A small cloud overfits within a few passes, so its rounds are shorter.
    steps = training.budget.grant(int(np.clip(total // 10, 15, 150)))
    training.budget.taken += steps
    encoder, decoder = copy.deepcopy(model.encoder), copy.deepcopy(model.decoder)
    if len(encoder.centres) == 1:
        _unclamp(encoder, options)
    decode: Callable[[Tensor], Tensor] = decoder
    if options.integrator == "dopri5":
        decode = partial(decoder.adaptive, tolerance=_TRAINING_TOLERANCE)
    learnt = [p for module in (encoder, decoder) for p in module.parameters() if p.requires_grad]
    # The parameters become views of one vector, so that a step is a few operations.
    vector = parameters_to_vector(learnt).detach()
    vector_to_parameters(vector, learnt)
    adam, average = torch.optim.Adam([vector], betas=(0.9, 0.99), fused=True), vector.clone()
    batches = torch.as_tensor(generator.integers(total, size=(steps, min(total, BATCH))))
    for step, rows in enumerate(batches.to(options.device)):
        with torch.enable_grad():
            loss = risk(encoder, decode, data.points[rows], data.heights[rows])
        parts = torch.autograd.grad(loss, learnt, materialize_grads=True)
        gradient = torch.cat([part.reshape(-1) for part in parts]).nan_to_num_(0.0, 0.0, 0.0)
        vector.grad = gradient / gradient.norm().clamp(min=1)
        adam.param_groups[0]["lr"] = rate * min(1.0, (step + 1) / 10)
        adam.step()
        _constrain(decoder, options)
        average.lerp_(vector, 1 / max(1, step + 1 - steps // 2))
    vector.copy_(average)
    return _to_model(data, options, encoder, decoder, flow_tolerance(training.relative_error))


@torch.no_grad()
def _to_model(
    cloud: TrainingSet, options: FitOptions, encoder: Encoder, decoder: Decoder, tolerance: float
) -> Model:
    """Enforce the constraints on the fields, the origin and the times, and make a model."""
    _constrain(decoder, options)
    decoder.confine(cloud.points)
    points = cloud.points[:16_384]
    if len(encoder.centres) == 1:
        _unclamp(encoder, options)
        encoder.limit(encoder(points), nearest(points, encoder.centres), options.time_limits)
    else:
        encoder.low.clamp_(*options.time_limits)
        encoder.high.clamp_(*options.time_limits)
    times = encoder(points)
    decoder.calibrate(times[:256], tolerance)
    return Model.of(cloud.frame, encoder, decoder, times)


def _unclamp(encoder: Encoder, options: FitOptions) -> None:
    encoder.low.fill_(options.time_limits[0])
    encoder.high.fill_(options.time_limits[1])


def _constrain(decoder: Decoder, options: FitOptions) -> None:
    for field in decoder.fields:
        if isinstance(field, Field):
            field.constrain(options.stable, options.bounded)
