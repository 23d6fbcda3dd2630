"""Timing, and the table that the benchmarks print."""

import os
import platform
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch


class Row(NamedTuple):
    work: str
    against: str
    ratio: str
    accuracy: str


def timed(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter() - started


def fastest(works: list[Callable[[], object]], rounds: int) -> list[float]:
    """The least seconds that each work took, run in turns so that all meet the same load."""
    return np.min([[timed(work) for work in works] for _ in range(rounds)], axis=0).tolist()


def print_table(rows: Iterable[Row], device: str = "cpu") -> None:
    """Markdown, a row at a time as each is measured."""
    print(f"{_hardware(device)}, torch {torch.__version__}\n")
    print("| Work | Against | Ratio | Accuracy |\n|---|---|---|---|", flush=True)
    for row in rows:
        print(f"| {' | '.join(row)} |", flush=True)


def _hardware(device: str) -> str:
    if device != "cpu":
        return torch.cuda.get_device_name(device)
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = (line.partition(": ")[2] for line in lines if line.startswith("model name"))
    return (
        f"{next(names, platform.processor())} ({torch.backends.cpu.get_cpu_capability()}), "
        f"{os.cpu_count()} CPUs, {torch.get_num_threads()} threads"
    )
