"""Spectra that are hard for quadrature, as diagonal operators.

A probe is uniform on the sphere, so a diagonal operator is as hard as any with its spectrum.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from orbitlib.lyapunov.jacobians.whole_spectrum import WholeSpectrum, whole_spectrum


def _joined(*parts: object) -> Tensor:
    return torch.tensor(np.hstack(parts))


_RANKS = np.arange(1.0, 2001)
SPECTRA = {
    "a power law": _joined(100 / _RANKS**0.7),
    "a heavy tail, from 10,000": _joined(1e4 / _RANKS[:1000] ** 1.5),
    "even in ln σ, from 100 to 0.01": _joined(np.geomspace(100, 0.01, 1000)),
    "within 1% of 1": _joined(np.linspace(0.99, 1.01, 1000)),
    "half of it at exactly 1": _joined(np.geomspace(30, 0.1, 500), np.ones(500)),
    "a cluster just above 1": _joined(np.geomspace(100, 2, 30), np.linspace(1, 1.1, 970)),
    "one value above 1": _joined(1.5, np.linspace(0, 0.99, 999)),
    "a few values above 1": _joined(1.2 - _RANKS[:1000] ** 0.5 / 28),
    "one value, 20 times": _joined(np.full(20, 5.0), np.linspace(0, 0.5, 980)),
    "σ₁ of a million": _joined(1e6, np.geomspace(10, 0.1, 999)),
    "low rank": _joined(np.geomspace(50, 0.5, 40), np.full(960, 1e-9)),
    "all above 1": _joined(np.geomspace(1e3, 2, 1000)),
}


@dataclass(frozen=True)
class Diagonal:
    values: Tensor

    def apply(self, v: Tensor) -> Tensor:
        return self.values * v

    transpose = apply

    def select(self, rows: Tensor) -> "Diagonal":
        return Diagonal(self.values[rows])


def estimated(spectra: Tensor, seed: int = 0) -> WholeSpectrum:
    """Of each row of `spectra`, from probes of its own."""
    generator = torch.Generator().manual_seed(seed)

    def random(number: int) -> Tensor:
        return torch.randn(spectra.shape, generator=generator).to(spectra)

    return whole_spectrum(Diagonal(spectra), random)


def exact(spectra: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The entropy in nats, the count above 1 and the stable rank of each row."""
    values = spectra.double().cpu()
    stable_rank = (values / values.amax(1, keepdim=True)).square().sum(1)
    return values.clamp(min=1).log().sum(1), (values > 1).sum(1), stable_rank
