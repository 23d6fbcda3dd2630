"""Compile the Triton kernels for a GPU that need not be here: `compiling.py CAPABILITY [all]`.

The launches are those of two real ResNets. Each kind of launch is compiled with one of its tiles
in turn, or with `all` of them. It prints a line of JSON for each.
"""

import itertools
import json
import re
import sys
from collections import defaultdict

import torch

from benchmarks.lyapunov.compiling import pretend_gpu
from orbitlib.lyapunov.jacobians.fused import kernels, tiles
from orbitlib.lyapunov.jacobians.fused.calibration import Probe
from orbitlib.lyapunov.jacobians.fused.resnet import FusedResNet
from orbitlib.lyapunov.models.networks import as_network
from tests.networks import narrow_resnet


class Recorder:
    """Stands in for a kernel, and keeps one launch of each kind."""

    def __init__(self, kernel, launches):
        self.kernel, self.launches = kernel, launches

    def __getitem__(self, grid):
        return self.record

    def record(self, *arguments, **options):
        named = dict(zip(self.kernel.arg_names, arguments, strict=True))
        kind = [getattr(value, "dtype", value is None) for value in arguments]
        is_stem = named.get("pitch") == 8 or named.get("outputs") == 16
        self.launches[self.kernel.__name__, named.get("POINTWISE"), is_stem, *kind] = (
            self.kernel,
            named,
        )


def launches():
    found = {}
    for name in ("convolve", "pool", "unpool"):
        setattr(kernels, name, Recorder(getattr(kernels, name), found))
    for block in ("basic", "bottleneck"):
        network = as_network(narrow_resnet(block, (2, 2, 1, 1)))
        fused = FusedResNet(network, Probe.of(network))
        trajectory, jacobian = fused.linearise(torch.zeros(1, 3, 64, 64))
        jacobian.apply(torch.zeros(1, 3 * 64 * 64))
        jacobian.transpose(trajectory.output.flatten(1))
    return found.items()


def main(capability, every_tile):
    pretend_gpu(capability)
    turns = defaultdict(itertools.count)
    for (name, _, is_stem, *_), (kernel, named) in launches():
        is_trajectory = named.get("peaks") is not None
        choices = tiles.TRAJECTORY_TILES if is_trajectory else tiles.TANGENT_TILES
        if name != "convolve":
            choices = [tiles.POOL_TILE]
        elif is_stem:
            narrowed = [tile.within(named["outputs"], named["channels"]) for tile in choices]
            choices = narrowed if every_tile else narrowed[:1]
        elif not every_tile:
            choices = [choices[next(turns[is_trajectory]) % len(choices)]]
        for tile in choices:
            sizes = {size.upper(): n for size, n in tile._asdict().items() if size.upper() in named}
            options = {"grid": (1,), "num_warps": tile.warps, "num_stages": tile.stages}
            built = kernel.warmup(*(named | sizes).values(), **options)
            code = built.asm["ptx"]
            line = {
                "kernel": name,
                "tile": tile,
                "shared": built.metadata.shared,
                "products": sorted(set(re.findall(r"\b(wgmma|mma)\.(?:mma_async|sync)", code))),
                "copies": sorted(set(re.findall(r"cp\.async\.c[ag]\.[^;]*\], (0x\w+)", code))),
                "hash": built.hash,
            }
            print(json.dumps(line), flush=True)


if __name__ == "__main__":
    with torch.no_grad():
        main(int(sys.argv[1]), sys.argv[2:] == ["all"])
