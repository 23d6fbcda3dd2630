"""The settings of `orbit ensemble`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from orbitlib.settings import Effect, setting
from orbitlib.store.layout import Run
from tasks.job import Inputs, Job
from tasks.settings import Positive, listed

_Widths = Annotated[tuple[Annotated[int, Field(ge=1, le=4096)], ...], BeforeValidator(listed)]
_Variances = Annotated[tuple[Positive, ...], BeforeValidator(listed)]


class EnsembleJob(Job):
    """Sweep random Gaussian networks over width and variance."""

    summary = "ensemble"

    kind: Literal["ensemble"] = "ensemble"
    activation: Literal["tanh", "relu"] = setting(Effect.NUMBERS, "the nonlinearity", "tanh")
    widths: _Widths | None = setting(Effect.NUMBERS, "layer widths (default: a grid)", min_length=1)
    variances: _Variances | None = setting(
        Effect.NUMBERS, "width × the variance of one weight (default: a grid)", min_length=1
    )
    depth: int = setting(Effect.NUMBERS, "layers measured in each network", 150, ge=1, le=100_000)
    networks: int = setting(Effect.NUMBERS, "networks in each cell", 8, ge=2, le=10_000)

    def inspect(self, earlier: Sequence[Run]) -> Inputs:
        from tasks.ensemble.stages import Sweep

        return Sweep(self)

    def _default_name(self) -> tuple[list[str], object]:
        return ["ensemble", self.activation], (self.widths, self.variances)
