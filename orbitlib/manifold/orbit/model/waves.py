"""The orbit of commuting affine fields, which is a Fourier series in its times.

The state z has a plane for each wave, and field j turns plane i at the rate frequencies[i, j]. The
flows are rotations, so they need no Runge–Kutta steps. The point is a linear image of the state.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor, nn

from orbitlib.manifold.archive import nested, within
from orbitlib.manifold.frame import Frame
from orbitlib.manifold.orbit.model.decoder import Decoder, project
from orbitlib.manifold.orbit.model.encoder import nearest
from orbitlib.manifold.orbit.model.reconstruction import Model, Reconstruction


class Rotation(nn.Module):
    """The linear field that turns each plane (z_i, z_{K+i}) of the state at its own rate."""

    rates: Tensor

    def __init__(self, rates: Tensor) -> None:
        super().__init__()
        self.register_buffer("rates", rates)

    def forward(self, states: Tensor) -> Tensor:
        cosines, sines = states.chunk(2, dim=1)
        return torch.cat([-self.rates * sines, self.rates * cosines], dim=1)


def states_at(times: Tensor, frequencies: Tensor) -> Tensor:
    """[cos, sin] (n, 2K) of the phases of K waves at times (n, m)."""
    phases = times @ frequencies.T
    return torch.cat([phases.cos(), phases.sin()], dim=1)


def harmonics_to(highest: int, dim: int) -> Tensor:
    """One of each opposite pair of whole frequencies that have no entry beyond `highest`."""
    steps = torch.arange(-highest, highest + 1, dtype=torch.float64)
    box = torch.cartesian_prod(*[steps] * dim).reshape(-1, dim)
    return box[1 + len(box) // 2 :]


class Waves(Decoder):
    """g(t) = level + [cos(Ωt), sin(Ωt)] · amplitudes, where Ω is `frequencies` (K, m)."""

    frequencies: Tensor
    amplitudes: Tensor
    level: Tensor

    def __init__(self, frequencies: Tensor, amplitudes: Tensor, level: Tensor) -> None:
        # Each plane's circle is as large as its wave, so a solver takes no pains over faint ones.
        sizes = amplitudes.norm(dim=1).reshape(2, -1).norm(dim=0).clamp(min=1e-9)
        super().__init__(torch.cat([sizes, 0 * sizes]), map(Rotation, frequencies.T))
        self.register_buffer("frequencies", frequencies)
        self.register_buffer("amplitudes", amplitudes)
        self.register_buffer("level", level)

    def forward(self, times: Tensor) -> Tensor:
        return torch.addmm(self.level, states_at(times, self.frequencies), self.amplitudes)

    def adaptive(self, times: Tensor, tolerance: float) -> Tensor:
        states = super().adaptive(times, tolerance) / self.origin.chunk(2)[0].repeat(2)
        return torch.addmm(self.level, states, self.amplitudes)

    def linearise(self, times: Tensor, first: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Points and exact tangents. The fields commute, so no flow changes another's field."""
        both = states_at(times, self.frequencies) @ self._with_slopes
        both = both.unflatten(1, (-1, len(self.level)))
        return self.level + both[:, 0], both[:, 1:]

    @property
    def _with_slopes(self) -> Tensor:
        """The amplitudes of g, and beside them those of each ∂g/∂t_j."""
        slopes = (-field(self.amplitudes.T).T for field in self.fields)
        return torch.cat([self.amplitudes, *slopes], dim=1)

    def derivative_sizes(self, order: int) -> Tensor:
        """The root-mean-square size of this derivative in each time, over whole turns."""
        powers = self.amplitudes.square().sum(dim=1).reshape(2, -1).mean(dim=0)
        return (powers @ self.frequencies ** (2 * order)).sqrt()

    def spaced(self, times: Tensor) -> Tensor:
        """Some of `times`, near enough to all the others for a search to start from them."""
        bends = self.derivative_sizes(2) / self.derivative_sizes(1).clamp(min=1e-30)
        boxes = (times * bends / (0.06 * times.shape[1] ** 2)).floor().cpu().numpy()
        return times[np.unique(boxes, axis=0, return_index=True)[1]]

    def locate(
        self, points: Tensor, landmarks: Tensor, limits: tuple[Tensor, Tensor] | None = None
    ) -> tuple[Tensor, Tensor]:
        """Each point's times and distance, searching from the nearest of the `landmarks`."""
        starts = landmarks[nearest(points, self(landmarks))]
        return project(self, points, starts, 3, limits)


@dataclass(frozen=True, eq=False)
class AffineModel(Reconstruction):
    """Waves in a frame. The encoder searches for the nearest point, from the nearest landmark."""

    frame: Frame
    decoder: Waves
    landmarks: np.ndarray
    """The training points' times."""
    ranges: np.ndarray
    """T₀ and T₁ of each flow, as (2, m). A closed flow's are one period apart."""
    is_closed: np.ndarray

    @cached_property
    def limits(self) -> tuple[Tensor, Tensor]:
        low, high = self.tensor(self.ranges)
        return low, high

    @property
    def periods(self) -> np.ndarray:
        return np.where(self.is_closed, self.ranges[1] - self.ranges[0], np.nan)

    @cached_property
    def _starts(self) -> Tensor:
        return self.decoder.spaced(self.tensor(self.landmarks))

    def allowed(self, times: np.ndarray) -> Tensor:
        """The times of a closed flow go round, and those of an open one stop at its ends."""
        low, high = self.ranges
        wrapped = np.where(self.is_closed, low + (times - low) % (high - low), times)
        return super().allowed(wrapped)

    @torch.no_grad()
    def encode(self, points: np.ndarray, refine: bool | None = False) -> np.ndarray:
        slack = self.tensor(np.where(self.is_closed, np.inf, 0))
        limits = (self.limits[0] - slack, self.limits[1] + slack)

        def batch(rows: np.ndarray) -> np.ndarray:
            working = self.tensor(self.frame.lower(rows))
            found = [
                self.decoder.locate(some, self._starts, limits) for some in working.split(8192)
            ]
            times = torch.cat([times for times, _ in found]).double().cpu().numpy()
            return self.allowed(times).double().cpu().numpy()

        return self._in_batches(batch, points)

    def decode(self, times: np.ndarray, integrator: str = "rk4") -> np.ndarray:
        """The points at these times. Rotations are exact, so neither integrator has work to do."""
        return super().decode(times)

    def flows(self, times: Tensor) -> Tensor:
        return torch.cat([self.decoder(some) for some in times.split(8192)])

    def arrays(self) -> dict[str, np.ndarray]:
        waves = {name: each.cpu().numpy() for name, each in self.decoder.named_buffers("", False)}
        own = {"landmarks": self.landmarks, "ranges": self.ranges, "is_closed": self.is_closed}
        return nested("frame", vars(self.frame)) | nested("waves", waves) | own


def model_of(
    arrays: dict[str, np.ndarray], family: str, modules: Sequence[nn.Module], device: torch.device
) -> Reconstruction:
    """Rebuild a model of either kind from its `arrays`."""
    waves = {
        key: torch.tensor(each, device=device) for key, each in within("waves", arrays).items()
    }
    if not waves:
        return Model.from_arrays(arrays, family, modules, device)
    own = (arrays[name] for name in ("landmarks", "ranges", "is_closed"))
    return AffineModel(Frame(**within("frame", arrays)), Waves(**waves), *own)
