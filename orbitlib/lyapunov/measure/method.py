"""How a job turns an image into a row, besides the network itself."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from orbitlib.errors import InputError, first_line, own_place
from orbitlib.files.columns import list_column
from orbitlib.lyapunov import METHOD_VERSION
from orbitlib.lyapunov.jacobians.frozen import FrozenResNet
from orbitlib.lyapunov.jacobians.operators import Network, Trajectory
from orbitlib.lyapunov.measure.derivative import require_derivatives
from orbitlib.lyapunov.measure.estimates import check_rank
from orbitlib.lyapunov.measure.optional import Columns, require_features, require_logits
from orbitlib.lyapunov.measure.options import Options
from orbitlib.lyapunov.models.preprocessing import Preprocessing

_NEVER_NULL = ("confidence", "boundary_distance")
"""These keep a NaN, since the store takes a null in them for work that is still to do."""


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
        """What the model contributes to a fingerprint."""
        found = {"weights_sha256": self.weights_sha256, "depth": self.depth}
        return found | {"preprocessing": self.preprocessing.identity, "variant": self.variant}

    @property
    def resolved(self) -> dict[str, Any]:
        """The settings that the model decides unless the user does, for the record."""
        return {
            "weights_sha256": self.weights_sha256,
            "depth": self.depth,
            "image_size": self.preprocessing.size,
            "mean": self.preprocessing.mean,
            "std": self.preprocessing.std,
            "recipe": self.preprocessing.description,
        }

    def check(self, network: Network) -> Trajectory:
        """Send one blank image through, so that a size that cannot work fails now."""
        size = self.preprocessing.size
        # A frozen ResNet takes any size, and has more hidden units than top_k may be.
        blank = self.preprocessing.blank().to(network.dtype)
        blank = blank[..., :8, :8] if isinstance(network, FrozenResNet) else blank
        try:
            with torch.no_grad():
                trajectory = network.trajectory(blank)
        except (RuntimeError, AssertionError) as error:
            raise InputError(
                f"{self.model} cannot take {size}×{size} images{own_place(error)} "
                f"({first_line(error)}). Change --image-size."
            ) from None
        check_rank(self.options.top_k, self.preprocessing.blank(), trajectory)
        require_derivatives(network, blank, self.options)
        if self.options.boundary:
            require_logits(trajectory, "--boundary")
            if (recipe := self.preprocessing.recipe) and not recipe.is_linear:
                raise InputError(
                    f"{recipe.name} scales each picture differently, so a distance has no size in "
                    "pixels. Leave out --boundary."
                )
        if self.options.features:
            require_features(trajectory)
        elif not (self.options.top_k or self.options.entropy):
            require_logits(trajectory, "--top-k 0, which would store nothing")
        return trajectory

    def stored(self, columns: Columns, is_whole: bool) -> dict[str, Any]:
        """An evaluator's columns as the store takes them. Unless they are a whole row, they add to
        a stored one."""
        constants: dict[str, Any] = {
            "model": self.model,
            "weights_sha256": self.weights_sha256,
            "method_version": METHOD_VERSION,
            "depth": self.depth,
        }
        constants = constants if is_whole else {}
        count = len(next(iter(columns.values())))
        return {name: [value] * count for name, value in constants.items()} | {
            name: column.numpy() if name in _NEVER_NULL else _nullable(column.numpy())
            for name, column in columns.items()
        }


def _nullable(column: np.ndarray) -> pa.Array:
    """With null for NaN, which is a number that was not resolved."""
    if column.ndim == 3:  # a density, without its empty bins
        is_filled = column[:, :, 1] > 0
        pairs = pa.StructArray.from_arrays(list(column[is_filled].T), ["ln_sigma", "count"])
        return pa.ListArray.from_arrays(np.append(0, is_filled.sum(1).cumsum()), pairs)
    return (
        list_column(column, nan_is_null=True)
        if column.ndim == 2
        else pa.array(column, from_pandas=True)
    )
