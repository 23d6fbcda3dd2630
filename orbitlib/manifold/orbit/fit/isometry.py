"""Angles under which the flows keep distances, as turns and shifts of a picture do.

The distance between two points then depends only on the difference of their angles. That fixes how
time runs however the orbit was sampled, and tells how wide a gap in the sampling is.
"""

from __future__ import annotations

import torch
from torch import Tensor

from orbitlib.manifold.orbit.model.waves import Waves, harmonics_to, states_at

ISOMETRIC = 0.06
"""The most `distortion` of flows that are taken to keep distances."""

_PLACES = 300
_HARMONICS = 200
_WARPS = {1: 32, 2: 4, 3: 2}
"""By the number of flows, the highest harmonic of a warp of the angles."""


def distortion(waves: Waves, angles: Tensor) -> float:
    """The share of the squared distances that depends on where the points are."""
    own, squares, harmonics = _pairs(waves, angles)
    return float(_by_lag(squares, own, harmonics)[0].norm() / squares.norm())


def isometric_angles(waves: Waves, angles: Tensor) -> Tensor | None:
    """The smooth warp of `angles` that makes the flows isometries, or None if none does."""
    dim, (own, squares, harmonics) = angles.shape[1], _pairs(waves, angles)
    warps = states_at(angles, harmonics_to(_WARPS[dim], dim))
    basis, warp = warps[: len(own)], angles.new_zeros(warps.shape[1], dim)
    share = torch.inf
    for _ in range(8):
        misfits, slopes = _by_lag(squares, own + basis @ warp, harmonics)
        before, share = share, float(misfits.norm() / squares.norm())
        if share > max(0.95 * before, 2 * ISOMETRIC):
            return None
        # Gauss–Newton: a pair's misfit changes with the difference of its two points' warps.
        couplings = slopes[:, None] * slopes
        laplacians = couplings.sum(dim=3).diag_embed() - couplings
        normal = (basis.T @ laplacians @ basis).permute(2, 0, 3, 1).reshape(warp.numel(), -1)
        pull = basis.T @ (slopes * misfits).sum(dim=2).T
        # A faint flow would be warped wildly to make up for a strong one's misfits.
        damping = (1e-6 * normal.diagonal() + 25 * misfits.square().sum() + 1e-12).diag()
        warp += torch.linalg.solve(normal + damping, pull.flatten()).reshape(warp.shape)
    return angles + warps @ warp if share < ISOMETRIC else None


def _pairs(waves: Waves, angles: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Some of the angles, the squared distances of their places, and the harmonics of those."""
    own = angles[: _PLACES * angles.shape[1]]
    # An open flow's lags reach half a turn either way, and must not meet.
    halves = torch.eye(own.shape[1]).to(own)[own.amax(dim=0) - own.amin(dim=0) < 1.5 * torch.pi] / 2
    strongest = waves.origin.data.chunk(2)[0].argsort(descending=True)[: _HARMONICS >> len(halves)]
    harmonics = torch.cat([0 * own[:1], waves.frequencies[strongest]])
    for half in halves:
        harmonics = torch.cat([harmonics, harmonics + half])
    places = waves(own)
    return own, torch.cdist(places, places).square(), harmonics


def _by_lag(squares: Tensor, angles: Tensor, harmonics: Tensor) -> tuple[Tensor, Tensor]:
    """Fit squares[i, j] by a cosine series in angles[i] − angles[j].

    Returns the misfits (n, n), and the series' slopes (m, n, n) in each angle of point i.
    """
    states, count = states_at(angles, harmonics), len(harmonics)
    gram = (states.T @ states).square().reshape(2, count, 2, count).sum(dim=(0, 2))
    matches = (states * (squares @ states)).sum(dim=0).reshape(2, count).sum(dim=0)
    powers = torch.linalg.solve(gram + (1e-9 * gram.diagonal()).diag(), matches).repeat(2)
    cosines, sines = states.chunk(2, dim=1)
    turned = torch.cat([-sines, cosines], dim=1) * harmonics.T.repeat(1, 2)[:, None]
    return squares - states * powers @ states.T, turned * powers @ states.T
