"""From a stream of points to a fitted orbit, in four phases that each return a model."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch

from orbitlib.errors import InputError
from orbitlib.manifold.dimension import choose_dimension
from orbitlib.manifold.frame import Frame, distances
from orbitlib.manifold.options import FitOptions
from orbitlib.manifold.orbit.fit.affine import affine_orbit, is_final
from orbitlib.manifold.orbit.fit.initialise import initialise
from orbitlib.manifold.orbit.fit.polish import flat_model, polish
from orbitlib.manifold.orbit.fit.refine import refine
from orbitlib.manifold.orbit.fit.training import FinishedRounds, Training, TrainingSet
from orbitlib.manifold.orbit.model.decoder import Decoder
from orbitlib.manifold.orbit.model.encoder import Encoder
from orbitlib.manifold.orbit.model.fields import Field
from orbitlib.manifold.orbit.model.reconstruction import Model, Reconstruction
from orbitlib.manifold.splits import METHOD_VERSION, minimum_points
from orbitlib.manifold.stream import PointStream, SavedState

_CLEARLY = 0.9
"""Learnt fields must leave less than this share of a closed orbit's error."""
_FLOW_TOLERANCE = 2e-4
_WORTH_REFINING = 0.05
"""The share of the error that refining must remove, since it encodes about eight times slower."""
_ROUNDING = 1e-6
"""Errors that differ by less than this share of the radius are equal in float32."""


def fit_orbit(training: Training) -> FittedOrbit:
    """An affine orbit if that leaves nothing to find, and else the best of it and learnt fields."""
    affine = training.result(0, partial(affine_orbit, training))
    if affine is None:
        return verify(training, _learnt(training))
    train, validation = training.errors(affine)
    if not is_final(training, affine):
        learnt = _learnt(training)
        # A period is worth a little error, which in noise a wandering curve would always save.
        share = _CLEARLY if np.isfinite(affine.periods).any() else 1
        if training.errors(learnt)[1] < share * validation:
            return verify(training, learnt)
    training.history.append((training.budget.taken, train, validation))
    return verify(training, affine)


def _learnt(training: Training) -> Model:
    training.narrow()
    if training.is_shapeless(0.98) or (model := initialise(training)) is None:
        return flat_model(training, np.random.default_rng(training.seed))
    return polish(training, refine(training, model))


def check_size(dim: int | None, count: int, columns: int) -> None:
    if (dim or 1) >= columns:
        raise InputError(
            f"dim={dim or 'auto'} is not below the {columns} coordinates that the points have. "
            + (f"Use at most {columns - 1}." if columns > 1 else "Give at least two columns.")
        )
    if count < minimum_points(dim or 1):
        raise InputError(
            f"{count} points are too few for dim={dim or 'auto'}. "
            f"Give at least {minimum_points(dim or 1)}"
            + (", or lower dim." if (dim or 1) > 1 else ".")
        )


def fit_stream(
    stream: PointStream, options: FitOptions, start: int, state: SavedState | None
) -> tuple[FittedOrbit, dict[int, float]]:
    """The fit, and the validation error of each dimension tried."""
    columns = len(stream.moments.mean)
    # A stream does not count its test points, so the caller must check `minimum_points`.
    check_size(options.dim, minimum_points(options.dim or 1), columns)
    rounds = FinishedRounds(state, _identity(stream, options, start))
    fits: dict[int, FittedOrbit] = {}

    def relative_error(dim: int) -> float:
        if dim not in fits:
            data = TrainingSet.of(stream, options, dim)
            fits[dim] = fit_orbit(Training(data, options, dim, start, rounds))
        return fits[dim].validation_error / stream.moments.radius

    dim = options.dim
    if dim is None:
        points = stream.shard(0) / stream.moments.scale(options.standardize)
        dim = choose_dimension(points, relative_error, options.threshold)
    relative_error(dim)
    return fits[dim], {tried: fit.validation_error for tried, fit in fits.items()}


def _identity(stream: PointStream, options: FitOptions, start: int) -> str:
    moments = stream.moments
    digest = hashlib.sha256(repr((METHOD_VERSION, start, moments.count)).encode())
    digest.update(repr(replace(options, device=torch.device("cpu"))).encode())
    # Merging the same parts in another order may move the moments' last digits.
    digest.update(np.array([moments.mean, moments.deviations], dtype=np.float32).tobytes())
    return digest.hexdigest()


@dataclass(frozen=True, eq=False)
class FittedOrbit:
    """A fit's result, with errors in the input's units and the `times` of some training points."""

    model: Reconstruction
    pca: Frame
    times: np.ndarray
    status: str
    train_error: float
    validation_error: float
    flow_error: float
    history: list[tuple[int, float, float]]


def verify(training: Training, model: Reconstruction) -> FittedOrbit:
    """The last phase: hold the model against torchdiffeq, and against PCA."""
    cloud, options = training.data, training.options

    def error(points: np.ndarray) -> float:
        return float(model.errors(points, options.refine, options.integrator).mean())

    model, flow_error = _with_accurate_flows(model, cloud, options)
    if isinstance(model, Model) and options.encoder == "mlp" and options.family != "constant":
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
            model, flow_error = _with_accurate_flows(_pca_model(cloud, options), cloud, options)
            validation_error = error(cloud.validation)
            status = "fitted" if linear < 10 * rounding else "pca_fallback"
    times, train_error = model.encode(cloud.train[:2048], options.refine), error(cloud.train)
    return FittedOrbit(
        model, cloud.pca, times, status, train_error, validation_error, flow_error, training.history
    )


def _with_accurate_flows(
    model: Reconstruction, cloud: TrainingSet, options: FitOptions
) -> tuple[Reconstruction, float]:
    """Shorten the strides until the decoder agrees with torchdiffeq; return the largest gap."""
    times = model.encode(cloud.train)
    extremes = np.concatenate([times.argmin(axis=0), times.argmax(axis=0)])
    times = np.concatenate([times[: 512 if isinstance(model, Model) else 16], times[extremes]])
    truth = model.reference(times)

    def gap(candidate: Reconstruction, integrator: str = "rk4") -> float:
        return float(distances(candidate.decode(times, integrator), truth).max())

    error = float(model.errors(cloud.train[:512]).mean())
    tolerance = np.clip(error / 4, 10 * _ROUNDING * cloud.radius, _FLOW_TOLERANCE * cloud.radius)
    for _ in range(8):
        if gap(model) <= tolerance:
            break
        model = model.shortened(0.7)
    return model, gap(model, options.integrator)


def _pca_model(cloud: TrainingSet, options: FitOptions) -> Model:
    """PCA as an orbit: constant fields along its axes, and the projection as the encoder."""
    axes = torch.eye(len(cloud.pca.basis), device=options.device)
    none = axes.new_zeros(0, len(axes) + 1)
    encoder = Encoder.projecting(axes, none)
    reach = 4 * max(np.abs(cloud.pca.lower(rows)).max() for rows in (cloud.train, cloud.validation))
    encoder.low.fill_(-reach)
    encoder.high.fill_(reach)
    decoder = Decoder(0 * axes[0], [Field.along("constant", axis, none) for axis in axes])
    return Model(cloud.pca, encoder, decoder, (max(float(reach), 1.0),) * len(axes))
