"""Run `orbit` as a user would, and watch the memory of all that it starts."""

import contextlib
import os
import subprocess
import sys
import time
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import psutil

from benchmarks.loopback import QUIET


@dataclass(frozen=True)
class Usage:
    """Memory is the peak resident size in GB, of the driver and of the largest other process."""

    seconds: float
    driver: float
    others: float
    log: str
    driver_seconds: float
    """The driver's own processor time."""


def orbit(folder: Path, *words: object) -> Usage:
    """The store and Prefect's database are in `folder`. Linux only, for its record of peaks."""
    environment = os.environ | QUIET | {"PREFECT_HOME": str(folder), "PREFECT_API_URL": ""}
    command = [sys.executable, "-m", "flows", *words]
    if words[0] != "export":
        command += ["--out", folder / "store", "--ray-address", "local", "--device", "cpu"]
    peaks: dict[int, float] = defaultdict(float)
    pid, busy = 0, 0.0
    log, started = folder / "log", time.perf_counter()
    with log.open("w") as file:
        line = list(map(str, command))
        supervisor = psutil.Popen(line, env=environment, stdout=file, stderr=file)
        while supervisor.poll() is None:
            with contextlib.suppress(psutil.NoSuchProcess):
                for driver in supervisor.children()[:1]:
                    pid, busy = driver.pid, sum(driver.cpu_times()[:2])
                for process in [supervisor, *supervisor.children(recursive=True)]:
                    peaks[process.pid] = max(peaks[process.pid], _peak(process.pid))
            with contextlib.suppress(psutil.TimeoutExpired):
                supervisor.wait(0.5)
    if supervisor.returncode:
        raise subprocess.SubprocessError(log.read_text())
    own = peaks.pop(pid, 0.0)
    others = max(peaks.values(), default=0)
    return Usage(time.perf_counter() - started, own, others, log.read_text(), busy)


def _peak(pid: int) -> float:
    with contextlib.suppress(OSError):
        for line in Path(f"/proc/{pid}/status").read_text().splitlines():
            if line.startswith("VmHWM"):
                return int(line.split()[1]) * 1024 / 1e9
    return 0.0
