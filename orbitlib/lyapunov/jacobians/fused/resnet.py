"""The frozen Jacobian of a ResNet in Triton: float16 tangents over a float32 trajectory.

`frozen.py` is its twin, and has the same order of entries in a vector. A product that left
float16's range comes back as NaN or infinity, never as a wrong number.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from orbitlib.lyapunov.jacobians.frozen import FrozenResNet, pull_through, push_through
from orbitlib.lyapunov.jacobians.fused import layers
from orbitlib.lyapunov.jacobians.fused.calibration import NORM, Probe, gains
from orbitlib.lyapunov.jacobians.fused.layers import WIDTH, Layer, Maps, Size, Stem
from orbitlib.lyapunov.jacobians.operators import Network, Trajectory, Unsupported, norms

_LEAST_MEAN_ENTRY = 2.0**-15
"""Below this, the spacing of float16's subnormals costs more than its usual rounding."""


@dataclass(frozen=True)
class _Block:
    """The block's input is map number `first`, and each layer of the path makes the next."""

    first: int
    path: list[Layer]
    shortcut: Layer | None


def fuse(network: Network) -> FusedResNet:
    if not isinstance(network, FrozenResNet):
        raise Unsupported("it is not a ResNet of known parts")
    if network.dtype != torch.float32:
        raise Unsupported(f"it is in {network.dtype}")
    convolutions = [c for block in network.blocks for c in (*block.path, block.shortcut) if c]
    if any(c.groups > 1 for c in convolutions):
        raise Unsupported("it has grouped convolutions")
    if any(c.weight.shape[0] % WIDTH or c.weight.shape[1] % WIDTH for c in convolutions):
        raise Unsupported(f"its widths are not multiples of {WIDTH}")
    if not Stem.suits(network.stem):
        raise Unsupported("its first convolution has an unusual shape")
    probe = Probe.of(network)
    if not probe.suits_float16:
        raise Unsupported("its channels span too wide a range for float16")
    return FusedResNet(network, probe)


