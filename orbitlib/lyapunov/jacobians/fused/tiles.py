"""How much of a convolution one Triton program takes: tuned once for each GPU model, and cached."""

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

from orbitlib.fingerprints import fingerprint
from orbitlib.locations import Location
from orbitlib.lyapunov.jacobians.fused import kernels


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

POOL_TILE = Tile(32, 64, 64)


def interpreter_tile(pixels: int) -> Tile:
    """The interpreter pays for each operation, whatever its size."""
    return Tile(min(max(triton.next_power_of_2(pixels), 16), 1024), 512, 512)


class TileCache:
    """The fastest tile for each kind of convolution, kept in a file."""

    def __init__(self, file: Location) -> None:
        self._file = file
        self._tiles = self._stored()

    def _stored(self) -> dict[str, Tile]:
        try:
            return {kind: Tile(*tile) for kind, tile in json.loads(self._file.read()).items()}
        except (OSError, ValueError):
            return {}

    def get(self, kind: str) -> Tile | None:
        return self._tiles.get(kind)

    def tune(self, kind: str, tiles: list[Tile], seconds: Callable[[Tile], float]) -> Tile:
        times = {}
        for tile in dict.fromkeys(tiles):
            with contextlib.suppress(triton.OutOfResources):
                times[tile] = seconds(tile)
        best = min(times, key=times.__getitem__)
        # Other workers on this node write the file too.
        self._tiles = self._tiles | self._stored() | {kind: best}
        with contextlib.suppress(OSError):  # without a writable home, each process tunes again
            self._file.write(json.dumps(self._tiles, indent=0).encode())
        return best


@cache
def tile_cache(device: torch.device) -> TileCache:
    source = Path(kernels.__file__).read_text("utf-8")
    name = fingerprint(
        torch.cuda.get_device_name(device),
        triton.__version__,
        source,
        TANGENT_TILES,
        TRAJECTORY_TILES,
    )
    home = Location.of(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
    return TileCache(home / "orbitlib" / f"tiles-{name}.json")


def gpu_seconds(launch: Callable[[Tile], None], tile: Tile) -> float:
    return triton.testing.do_bench(partial(launch, tile), 2, 10, return_mode="median") / 1e3
