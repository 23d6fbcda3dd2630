"""The bounded sample of a stream that a fit works on."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from orbitlib.errors import InputError
from orbitlib.manifold.model.frame import Frame
from orbitlib.manifold.options import FitOptions
from orbitlib.manifold.stream import PointStream

_POOL_POINTS = 131_072
_POOL_VALUES = 16_000_000
_SCORED_POINTS = 4096
_WORKING_AXES = 64
_STRAY = 12.0
"""Points this many times farther out than the 90th percentile are left out of training."""


@dataclass(frozen=True, eq=False)
class TrainingSet:
    """Training points in working coordinates, and points to score on in the input's."""

    frame: Frame
    pca: Frame
    points: Tensor
    heights: Tensor
    """Each training point's distance from the working subspace, which no flow can reduce."""
    train: np.ndarray
    validation: np.ndarray
    radius: float

    @classmethod
    def of(cls, stream: PointStream, options: FitOptions, dim: int) -> TrainingSet:
        moments = stream.moments
        pool, validation = _read(stream), np.asarray(stream.validation, dtype=np.float64)
        columns = pool.shape[1]
        if not np.isfinite(moments.radius):
            raise InputError("the coordinates are too large to square. Rescale them.")
        if not moments.radius:
            raise InputError("all training points are the same point. Check the columns.")
        mean = moments.mean
        if not len(validation) and len(pool) > 1:
            pool, validation = _hold_out(pool)
            mean = pool.mean(axis=0)
        if len(pool) <= dim:
            raise InputError(
                f"only {len(pool)} points fell in the training split, too few for dim={dim}. "
                "Give more distinct points, or lower dim."
            )
        units = moments.units(options.standardize)
        most = min(columns, max(_WORKING_AXES, 2 * dim))
        radius = np.linalg.norm(moments.deviations / units)
        frame = pca = Frame.principal(pool, mean, units * radius, dim + 1, most)

        # A few wild points would set the scale and the axes, and leave the cloud itself a speck.
        reach = np.linalg.norm((pool - np.median(pool[:1024], axis=0)) / units, axis=1)
        near = reach <= _STRAY * np.quantile(reach, 0.9, method="lower")
        inliers = pool
        if not near.all() and near.sum() > dim and reach[near].any():
            inliers = pool[near]
            radius = np.linalg.norm(inliers.std(axis=0) / units)
            frame = Frame.principal(inliers, inliers.mean(axis=0), units * radius, dim + 1, most)
        if options.family == "custom":
            frame = Frame(frame.centre, frame.scale, np.eye(columns))
        points, heights = (
            torch.as_tensor(values, dtype=torch.float32, device=options.device)
            for values in (frame.lower(inliers), frame.height(inliers))
        )
        train, validation = pool[:_SCORED_POINTS], validation[:_SCORED_POINTS]
        return cls(frame, pca.leading(dim), points, heights, train, validation, moments.radius)

    def draw(self, count: int, generator: np.random.Generator) -> Tensor:
        """At most `count` training points, without replacement."""
        total = len(self.points)
        return self.points[generator.choice(total, min(count, total), replace=False)]


def _read(stream: PointStream) -> np.ndarray:
    columns = len(stream.moments.mean)
    wanted = min(_POOL_POINTS, _POOL_VALUES // columns)
    parts = [np.empty((0, columns))]
    for index in range(stream.shards):
        parts.append(np.array(stream.shard(index)[:wanted], dtype=np.float64))
        wanted -= len(parts[-1])
        if not wanted:
            break
    return np.concatenate(parts)


def _hold_out(pool: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Take a tenth for validation, as the hash can leave a small cloud without any."""
    count = max(1, len(pool) // 10)
    return pool[count:], pool[:count]
