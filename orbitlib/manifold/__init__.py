"""Submanifolds fitted to point clouds as orbits of vector fields (Sussmann's orbit theorem).

The names below load on first use, so that `splits`, `moments` and `stream` do not wait for torch.
"""

from importlib import import_module
from typing import Any

_HOMES = {
    "OrbitManifold": "estimator",
    "PcaFallbackWarning": "estimator",
    "SteeringPath": "geometry",
    "lie_bracket": "brackets",
    "orbit_dimension": "brackets",
    "Covering": "bounds",
    "ModelClass": "bounds",
    "excess_risk_bound": "bounds",
    "rademacher_bound": "bounds",
    "RiskBound": "confidence",
    "held_out_bound": "confidence",
    "Moments": "moments",
    "Checkpoint": "stream",
    "PointStream": "stream",
    "METHOD_VERSION": "splits",
    "SPLITS": "splits",
    "minimum_points": "splits",
    "split_of": "splits",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted(_HOMES)
