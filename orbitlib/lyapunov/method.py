"""Everything besides its own content that decides an image's row in the store."""

from __future__ import annotations

from dataclasses import asdict, dataclass, replace
from typing import Any

import torch
from torch import Tensor

from orbitlib.errors import InputError
from orbitlib.lyapunov import METHOD_VERSION
from orbitlib.lyapunov.exponents import Precision, check_rank, lyapunov_exponents
from orbitlib.lyapunov.frozen import FrozenResNet
from orbitlib.lyapunov.operators import Network
from orbitlib.lyapunov.preprocessing import Preprocessing
from orbitlib.store.fingerprints import fingerprint
from orbitlib.store.parts import list_column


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

    @property
    def fingerprint(self) -> str:
        """Equal for methods whose rows can stand in for each other."""
        return fingerprint(asdict(replace(self, batch_size=None)), METHOD_VERSION)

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

    def check(self, network: Network) -> None:
        """Send one blank image through, so that a size that cannot work fails now."""
        if isinstance(network, FrozenResNet) and not network.to_logits:
            return  # it takes any size, and has more hidden units than top_k may be
        size = self.preprocessing.size
        blank = torch.zeros(1, 3, size, size)
        try:
            with torch.no_grad():
                trajectory = network.trajectory(blank)
        except (RuntimeError, AssertionError) as error:
            cause = str(error).partition("\n")[0]
            raise InputError(
                f"{self.model} cannot take {size}×{size} images ({cause}). Change --image-size."
            ) from None
        check_rank(self.top_k, blank, trajectory)

    def columns(self, network: Network, inputs: Tensor) -> dict[str, Any]:
        """The `lyapunov` table's computed columns, for a batch of prepared images."""
        result = lyapunov_exponents(
            network,
            inputs,
            self.top_k,
            trials=self.trials,
            epsilon=self.epsilon,
            tolerance=self.tolerance,
            max_iterations=self.max_iterations,
            precision=self.precision,
            seed=self.seed,
            features=self.features,
            batch_size=self.batch_size,
        )
        constants = {
            "model": self.model,
            "weights_sha256": self.weights_sha256,
            "method_version": METHOD_VERSION,
            "depth": result.depth,
        }
        return {name: [value] * len(inputs) for name, value in constants.items()} | {
            name: list_column(column.numpy()) if column.ndim == 2 else column.numpy()
            for name, column in vars(result).items()
            if isinstance(column, Tensor)
        }
