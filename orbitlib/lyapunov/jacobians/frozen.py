"""The frozen Jacobian of a ResNet.

A ReLU network is linear near almost every input. One forward pass fixes its ReLU masks and
max-pool choices; J·v is then the same convolutions without bias, times those masks.
"""

from __future__ import annotations

import copy
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from orbitlib.lyapunov.jacobians.convolutions import Convolution, channels_last
from orbitlib.lyapunov.jacobians.operators import Trajectory, norms


@dataclass(frozen=True)
class Block:
    """relu(path(x) + shortcut(x)), with a ReLU between the convolutions of the path."""

    path: list[Convolution]
    shortcut: Convolution | None

    def to(self, device: torch.device, dtype: torch.dtype) -> Block:
        shortcut = self.shortcut and self.shortcut.to(device, dtype)
        return Block([step.to(device, dtype) for step in self.path], shortcut)


def _open(state: Tensor) -> Tensor:
    # One byte an entry; the CPU multiplies by uint8 several times faster than by bool.
    return (state > 0).view(torch.uint8)


def _flat(maps: Tensor) -> Tensor:
    return maps.permute(0, 2, 3, 1).reshape(len(maps), -1)


def _maps(flat: Tensor, shape: torch.Size) -> Tensor:
    channels, height, width = shape
    return flat.reshape(len(flat), height, width, channels).permute(0, 3, 1, 2)


def push_through(head: Any, tangents: Tensor) -> Tensor:
    """Tangents of the features as tangents of the logits, for a head of one linear layer."""
    return functional.linear(tangents, head.weight)


def pull_through(head: Any, features: Tensor, u: Tensor, pixels: int) -> Tensor:
    """Cotangents of the logits as those of a channels-last map with that many pixels."""
    if isinstance(head, nn.Linear):
        pulled = u.to(head.weight.dtype) @ head.weight
    else:
        pulled = torch.autograd.functional.vjp(lambda x: head(x.clone()), features, u)[1]
    return (pulled / pixels).repeat(1, pixels).to(u.dtype)


@dataclass(frozen=True, eq=False)
class FrozenResNet:
    """A stem, a 3×3 max pool at stride 2 if `is_pooled`, blocks, an average pool and a head.

    The head is one linear layer if the Jacobian leads `to_logits`.
    """

    stem: Convolution
    blocks: list[Block]
    names: tuple[str, ...]
    head: nn.Module | None
    to_logits: bool
    depth: int
    is_pooled: bool = True
    is_multi_label: bool = False
    deviations: tuple[float, ...] | None = None
    _copies: dict[tuple[torch.device, torch.dtype], FrozenResNet] = field(
        default_factory=dict, init=False, repr=False
    )

    @property
    def device(self) -> torch.device:
        return self.stem.weight.device

    @property
    def dtype(self) -> torch.dtype:
        return self.stem.weight.dtype

    @property
    def bytes_per_value(self) -> int:
        """Masks, twice for when converged images are dropped, and the widest tangents."""
        return (7 * len(self.blocks) + 100) * (1 if self.is_pooled else 16)

    def to(self, device: torch.device, dtype: torch.dtype) -> FrozenResNet:
        if (device, dtype) == (self.device, self.dtype):
            return self
        if (device, dtype) not in self._copies:
            self._copies[device, dtype] = replace(
                self,
                stem=self.stem.to(device, dtype),
                blocks=[block.to(device, dtype) for block in self.blocks],
                head=self.head and copy.deepcopy(self.head).to(device, dtype),
            )
        return self._copies[device, dtype]

    def trajectory(self, inputs: Tensor) -> Trajectory:
        return self._run(inputs, keep_blocks=True)[0]

    def block_names(self, inputs: Tensor) -> tuple[str, ...]:
        return self.names

    def linearise(self, inputs: Tensor) -> tuple[Trajectory, FrozenJacobian]:
        return self._run(inputs, keep_blocks=False)

    def _run(self, inputs: Tensor, keep_blocks: bool) -> tuple[Trajectory, FrozenJacobian]:
        wide = self.stem.affine(channels_last(inputs))
        # ReLU and max pooling commute, and the pooled map is a quarter of the size.
        geometry = (3, 2, 1) if self.is_pooled else (1, 1, 0)
        state, chosen = functional.max_pool2d(wide, *geometry, return_indices=True)
        channels = state.shape[1]
        chosen = chosen * channels + torch.arange(channels, device=self.device)[:, None, None]
        masks, kept = [[_open(state.relu_())]], []
        for block in self.blocks:
            carried = block.shortcut.affine(state) if block.shortcut else state
            masks.append([])
            for step in block.path:
                state = step.affine(state, carried if step is block.path[-1] else None)
                masks[-1].append(_open(state.relu_()))
            if keep_blocks:
                kept.append(state.clone())  # the next block adds onto it
        features = state.mean((2, 3))
        logits = self.head(features.clone()) if self.head else None
        output = logits if self.to_logits and logits is not None else state
        jacobian = FrozenJacobian(
            self, masks, _flat(chosen), inputs.shape[1:], wide.shape[1:], features
        )
        return Trajectory(kept, output, features, logits, self.is_multi_label), jacobian