class FusedResNet:
    """Maps are numbered as in a `Probe`: 0 is the input, 1 follows the pool, and so on."""

    def __init__(self, network: FrozenResNet, probe: Probe) -> None:
        self.head, self.to_logits, self.is_pooled = (
            network.head,
            network.to_logits,
            network.is_pooled,
        )
        self.is_multi_label = network.is_multi_label
        self.stem = Stem(network.stem)
        self.blocks, first = [], 1
        for block in network.blocks:
            path = [Layer(step) for step in block.path]
            self.blocks.append(
                _Block(first, path, Layer(block.shortcut) if block.shortcut else None)
            )
            first += len(path)
        self.forward_gains = gains(probe.tangents)
        self.backward_gains = gains(probe.cotangents[::-1])[::-1]
        # For each value of an input: the trajectory's three widest maps at once, and the masks.
        self.bytes_per_value = (100 + len(self.blocks)) * (1 if self.is_pooled else 16)

    def linearise(self, inputs: Tensor) -> tuple[Trajectory, FusedJacobian]:
        rows = torch.arange(len(inputs), device=inputs.device)
        images = Maps(inputs.permute(0, 2, 3, 1), rows)
        stem_size, chosen, bits = self.stem.size_after(images.size), None, {}
        if self.is_pooled:
            shape = (len(rows), *layers.pooled_size(stem_size), self.stem.outputs)
            chosen = inputs.new_empty(shape, dtype=torch.int8)
            state = layers.max_pool(self.stem.forward(images, 1.0), chosen)
        else:
            shape = (len(rows), *stem_size, self.stem.outputs // WIDTH)
            bits[1] = inputs.new_empty(shape, dtype=torch.int32)
            state = self.stem.forward(images, 1.0, bits[1])
        sizes = [images.size, state.size]
        for block in self.blocks:
            carried = block.shortcut.forward(state, 1.0) if block.shortcut else state
            for number, layer in enumerate(block.path, block.first + 1):
                sizes.append(layer.size_after(state.size))
                shape = (len(rows), *sizes[-1], layer.outputs // WIDTH)
                bits[number] = inputs.new_empty(shape, dtype=torch.int32)
                onto = carried if layer is block.path[-1] else None
                state = layer.forward(state, 1.0, onto, bits[number])
        hidden = state.values.permute(0, 3, 1, 2)
        features = hidden.mean((2, 3))
        last = state.values > 0
        jacobian = FusedJacobian(self, rows, sizes, stem_size, chosen, bits, last, features)
        logits = self.head(features.clone()) if self.head else None
        output = logits if self.to_logits and logits is not None else hidden
        return Trajectory([], output, features, logits, self.is_multi_label), jacobian


@dataclass(frozen=True)
class FusedJacobian:
    """`bits` are the masks by map number. `last` repeats the last of them, a byte an entry."""

    network: FusedResNet
    rows: Tensor
    sizes: list[Size]
    stem_size: Size
    chosen: Tensor | None
    bits: dict[int, Tensor]
    last: Tensor
    features: Tensor

    def flatten(self, direction: Tensor) -> Tensor:
        return direction.permute(0, 2, 3, 1).reshape(len(direction), -1)

    def unflatten(self, v: Tensor) -> Tensor:
        return v.reshape(len(v), *self.sizes[0], -1).permute(0, 3, 1, 2)

    def select(self, rows: Tensor) -> FusedJacobian:
        return replace(self, rows=self.rows[rows])

    def reduced(self, dtype: torch.dtype) -> None:
        return None

    def apply(self, v: Tensor) -> Tensor:
        start, lengths = self._enter(v, self.sizes[0])
        for tangent in self._tangents(start):  # noqa: B007 (a list would keep every block's alive)
            pass
        return self._output(tangent, lengths)

    def trace(self, v: Tensor) -> tuple[Tensor, Tensor]:
        start, lengths = self._enter(v, self.sizes[0])
        found = []
        for tangent in self._tangents(start):
            found.append(_norms(tangent) / tangent.gain)
        return self._output(tangent, lengths), torch.stack(found, 1) * lengths

    def _output(self, tangent: Maps, lengths: Tensor) -> Tensor:
        pushed = _leave(tangent, lengths)
        if self.network.to_logits:
            return push_through(
                self.network.head, pushed.view(len(pushed), -1, self.last.shape[3]).mean(1)
            )
        return pushed

    def transpose(self, u: Tensor) -> Tensor:
        return self.pull_logits(u) if self.network.to_logits else self._pull(u)

    def pull_logits(self, u: Tensor) -> Tensor:
        features, pixels = self.features[self.rows], self.last.shape[1:3].numel()
        return self._pull(pull_through(self.network.head, features, u, pixels))

    def block_norms(self, v: Tensor) -> Tensor:
        return self.trace(v)[1]

    def _tangents(self, start: Maps) -> Iterator[Maps]:
        network, gain = self.network, self.network.forward_gains
        tangent = network.stem.forward(start, gain[1], self.bits.get(1))
        if self.chosen is not None:
            tangent = layers.max_pool(tangent, self.chosen)
        for block in network.blocks:
            last = block.first + len(block.path)
            carried = block.shortcut.forward(tangent, gain[last]) if block.shortcut else tangent
            for number, layer in enumerate(block.path, block.first + 1):
                onto = carried if number == last else None
                tangent = layer.forward(tangent, gain[number], onto, self.bits[number])
            yield tangent

    def _pull(self, u: Tensor) -> Tensor:
        network, gain = self.network, self.network.backward_gains

        def back(layer: Layer, maps: Maps, number: int, onto: Maps | None = None) -> Maps:
            mask = self.bits.get(number)  # the pool's own is in `chosen`
            return layer.transposed(maps, self.sizes[number], gain[number], onto, mask)

        pulled, lengths = self._enter(u * self.last[self.rows].flatten(1), self.sizes[-1])
        for block in reversed(network.blocks):
            inner = pulled
            for number in reversed(range(1, len(block.path))):
                inner = back(block.path[number], inner, block.first + number)
            if block.shortcut:
                inner = back(block.path[0], inner, block.first)
                pulled = back(block.shortcut, pulled, block.first, inner)
            else:
                pulled = back(block.path[0], inner, block.first, pulled)
        if self.chosen is not None:
            pulled = layers.max_pool_transposed(pulled, self.chosen, self.stem_size)
        return _leave(network.stem.transposed(pulled, self.sizes[0], gain[0]), lengths)

    def _enter(self, vectors: Tensor, size: Size) -> tuple[Maps, Tensor]:
        """The vectors at unit length, as float16 maps; and their lengths."""
        lengths = norms(vectors)[:, None]
        values = vectors.new_empty(vectors.shape, dtype=torch.float16)
        torch.mul(vectors, torch.where(lengths == 0, 0.0, NORM / lengths), out=values)
        return Maps(values.view(len(vectors), *size, -1), self.rows, NORM), lengths


def _norms(maps: Maps) -> Tensor:
    return torch.linalg.vector_norm(maps.values, dim=(1, 2, 3), dtype=torch.float32)


def _leave(maps: Maps, lengths: Tensor) -> Tensor:
    """The true vectors in float32, or NaN for those that have underflowed."""
    values = maps.values.reshape(len(lengths), -1)
    faint = _norms(maps)[:, None] < _LEAST_MEAN_ENTRY * values.shape[1] ** 0.5
    return values * torch.where(faint & (lengths > 0), torch.nan, lengths / maps.gain)
