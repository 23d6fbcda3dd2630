"""The peer: SciPy's `eigsh` on JᵀJ, over `torch.func` products."""

import numpy as np
import torch
from scipy.sparse.linalg import LinearOperator, eigsh
from threadpoolctl import threadpool_limits
from torch import Tensor, nn

_STAGES = ("conv1", "bn1", "act1", "maxpool", "layer1", "layer2", "layer3", "layer4")


def peer_log_spectrum(model: nn.Module, image: Tensor, k: int) -> np.ndarray:
    """ln σ₁ to ln σₖ at one input (3, H, W) of a timm ResNet."""
    body = nn.Sequential(*(getattr(model, name) for name in _STAGES))
    point = image[None]
    _, pull_back = torch.func.vjp(body, point)

    def gram(v: np.ndarray) -> np.ndarray:
        tangent = torch.as_tensor(v).to(point).view(point.shape)
        return pull_back(torch.func.jvp(body, (point,), (tangent,))[1])[0].cpu().numpy().ravel()

    size = point.numel()
    start = np.random.default_rng(0).standard_normal(size, dtype=np.float32)
    operator = LinearOperator((size, size), gram, dtype=np.float32)
    # SciPy's idle BLAS threads would spin on the cores that torch needs.
    with threadpool_limits({"libscipy_openblas": 1}):
        squares = eigsh(operator, k, ncv=max(8, 2 * k + 1), tol=1e-2, v0=start)[0]
    return np.log(np.sort(squares)[::-1]) / 2
