"""Ridge regression: at a given penalty, or at the one with the least leave-one-out error."""

import torch
from numpy.typing import ArrayLike
from torch import Tensor


def ridge(features: Tensor, targets: Tensor, penalty: float) -> Tensor:
    """The (targets, features) matrix that minimises the mean square + penalty × its own square."""
    wide = features.double()
    gram = wide.T @ wide / len(wide)
    gram.diagonal().add_(penalty + 1e-12 * gram.trace())
    return torch.linalg.solve(gram, wide.T @ targets.double() / len(wide)).T.to(features)


def best_ridges(
    features: Tensor, targets: Tensor, weights: Tensor, is_scored: Tensor, shares: ArrayLike
) -> tuple[Tensor, Tensor, Tensor]:
    """A batch of weighted regressions: the coefficients, penalties and leave-one-out residuals.

    The penalties tried are those `shares` of the Gram matrix's largest eigenvalue. Each regression
    takes the one whose residuals are shortest on the rows that `is_scored` marks.
    """
    weighted = features.mT * weights[:, None]
    values, vectors = torch.linalg.eigh(weighted @ features)
    penalties = values[:, -1:] * values.new_tensor(shares) + 1e-300
    inverses = 1 / (values.clamp(min=0)[:, :, None] + penalties[:, None])
    turned, matches = features @ vectors, vectors.mT @ (weighted @ targets)
    kept = (1 - turned.square() @ inverses * weights[:, :, None]).clamp(min=1e-6)
    solutions = inverses[..., None] * matches[:, :, None]
    fitted = (turned @ solutions.flatten(2)).unflatten(2, solutions.shape[2:])
    gaps = (targets[:, :, None] - fitted) / kept[..., None]
    best = (gaps.norm(dim=3) * is_scored[:, :, None]).sum(1).nan_to_num(torch.inf).argmin(1)
    rows = torch.arange(len(features), device=features.device)
    return vectors @ solutions[rows, :, best], penalties[rows, best], gaps[rows, :, best]
