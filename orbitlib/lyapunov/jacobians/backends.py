"""The ways to apply a network's Jacobians. A new one is a `Lineariser`, and a line in BACKENDS."""

from __future__ import annotations

import os
from dataclasses import dataclass, field
from importlib.util import find_spec
from pkgutil import resolve_name
from weakref import WeakKeyDictionary

import torch

from orbitlib.lyapunov.jacobians.operators import Lineariser, Network, Unsupported


@dataclass(frozen=True)
class Backend:
    """`factory` names a function from a `Network` to a `Lineariser`, which may raise `Unsupported`.

    `rounding` is the relative error of a product, where that is larger than the network's own.
    """

    factory: str | None
    rounding: float = 0.0
    _prepared: WeakKeyDictionary[Network, Lineariser] = field(default_factory=WeakKeyDictionary)

    def prepare(self, network: Network, tolerance: float) -> Lineariser:
        if tolerance < self.rounding:
            raise Unsupported(f"its rounding allows no tolerance below {self.rounding:g}")
        if not self.factory:
            return network
        if network not in self._prepared:
            self._prepared[network] = resolve_name(self.factory)(network)
        return self._prepared[network]


BACKENDS = {
    "torch": Backend(None),
    "triton": Backend("orbitlib.lyapunov.jacobians.fused.resnet:fuse", rounding=1e-3),
}


def candidate(device: torch.device) -> str | None:
    """The back end that `auto` tries against torch on this device."""
    return "triton" if device.type == "cuda" else None


def is_cuda_fault(error: BaseException) -> bool:
    """Whether CUDA has failed in this process. cuDNN and Triton raise plain errors for that, so
    the device is asked."""
    if isinstance(error, torch.AcceleratorError):
        return True
    try:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
    except RuntimeError:
        return True
    return False


def is_device_fault(error: BaseException) -> bool:
    """Whether the error is the device's, and so says nothing of what a model can do."""
    return isinstance(error, torch.OutOfMemoryError) or is_cuda_fault(error)


def triton_obstacle(device: torch.device) -> str | None:
    """Why Triton cannot run on this device, if it cannot."""
    if not find_spec("triton"):
        return "Triton is not installed"
    if device.type != "cuda":
        is_interpreted = os.environ.get("TRITON_INTERPRET") == "1"
        return None if is_interpreted else "it needs a GPU, or TRITON_INTERPRET=1 on a CPU"
    if torch.cuda.get_device_capability(device) < (8, 0):
        return "it needs a GPU of compute capability 8.0 or later"
    return None
