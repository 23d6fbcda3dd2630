"""The pipeline's overhead, scaling and memory, on a private Ray and this machine's CPUs."""

import argparse
import tempfile
from pathlib import Path

from benchmarks.pipeline import clouds, history, images, nights, simulation, storage

CASES = (
    storage.archives,
    storage.latency,
    history.history,
    images.throughput,
    images.memory,
    images.scaling,
    images.shards,
    nights.unchanged,
    simulation.simulation,
    clouds.points,
    clouds.columns,
    clouds.terrain,
)


def main() -> None:
    cases = {case.__name__: case for case in CASES}
    parser = argparse.ArgumentParser("python -m benchmarks.pipeline", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=cases, default=list(cases))
    for name in parser.parse_args().only:
        with tempfile.TemporaryDirectory() as folder:
            for line in cases[name](Path(folder)):
                print(line, flush=True)


if __name__ == "__main__":
    main()
