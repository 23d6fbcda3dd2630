"""Time and size of the report on a large synthetic store, and its rate of false alarms.

    python -m benchmarks.report points     # one fit of 10 million points
    python -m benchmarks.report features   # a fit per class: 1,000 classes in 2,048 dimensions
    python -m benchmarks.report history    # 365 runs of 1,000 classes, each with new images
    python -m benchmarks.report alarms     # how often a verdict names a class, rightly or not

The store is built in a temporary folder. The report is written by a new process, so its time
includes Python's start and every import.
"""

from __future__ import annotations

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa

from orbitlib.files.columns import list_column
from orbitlib.files.locations import Location
from orbitlib.manifold.orbit_manifold import OrbitManifold
from orbitlib.store.layout import Store
from orbitlib.store.parts import list_parts, write_part
from orbitlib.store.publishing import open_run
from orbitlib.store.schemas import FORMAT_VERSION, SCHEMAS, conform, table_of
from orbitlib.store.summaries import summarise_fits, summarise_images, summarise_points
from orbitlib.verdict.night import judge_night

WRITE = """
import sys
from orbitlib.files.locations import Location
from orbitlib.report import write_report
from orbitlib.store.layout import Store
write_report(Store.existing(sys.argv[1]), Location.of(sys.argv[2]))
"""


def build_fit(store: Store, count: int, width: int, classes: int, per_class: bool) -> None:
    """A noisy sheet. One small real model stands for every fit, so that surfaces are drawn."""
    rng = np.random.default_rng(0)
    basis = np.linalg.qr(rng.normal(size=(width, 2)))[0].T
    names = pa.array([f"class {index}" for index in range(classes)])

    def sheet(size: int) -> tuple[np.ndarray, np.ndarray]:
        flat = rng.uniform(-1, 1, (size, 2)) @ basis
        return flat + rng.normal(0, 0.02 / width**0.5, flat.shape), flat

    model = OrbitManifold(2, fields="constant", encoder="linear", max_steps=5).fit(sheet(500)[0])
    size = 750_000 // width if width < 100 else 2000
    with open_run(store, "cloud", "fit") as draft:
        for start in range(0, count, size):
            rows = np.arange(start, min(start + size, count))
            points, nearest = sheet(len(rows))
            labels = names.take(rows % classes)
            error = np.linalg.norm(points - nearest, axis=1)
            columns = {
                "fit_id": labels if per_class else pa.repeat("all", len(rows)),
                "source": pa.repeat("sheet.parquet", len(rows)),
                "row": rows,
                "label": labels,
                "split": pa.array(["test", "train"]).take(
                    np.sign(rng.integers(10, size=len(rows)))
                ),
                "coordinates": list_column(points),
                "times": list_column(model.transform(points)),
                "reconstruction": list_column(nearest),
                "error": error,
                "pca_error": error,
            }
            draft.write("points", pa.table(columns))
        parts = list_parts(draft.pending("points"))
        model.save(draft.pending("models") / "fit.safetensors")
        path = f"models/cloud/{draft.run_id}/fit.safetensors"
        shared = {"status": "fitted", "dim": 2, "radius": model.radius_, "model_path": path}
        fits = [
            fit | shared | {"label": name if per_class else None}
            for name, fit in summarise_fits(parts).items()
        ]
        draft.write("fits", table_of("fits", fits))
        draft.write("point_classes", summarise_points(parts, count))
        run = draft.publish(settings="{}", rows=count)
    judge_night(store, run, {})


