"""What the phases of one fit share: its points, budget, learning curve and saved state."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np
import torch
from torch import Tensor

from orbitlib.errors import InputError
from orbitlib.manifold.archive import nested, pack, unpack, within
from orbitlib.manifold.frame import Frame
from orbitlib.manifold.local_pca import local_pca_errors
from orbitlib.manifold.options import FitOptions
from orbitlib.manifold.orbit.fit.sketch import StepBudget
from orbitlib.manifold.orbit.model.reconstruction import Model, Reconstruction
from orbitlib.manifold.orbit.model.waves import model_of
from orbitlib.manifold.stream import PointStream, SavedState

SEARCHED_AXES = 160
"""Further axes add little to what is known of a cloud's shape, and much to the cost."""
Kind = TypeVar("Kind", bound=Reconstruction)

_POOL_POINTS = 131_072
_POOL_VALUES = 16_000_000
_SCORED_POINTS = 4096
_CELLS = (1, 4, 32, 256)
_FIELD_AXES = (16, 32, 48, 64, 96, 128, 192, 256)
_STRAY = 12.0
"""Points this many times farther out than the 90th percentile are left out of training."""
_KIND = "orbit checkpoint"
_CLOSE = 1e-3
"""A relative validation error that ends the fit."""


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
        mean, scale = moments.mean, moments.scale(options.standardize)
        if not len(validation) and len(pool) > 1:
            pool, validation = _hold_out(pool)
            mean = pool.mean(axis=0)
        if len(pool) <= dim:
            raise InputError(
                f"only {len(pool)} points fell in the training split, too few for dim={dim}. "
                "Give more distinct points, or lower dim."
            )
        units = moments.units(options.standardize)
        frame = pca = Frame.principal(pool, mean, scale, dim)

        # A few wild points would set the scale and the axes, and leave the cloud itself a speck.
        reach = np.linalg.norm((pool - np.median(pool[:1024], axis=0)) / units, axis=1)
        near = reach <= _STRAY * np.quantile(reach, 0.9, method="lower")
        inliers = pool
        if not near.all() and near.sum() > dim and reach[near].any():
            inliers = pool[near]
            radius = np.linalg.norm(inliers.std(axis=0) / units)
            frame = Frame.principal(inliers, inliers.mean(axis=0), units * radius, dim)
        if options.family == "custom":
            frame = Frame(frame.centre, frame.scale, np.eye(len(mean)))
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


@dataclass(frozen=True)
class Scored:
    """A model and its mean errors, in the input's units."""

    model: Model
    train: float
    validation: float


class Planes(NamedTuple):
    """Validation errors in working units: PCA's, and local PCA's at its best number of `cells`."""

    flat: float
    local: float
    cells: int


class FinishedRounds:
    """The result of each round so far, saved for resuming. Another fit's state is ignored."""

    def __init__(self, state: SavedState | None, identity: str) -> None:
        self._state, self._identity = state, identity
        self.steps: dict[str, int] = {}
        self.arrays: dict[str, np.ndarray] = {}
        try:
            header, arrays = unpack(_KIND, (state and state.load()) or b"")
        except ValueError:
            return
        if header["identity"] == identity:
            self.steps, self.arrays = header["steps"], arrays

    def add(self, name: str, steps: int, model: Reconstruction | None, frame: Frame) -> None:
        if self._state is None:
            return
        self.steps[name] = steps
        arrays = model.arrays() if model else {}
        if model and model.frame is frame:  # the training set's can be larger than all the rest
            arrays = {key: array for key, array in arrays.items() if not key.startswith("frame.")}
        self.arrays |= nested(name, arrays)
        header: dict[str, Any] = {"identity": self._identity, "steps": self.steps}
        self._state.save(pack(_KIND, header, self.arrays))


class Training:
    """One start, of one dimension. `best` is the model with the least validation error so far."""

    best: Scored

    def __init__(
        self, data: TrainingSet, options: FitOptions, dim: int, start: int, rounds: FinishedRounds
    ) -> None:
        self.data, self.options, self.dim, self._rounds = data, options, dim, rounds
        self.seed = [options.seed, start, dim]
        self.budget = StepBudget(0, options.max_steps or np.inf)
        self.history: list[tuple[int, float, float]] = []

    def result(
        self, number: int, work: Callable[[np.random.Generator], Kind | None]
    ) -> Kind | None:
        """Do the work, unless its result was saved.

        Each round draws from its own seed, so a fit that resumes ends as an undisturbed one does.
        """
        name, options, frame = f"{self.dim}.{number}", self.options, self.data.frame
        if name not in self._rounds.steps:
            model = work(np.random.default_rng([*self.seed, number]))
            self._rounds.add(name, self.budget.taken, model, frame)
            return model
        self.budget.taken = self._rounds.steps[name]
        if not (arrays := within(name, self._rounds.arrays)):
            return None
        arrays = nested("frame", vars(frame)) | arrays
        return cast(Kind, model_of(arrays, options.family, options.modules, options.device))

    def round(
        self, number: int, work: Callable[[np.random.Generator], Model | None]
    ) -> Scored | None:
        """Put the `result` of the work on the learning curve."""
        if (model := self.result(number, work)) is None:
            return None
        scored = Scored(model, *self.errors(model))
        if not self.history or scored.validation < self.best.validation:
            self.best = scored
        self.history.append((self.budget.taken, scored.train, scored.validation))
        return scored

    def errors(self, model: Reconstruction) -> tuple[float, float]:
        """Those of training and validation, with steps so short that their own is negligible."""
        fine, data = model.shortened(0.4), self.data
        train, validation = (fine.errors(rows) for rows in (data.train[:2048], data.validation))
        return float(train.mean()), float(validation.mean())

    @cached_property
    def planes(self) -> Planes:
        flat, *local = (self._local_pca(SEARCHED_AXES, cells) for cells in _CELLS)
        return Planes(flat, *min(zip((flat, *local), _CELLS, strict=True)))

    def _local_pca(self, axes: int, cells: int) -> float:
        """The validation error of local PCA in so many leading axes, in working units."""
        frame, held_out = self.data.frame.leading(axes), self.data.validation
        points = self.data.points[:8192, :axes].double().cpu().numpy()
        errors = local_pca_errors(points, frame.lower(held_out), self.dim, cells)
        return float(np.hypot(errors, frame.height(held_out)).mean())

    def narrow(self) -> None:
        """Keep only the axes that local PCA needs, since a learnt field costs their square."""
        data = self.data
        sizes = [size for size in _FIELD_AXES if 2 * self.dim <= size < len(data.frame.basis)]
        if not sizes or self.options.modules:
            return
        least = self._local_pca(_FIELD_AXES[-1], cells := self.planes.cells)
        enough = (size for size in sizes if self._local_pca(size, cells) <= 1.01 * least)
        count = next(enough, _FIELD_AXES[-1])
        heights = data.heights.hypot(data.points[:, count:].norm(dim=1))
        points = data.points[:, :count].contiguous()
        self.data = replace(data, frame=data.frame.leading(count), points=points, heights=heights)

    def is_shapeless(self, share: float) -> bool:
        """Whether PCA is allowed, and local PCA leaves more than `share` of its error."""
        is_judged = self.options.contains_pca and len(self.data.points) >= 60
        return is_judged and self.planes.local > share * self.planes.flat

    @property
    def relative_error(self) -> float:
        return self.best.validation / self.data.radius if self.history else np.inf

    @property
    def is_finished(self) -> bool:
        return not self.budget.grant(1) or self.relative_error < _CLOSE
