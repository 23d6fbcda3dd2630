"""From a stream of points to a fitted orbit, in four phases that each return a model."""

from __future__ import annotations

import hashlib
from dataclasses import replace

import numpy as np
import torch

from orbitlib.errors import InputError
from orbitlib.manifold.fit.dimension import choose_dimension
from orbitlib.manifold.fit.initialise import initialise
from orbitlib.manifold.fit.polish import polish, straight
from orbitlib.manifold.fit.refine import refine
from orbitlib.manifold.fit.training import FinishedRounds, Training
from orbitlib.manifold.fit.training_set import TrainingSet
from orbitlib.manifold.fit.verify import FittedOrbit, verify
from orbitlib.manifold.options import FitOptions
from orbitlib.manifold.splits import METHOD_VERSION, minimum_points
from orbitlib.manifold.stream import PointStream, SavedState

_MOST_AUTOMATIC = 16


def fit_orbit(training: Training) -> FittedOrbit:
    if (model := initialise(training)) is None:
        return verify(training, straight(training, np.random.default_rng(training.seed)))
    model = refine(training, model)
    model = polish(training, model)
    return verify(training, model)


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
        most = min(columns - 1, _MOST_AUTOMATIC, max(1, (stream.moments.count - 10) // 2))
        span = len(TrainingSet.of(stream, options, 1).frame.basis)
        dim = choose_dimension(relative_error, most, span, options.threshold)
    relative_error(dim)
    return fits[dim], {tried: fit.validation_error for tried, fit in fits.items()}


def _identity(stream: PointStream, options: FitOptions, start: int) -> str:
    moments = stream.moments
    digest = hashlib.sha256(repr((METHOD_VERSION, start, moments.count)).encode())
    digest.update(repr(replace(options, device=torch.device("cpu"))).encode())
    # Merging the same parts in another order may move the moments' last digits.
    digest.update(np.array([moments.mean, moments.deviations], dtype=np.float32).tobytes())
    return digest.hexdigest()