def build_history(store: Store, runs: int, classes: int) -> None:
    """Each night, every class gains one image and loses its oldest of ten.

    Parts are written in place, because publishing reads all the earlier runs each time.
    """
    growth = np.random.default_rng(0).normal(4.5, 0.3, (runs + 10) * classes)
    labels = pa.array([f"class {index}" for index in range(classes)])
    for night in range(runs):
        images = np.arange(night * classes, (night + 10) * classes)
        day = np.datetime64("2026-01-01T02:00", "us") + np.timedelta64(night, "D")

        def write(table: str, rows: pa.Table, run_id: str = f"r2026-{night}") -> Location:
            part = store.folder(table, "photos", run_id) / "part-00000.parquet"
            write_part(part, conform(rows, SCHEMAS[table]))
            return part

        columns = {
            "path": images,
            "sha256": images,
            "label": labels.take(images % classes),
            "converged": np.ones(len(images), bool),
            "relative_log_growth": growth[images],
            "exponent": growth[images] / 100,
        }
        write("lyapunov_classes", summarise_images([write("lyapunov", pa.table(columns))]))
        run = {"kind": "lyapunov", "started": day, "finished": day, "settings": json.dumps({})}
        run |= {"rows": len(images), "format_version": FORMAT_VERSION}
        write("runs", pa.table({name: np.array([value]) for name, value in run.items()}))


def named_classes(classes: int, each: int, shift: float, seed: int) -> set[str]:
    """Those in the verdict on a store of skewed exponents, of which 80% are classified rightly.

    Class 0 is `shift` standard deviations above the others, which do not differ.
    """
    rng, labels = np.random.default_rng(seed), np.repeat(np.arange(classes), each)
    columns = {
        "path": np.arange(len(labels)),
        "label": labels,
        "depth": np.full(len(labels), 50),
        "converged": np.ones(len(labels), bool),
        "exponent": 0.1 + 0.01 * (rng.gamma(4, 0.5, len(labels)) + shift * (labels == 0)),
        "correct": rng.random(len(labels)) < 0.8,
    }
    with tempfile.TemporaryDirectory() as folder:
        store = Store(Location.of(folder))
        with open_run(store, "photos", "lyapunov") as draft:
            draft.write("lyapunov", pa.table(columns))
            draft.write("lyapunov_classes", summarise_images(draft.parts("lyapunov")))
            run = draft.publish(settings="{}", rows=len(labels))
        findings = judge_night(store, run, {}).findings
    return {
        label
        for each in findings
        for side in ("above", "below")
        for label in each.numbers.get(side, ())
    }


def count_alarms(stores: int) -> None:
    for classes, each, shift in ((3, 6, 3), (10, 40, 1), (102, 5, 3)):
        false = sum(bool(named_classes(classes, each, 0, seed)) for seed in range(stores))
        found = sum("0" in named_classes(classes, each, shift, seed) for seed in range(stores // 4))
        print(
            f"{classes} classes of {each}: {false} of {stores} verdicts name a class when none "
            f"differs; {found} of {stores // 4} name one that is {shift} deviations higher"
        )


CASES = {
    "points": lambda store: build_fit(store, 10_000_000, 3, 10, per_class=False),
    "features": lambda store: build_fit(store, 20_000, 2048, 1000, per_class=True),
    "history": lambda store: build_history(store, 365, 1000),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("case", choices=[*CASES, "alarms"], nargs="?", default="points")
    parser.add_argument("--output", type=Path, help="keep the page here")
    parser.add_argument("--stores", type=int, default=200, help="of each shape, for alarms")
    arguments = parser.parse_args()
    if arguments.case == "alarms":
        count_alarms(arguments.stores)
        return
    with tempfile.TemporaryDirectory() as folder:
        root, page = Path(folder, "store"), arguments.output or Path(folder, "report.html")
        CASES[arguments.case](Store(Location.of(root)))
        stored = sum(file.stat().st_size for file in root.rglob("*.parquet"))
        start, before = time.perf_counter(), os.times()
        subprocess.run([sys.executable, "-c", WRITE, root, page], check=True)
        seconds, after = time.perf_counter() - start, os.times()
        busy = sum(after[2:4]) - sum(before[2:4])
        print(
            f"{arguments.case}: {stored / 1e6:,.0f} MB of Parquet, {seconds:.1f} s "
            f"({busy:.1f} s of CPU), a page of {page.stat().st_size / 1e6:.2f} MB"
        )


if __name__ == "__main__":
    main()
