"""The estimator's parameters, checked once."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import nn

from orbitlib.errors import InputError, check_integer, check_positive

FIELDS = ("mlp", "affine", "recurrent", "constant")
ENCODERS = ("mlp", "smooth", "linear")
INTEGRATORS = ("rk4", "dopri5")


@dataclass(frozen=True)
class FitOptions:
    """See `OrbitManifold`. `dim` is None for "auto", and `modules` are a user's own fields."""

    dim: int | None
    family: str
    modules: tuple[nn.Module, ...]
    encoder: str
    standardize: bool
    stable: bool
    bounded: bool
    max_time: float | None
    refine: bool | None
    integrator: str
    max_steps: int | None
    threshold: float
    seed: int
    device: torch.device

    @classmethod
    def of(cls, given: Mapping[str, Any]) -> FitOptions:
        """Parse `OrbitManifold.get_params()`."""
        dim, steps, time = given["dim"], given["max_steps"], given["max_time"]
        dim = None if dim == "auto" else check_integer("dim", dim, 1, ', or "auto"')
        family, modules = _fields(given["fields"], dim)
        if given["stable"] and family not in ("mlp", "affine"):
            raise InputError(f"{family} fields cannot be made stable. Use mlp or affine fields.")
        if given["bounded"] and modules:
            raise InputError("bounded=True cannot bound your own modules. Build the bound in.")
        return cls(
            dim=dim,
            family=family,
            modules=modules,
            encoder=_one_of("encoder", given["encoder"], ENCODERS),
            standardize=bool(given["standardize"]),
            stable=bool(given["stable"]),
            bounded=bool(given["bounded"]),
            max_time=None if time is None else check_positive("max_time", time),
            refine=given["refine"],
            integrator=_one_of("integrator", given["integrator"], INTEGRATORS),
            max_steps=None if steps is None else check_integer("max_steps", steps, 1, ", or None"),
            threshold=check_positive("threshold", given["threshold"]),
            seed=seed_of(given["random_state"]),
            device=device_of(given["device"]),
        )

    @property
    def constrained(self) -> bool:
        return self.stable or self.bounded or self.max_time is not None

    @property
    def contains_pca(self) -> bool:
        """Whether PCA's subspace is one of the manifolds that these options allow."""
        return self.family in ("mlp", "affine", "constant") and not self.constrained

    @property
    def time_limits(self) -> tuple[float, float]:
        limit = np.inf if self.max_time is None else self.max_time
        return 0.0 if self.stable else -limit, limit


def seed_of(random_state: Any) -> int:
    if random_state is None:
        return int(np.random.default_rng().integers(2**31))
    if isinstance(random_state, np.random.RandomState):
        return int(random_state.randint(2**31 - 1))
    return check_integer("random_state", random_state, 0, ", or None")


def device_of(name: str | torch.device) -> torch.device:
    if name == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    _one_of("device", str(name).partition(":")[0], ("auto", "cpu", "cuda"))
    if str(name).startswith("cuda") and not torch.cuda.is_available():
        raise InputError(f"device={str(name)!r}, but torch finds no CUDA device. Use 'cpu'.")
    return torch.device(name)


def _fields(fields: Any, dim: int | None) -> tuple[str, tuple[nn.Module, ...]]:
    if not isinstance(fields, list | tuple | nn.ModuleList):
        return _one_of("fields", fields, FIELDS, ", or a list of torch modules"), ()
    if len(fields) != dim or not all(isinstance(field, nn.Module) for field in fields):
        raise InputError(
            f"fields has {len(fields)} items and dim={dim or 'auto'}. "
            "Give one torch module for each dimension."
        )
    return "custom", tuple(fields)


def _one_of(name: str, value: Any, choices: Collection[str], otherwise: str = "") -> str:
    if not isinstance(value, str) or value not in choices:
        shown = " ".join(repr(value).split())
        raise InputError(f"{name}={shown} is unknown. Use one of {', '.join(choices)}{otherwise}.")
    return value
