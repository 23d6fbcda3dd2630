"""The saved form of a fitted `OrbitManifold`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import nn

from orbitlib.manifold.archive import nested, pack, unpack, within
from orbitlib.manifold.frame import Frame
from orbitlib.manifold.model import Model
from orbitlib.manifold.splits import METHOD_VERSION

if TYPE_CHECKING:
    from orbitlib.manifold.estimator import OrbitManifold

_KIND = "orbit manifold"
_RESULTS = (
    "status",
    "radius",
    "train_error",
    "validation_error",
    "test_error",
    "pca_error",
    "flow_error",
)


def dump(orbit: OrbitManifold) -> bytes:
    parameters = orbit.get_params(deep=False)
    del parameters["device"]
    if not isinstance(orbit.fields, str):
        parameters["fields"] = "custom"
    if isinstance(orbit.random_state, np.random.RandomState):
        parameters["random_state"] = None
    results = {name: getattr(orbit, f"{name}_") for name in _RESULTS}
    names = getattr(orbit, "feature_names_in_", None)
    header = {
        "method_version": METHOD_VERSION,
        "parameters": {name: np.asarray(value).item() for name, value in parameters.items()},
        "results": {name: np.asarray(value).item() for name, value in results.items()},
        "history": orbit.history_,
        "dim_errors": list(orbit.dim_errors_.items()),
        "feature_names": None if names is None else [str(name) for name in names],
    }
    arrays = orbit._model.arrays() | nested("pca", vars(orbit._pca)) | {"times": orbit._times}
    return pack(_KIND, header, arrays)


def restore(
    orbit: OrbitManifold, content: bytes, modules: Sequence[nn.Module], device: torch.device
) -> None:
    """Make `orbit` what was saved, or raise a ValueError that gives the cause and the remedy."""
    header, arrays = unpack(_KIND, content)
    family, dim = header["parameters"]["fields"], len(arrays["steps"])
    if family == "custom" and len(modules) != dim:
        raise ValueError(f"its {dim} fields are a user's own modules. Pass them to load as fields.")
    if family != "custom" and modules:
        raise ValueError(f"it has its own {family} fields. Load it without fields.")
    orbit.set_params(**header["parameters"] | ({"fields": modules} if modules else {}))
    family = "constant" if header["results"]["status"] == "pca_fallback" else family
    try:
        orbit._model = Model.from_arrays(arrays, family, modules, device)
    except RuntimeError:
        raise ValueError("its weights do not fit these fields. Pass the same modules.") from None
    orbit._pca, orbit._times = Frame(**within("pca", arrays)), arrays["times"]
    orbit.dim_, orbit.n_features_in_ = orbit._pca.basis.shape
    for name in _RESULTS:
        setattr(orbit, f"{name}_", header["results"][name])
    orbit.history_ = [tuple(row) for row in header["history"]]
    orbit.dim_errors_ = dict(header["dim_errors"])
    if header["feature_names"] is not None:
        orbit.feature_names_in_ = np.array(header["feature_names"], dtype=object)
