"""What a new GPU node compiles for ResNet-50, timed without a GPU: `compiling CAPABILITY`."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any


class _Compiler:
    """Stands in for a kernel: a launch compiles it, as on a GPU, and runs nothing."""

    def __init__(self, kernel: Any, built: set[str]) -> None:
        self._kernel, self._built = kernel, built
        self.seconds = 0.0

    def __getitem__(self, grid: object) -> Callable[..., None]:
        def launch(*arguments: Any, **options: Any) -> None:
            started = _cpu_seconds()
            self._built.add(self._kernel.warmup(*arguments, grid=(1,), **options).hash)
            self.seconds += _cpu_seconds() - started

        return launch


def _cpu_seconds() -> float:
    """With those of ptxas, which is a child."""
    return time.process_time() + sum(os.times()[2:4])


def pretend_gpu(capability: int) -> None:
    import triton
    from triton.backends.compiler import GPUTarget

    absent = SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
    )
    triton.runtime.driver.set_active(absent)


def main(capability: int) -> None:
    import torch
    from torchvision.models import resnet50

    from orbitlib.lyapunov.jacobians.fused import kernels
    from orbitlib.lyapunov.jacobians.fused.calibration import Probe
    from orbitlib.lyapunov.jacobians.fused.resnet import FusedResNet
    from orbitlib.lyapunov.models.networks import as_network

    pretend_gpu(capability)
    built: set[str] = set()
    compilers = {n: _Compiler(getattr(kernels, n), built) for n in ("convolve", "pool", "unpool")}
    vars(kernels).update(compilers)
    network: Any = as_network(resnet50().eval())
    with torch.no_grad():
        fused = FusedResNet(network, Probe.of(network))
        trajectory, jacobian = fused.linearise(torch.zeros(1, 3, 224, 224))
        jacobian.apply(torch.zeros(1, 3 * 224 * 224))
        jacobian.transpose(trajectory.output.flatten(1))
    print(len(built), sum(compiler.seconds for compiler in compilers.values()))


def compile_seconds(capability: int) -> tuple[int, float]:
    """How many kernels, and their CPU seconds, in a new process with an empty cache."""
    with tempfile.TemporaryDirectory() as cache:
        environment = os.environ | {"TRITON_CACHE_DIR": cache, "TRITON_INTERPRET": "0"}
        command = [sys.executable, "-m", "benchmarks.lyapunov.compiling", str(capability)]
        count, seconds = subprocess.check_output(command, env=environment).split()
    return int(count), float(seconds)


if __name__ == "__main__":
    main(int(sys.argv[1]))
