"""The CUDA tests and the kernel benchmarks, for a machine without Ray, Prefect or a network."""

import argparse
import subprocess
import sys
from collections.abc import Iterator

import torch

import orbitlib
from benchmarks import lyapunov_speed, manifold_speed
from benchmarks.table import Row, print_table


def rows(device: str, weights: str | None) -> Iterator[Row]:
    yield lyapunov_speed.product_row(device)
    yield from lyapunov_speed.precision_rows(device, 512 if device == "cuda" else 1)
    if weights:
        model = orbitlib.load_model(lyapunov_speed.MODEL, weights).to(device)
        yield lyapunov_speed.peer_row(model, 32 if device == "cuda" else 1, 1)
    yield from manifold_speed.rows(device, quick=True)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--weights", help=f"of {lyapunov_speed.MODEL}, to run the SciPy peer too")
    parser.add_argument("--rehearse", action="store_true", help="run it small, on the CPU")
    options = parser.parse_args()
    if not (options.rehearse or torch.cuda.is_available()):
        parser.error("torch finds no GPU here. --rehearse runs the same code on the CPU.")
    folders = ["tests/lyapunov", "tests/manifold"]
    tests = subprocess.run([sys.executable, "-m", "pytest", "-q", "-m", "cuda", *folders])
    device = "cpu" if options.rehearse else "cuda"
    print_table(rows(device, options.weights), device)
    sys.exit(tests.returncode)


if __name__ == "__main__":
    main()
