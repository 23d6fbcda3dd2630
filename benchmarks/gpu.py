"""The CUDA tests and the GPU benchmarks, for a machine without Ray, Prefect or a network."""

import argparse
import os
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import torch

import orbitlib
from benchmarks.lyapunov import entropy
from benchmarks.lyapunov import gpu as lyapunov_gpu
from benchmarks.lyapunov import speed as lyapunov_speed
from benchmarks.manifold import speed as manifold_speed
from benchmarks.table import Row, print_table


def rows(device: str, weights: str | None) -> Iterator[Row]:
    yield from lyapunov_gpu.speed_rows(device)
    if weights:
        model = orbitlib.load_model(lyapunov_speed.MODEL, weights).to(device)
        yield from lyapunov_gpu.pretrained_rows(model, device)
        yield from entropy.resnet50_rows(model) if device == "cuda" else ()
    yield lyapunov_speed.product_row(device)
    yield from manifold_speed.rows(device, quick=True)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--weights", help=f"of {lyapunov_speed.MODEL}, for accuracy and SciPy")
    parser.add_argument("--rehearse", action="store_true", help="run it small, on the CPU")
    options = parser.parse_args()
    if not (options.rehearse or torch.cuda.is_available()):
        parser.error("torch finds no GPU here. --rehearse runs the same code on the CPU.")
    if options.rehearse and os.environ.get("TRITON_INTERPRET") != "1":
        parser.error("--rehearse needs TRITON_INTERPRET=1.")
    # Other test files may import what such a machine lacks. Compiling takes most of the time.
    files = [f for f in Path("tests").rglob("test_*.py") if "mark.cuda" in f.read_text("utf-8")]
    pytest = [sys.executable, "-m", "pytest", "-q", "-m", "cuda", "-n", "auto", "--maxprocesses=8"]
    tests = subprocess.run([*pytest, *sorted(files)])
    device = "cpu" if options.rehearse else "cuda"
    print_table(rows(device, options.weights), device)
    sys.exit(tests.returncode)


if __name__ == "__main__":
    main()
