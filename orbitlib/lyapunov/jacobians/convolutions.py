"""A convolution without bias and its transpose, each in its fastest form for the device.

All tensors are channels-last. Given `onto` and `mask`, a map returns mask ⊙ (onto + map(x)) and may
overwrite `onto`. Doing both inside the convolution saves passes over memory.
"""

from __future__ import annotations

from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.nn import functional

from orbitlib.lyapunov.jacobians import sparse


class LinearMap(Protocol):
    def __call__(self, x: Tensor, onto: Tensor | None = None) -> Tensor: ...


def channels_last(x: Tensor) -> Tensor:
    return x.contiguous(memory_format=torch.channels_last)


def _plus(result: Tensor, onto: Tensor | None) -> Tensor:
    return result if onto is None else result.add_(onto)


def _masked(result: Tensor, mask: Tensor | None) -> Tensor:
    return result if mask is None else result.mul_(mask)


@dataclass(frozen=True)
class Convolution:
    """A square convolution with its batch norm folded in."""

    weight: Tensor
    bias: Tensor
    stride: int = 1
    padding: int = 0
    dilation: int = 1
    groups: int = 1

    def to(self, device: torch.device, dtype: torch.dtype) -> Convolution:
        weight = channels_last(self.weight.to(device, dtype))
        return replace(self, weight=weight, bias=self.bias.to(device, dtype))

    def __getstate__(self) -> dict[str, Any]:
        """Without the layouts that were made for this processor."""
        return {field.name: getattr(self, field.name) for field in fields(self)}

    def affine(self, x: Tensor, onto: Tensor | None = None) -> Tensor:
        """With the bias: one step of the real trajectory."""
        if self._is_sparse:
            return self._sparse(x, x.shape[2:], onto, bias=self.bias)
        return _plus(functional.conv2d(x, self.weight, self.bias, *self._geometry), onto)

    def linear(self, x: Tensor, onto: Tensor | None = None, mask: Tensor | None = None) -> Tensor:
        if self._is_sparse:
            return self._sparse(x, x.shape[2:], onto, mask, opposite=self._sparse_transposed)
        return _masked(self._dense(x, onto), mask)

    def transposed(
        self, u: Tensor, size: torch.Size, onto: Tensor | None = None, mask: Tensor | None = None
    ) -> Tensor:
        """The transpose of `linear`, back to maps of that height and width."""
        if self._is_sparse:
            return self._sparse_transposed(u, size, onto, mask, opposite=self._sparse)
        return _masked(self._dense_transposed(u, size, onto), mask)

    @property
    def _geometry(self) -> tuple[int, int, int, int]:
        return self.stride, self.padding, self.dilation, self.groups

    @cached_property
    def _is_sparse(self) -> bool:
        return sparse.suits(self.weight, self.groups)

    @cached_property
    def _sparse(self) -> sparse.SparseConvolution:
        return sparse.SparseConvolution(self.weight, *self._geometry[:3], transposed=False)

    @cached_property
    def _sparse_transposed(self) -> sparse.SparseConvolution:
        return sparse.SparseConvolution(self.weight, *self._geometry[:3], transposed=True)

    @cached_property
    def _dense(self) -> LinearMap:
        return _Prepacked(self) if has_onednn(self.weight) else self._plain

    def _plain(self, x: Tensor, onto: Tensor | None = None) -> Tensor:
        return _plus(functional.conv2d(x, self.weight, None, *self._geometry), onto)

    def _dense_transposed(self, u: Tensor, size: torch.Size, onto: Tensor | None) -> Tensor:
        kernel = self.weight.shape[2]
        if self.stride == 1:
            return self._flipped(u, onto)
        if kernel == 1 and self.padding == 0:
            part = self._flipped(u)
            if onto is None:
                onto = part.new_zeros(len(u), *size, part.shape[1]).permute(0, 3, 1, 2)
            onto[:, :, :: self.stride, :: self.stride] += part
            return onto
        if self.weight.shape[1] <= 4 and (self.stride, self.dilation, self.groups) == (2, 1, 1):
            return _plus(self._by_phases(u, size), onto)
        reach = self.dilation * (kernel - 1) + 1 - 2 * self.padding
        extra = [n - (m - 1) * self.stride - reach for n, m in zip(size, u.shape[2:], strict=True)]
        result = functional.conv_transpose2d(
            u, self.weight, None, self.stride, self.padding, extra, self.groups, self.dilation
        )
        return _plus(result, onto)

    @cached_property
    def _flipped(self) -> LinearMap:
        """At stride 1 the transpose is a forward convolution with mirrored, swapped weights."""
        weight = self.weight.unflatten(0, (self.groups, -1)).transpose(1, 2).flatten(0, 1)
        padding = self.dilation * (weight.shape[2] - 1) - self.padding
        return replace(
            self, weight=channels_last(weight.flip(2, 3)), stride=1, padding=padding
        )._dense

    @cached_property
    def _phases(self) -> LinearMap:
        """The transpose at stride 2, as one convolution that gives all four pixels of a 2×2 cell.

        An image has three channels, which leave a direct transpose's vector lanes nearly empty.
        """
        weight = self.weight
        if weight.shape[2] % 2:
            weight = functional.pad(weight, (0, 1, 0, 1))
        cells = weight.unflatten(3, (-1, 2)).unflatten(2, (-1, 2)).flip(2, 4)
        stacked = channels_last(cells.permute(3, 5, 1, 0, 2, 4).flatten(0, 2))
        return replace(self, weight=stacked, stride=1, padding=stacked.shape[2] - 1)._dense

    def _by_phases(self, u: Tensor, size: torch.Size) -> Tensor:
        cells = self._phases(u).permute(0, 2, 3, 1).unflatten(3, (2, 2, -1))
        whole = cells.transpose(2, 3).flatten(3, 4).flatten(1, 2).permute(0, 3, 1, 2)
        margins = [-self.padding, size[1] + self.padding - whole.shape[3]]
        margins += [-self.padding, size[0] + self.padding - whole.shape[2]]
        return functional.pad(whole, margins)


def has_onednn(weight: Tensor) -> bool:
    return bool(
        weight.device.type == "cpu"
        and weight.dtype == torch.float32
        and torch.backends.mkldnn.is_available()
        and torch.backends.mkldnn.enabled
        and hasattr(torch.ops.mkldnn, "_convolution_pointwise_")
    )


class _Prepacked:
    """oneDNN's convolution, with the weights laid out once instead of at every call."""

    def __init__(self, convolution: Convolution) -> None:
        pairs = (convolution.padding, convolution.stride, convolution.dilation)
        self._geometry = (*([n, n] for n in pairs), convolution.groups)
        self._weight = convolution.weight

    def __call__(self, x: Tensor, onto: Tensor | None = None) -> Tensor:
        ops, geometry = torch.ops.mkldnn, self._geometry
        if not self._weight.is_mkldnn:
            self._weight = ops._reorder_convolution_weight(self._weight, *geometry, list(x.shape))
        x = channels_last(x)
        if onto is None:
            return ops._convolution_pointwise(x, self._weight, None, *geometry, "none", [], "")
        return ops._convolution_pointwise_.binary(
            channels_last(onto), x, self._weight, None, *geometry, "add", None, None, [], None
        )
