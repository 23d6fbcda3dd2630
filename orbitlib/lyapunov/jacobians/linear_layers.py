"""Common layers, recorded as the linear maps that their derivatives are at one input.

Autograd's second derivatives do much that J·v has no use for: a layer norm's makes dozens of passes
over memory, and a grouped convolution's runs one convolution for each group. But the derivative of
a transposed linear map is just the map.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.grad import conv2d_input
from torch.overrides import TorchFunctionMode

from orbitlib.lyapunov.jacobians.convolutions import Convolution, has_onednn

Map = Callable[[Tensor], Tensor]
Packed = dict[Hashable, tuple[Map, Map]]
_FEWEST_PRODUCTS = 2**22
"""Below this many multiplications, handing a matrix to oneDNN costs more than it saves."""
_MOST_PACKED_BYTES = 2**30


class _LinearMap(torch.autograd.Function):
    """`value(x)`, whose derivative is `apply`."""

    @staticmethod
    def forward(
        context: Any, x: Tensor, value: Map, apply: Map, transpose: Map, layers: LinearLayers
    ) -> Tensor:
        context.kept = (x.shape, apply, transpose, layers)
        return value(x.detach()).detach()  # autograd would forbid a view an in-place ReLU

    @staticmethod
    def backward(context: Any, *seeds: Tensor) -> tuple[Tensor, None, None, None, None]:
        shape, apply, transpose, layers = context.kept
        if layers.is_active:
            raise RuntimeError("A model that differentiates itself needs its second derivatives.")
        if not torch.is_grad_enabled():
            return transpose(*seeds), None, None, None, None
        value = (lambda u: u.new_zeros(shape)) if layers.gives_zeros else transpose
        return _LinearMap.apply(*seeds, value, transpose, apply, layers), None, None, None, None


def _are_constant(*weights: Tensor | None) -> bool:
    return all(weight is None or weight.is_leaf for weight in weights)


def _multiplier(matrix: Tensor, rows: int, packs: bool) -> Map:
    """x ↦ x·matrixᵀ, with the matrix laid out once instead of at every call if `packs`."""
    # MKL is the faster on Intel's processors, and oneDNN on all others.
    if packs and _has_fast_mkl():
        packed = torch.ops.mkl._mkl_reorder_linear_weight(matrix.contiguous(), rows)
        return lambda x: torch.ops.mkl._mkl_linear(x, packed, matrix, None, rows)
    if packs:
        matrix = torch.ops.mkldnn._reorder_linear_weight(matrix.contiguous(), rows)
    return lambda x: torch.ops.mkldnn._linear_pointwise(x, matrix, None, "none", [], "")


def _has_fast_mkl() -> bool:
    capabilities: Any = getattr(torch.cpu, "get_capabilities", dict)
    name = capabilities().get("cpu_name", "")
    return "Intel" in name and hasattr(torch.ops.mkl, "_mkl_linear")


class LinearLayers(TorchFunctionMode):
    """Within it, those layers are recorded as linear maps, unless their weights are computed.

    `packed` has the dense layers of this pass, of which it takes what it can from `earlier`. While
    `gives_zeros`, a backward pass records its graph without doing the layers' arithmetic.
    """

    def __init__(self, earlier: Packed) -> None:
        super().__init__()
        self.packed: Packed = {}
        self.is_active = self.gives_zeros = False
        self._earlier, self._packed_bytes = earlier, 0

    def __enter__(self) -> Any:
        self.is_active = True
        return super().__enter__()

    def __exit__(self, *error: Any) -> None:
        self.is_active, self._earlier = False, {}
        super().__exit__(*error)

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        layer = _LAYERS.get(func) if torch.is_grad_enabled() else None
        result = layer(self, *args, **kwargs or {}) if layer else None
        return func(*args, **kwargs or {}) if result is None else result

    def convolution(
        self,
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
    ) -> Tensor | None:
        if not _are_constant(weight, bias) or isinstance(padding, str) or input.ndim != 4:
            return None
        shape, settings, weight = input.shape, (stride, padding, dilation, groups), weight.detach()
        side = weight.shape[2]
        geometry = (weight.shape[3], *map(_square, settings[:3]))
        is_tiling = geometry == (side, side, 0, 1) and shape[2] % side == shape[3] % side == 0
        maps: tuple[Map, Map] = (
            lambda x: functional.conv2d(x, weight, None, *settings),
            lambda u: conv2d_input(shape, weight, u, *settings),
        )
        if groups > 1 and geometry == (side, 1, (side - 1) / 2, 1):
            same = Convolution(weight, weight.new_empty(0), 1, side // 2, 1, groups)
            maps = (same.linear, lambda u: same.transposed(u, shape[2:]))
        elif groups == 1 and is_tiling and side > 1:
            matrix = weight.flatten(1)  # patches that do not overlap are one matrix product
            maps = (
                maps[0],
                lambda u: functional.pixel_shuffle((u.movedim(1, 3) @ matrix).movedim(3, 1), side),
            )
        elif groups == 1:
            return None
        return _LinearMap.apply(
            input, lambda x: functional.conv2d(x, weight, bias, *settings), *maps, self
        )

    def dense(self, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor | None:
        if not (has_onednn(weight) and weight.ndim == 2 and weight.is_leaf):
            return None
        if input.ndim < 2 or input.numel() * len(weight) < _FEWEST_PRODUCTS:
            return None
        weight, rows = weight.detach(), input.shape[:-1].numel()
        # A matrix is known by one of its products, since training changes it in place.
        product = weight @ torch.arange(1, weight.shape[1] + 1, device=weight.device).float().sin()
        key = (rows, weight.shape, product.numpy().tobytes())
        if key not in self.packed:
            self._packed_bytes += 2 * weight.nbytes
            packs = self._packed_bytes <= _MOST_PACKED_BYTES
            self.packed[key] = self._earlier.get(key) or (
                _multiplier(weight, rows, packs),
                _multiplier(weight.T, rows, packs),
            )
        apply, transpose = self.packed[key]
        result = _LinearMap.apply(input, apply, apply, transpose, self)
        return result if bias is None else result.add_(bias)

    def gelu(self, input: Tensor, approximate: str = "none") -> Tensor:
        x = input.detach()
        slope = torch.ops.aten.gelu_backward(torch.ones_like(x), x, approximate=approximate)
        return _LinearMap.apply(
            input, lambda x: functional.gelu(x, approximate=approximate), slope.mul, slope.mul, self
        )

    def layer_norm(
        self,
        input: Tensor,
        normalized_shape: Any,
        weight: Tensor | None = None,
        bias: Tensor | None = None,
        eps: float = 1e-5,
    ) -> Tensor | None:
        if not _are_constant(weight, bias):
            return None
        x = input.detach().clone(memory_format=torch.contiguous_format)  # it may change in place
        value, mean, scale = torch.native_layer_norm(x, normalized_shape, weight, bias, eps)

        def pull(u: Tensor, weight: Tensor | None = weight) -> Tensor:
            return torch.ops.aten.native_layer_norm_backward(
                u, x, normalized_shape, mean, scale, weight, None, [True, False, False]
            )[0]

        def push(v: Tensor) -> Tensor:
            # Without the weight, the derivative is symmetric.
            return pull(v, None) if weight is None else pull(v, None).mul_(weight)

        return _LinearMap.apply(input, lambda _: value, push, pull, self)

    def attention(
        self, query: Tensor, key: Tensor, value: Tensor, *others: Any, **named: Any
    ) -> Tensor | None:
        """Only the plain kind, without a mask."""
        scale = named.pop("scale", None)
        if any(isinstance(option, Tensor) or option for option in (*others, *named.values())):
            return None
        scores = (query * (query.shape[-1] ** -0.5 if scale is None else scale)) @ key.mT
        weights = scores.detach().softmax(-1)

        def symmetric(u: Tensor) -> Tensor:
            return torch.ops.aten._softmax_backward_data(u, weights, -1, u.dtype)

        return _LinearMap.apply(scores, lambda _: weights, symmetric, symmetric, self) @ value


def _square(setting: Any) -> int | None:
    """The one number that a convolution's setting has for both directions."""
    numbers = {setting} if isinstance(setting, int) else set(setting)
    return numbers.pop() if len(numbers) == 1 else None


_LAYERS: dict[Any, Callable[..., Tensor | None]] = {
    functional.conv2d: LinearLayers.convolution,
    functional.linear: LinearLayers.dense,
    functional.gelu: LinearLayers.gelu,
    functional.layer_norm: LinearLayers.layer_norm,
    functional.scaled_dot_product_attention: LinearLayers.attention,
}


def has_foreign_backward(states: list[Tensor]) -> bool:
    """Whether a backward pass that torch did not write, nor this file, lies before the states."""
    seen: set[Any] = {None}
    unvisited: list[Any] = [state.grad_fn for state in states]
    while unvisited:
        if (node := unvisited.pop()) not in seen:
            seen.add(node)
            is_written = getattr(node, "_forward_cls", _LinearMap) is not _LinearMap
            # C++ has its own kind, and one that changes a view in place is hidden in CopySlices.
            if is_written or "CppNode" in node.name() or "CopySlices" in node.name():
                return True
            unvisited += [source for source, _ in node.next_functions]
    return False
