"""The last phase: hold the model against torchdiffeq, and against PCA."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
import torch

from orbitlib.manifold.fit.training import Training
from orbitlib.manifold.fit.training_set import TrainingSet
from orbitlib.manifold.model.decoder import Decoder
from orbitlib.manifold.model.encoder import Encoder
from orbitlib.manifold.model.fields import Field
from orbitlib.manifold.model.frame import Frame, distances
from orbitlib.manifold.model.orbit import Model
from orbitlib.manifold.options import FitOptions

_FLOW_TOLERANCE = 2e-4
_WORTH_REFINING = 0.05
"""The share of the error that refining must remove, since it encodes about eight times slower."""
_ROUNDING = 1e-6
"""Errors that differ by less than this share of the radius are equal in float32."""


@dataclass(frozen=True, eq=False)
class FittedOrbit:
    """Errors are in the input's units. `times` are those of a sample of the training points."""

    model: Model
    pca: Frame
    times: np.ndarray
    status: str
    train_error: float
    validation_error: float
    flow_error: float
    history: list[tuple[int, float, float]]


def verify(training: Training, model: Model) -> FittedOrbit:
    cloud, options = training.data, training.options

    def error(points: np.ndarray) -> float:
        return float(model.errors(points, options.refine, options.integrator).mean())

    model, flow_error = _with_true_flows(model, cloud, options)
    if options.encoder == "mlp" and options.family != "constant":
        model = model.with_landmarks(cloud.frame.lift(cloud.points.double().cpu().numpy()))
        plain, refined = (model.errors(cloud.validation, each).mean() for each in (False, True))
        model = replace(model, refines=bool(refined < (1 - _WORTH_REFINING) * plain))
    status, validation_error = "fitted", error(cloud.validation)
    if options.contains_pca:
        linear = float(cloud.pca.error(cloud.validation).mean())
        rounding = _ROUNDING * cloud.radius
        # To match PCA is success for constant fields, and on a flat cloud. Others should beat it.
        matching = options.family == "constant" or linear < 10 * rounding
        if validation_error > linear + (rounding if matching else -rounding):
            model, flow_error = _with_true_flows(_linear(cloud, options), cloud, options)
            validation_error = error(cloud.validation)
            status = "fitted" if linear < 10 * rounding else "pca_fallback"
    times, train_error = model.encode(cloud.train[:2048], options.refine), error(cloud.train)
    return FittedOrbit(
        model, cloud.pca, times, status, train_error, validation_error, flow_error, training.history
    )


def _with_true_flows(model: Model, cloud: TrainingSet, options: FitOptions) -> tuple[Model, float]:
    """Shorten the strides until the decoder agrees with torchdiffeq; return the largest gap."""
    times = model.encode(cloud.train)
    extremes = np.concatenate([times.argmin(axis=0), times.argmax(axis=0)])
    times = np.concatenate([times[:512], times[extremes]])
    truth = model.reference(times)

    def gap(candidate: Model, integrator: str = "rk4") -> float:
        return float(distances(candidate.decode(times, integrator), truth).max())

    error = float(model.errors(cloud.train[:512]).mean())
    tolerance = np.clip(error / 4, 10 * _ROUNDING * cloud.radius, _FLOW_TOLERANCE * cloud.radius)
    for _ in range(8):
        if gap(model) <= tolerance:
            break
        model = model.shortened(0.7)
    return model, gap(model, options.integrator)


def _linear(cloud: TrainingSet, options: FitOptions) -> Model:
    """PCA as an orbit: constant fields along its axes, and the projection as the encoder."""
    axes = torch.eye(len(cloud.pca.basis), device=options.device)
    none = axes.new_zeros(0, len(axes) + 1)
    encoder = Encoder.projecting(axes, none)
    reach = 4 * max(np.abs(cloud.pca.lower(rows)).max() for rows in (cloud.train, cloud.validation))
    encoder.low.fill_(-reach)
    encoder.high.fill_(reach)
    decoder = Decoder(0 * axes[0], [Field.along("constant", axis, none) for axis in axes])
    return Model(cloud.pca, encoder, decoder, (max(float(reach), 1.0),) * len(axes))
