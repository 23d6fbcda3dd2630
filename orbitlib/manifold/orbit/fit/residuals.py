"""What a fit leaves: how far off the points are, and whether that is shape or noise."""

from __future__ import annotations

from dataclasses import dataclass
from math import log

import torch
from torch import Tensor

_COMPARED = 1500
_NEIGHBOURS = 4


@dataclass(frozen=True)
class Residuals:
    """The held-out error of an orbit, and what its training points say of it."""

    error: float
    """The geometric mean of the held-out distances, which outliers do not sway."""
    extent: float
    """ln of the orbit's length, area or volume, but for a constant."""
    agreement: float
    """The mean cosine between the gaps of points that are neighbours on the orbit: 0 in noise."""
    directions: float
    """The number of directions that those gaps take at one place."""

    @classmethod
    def of(cls, points: Tensor, places: Tensor, dim: int, held_out: Tensor) -> Residuals:
        """From points, their `places` on an orbit of `dim` flows, and held-out distances."""
        points, places = points[:_COMPARED], places[:_COMPARED]
        spacings, near = torch.cdist(places, places).topk(1 + _NEIGHBOURS, largest=False)
        gaps = torch.nn.functional.normalize(points - places, dim=1)
        cosines = (gaps[near[:, 1:]] * gaps[:, None]).sum(dim=2)
        extent = dim * log(geometric_mean(spacings[:, -1]))
        directions = 1 / float(cosines.square().mean() + 1e-9)
        return cls(geometric_mean(held_out), extent, float(cosines.mean()), directions)

    @property
    def is_noise(self) -> bool:
        return self.agreement < 0.1

    def gain_over(self, other: Residuals) -> float:
        """The share by which the error is lower, less what mere length would explain.

        Held-out points too come closer to a curve that wanders through their noise. Their
        likelihood does not rise, since it is spread along the curve.
        """
        return log(other.error / self.error) - max(self.extent - other.extent, 0) / other.directions


def geometric_mean(lengths: Tensor) -> float:
    return float((lengths + 1e-9).log().mean().exp())
