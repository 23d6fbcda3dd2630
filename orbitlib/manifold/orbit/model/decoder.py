"""The decoder g(t) = e^{t_m f_m} ∘ … ∘ e^{t_1 f_1} ξ, in working coordinates."""

from __future__ import annotations

from collections.abc import Iterable
from typing import cast

import numpy as np
import torch
from scipy.optimize import nnls
from torch import Tensor, nn

from orbitlib.manifold.orbit.integrate.flows import dopri5, flow
from orbitlib.manifold.orbit.model.fields import Field

_MOST_STEPS = 64

_NUDGES = {torch.float32: 1e-3, torch.float64: 1e-8}
"""The finite difference in time that balances rounding against curvature."""
_LONGEST_MOVE = 0.4
"""A linearisation is trusted for this long a time; fields start at unit speed."""


class Decoder(nn.Module):
    """An origin ξ, the fields, and the Runge–Kutta steps that each flow takes."""

    def __init__(
        self, origin: Tensor, fields: Iterable[nn.Module], steps: Iterable[int] | None = None
    ) -> None:
        super().__init__()
        self.origin = nn.Parameter(origin.clone())
        self.fields = nn.ModuleList(fields)
        self.steps = [2] * len(self.fields) if steps is None else list(steps)

    @property
    def built_in(self) -> list[Field]:
        """The fields, for a caller that knows that they are not a user's own modules."""
        return cast(list[Field], list(self.fields))

    def forward(self, times: Tensor) -> Tensor:
        """Points (n, k) at times (n, m)."""
        here = self.origin.expand(len(times), -1)
        for field, column, steps in zip(self.fields, times.T, self.steps, strict=True):
            here = flow(field, here, column, steps)
        return here

    def adaptive(self, times: Tensor, tolerance: float) -> Tensor:
        """The same points by torchdiffeq."""
        here = self.origin.expand(len(times), -1)
        for field, column in zip(self.fields, times.T, strict=True):
            here = dopri5(field, here, column, tolerance)
        return here

    @torch.no_grad()
    def linearise(self, times: Tensor, first: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Points (n, k) and, to half the digits of their type, the tangents ∂g/∂t (n, m, k).

        ∂g/∂t_j is f_j carried by the later flows, so a nudged twin of each point rides along.
        `first` is where the first flow ends, for a caller that has its curve.
        """
        count, dim = times.shape
        nudge = _NUDGES[times.dtype]
        here = self.origin.expand(count, -1)
        for index, (field, steps) in enumerate(zip(self.fields, self.steps, strict=True)):
            if index == 0 and first is not None:
                here = first
            else:
                here = flow(field, here, times[:, index].repeat(index + 1), steps)
            here = torch.cat([here, here[:count] + nudge * field(here[:count])])
        twins = here.reshape(dim + 1, count, len(self.origin))
        return twins[0], ((twins[1:] - twins[0]) / nudge).transpose(0, 1)

    @torch.no_grad()
    def calibrate(self, times: Tensor, tolerance: float, fewest: int = 1) -> None:
        """Give each flow the fewest steps that carry nearly all `times` to within `tolerance`."""
        here = self.origin.expand(len(times), -1)
        for index, field in enumerate(self.fields):
            steps = self.steps[index]
            for _ in range(3):
                coarse = flow(field, here, times[:, index], steps)
                fine = flow(field, here, times[:, index], 2 * steps)
                gap = float((coarse - fine).norm(dim=1).nan_to_num(1e9, 1e9).quantile(0.95))
                # The error falls as the fourth power of the step, once the step is small.
                wanted = steps * np.clip((gap / tolerance) ** 0.25, 0.5, 2)
                before, steps = steps, int(np.clip(np.ceil(wanted), fewest, _MOST_STEPS))
                if abs(steps - before) <= before // 4:
                    break
            self.steps[index], here = steps, fine

    def confine(self, points: Tensor) -> None:
        """Move the origin to the nearest convex combination of `points`."""
        offsets = (points - self.origin.data).double().cpu().numpy()
        # The neighbours hold the nearest face; the others surround an origin that is in a hollow.
        nearest = np.argsort(np.einsum("nk,nk->n", offsets, offsets))[:256]
        corners = offsets[np.union1d(nearest, np.arange(min(len(offsets), 768)))]
        system = np.vstack([corners.T, np.ones(len(corners))])
        weights = nnls(system, np.eye(len(system))[-1], maxiter=100 * len(corners))[0]
        self.origin.data += torch.as_tensor(weights @ corners / weights.sum()).to(points)


def time_step(tangents: Tensor, gaps: Tensor) -> Tensor:
    """The change of times (n, m) along `tangents` (n, m, k) that best closes `gaps` (n, k)."""
    gram = tangents @ tangents.mT
    diagonal = gram.diagonal(dim1=1, dim2=2)
    # Where the tangents are dependent, as at a pole, damping picks the short way.
    diagonal += 1e-5 * diagonal.sum(dim=1, keepdim=True) + 1e-9
    move = torch.linalg.solve_ex(gram, (tangents * gaps[:, None]).sum(dim=2))[0]
    move = move.nan_to_num(0.0, 0.0, 0.0)
    return move * (_LONGEST_MOVE / move.norm(dim=1, keepdim=True)).clamp(max=1)


@torch.no_grad()
def project(
    decoder: Decoder,
    points: Tensor,
    times: Tensor,
    rounds: int,
    limits: tuple[Tensor, Tensor] | None = None,
) -> tuple[Tensor, Tensor]:
    """Improve `times`, and return them with the distances left. No point ends farther away."""
    decoded, tangents = decoder.linearise(times)
    gaps = points - decoded
    lengths = gaps.norm(dim=1).nan_to_num(torch.inf, torch.inf)
    trust = torch.ones_like(lengths)
    for remaining in reversed(range(rounds)):
        trial = times + trust[:, None] * time_step(tangents, gaps)
        if limits is not None:
            trial = trial.clamp(*limits)
        decoded, turned = decoder.linearise(trial) if remaining else (decoder(trial), tangents)
        reached = (points - decoded).norm(dim=1)
        better = reached < lengths
        times = torch.where(better[:, None], trial, times)
        gaps = torch.where(better[:, None], points - decoded, gaps)
        tangents = torch.where(better[:, None, None], turned, tangents)
        lengths = torch.where(better, reached, lengths)
        trust = torch.where(better, (2 * trust).clamp(max=1), trust / 3)
    return times, lengths
