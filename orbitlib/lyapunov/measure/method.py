"""How a job turns an image into a row, besides the network itself."""

from __future__ import annotations

from dataclasses import asdict, dataclass, replace
from typing import Any

import torch

from orbitlib.columns import list_column
from orbitlib.errors import InputError, first_line
from orbitlib.lyapunov import METHOD_VERSION
from orbitlib.lyapunov.jacobians.frozen import FrozenResNet
from orbitlib.lyapunov.jacobians.operators import Network, Trajectory
from orbitlib.lyapunov.measure.estimates import Columns, check_rank, require_logits
from orbitlib.lyapunov.measure.options import Options
from orbitlib.lyapunov.models.preprocessing import Preprocessing


@dataclass(frozen=True)
class Method:
    model: str
    weights_sha256: str
    preprocessing: Preprocessing
    depth: int
    options: Options
    variant: str | None = None
    """What else tells this network from others of its name and weights, if anything does."""

    @property
    def identity(self) -> dict[str, Any]:
        """What the model contributes to a fingerprint. Stored ones lack a usual value."""
        preprocessing = asdict(self.preprocessing)
        if self.preprocessing.channels == 3:
            del preprocessing["channels"]
        found = {"weights_sha256": self.weights_sha256, "depth": self.depth}
        variant = {"variant": self.variant} if self.variant else {}
        return found | {"preprocessing": preprocessing} | variant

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
            raise InputError(
                f"{self.model} cannot take {size}×{size} images ({first_line(error)}). Change "
                "--image-size."
            ) from None
        check_rank(self.options.top_k, self.preprocessing.blank(), trajectory)
        if self.options.boundary:
            require_logits(trajectory, "--boundary")
        return trajectory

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
