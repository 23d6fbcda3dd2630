"""Cheaper products through the layers that are linear in their input.

Autograd's second derivative of a grouped convolution runs one convolution for each group: 6,650
for a product of ConvNeXt-T. But the derivative of a transposed linear map is just the map.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.grad import conv2d_input
from torch.overrides import TorchFunctionMode

from orbitlib.lyapunov.jacobians.convolutions import has_onednn

Map = Callable[[Tensor], Tensor]
_FEWEST_PRODUCTS = 2**22
"""Below this many multiplications, handing a matrix to oneDNN costs more than it saves."""


class _LinearMap(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, apply: Map, transpose: Map) -> Tensor:
        context.maps = (transpose, apply)
        return apply(x)

    @staticmethod
    def backward(context: Any, *seeds: Tensor) -> tuple[Tensor, None, None]:
        return _LinearMap.apply(*seeds, *context.maps), None, None


def _convolution(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Tensor | None:
    if groups == 1 or not weight.is_leaf or isinstance(padding, str) or input.ndim != 4:
        return None
    shape, settings = input.shape, (stride, padding, dilation, groups)
    result = _LinearMap.apply(
        input,
        lambda x: functional.conv2d(x, weight.detach(), None, *settings),
        lambda u: conv2d_input(shape, weight.detach(), u, *settings),
    )
    return result if bias is None else result + bias[:, None, None]


def _dense(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor | None:
    """On a CPU, by oneDNN, which multiplies these shapes faster than torch's BLAS does."""
    if not (has_onednn(weight) and weight.ndim == 2 and weight.is_leaf):
        return None
    if input.ndim < 2 or input.numel() * len(weight) < _FEWEST_PRODUCTS:
        return None

    def times(matrix: Tensor) -> Map:
        return lambda x: torch.ops.mkldnn._linear_pointwise(x, matrix, None, "none", [], "")

    result = _LinearMap.apply(input, times(weight.detach()), times(weight.detach().T))
    return result if bias is None else result + bias


_LAYERS: dict[Any, Callable[..., Tensor | None]] = {
    functional.conv2d: _convolution,
    functional.linear: _dense,
}


class LinearLayers(TorchFunctionMode):
    """Within it, those layers are recorded as linear maps, unless their weights are computed."""

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = _LAYERS[func](*args, **kwargs or {}) if func in _LAYERS else None
        return func(*args, **kwargs or {}) if result is None else result
