"""From a stream of points to a model that is checked against torchdiffeq and against PCA."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass, replace

import numpy as np
import torch

from orbitlib.errors import InputError
from orbitlib.manifold.cloud import Cloud
from orbitlib.manifold.decoder import Decoder
from orbitlib.manifold.dimension import choose_dimension
from orbitlib.manifold.encoder import Encoder
from orbitlib.manifold.fields import Field
from orbitlib.manifold.fitting import Fit
from orbitlib.manifold.frame import Frame, distances
from orbitlib.manifold.model import Model
from orbitlib.manifold.progress import Journal
from orbitlib.manifold.settings import Settings
from orbitlib.manifold.splits import METHOD_VERSION, minimum_points
from orbitlib.manifold.stream import Checkpoint, PointStream

_FLOW_TOLERANCE = 2e-4
_ROUNDING = 1e-6
"""Errors that differ by less than this share of the radius are equal in float32."""

_MOST_AUTOMATIC = 16


@dataclass(frozen=True, eq=False)
class Outcome:
    """A fitted model, with errors in the input's units."""

    model: Model
    pca: Frame
    times: np.ndarray
    """The times of a sample of the training points."""
    status: str
    train_error: float
    validation_error: float
    flow_error: float
    history: list[tuple[int, float, float]]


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
    stream: PointStream, settings: Settings, start: int, checkpoint: Checkpoint | None
) -> tuple[Outcome, dict[int, float]]:
    """The outcome, and the validation error of each dimension tried."""
    columns = len(stream.moments.mean)
    # A stream does not count its test points, so the caller answers for `minimum_points`.
    check_size(settings.dim, minimum_points(settings.dim or 1), columns)
    journal = Journal(checkpoint, settings, _identity(stream, settings, start))
    outcomes: dict[int, Outcome] = {}

    def relative_error(dim: int) -> float:
        cloud = Cloud.of(stream, settings, dim)
        best = Fit(cloud, settings, dim, start, journal).run()
        outcomes[dim] = _checked(best.model, cloud, settings, journal.progress(dim).history)
        return outcomes[dim].validation_error / cloud.radius

    dim = settings.dim
    if dim is None:
        most = min(columns - 1, _MOST_AUTOMATIC, max(1, (stream.moments.count - 10) // 2))
        span = len(Cloud.of(stream, settings, 1).frame.basis)
        dim = choose_dimension(relative_error, most, span, settings.threshold)
    else:
        relative_error(dim)
    return outcomes[dim], {tried: outcome.validation_error for tried, outcome in outcomes.items()}


def _identity(stream: PointStream, settings: Settings, start: int) -> str:
    moments = stream.moments
    digest = hashlib.sha256(repr((METHOD_VERSION, start, moments.count)).encode())
    digest.update(repr(replace(settings, device=torch.device("cpu"))).encode())
    # Merging the same parts in another order may move the moments' last digits.
    digest.update(np.array([moments.mean, moments.deviations], dtype=np.float32).tobytes())
    return digest.hexdigest()


def _checked(
    model: Model, cloud: Cloud, settings: Settings, history: list[tuple[int, float, float]]
) -> Outcome:
    def error(points: np.ndarray) -> float:
        return float(model.errors(points, integrator=settings.integrator).mean())

    model, flow_error = _with_true_flows(model, cloud, settings)
    status, validation_error = "fitted", error(cloud.validation)
    if settings.contains_pca:
        linear = float(cloud.pca.error(cloud.validation).mean())
        rounding = _ROUNDING * cloud.radius
        # To match PCA is success for constant fields, and on a flat cloud. Others should beat it.
        matching = settings.family == "constant" or linear < 10 * rounding
        if validation_error > linear + (rounding if matching else -rounding):
            model, flow_error = _with_true_flows(_linear(cloud, settings), cloud, settings)
            validation_error = error(cloud.validation)
            status = "fitted" if linear < 10 * rounding else "pca_fallback"
    times = model.encode(cloud.train[:2048])
    return Outcome(
        model, cloud.pca, times, status, error(cloud.train), validation_error, flow_error, history
    )


def _with_true_flows(model: Model, cloud: Cloud, settings: Settings) -> tuple[Model, float]:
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
    return model, gap(model, settings.integrator)


def _linear(cloud: Cloud, settings: Settings) -> Model:
    """PCA as an orbit: constant fields along its axes, and the projection as the encoder."""
    axes = torch.eye(len(cloud.pca.basis), device=settings.device)
    none = axes.new_zeros(0, len(axes) + 1)
    encoder = Encoder.projecting(axes, none)
    reach = 4 * max(np.abs(cloud.pca.lower(rows)).max() for rows in (cloud.train, cloud.validation))
    encoder.low.fill_(-reach)
    encoder.high.fill_(reach)
    decoder = Decoder(0 * axes[0], [Field.along("constant", axis, none) for axis in axes])
    return Model(cloud.pca, encoder, decoder, (max(float(reach), 1.0),) * len(axes))
