"""What the phases of one fit share: its points, budget, learning curve and saved state."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from orbitlib.manifold.fit.sketch import StepBudget
from orbitlib.manifold.fit.training_set import TrainingSet
from orbitlib.manifold.model.archive import nested, pack, unpack, within
from orbitlib.manifold.model.orbit import Model
from orbitlib.manifold.options import FitOptions
from orbitlib.manifold.stream import SavedState

_KIND = "orbit checkpoint"
_CLOSE = 1e-3
"""A relative validation error that ends the fit."""


@dataclass(frozen=True)
class Scored:
    """A model and its mean errors, in the input's units."""

    model: Model
    train: float
    validation: float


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

    def add(self, name: str, steps: int, model: Model | None) -> None:
        if self._state is None:
            return
        self.steps[name] = steps
        arrays = model.arrays() if model else {}
        # The frame is the training set's, and can be larger than all the rest.
        self.arrays |= nested(name, {k: v for k, v in arrays.items() if not k.startswith("frame.")})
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

    def round(
        self, number: int, work: Callable[[np.random.Generator], Model | None]
    ) -> Scored | None:
        """Do the work, unless its result was saved, and put it on the learning curve.

        Each round draws from its own seed, so a fit that resumes ends as an undisturbed one does.
        """
        name, options = f"{self.dim}.{number}", self.options
        if name not in self._rounds.steps:
            model = work(np.random.default_rng([*self.seed, number]))
            self._rounds.add(name, self.budget.taken, model)
        elif arrays := within(name, self._rounds.arrays):
            arrays |= nested("frame", vars(self.data.frame))
            model = Model.from_arrays(arrays, options.family, options.modules, options.device)
        else:
            model = None
        self.budget.taken = self._rounds.steps.get(name, self.budget.taken)
        if model is None:
            return None
        scored = self.score(model)
        if not self.history or scored.validation < self.best.validation:
            self.best = scored
        self.history.append((self.budget.taken, scored.train, scored.validation))
        return scored

    def score(self, model: Model) -> Scored:
        """The model's errors, with steps so short that the integrator's own is negligible."""
        fine, points = model.shortened(0.4), (self.data.train[:2048], self.data.validation)
        return Scored(model, *(float(fine.errors(rows).mean()) for rows in points))

    @property
    def relative_error(self) -> float:
        return self.best.validation / self.data.radius if self.history else np.inf

    @property
    def is_finished(self) -> bool:
        return not self.budget.grant(1) or self.relative_error < _CLOSE