@dataclass(frozen=True)
class FrozenJacobian:
    """`masks[0]` follows the max pool and `masks[i + 1]` belongs to block i.

    Vectors are flattened channels-last, so that no product needs a change of layout. They keep
    their own float type even when the network's is shorter.
    """

    network: FrozenResNet
    masks: list[list[Tensor]]
    chosen: Tensor
    input_shape: torch.Size
    stem_shape: torch.Size
    features: Tensor

    def flatten(self, direction: Tensor) -> Tensor:
        return _flat(direction)

    def unflatten(self, v: Tensor) -> Tensor:
        return _maps(v, self.input_shape)

    def select(self, rows: Tensor) -> FrozenJacobian:
        masks = [[_maps(_flat(m)[rows], m.shape[1:]) for m in group] for group in self.masks]
        return replace(self, masks=masks, chosen=self.chosen[rows], features=self.features[rows])

    def reduced(self, dtype: torch.dtype) -> FrozenJacobian:
        return replace(self, network=self.network.to(self.network.device, dtype))

    def _tangents(self, v: Tensor) -> Iterator[Tensor]:
        """The tangent after each block. Each is overwritten by the next."""
        network, (pooled,) = self.network, self.masks[0]
        wide = network.stem.linear(self.unflatten(v.to(network.dtype)))
        tangent = _maps(_flat(wide).gather(1, self.chosen), pooled.shape[1:]).mul_(pooled)
        for block, masks in zip(network.blocks, self.masks[1:], strict=True):
            carried = block.shortcut.linear(tangent, mask=masks[-1]) if block.shortcut else tangent
            for step, mask in zip(block.path, masks, strict=True):
                tangent = step.linear(tangent, carried if step is block.path[-1] else None, mask)
            yield tangent

    def apply(self, v: Tensor) -> Tensor:
        for tangent in self._tangents(v):  # noqa: B007 (a list would keep every block's alive)
            pass
        return self._output(tangent).to(v.dtype)

    def trace(self, v: Tensor) -> tuple[Tensor, Tensor]:
        lengths = []
        for tangent in self._tangents(v):
            lengths.append(norms(_flat(tangent)))
        return self._output(tangent).to(v.dtype), torch.stack(lengths, 1)

    def block_norms(self, v: Tensor) -> Tensor:
        return self.trace(v)[1]

    def _output(self, tangent: Tensor) -> Tensor:
        if self.network.to_logits:
            return push_through(self.network.head, tangent.mean((2, 3)))
        return _flat(tangent)

    def transpose(self, u: Tensor) -> Tensor:
        return self.pull_logits(u) if self.network.to_logits else self._pull(u)

    def pull_logits(self, u: Tensor) -> Tensor:
        pixels = self.masks[-1][-1].shape[2:].numel()
        return self._pull(pull_through(self.network.head, self.features, u, pixels))

    def _pull(self, u: Tensor) -> Tensor:
        network = self.network
        pulled = _maps(u.to(network.dtype, copy=True), self.masks[-1][-1].shape[1:])
        pulled.mul_(self.masks[-1][-1])
        for index in reversed(range(len(network.blocks))):
            block, masks = network.blocks[index], self.masks[index + 1]
            before = self.masks[index][-1]
            inner, size = pulled, before.shape[2:]
            for step, mask in zip(block.path[:0:-1], masks[-2::-1], strict=True):
                inner = step.transposed(inner, mask.shape[2:], mask=mask)
            if block.shortcut:
                inner = block.path[0].transposed(inner, size)
                pulled = block.shortcut.transposed(pulled, size, inner, before)
            else:
                pulled = block.path[0].transposed(inner, size, pulled, before)
        wide = pulled.new_zeros(len(u), self.stem_shape.numel())
        wide.scatter_add_(1, self.chosen, _flat(pulled))
        image = network.stem.transposed(_maps(wide, self.stem_shape), self.input_shape[1:])
        return _flat(image).to(u.dtype)
