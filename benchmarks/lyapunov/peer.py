"""The peer: SciPy's `eigsh` on JᵀJ, over `torch.func` products."""

from collections.abc import Callable

import numpy as np
import torch
from scipy.sparse.linalg import LinearOperator, eigsh
from threadpoolctl import threadpool_limits
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

STRICT = 1.5e-5
"""At this tolerance it misses a value that is 0.5% higher about once in 1,000, as the kernel does.
Such a value adds to the residual 0.01 times its share of the start over the found value's, and
that ratio is under 0.0015 by that chance."""


def _body(model: nn.Module) -> Callable[[Tensor], Tensor]:
    """From the input to the hidden state, of a timm or a Hugging Face model."""
    if hasattr(model, "forward_features"):
        return model.forward_features
    return lambda x: model.base_model(x).last_hidden_state


@sdpa_kernel(SDPBackend.MATH)  # fused attention has no forward derivative
def peer_log_spectrum(
    model: nn.Module, image: Tensor, k: int, tolerance: float = 1e-2
) -> np.ndarray:
    """ln σ₁ to ln σₖ at one input (3, H, W)."""
    body, point = _body(model), image[None]
    _, pull_back = torch.func.vjp(body, point)

    def gram(v: np.ndarray) -> np.ndarray:
        tangent = torch.as_tensor(v).to(point).view(point.shape)
        return pull_back(torch.func.jvp(body, (point,), (tangent,))[1])[0].cpu().numpy().ravel()

    size = point.numel()
    start = np.random.default_rng(0).standard_normal(size, dtype=np.float32)
    operator = LinearOperator((size, size), gram, dtype=np.float32)
    vectors = max(6 if tolerance <= STRICT else 8, 2 * k + 1)
    # SciPy's idle BLAS threads would spin on the cores that torch needs.
    with threadpool_limits({"libscipy_openblas": 1}):
        squares = eigsh(operator, k, ncv=vectors, tol=tolerance, v0=start)[0]
    return np.log(np.sort(squares)[::-1]) / 2
