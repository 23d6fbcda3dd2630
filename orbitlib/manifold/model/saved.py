"""A fitted orbit, as a fit leaves it or as a saved file gives it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import nn

from orbitlib.manifold.model.archive import within
from orbitlib.manifold.model.frame import Frame
from orbitlib.manifold.model.orbit import Model


@dataclass(frozen=True, eq=False)
class FittedOrbit:
    """Errors are in the input's units. `times` are those of a sample of the training points."""

    model: Model
    pca: Frame
    times: np.ndarray
    status: str
    train_error: float
    validation_error: float
    flow_error: float
    history: list[tuple[int, float, float]]

    @classmethod
    def restored(
        cls,
        header: dict[str, Any],
        arrays: dict[str, np.ndarray],
        modules: Sequence[nn.Module],
        device: torch.device,
    ) -> FittedOrbit:
        """What was saved, or a ValueError that gives the cause and the remedy."""
        family, dim, results = (
            header["parameters"]["fields"],
            len(arrays["steps"]),
            header["results"],
        )
        if family == "custom" and len(modules) != dim:
            raise ValueError(
                f"its {dim} fields are a user's own modules. Pass them to load as fields."
            )
        if family != "custom" and modules:
            raise ValueError(f"it has its own {family} fields. Load it without fields.")
        family = "constant" if results["status"] == "pca_fallback" else family
        try:
            model = Model.from_arrays(arrays, family, modules, device)
        except RuntimeError:
            raise ValueError(
                "its weights do not fit these fields. Pass the same modules."
            ) from None
        names = ("status", "train_error", "validation_error", "flow_error")
        pca, history = Frame(**within("pca", arrays)), [tuple(row) for row in header["history"]]
        return cls(model, pca, arrays["times"], history=history, **{n: results[n] for n in names})
