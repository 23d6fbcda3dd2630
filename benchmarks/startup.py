"""One image from start to exit, against one empty Prefect flow with one Ray task."""

import itertools
import os
import subprocess
import sys
from collections.abc import Iterator
from importlib.resources import files

from benchmarks.loopback import QUIET, ray_home
from benchmarks.lyapunov.speed import MODEL
from benchmarks.table import Row, fastest
from orbitlib.files.locations import Location
from orbitlib.store.layout import Store

_BARE = """
import prefect, ray

@prefect.flow
def empty():
    ray.init(include_dashboard=False)
    ray.get(ray.remote(lambda: None).remote())

empty()
"""


def rows(device: str, quick: bool) -> Iterator[Row]:
    """The first round creates Prefect's database, and so is never the fastest."""
    image = files("sklearn") / "datasets/images/flower.jpg"
    with ray_home() as home:
        environment = os.environ | QUIET | {"PREFECT_HOME": home, "PREFECT_API_URL": ""}
        environment.pop("RAY_ADDRESS", None)
        jobs = (f"one-{number}" for number in itertools.count())

        def python(*words: object, **variables: str) -> None:
            command = [sys.executable, *map(str, words)]
            subprocess.run(command, env=environment | variables, check=True, capture_output=True)

        def orbit(job: str | None = None) -> None:
            flags = ["--model", MODEL, "--device", device, "--out", f"{home}/store"]
            python("-m", "flows", "lyapunov", image, *flags, "--job", job or next(jobs))

        def bare() -> None:
            python("-c", _BARE, HOME=home, RAY_TMPDIR=home)

        ours, theirs = fastest([orbit, bare], 2 if quick else 3)
        runs = Store(Location.of(f"{home}/store")).runs()
        before = sum(os.times()[2:4])
        orbit("one-0")
        unchanged = sum(os.times()[2:4]) - before
    yield Row(
        f"`orbit lyapunov` on one image, ResNet-50: {ours:.1f} s",
        f"an empty flow with one Ray task: {theirs:.1f} s",
        f"{ours / theirs:.2f}× its time",
        f"{sum(run.computed for run in runs)} of {len(runs)} runs computed their image",
    )
    yield Row(f"Its next night, unchanged: {unchanged:.1f} s of processor time", "", "", "")
