"""Everything besides its own content that decides an image's row in the store."""

from __future__ import annotations

from dataclasses import asdict, dataclass, fields, replace
from typing import Any

import torch
from torch import Tensor

from orbitlib.columns import list_column
from orbitlib.errors import InputError
from orbitlib.fingerprints import fingerprint
from orbitlib.lyapunov import METHOD_VERSION
from orbitlib.lyapunov.batches import Batch
from orbitlib.lyapunov.estimates import Columns, Options, Precision, check_rank, require_logits
from orbitlib.lyapunov.evaluator import Evaluator
from orbitlib.lyapunov.jacobians.frozen import FrozenResNet
from orbitlib.lyapunov.jacobians.operators import Network, Trajectory
from orbitlib.lyapunov.models.preprocessing import Preprocessing


@dataclass(frozen=True)
class Method:
    model: str
    weights_sha256: str
    preprocessing: Preprocessing
    at: str
    depth: int
    top_k: int
    trials: int
    epsilon: float | None
    tolerance: float
    max_iterations: int | None
    precision: Precision
    seed: int
    features: bool
    batch_size: int | None
    backend: str = "auto"
    boundary: bool = False
    variant: str | None = None
    """What else tells this network from others of its name and weights, if anything does."""

    @property
    def fingerprint(self) -> str:
        """Equal for methods whose rows can stand in for each other.

        A setting that a release adds stays out of it at its default, so stored rows are reused.
        """
        settings = asdict(replace(self, batch_size=None))
        del settings["backend"], settings["boundary"]
        if self.variant is None:
            del settings["variant"]
        if self.preprocessing.channels == 3:
            del settings["preprocessing"]["channels"]
        return fingerprint(settings, METHOD_VERSION)

    @property
    def options(self) -> Options:
        shared = {field.name for field in fields(Options)} & vars(self).keys()
        return Options(**{name: getattr(self, name) for name in shared})

    @property
    def fingerprints(self) -> list[str]:
        """Its own, and that of the method which also stores features, whose rows serve too."""
        return [self.fingerprint, replace(self, features=True).fingerprint]

    @property
    def resolved(self) -> dict[str, Any]:
        """The settings that the model decides unless the user does, for the record."""
        return {
            "weights_sha256": self.weights_sha256,
            "depth": self.depth,
            "image_size": self.preprocessing.size,
            "mean": self.preprocessing.mean,
            "std": self.preprocessing.std,
        }

    def check(self, network: Network) -> Trajectory:
        """Send one blank image through, so that a size that cannot work fails now."""
        size = self.preprocessing.size
        # A frozen ResNet takes any size, and has more hidden units than top_k may be.
        is_frozen = isinstance(network, FrozenResNet)
        blank = replace(self.preprocessing, size=8 if is_frozen else size).blank().to(network.dtype)
        try:
            with torch.no_grad():
                trajectory = network.trajectory(blank)
        except (RuntimeError, AssertionError) as error:
            cause = str(error).partition("\n")[0]
            raise InputError(
                f"{self.model} cannot take {size}×{size} images ({cause}). Change --image-size."
            ) from None
        check_rank(self.top_k, self.preprocessing.blank(), trajectory)
        if self.boundary:
            require_logits(trajectory, "--boundary")
        return trajectory

    def columns(self, network: Network, inputs: Tensor) -> dict[str, Any]:
        """The `lyapunov` table's computed columns, for a batch of prepared images."""
        batch = Batch.of(inputs.to(network.device, network.dtype), self.seed)
        return self.stored(Evaluator(network, self.options)(batch))

    def stored(self, columns: Columns) -> dict[str, Any]:
        """An evaluator's columns as the store takes them."""
        constants: dict[str, Any] = {
            "model": self.model,
            "weights_sha256": self.weights_sha256,
            "method_version": METHOD_VERSION,
            "depth": self.depth,
        }
        constants = constants if "exponent" in columns else {}
        count = len(next(iter(columns.values())))
        return {name: [value] * count for name, value in constants.items()} | {
            name: list_column(column.numpy()) if column.ndim == 2 else column.numpy()
            for name, column in columns.items()
        }
