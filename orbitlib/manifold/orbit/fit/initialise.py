"""The first phase: several initialisations of the manifold's shape, of which the best goes on."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cached_property, partial

import numpy as np
from scipy.stats import special_ortho_group

from orbitlib.manifold.orbit.fit.polish import flat_model
from orbitlib.manifold.orbit.fit.refine import LeadingAxes, improved
from orbitlib.manifold.orbit.fit.sketch import Sketch, follow, grow
from orbitlib.manifold.orbit.fit.training import Scored, Training
from orbitlib.manifold.orbit.fit.unrolling import Unrolling, unroll
from orbitlib.manifold.orbit.model.reconstruction import Model

STARTS = {1: "unrolled", 3: "symmetric", 5: "redrawn"}
"""The initialisations by round number. Each is a method of `_Initialisations`."""

_EXACT = 1e-4
"""After a sketch this close to its points, in working units, no other is tried."""
_GOOD = 0.01
"""Once the relative error is below this, the cloud is not unrolled again."""


def initialise(training: Training) -> Model | None:
    """The best first model, or None if the cloud has no shape to find.

    Without Levenberg–Marquardt, the only candidate is a flat one.
    """
    if not (axes := LeadingAxes(training)).are_usable:
        training.round(15, partial(flat_model, training))
        return training.best.model
    initialisations, candidates = _Initialisations(training), {}
    for number, name in STARTS.items():
        # Even a close fit is worth the cheap search for an exact one.
        is_due = training.budget.grant(1) and (name == "symmetric" or not training.is_finished)
        if is_due and (scored := training.round(number, partial(initialisations.best_of, name))):
            candidates[number] = scored
            if number == 1 and _gains_under(training, 0.02) and training.is_shapeless(0.9):
                return None
            # The other starts would see the same few axes, which show too little of this shape.
            if number == 1 and _gains_under(training, 0.05) and not axes.hold_the_shape:
                return scored.model
    # First errors rank the candidates poorly, so each that is not far behind is improved once.
    finalists: list[Scored] = []
    for number, candidate in candidates.items():
        if candidate.validation <= 2 * training.best.validation:
            width = 0 if training.is_finished else 48
            work = partial(improved, training, candidate.model, 1500, width)
            better = training.round(5 + number, work) if training.budget.grant(1) else None
            finalists.append(better or candidate)
    return min(finalists, key=lambda scored: scored.validation).model


def _gains_under(training: Training, share: float) -> bool:
    """Whether the best model so far removes less than this share of PCA's error."""
    data = training.data
    return bool(training.best.validation >= (1 - share) * data.pca.error(data.validation).mean())


class _Initialisations:
    def __init__(self, training: Training) -> None:
        self._training, self._axes, self._budget = training, LeadingAxes(training), training.budget
        self._family, self._dim = training.options.family, training.dim

    def best_of(self, name: str, generator: np.random.Generator) -> Model | None:
        """The best of one initialisation's sketches, unless it is far behind the best so far."""
        fresh, found = self._axes.draw(1000, generator), []
        for sketch in getattr(self, name)(generator):
            if sketch is not None:
                found.append((float(sketch.locate(fresh)[1].mean()), sketch))
            if not self._budget.grant(1) or (found and found[-1][0] < _EXACT):
                break
        error, best = min(found, key=lambda pair: pair[0], default=(np.inf, None))
        if best is None or error > 2 * self._give_up_at:
            return None
        return self._axes.complete(best, 6000, generator)

    @property
    def _give_up_at(self) -> float:
        return 2 * max(self._training.relative_error, _GOOD)

    @cached_property
    def _unrolling(self) -> Unrolling:
        return self._unroll(np.random.default_rng(self._training.seed))

    def _unroll(self, generator: np.random.Generator) -> Unrolling:
        return unroll(self._axes.draw(6000, generator), self._dim, generator)

    def _turned(self, generator: np.random.Generator) -> Unrolling:
        if self._dim == 1:
            return self._unrolling
        return self._unrolling.turned(special_ortho_group.rvs(self._dim, random_state=generator))

    def _follow(self, unrolling: Unrolling, generator: np.random.Generator) -> Sketch:
        widths = self._axes.widths(24)
        return follow(unrolling.outwards(800), self._family, widths, self._budget, generator)

    def unrolled(self, generator: np.random.Generator) -> Iterator[Sketch]:
        """Fields that follow the unrolled cloud, its length first and then its length last."""
        for order in (np.eye(self._dim), np.eye(self._dim)[::-1])[: self._dim]:
            yield self._follow(self._unrolling.turned(order), generator)

    def redrawn(self, generator: np.random.Generator) -> Iterator[Sketch]:
        """Unrollings of other samples, since chance decides where the cloud is cut."""
        for _ in range(4 if self._training.relative_error > _GOOD else 0):
            yield self._follow(self._unroll(generator), generator)

    def symmetric(self, generator: np.random.Generator) -> Iterator[Sketch | None]:
        """Affine orbits grown in several directions; helices, spheres and tori have exact ones."""
        family = "recurrent" if self._family == "recurrent" else "affine"
        for _ in range(1 if self._dim == 1 else 4 if self._family == "mlp" else 12):
            unrolling = self._turned(generator).outwards(500)
            yield grow(unrolling, family, self._give_up_at, self._budget, generator)
