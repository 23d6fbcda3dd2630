"""How much of a convolution one Triton program takes: a default, or what was tuned for the GPU."""

from __future__ import annotations

import contextlib
import json
import math
import os
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import torch
import triton

from orbitlib.files.locations import Location
from orbitlib.lyapunov.jacobians.fused import kernels
from orbitlib.settings import fingerprint


class Tile(NamedTuple):
    pixels: int
    outputs: int
    channels: int
    warps: int = 4
    stages: int = 3

    def within(self, outputs: int, channels: int) -> Tile:
        """Narrowed to divide a convolution's widths."""
        return self._replace(
            outputs=math.gcd(self.outputs, outputs), channels=math.gcd(self.channels, channels)
        )


TANGENT_TILES = (
    Tile(64, 64, 64),
    Tile(64, 128, 64),
    Tile(128, 64, 64),
    Tile(128, 128, 64, warps=8),
    Tile(128, 256, 64, warps=8),
    Tile(256, 64, 64, warps=8),
)
TRAJECTORY_TILES = (
    Tile(64, 64, 32, stages=4),
    Tile(64, 128, 32, stages=4),
    Tile(128, 64, 64, warps=8),
    Tile(128, 128, 32, warps=8, stages=4),
)
"""The trajectory holds two sums and float32 operands, so its tiles are smaller."""

DEFAULT_TANGENT_TILE, DEFAULT_TRAJECTORY_TILE = TANGENT_TILES[0], TRAJECTORY_TILES[0]
"""One tile that divides all of a ResNet's widths needs the fewest compilations."""

POOL_TILE = Tile(32, 64, 64)


def is_interpreted() -> bool:
    return os.environ.get("TRITON_INTERPRET") == "1"


def interpreter_tile(pixels: int) -> Tile:
    """The interpreter pays for each operation, whatever its size."""
    return Tile(min(max(triton.next_power_of_2(pixels), 16), 1024), 512, 512)


class TileCache:
    """The fastest tile for each kind of convolution, kept in a file."""

    def __init__(self, file: Location) -> None:
        self._file, self.may_tune = file, False
        self._tiles = self._stored()

    def _stored(self) -> dict[str, Tile]:
        try:
            return {kind: Tile(*tile) for kind, tile in json.loads(self._file.read()).items()}
        except (OSError, ValueError):
            return {}

    def get(self, kind: str) -> Tile | None:
        return self._tiles.get(kind)

    def tune(self, kind: str, tiles: list[Tile], seconds: Callable[[Tile], float]) -> Tile:
        if tuned := self._stored().get(kind):  # by another worker, since this one started
            self._tiles[kind] = tuned
            return tuned
        times = {}
        for tile in dict.fromkeys(tiles):
            with contextlib.suppress(triton.OutOfResources):
                times[tile] = seconds(tile)
        best = min(times, key=times.__getitem__)
        # Other workers write the file too.
        self._tiles = self._tiles | self._stored() | {kind: best}
        with contextlib.suppress(OSError):  # without a writable folder, each process tunes again
            self._file.write(json.dumps(self._tiles, indent=0).encode())
        return best


_chosen: dict[torch.device, TileCache] = {}


def choose(device: torch.device, folder: Location | None, tune: bool) -> None:
    """From now on take the tiles that `folder` has for this GPU model, and `tune` any it lacks."""
    if device.type == "cuda":
        home = Location.of(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
        _chosen[device] = _cache_in(folder or home / "orbitlib", torch.cuda.get_device_name(device))
        _chosen[device].may_tune = tune


def tile_cache(device: torch.device) -> TileCache | None:
    return _chosen.get(device)


@cache
def _cache_in(folder: Location, gpu: str) -> TileCache:
    source = Path(kernels.__file__).read_text("utf-8")
    name = fingerprint(gpu, triton.__version__, source, TANGENT_TILES, TRAJECTORY_TILES)
    return TileCache(folder / f"tiles-{name}.json")


def gpu_seconds(launch: Callable[[Tile], None], tile: Tile) -> float:
    return triton.testing.do_bench(partial(launch, tile), 2, 10, return_mode="median") / 1e3
