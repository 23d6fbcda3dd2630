"""A ResNet's convolutions, stem and pool, and their transposes, as launches of the kernels."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor
from torch.nn import functional

from orbitlib.lyapunov.jacobians.convolutions import Convolution
from orbitlib.lyapunov.jacobians.fused import kernels, tiles
from orbitlib.lyapunov.jacobians.fused.tiles import Tile

Size = tuple[int, int]

WIDTH = 32
"""Channels come in multiples of this, which is one word of a mask."""

_TUNING_PIXELS = 2**16


class Maps(NamedTuple):
    """`values` (image, row, column, channel) are `gain` times the true ones. `rows` gives each
    image's place in the masks."""

    values: Tensor
    rows: Tensor
    gain: float = 1.0

    @property
    def size(self) -> Size:
        return self.values.shape[1], self.values.shape[2]

    @property
    def is_trajectory(self) -> bool:
        return self.values.dtype == torch.float32

    def new(self, size: Size, channels: int, gain: float) -> Maps:
        return Maps(self.values.new_empty(len(self.rows), *size, channels), self.rows, gain)

    def take(self, images: Tensor) -> Maps:
        return Maps(self.values[images], self.rows[images], self.gain)


@dataclass(frozen=True)
class Filter:
    """One launch's weights (output, tap down, tap across, channel): `unit` · (`high` + `low`)."""

    high: Tensor
    low: Tensor
    unit: float
    bias: Tensor | None = None
    stride: Size = (1, 1)
    padding: Size = (0, 0)
    dilation: int = 1
    step: int = 1
    phase: Size = (0, 0)
    """The results fill every `step`-th pixel of the output, starting at this one."""

    @classmethod
    def of(cls, weight: Tensor, **geometry: Any) -> Filter:
        """A power of two brings the largest weight to the top of float16's range, exactly."""
        unit = 2.0 ** (math.frexp(float(weight.abs().max()))[1] - 15)
        scaled = (weight.double() / unit).contiguous()
        high = scaled.half()
        return cls(high, (scaled - high).half(), unit, **geometry)

    def __call__(
        self, x: Maps, y: Maps, onto: Maps | None = None, bits: Tensor | None = None
    ) -> Maps:
        """Fill y with mask ⊙ (this filter of x + onto). y may be `onto`."""
        if all(self._extent(y)):
            self._launch(x, y, onto, bits, self._tile(x, y, onto, bits))
        return y

    def _extent(self, y: Maps) -> Size:
        down, across = (
            len(range(p, n, self.step)) for p, n in zip(self.phase, y.size, strict=True)
        )
        return down, across

    def _tile(self, x: Maps, y: Maps, onto: Maps | None, bits: Tensor | None) -> Tile:
        outputs, _, _, channels = self.high.shape
        area = math.prod(self._extent(y))
        if tiles.is_interpreted():
            return tiles.interpreter_tile(len(x.rows) * area).within(outputs, channels)
        cache = tiles.tile_cache(x.values.device)
        kind = f"{x.values.dtype} {tuple(self.high.shape)} {self.stride} {self.step}"
        kind += f"{' add' * (onto is not None)}{' mask' * (bits is not None)}"
        if cache and (tile := cache.get(kind)):
            return tile
        if not (cache and cache.may_tune):
            tile = tiles.DEFAULT_TRAJECTORY_TILE if x.is_trajectory else tiles.DEFAULT_TANGENT_TILE
            return tile.within(outputs, channels)
        # Copies, since y may be `onto`, and enough of them to fill the GPU as a whole batch does.
        images = torch.arange(-(-_TUNING_PIXELS // area), device=x.rows.device) % len(x.rows)
        launch = partial(
            self._launch, x.take(images), y.take(images), onto and onto.take(images), bits
        )
        choices = tiles.TRAJECTORY_TILES if x.is_trajectory else tiles.TANGENT_TILES
        narrowed = [tile.within(outputs, channels) for tile in choices]
        return cache.tune(kind, narrowed, partial(tiles.gpu_seconds, launch))

    def _launch(self, x: Maps, y: Maps, onto: Maps | None, bits: Tensor | None, tile: Tile) -> None:
        outputs, down, across, channels = self.high.shape
        extent = self._extent(y)
        pixels = len(x.rows) * math.prod(extent)
        keeps_places = self.stride == (1, 1) and self.padding == (0, 0) and self.step == 1
        divisors = (math.prod(extent), extent[1], channels, across, outputs // tile.outputs)
        peaks = None
        if x.is_trajectory:
            peaks = torch.linalg.vector_norm(x.values.flatten(1), math.inf, 1)
        kernels.convolve[(triton.cdiv(pixels, tile.pixels) * (outputs // tile.outputs),)](
            *(x.values, y.values, onto and onto.values, bits, x.rows, peaks),
            *(self.high, self.low, self.bias if x.is_trajectory else None),
            *(self.unit * y.gain / x.gain, y.gain / onto.gain if onto else 1.0),
            *(pixels, *x.values.shape[1:], *extent, *y.size, channels, outputs, down, across),
            *(*self.stride, *self.padding, self.dilation, self.step, *self.phase),
            *map(kernels.reciprocal, divisors),
            down * across == 1 and keeps_places and x.size == y.size,
            *(tile.pixels, tile.outputs, tile.channels),
            num_warps=tile.warps,
            num_stages=tile.stages,
        )


def _size_after(convolution: Convolution, size: Size) -> Size:
    reach = convolution.dilation * (convolution.weight.shape[2] - 1) + 1 - 2 * convolution.padding
    down, across = ((n - reach) // convolution.stride + 1 for n in size)
    return down, across


def _taps_of_phase(convolution: Convolution, phase: int) -> dict[int, int]:
    """The taps that read input pixels i · stride + phase, by the output pixel less i, in order."""
    taps = reversed(range(convolution.weight.shape[2]))
    gaps = {tap: phase + convolution.padding - tap * convolution.dilation for tap in taps}
    stride = convolution.stride
    return {gap // stride: tap for tap, gap in gaps.items() if gap % stride == 0}


class Layer:
    """A convolution. Its transpose is one small convolution for each phase of the stride, so that
    no zeros are multiplied."""

    def __init__(self, convolution: Convolution) -> None:
        self._convolution = convolution
        weight, stride, dilation = convolution.weight, convolution.stride, convolution.dilation
        self.outputs, self.inputs = weight.shape[:2]
        self._forward = Filter.of(
            weight.permute(0, 2, 3, 1),
            bias=convolution.bias,
            stride=(stride, stride),
            padding=(convolution.padding, convolution.padding),
            dilation=dilation,
        )
        phases = {f: taps for f in range(stride) if (taps := _taps_of_phase(convolution, f))}
        self._phases = [
            Filter.of(
                weight.permute(1, 2, 3, 0)[:, list(down.values())][:, :, list(across.values())],
                padding=(-min(down), -min(across)),
                dilation=dilation // math.gcd(dilation, stride),
                step=stride,
                phase=(row, column),
            )
            for row, down in phases.items()
            for column, across in phases.items()
        ]

    def size_after(self, size: Size) -> Size:
        return _size_after(self._convolution, size)

    def forward(
        self, x: Maps, gain: float, onto: Maps | None = None, bits: Tensor | None = None
    ) -> Maps:
        return self._forward(x, x.new(self.size_after(x.size), self.outputs, gain), onto, bits)

    def transposed(
        self, u: Maps, size: Size, gain: float, onto: Maps | None = None, bits: Tensor | None = None
    ) -> Maps:
        """At a stride above 1, `onto` must have this gain and mask already, and is overwritten."""
        stride = self._convolution.stride
        y = onto if onto and stride > 1 else u.new(size, self.inputs, gain)
        if not onto and len(self._phases) < stride**2:
            y.values.zero_()
        for phase in self._phases:
            phase(u, y, onto, bits)
        return y


class Stem:
    """The first convolution, whose few input channels would leave the tensor cores nearly empty.

    Going forward, a row of the window is taken as 32 channels of one tap. Going back, all phases
    of the stride are outputs of one filter.
    """

    _CELL = 8
    """Values between the starts of neighbouring windows: 16 bytes, the width of a load."""

    def __init__(self, convolution: Convolution) -> None:
        self._convolution = convolution
        weight, stride = convolution.weight.permute(0, 2, 3, 1), convolution.stride
        self.outputs, side, _, self._colours = weight.shape
        self._channels = self._CELL // stride
        margins = (0, self._channels - self._colours, 0, WIDTH // self._channels - side)
        self._forward = Filter.of(
            functional.pad(weight, margins).flatten(2)[:, :, None],
            bias=convolution.bias,
            stride=(stride, 1),
            padding=(convolution.padding, 0),
        )
        phases = [_taps_of_phase(convolution, phase) for phase in range(stride)]
        offsets = range(min(map(min, phases)), max(map(max, phases)) + 1)
        # Tap number `side` is a zero, for the offsets that a phase lacks.
        taps = torch.tensor([[phase.get(offset, side) for offset in offsets] for phase in phases])
        padded = functional.pad(weight, (0, 16 // stride**2 - self._colours, 0, 1, 0, 1))
        stacked = padded[:, taps][:, :, :, taps].permute(1, 3, 5, 2, 4, 0).flatten(0, 2)
        self._back = Filter.of(stacked, padding=(-offsets[0], -offsets[0]))

    @classmethod
    def suits(cls, convolution: Convolution) -> bool:
        _, colours, side, _ = convolution.weight.shape
        stride = convolution.stride
        fits = stride <= side <= 4 * stride <= cls._CELL and colours <= 4
        return fits and convolution.dilation == 1

    def size_after(self, size: Size) -> Size:
        return _size_after(self._convolution, size)

    def forward(self, images: Maps, gain: float, bits: Tensor | None = None) -> Maps:
        size, left = self.size_after(images.size), self._convolution.padding
        width = (size[1] + WIDTH // self._CELL - 1) * self._convolution.stride
        margins = (0, self._channels - self._colours, left, width - left - images.size[1])
        padded = functional.pad(images.values, margins).contiguous()
        cells = images._replace(values=padded.view(*padded.shape[:2], -1, self._CELL))
        return self._forward(cells, images.new(size, self.outputs, gain), None, bits)

    def transposed(self, u: Maps, size: Size, gain: float) -> Maps:
        stride = self._convolution.stride
        cells = self._back(u, u.new((-(-size[0] // stride), -(-size[1] // stride)), 16, gain))
        pixels = cells.values.unflatten(3, (stride, stride, -1))[..., : self._colours]
        whole = pixels.transpose(2, 3).flatten(3, 4).flatten(1, 2)
        return cells._replace(values=whole[:, : size[0], : size[1]])


def pooled_size(size: Size) -> Size:
    return (size[0] + 1) // 2, (size[1] + 1) // 2


def max_pool(wide: Maps, chosen: Tensor) -> Maps:
    """The trajectory writes `chosen`, and a tangent follows it."""
    narrow = wide.new(pooled_size(wide.size), chosen.shape[3], wide.gain)
    _launch_pool(kernels.pool, wide, narrow, chosen)
    return narrow


def max_pool_transposed(narrow: Maps, chosen: Tensor, size: Size) -> Maps:
    wide = narrow.new(size, chosen.shape[3], narrow.gain)
    _launch_pool(kernels.unpool, wide, narrow, chosen)
    return wide


def _launch_pool(kernel: Any, wide: Maps, narrow: Maps, chosen: Tensor) -> None:
    pixels, channels = narrow.values.shape[:3].numel(), chosen.shape[3]
    tile = tiles.interpreter_tile(pixels) if tiles.is_interpreted() else tiles.POOL_TILE
    width = math.gcd(tile.channels, channels)
    kernel[triton.cdiv(pixels, tile.pixels), channels // width](
        *(wide.values, narrow.values, chosen, wide.rows),
        *(pixels, *wide.size, *narrow.size, channels, tile.pixels, width),
    )
