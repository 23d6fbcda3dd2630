"""Neural networks and data as dynamical systems.

The names below load on first use, so that reading a store does not wait for torch.
"""

from importlib import import_module
from typing import Any

__version__ = "0.1.0"

_HOMES = {
    "InputError": "orbitlib.errors",
    "OrbitError": "orbitlib.errors",
    "LyapunovResult": "orbitlib.lyapunov.exponents",
    "lyapunov_exponents": "orbitlib.lyapunov.exponents",
    "load_model": "orbitlib.lyapunov.models",
    "prepare_images": "orbitlib.lyapunov.preprocessing",
    "read_image": "orbitlib.readers.images",
    "read_cloud": "orbitlib.readers.clouds",
    "OrbitManifold": "orbitlib.manifold",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'orbitlib' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return sorted([*_HOMES, "__version__"])
