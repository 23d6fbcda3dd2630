"""3×3 convolutions by Winograd's F(4×4, 3×3): 36 multiplications to a tile instead of 144.

In one dimension, four outputs are A·[(G·w) ⊙ (B·x)] for six inputs x: B evaluates x, and G the
filter, at 0, ±1, ±2 and ∞, and A interpolates. In two, each matrix is its own Kronecker square.
The relative error in float32 is about 1e-5, so only tangents come this way. The real trajectory,
which decides the ReLU masks, does not.
"""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import functional

_DATA = [
    [4, 0, -5, 0, 1, 0],
    [0, -4, -4, 1, 1, 0],
    [0, 4, -4, -1, 1, 0],
    [0, -2, -1, 2, 1, 0],
    [0, 2, -1, -2, 1, 0],
    [0, 4, 0, -5, 0, 1],
]
_FILTER = [
    [1 / 4, 0, 0],
    [-1 / 6, -1 / 6, -1 / 6],
    [-1 / 6, 1 / 6, -1 / 6],
    [1 / 24, 1 / 12, 1 / 6],
    [1 / 24, -1 / 12, 1 / 6],
    [0, 0, 1],
]
_OUTPUT = [[1, 1, 1, 1, 1, 0], [0, 1, -1, 2, -2, 0], [0, 1, 1, 4, 4, 0], [0, 1, -1, 8, -8, 1]]


def _squared(rows: list[list[int]] | list[list[float]], like: Tensor) -> Tensor:
    matrix = torch.tensor(rows, dtype=torch.float64)
    return torch.kron(matrix, matrix).to(like)


class Winograd:
    """The convolution with `weight` (out, in, 3, 3) at stride 1 and padding 1."""

    def __init__(self, weight: Tensor) -> None:
        self._data, self._output = _squared(_DATA, weight), _squared(_OUTPUT, weight)
        taps = weight.permute(2, 3, 1, 0).reshape(9, -1)
        self._weight = (_squared(_FILTER, weight) @ taps).view(36, weight.shape[1], -1)

    def __call__(self, x: Tensor, onto: Tensor | None = None) -> Tensor:
        batch, channels, height, width = x.shape
        down, across = -(-height // 4), -(-width // 4)
        margins = (0, 0, 1, 4 * across + 1 - width, 1, 4 * down + 1 - height)
        padded = functional.pad(x.permute(0, 2, 3, 1), margins)
        tiles = padded.unfold(1, 6, 4).unfold(2, 6, 4).permute(4, 5, 0, 1, 2, 3).reshape(36, -1)
        products = torch.bmm((self._data @ tiles).view(36, -1, channels), self._weight)
        cells = (self._output @ products.view(36, -1)).view(4, 4, batch, down, across, -1)
        whole = cells.permute(2, 3, 0, 4, 1, 5).reshape(batch, 4 * down, 4 * across, -1)
        result = whole[:, :height, :width].contiguous().permute(0, 3, 1, 2)
        return result if onto is None else result.add_(onto)
