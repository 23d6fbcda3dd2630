"""The stages of a fit of one dimension, in order.

Each stage reads only `Progress` and draws from its own seed, so a fit that resumes between any two
ends as an undisturbed one does.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import numpy as np

from orbitlib.manifold import descent
from orbitlib.manifold.cloud import Cloud
from orbitlib.manifold.growth import Effort, flow_tolerance
from orbitlib.manifold.model import Model
from orbitlib.manifold.progress import Journal, Scored
from orbitlib.manifold.settings import Settings
from orbitlib.manifold.shaping import STARTS, Shaper

_SHAPING_ROUNDS = ((2500, 64), (3000, 80), (4000, 96), (4000, 96))
"""The points and the hidden units of each round."""

_CLOSE = 1e-3
"""A relative validation error that ends the fit."""

_DESCENT_ROUNDS = 24
_GAIN = 0.97
"""A round that leaves more than this share of the validation error has stalled."""


class Fit:
    """One start on one cloud."""

    def __init__(
        self, cloud: Cloud, settings: Settings, dim: int, start: int, journal: Journal
    ) -> None:
        self.cloud, self.settings, self.dim, self.journal = cloud, settings, dim, journal
        self.seed = [settings.seed, start, dim]
        self.progress = journal.progress(dim)
        self.models = self.progress.models
        self.effort = Effort(self.progress.steps, settings.max_steps or np.inf)
        self.shaper = Shaper(cloud, settings, dim, self.seed)

    def run(self) -> Scored:
        """The model with the least validation error."""
        stages: list[Callable[[np.random.Generator], None]] = []
        if self.shaper.applies:
            stages += [partial(self._start, name) for name in STARTS]
            stages += [partial(self._audition, name) for name in STARTS]
            stages += [partial(self._shape, *round_) for round_ in _SHAPING_ROUNDS]
        stages += [self._hand_over, *[self._descend] * _DESCENT_ROUNDS]
        for index in range(self.progress.stage, len(stages)):
            recorded = len(self.progress.history)
            stages[index](np.random.default_rng([*self.seed, index + 1]))
            self.progress.stage, self.progress.steps = index + 1, self.effort.taken
            if len(self.progress.history) > recorded:
                self.journal.save()
        return self.models["best"]

    def _start(self, name: str, generator: np.random.Generator) -> None:
        """Make one of the rival first shapes."""
        # Even a close fit is worth the cheap search for an exact one.
        if self.models and (not self.effort.grant(1) or (self._finished() and name != "symmetric")):
            return
        rival = self._relative_error() if self.models else np.inf
        model = self.shaper.start(name, rival, self.effort, generator)
        if model is not None:
            self.models[name] = self._score(model)

    def _audition(self, name: str, generator: np.random.Generator) -> None:
        """Give each rival that is not far behind one round, since first errors rank poorly."""
        rival = self.models.pop(name, None)
        if rival is None or rival.validation > 2 * self.models["best"].validation:
            return
        if self.effort.grant(1):
            width = 0 if self._finished() else 48
            rival = self._score(
                self.shaper.improve(rival.model, 1500, width, self.effort, generator)
            )
        if "current" not in self.models or rival.validation < self.models["current"].validation:
            self.models["current"] = rival

    def _shape(self, count: int, width: int, generator: np.random.Generator) -> None:
        if self._finished() or self.progress.stalls >= 2:
            return
        before = self.models["best"].validation
        model = self.shaper.improve(
            self.models["current"].model, count, width, self.effort, generator
        )
        self.models["current"] = self._score(model)
        gained = self.models["best"].validation < _GAIN * before
        self.progress.stalls = 0 if gained else self.progress.stalls + 1

    def _hand_over(self, generator: np.random.Generator) -> None:
        """Begin descent from the best model that has the encoder and the bounds asked for."""
        cloud, settings, shaped = self.cloud, self.settings, self.models.get("best")
        candidates = [descent.straight(cloud, settings, self.dim, generator)]
        if shaped is not None:
            kept = [shaped.model] if settings.encoder == "mlp" else []
            for model in (*kept, self.shaper.encoded(shaped.model, settings.encoder, generator)):
                parts = descent.within_bounds(model, settings)
                candidates.append(descent.settled(cloud, settings, *parts, self._tolerance()))
        self.models.clear()
        if settings.constrained or settings.encoder != "mlp":
            # Until now the curve was of models that these settings do not allow.
            self.progress.history.clear()
        best = min(map(self._measure, candidates), key=lambda scored: scored.validation)
        self.models["current"] = self._record(best)
        pieced = len(best.model.encoder.centres) > 1
        self.progress.rate = 3e-4 if pieced else 4e-3
        polished = pieced and self.shaper.core == self.shaper.size and not settings.constrained
        self.progress.stalls = 3 if polished and settings.integrator == "rk4" else 0

    def _descend(self, generator: np.random.Generator) -> None:
        progress = self.progress
        if self._finished() or progress.stalls >= 3:
            return
        # A small cloud overfits within a few passes, so it is scored more often.
        steps = self.effort.grant(int(np.clip(len(self.cloud.points) // 10, 15, 150)))
        self.effort.taken += steps
        before, current = self.models["best"].validation, self.models["current"].model
        model = descent.descend(
            current, self.cloud, self.settings, steps, progress.rate, self._tolerance(), generator
        )
        self.models["current"] = self._score(model)
        if self.models["best"].validation > 0.99 * before:
            progress.stalls, progress.rate = progress.stalls + 1, progress.rate / 3
            self.models["current"] = self.models["best"]

    def _relative_error(self) -> float:
        return self.models["best"].validation / self.cloud.radius

    def _finished(self) -> bool:
        return not self.effort.grant(1) or self._relative_error() < _CLOSE

    def _tolerance(self) -> float:
        return flow_tolerance(self._relative_error())

    def _score(self, model: Model) -> Scored:
        return self._record(self._measure(model))

    def _measure(self, model: Model) -> Scored:
        """Score the true flows: a whole stride is longer than the steps that most points train
        with, and its error would outweigh the gap between two good models."""
        train, validation = self.cloud.train[:2048], self.cloud.validation
        fine = model.shortened(0.4)
        return Scored(model, *(float(fine.errors(rows).mean()) for rows in (train, validation)))

    def _record(self, scored: Scored) -> Scored:
        """Keep the model if it is the best so far, and extend the learning curve."""
        if "best" not in self.models or scored.validation < self.models["best"].validation:
            self.models["best"] = scored
        self.progress.history.append((self.effort.taken, scored.train, scored.validation))
        return scored
