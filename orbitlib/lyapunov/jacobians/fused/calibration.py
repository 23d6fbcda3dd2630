"""Powers of two that keep a ResNet's tangents in the middle of float16's range.

A tangent may grow or shrink a millionfold in one layer, but by about the same factor at every
image. So one probe in float32 tells what each map of tangents should be multiplied by.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from orbitlib.lyapunov.jacobians.convolutions import Convolution
from orbitlib.lyapunov.jacobians.frozen import FrozenResNet

NORM = 16.0
"""Of a random tangent in every map. Its entries are clear of the subnormals, and the leading
direction can grow 4,000 times more before an entry can overflow."""


@dataclass(frozen=True)
class Probe:
    """Noise of unit norm, sent both ways through the Jacobian at a small image of noise.

    Each list has the input first, and then the output of every ReLU in order.
    """

    tangents: list[Tensor]
    cotangents: list[Tensor]

    @classmethod
    def of(cls, network: FrozenResNet) -> Probe:
        generator = torch.Generator().manual_seed(0)

        def noise(*shape: int) -> Tensor:
            return torch.randn(shape, generator=generator).to(network.device)

        shape = (1, network.stem.weight.shape[1], 32, 32)
        image, v = noise(*shape), noise(*shape)
        tangents = torch.autograd.functional.jvp(partial(_states, network), image, v / v.norm())[1]
        with torch.enable_grad():
            states = _states(network, image.requires_grad_())
            u = noise(*states[-1].shape)
            cotangents = torch.autograd.grad(states[-1], states, u / u.norm())
        return cls(list(tangents), list(cotangents))

    @property
    def suits_float16(self) -> bool:
        """One gain serves a whole map, so channels far fainter than the rest must matter little.

        A channel matters by the product of its two norms, which rescaling it does not change.
        """
        for maps in zip(self.tangents, self.cotangents, strict=True):
            norms = torch.stack(maps)[:, 0].double().norm(dim=(2, 3))
            is_faint = (norms < norms.square().mean(1, keepdim=True).sqrt() / 512).any(0)
            if not norms[:, is_faint].prod(0).sum() <= norms.prod(0).sum() / 50:
                return False
        return True


def _states(network: FrozenResNet, image: Tensor) -> tuple[Tensor, ...]:
    def affine(layer: Convolution, x: Tensor) -> Tensor:
        geometry = (layer.stride, layer.padding, layer.dilation)
        return functional.conv2d(x, layer.weight, layer.bias, *geometry)

    wide = affine(network.stem, image).relu()
    states = [image, functional.max_pool2d(wide, 3, 2, 1) if network.is_pooled else wide]
    for block in network.blocks:
        carried = affine(block.shortcut, states[-1]) if block.shortcut else states[-1]
        for step in block.path:
            summed = affine(step, states[-1]) + (carried if step is block.path[-1] else 0)
            states.append(summed.relu())
    return tuple(states)


def gains(maps: list[Tensor]) -> list[float]:
    """For each of the probe's maps, the power of two that brings its norm near NORM."""
    found = [NORM]
    for norm in (float(values.double().norm()) for values in maps):
        is_alive = 0 < norm < math.inf
        found.append(2.0 ** round(math.log2(NORM / norm)) if is_alive else found[-1])
    return found[1:]
