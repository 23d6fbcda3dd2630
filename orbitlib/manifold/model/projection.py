"""The times at which a decoder comes nearest to given points, by Gauss–Newton."""

import torch
from torch import Tensor

from orbitlib.manifold.model.decoder import Decoder

_LONGEST_MOVE = 0.4
"""A linearisation is trusted for this long a time; fields start at unit speed."""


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
