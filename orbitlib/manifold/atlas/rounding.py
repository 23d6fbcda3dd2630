"""Round a chart's weights to the 16 bits that are saved, moving its surface as little as can be.

A close fit has large weights that nearly cancel, and rounding each alone can move the surface by
more than its error. So they are rounded in turn, and the rest make up for each one's change. This
is Babai's nearest plane method.
"""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

_LARGEST = np.iinfo(np.int16).max
_DAMPING = 1e-4
"""A price on moving a coefficient, which keeps the surface still between the points too."""


def rounded(features: Tensor, exact: Tensor, terms: int) -> tuple[np.ndarray, np.ndarray, float]:
    """The polynomial, the weights and their step that keep `features @ exact` nearly as it is.

    The first `terms` rows of `exact` are the polynomial's.
    """
    gram = features.T @ features / len(features)
    gram.diagonal().add_(_DAMPING)
    factor = torch.linalg.cholesky(gram)
    shares = (factor / factor.diagonal()).cpu().numpy()
    step = float(np.float32(float(exact[terms:].abs().max()) / _LARGEST)) or 1.0
    wanted = exact.cpu().numpy() / step
    moves = np.zeros_like(wanted)
    for row in reversed(range(len(wanted))):
        best = wanted[row] - shares[:, row] @ moves
        if row >= terms:
            best = np.minimum(np.maximum(np.rint(best), -_LARGEST), _LARGEST)
        moves[row] = best - wanted[row]
    found = wanted + moves
    return (step * found[:terms]).astype(np.float32), np.rint(found[terms:]).astype(np.int16), step
