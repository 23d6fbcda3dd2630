"""What a long history on S3 costs a query of the current tables."""

import os
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import pyarrow as pa

from benchmarks.bucket import KEYS, served
from benchmarks.loopback import QUIET
from orbitlib.files.locations import Location
from orbitlib.store.layout import Store
from orbitlib.store.publishing import open_run


def write_history(root: Path, runs: int) -> None:
    """The earlier runs are links to the first one's files. The last has `runs` as its exponent."""

    def publish(exponent: int) -> str:
        with open_run(Store(Location.of(root)), "night", "lyapunov") as draft:
            draft.write("lyapunov", pa.table({"exponent": [exponent] * 500}))
            return draft.publish(rows=500, settings="{}").run_id

    first = publish(1)
    for file in list(root.glob("*/job=night/*/*.parquet")):
        for number in range(runs - 2):
            (folder := file.parent.with_name(f"run_id={first}{number:04d}")).mkdir()
            (folder / file.name).hardlink_to(file)
    if runs > 1:
        publish(runs)


def history(folder: Path) -> Iterator[str]:
    """Whole commands, in turns, so that a busy machine slows both alike."""
    os.environ.update(KEYS | QUIET)
    seconds: dict[int, list[float]] = {1: [], 1000: []}
    requests = {}
    for runs in seconds:
        write_history(folder / str(runs), runs)
    with served(folder, latency=0.02) as bucket:
        for runs in [*seconds] * 5:
            words = ["query", bucket.uri(str(runs)), "SELECT avg(exponent) FROM lyapunov"]
            started = time.perf_counter()
            subprocess.run([sys.executable, "-m", "flows", *words], check=True, capture_output=True)
            seconds[runs].append(time.perf_counter() - started)
            requests[runs] = bucket.traffic()[0]
    for runs, each in seconds.items():
        yield (
            f"A query of {runs:,} runs' current table, behind 20 ms: "
            f"{statistics.median(each):.2f} s, {requests[runs]} requests"
        )
