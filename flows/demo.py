"""`orbit demo`: photographs that scikit-learn and Matplotlib ship, and a Swiss roll."""

from __future__ import annotations

import io
import logging
from collections.abc import Iterator
from importlib.resources import files
from typing import Any

import numpy as np
import pyarrow as pa
from PIL import Image

from flows.jobs_file import JobsFile
from flows.settings import FitJob, LyapunovJob, parse
from orbitlib.locations import Location
from orbitlib.store.parts import write_part

MODEL = "timm/resnet18.a1_in1k"
_PHOTOGRAPHS = {
    "temple": ("sklearn", "datasets/images/china.jpg"),
    "flower": ("sklearn", "datasets/images/flower.jpg"),
    "portrait": ("matplotlib", "mpl-data/sample_data/grace_hopper.jpg"),
}
_log = logging.getLogger("orbitlib")


def demo_jobs(out: Location, flags: dict[str, Any]) -> JobsFile:
    """Write the sample data under `out`, unless it is there, and describe the two jobs."""
    images, cloud = out / "_demo" / "photographs", out / "_demo" / "swiss-roll.parquet"
    shared = flags | {"out": str(out)}
    lyapunov = {"job": "photographs", "images": str(images), "model": MODEL, "top_k": 3}
    fit = {"job": "swiss-roll", "clouds": [str(cloud)], "dim": 2, "label": "turn"}
    jobs = (
        parse(LyapunovJob, shared | lyapunov),
        parse(FitJob, shared | fit | {"report": str(out / "report.html")}),
    )
    if not cloud.exists():
        for name, content in _crops():
            (images / name).write(content)
        write_part(cloud, _swiss_roll())
    _log.info("Demo: crops of three photographs under the pretrained %s, and a Swiss roll.", MODEL)
    return JobsFile(name="demo", jobs=jobs)


def _crops() -> Iterator[tuple[str, bytes]]:
    """Six overlapping squares of each photograph make a class."""
    for label, (package, path) in _PHOTOGRAPHS.items():
        photograph = Image.open(io.BytesIO((files(package) / path).read_bytes()))
        side = int(0.7 * min(photograph.size))
        for row, column in np.ndindex(2, 3):
            left, top = column * (photograph.width - side) // 2, row * (photograph.height - side)
            content = io.BytesIO()
            photograph.crop((left, top, left + side, top + side)).save(content, "PNG")
            yield f"{label}/crop-{row}{column}.png", content.getvalue()


def _swiss_roll() -> pa.Table:
    from sklearn.datasets import make_swiss_roll

    points, angle = make_swiss_roll(8000, noise=0.05, random_state=0)
    turn = np.array(["inner", "middle", "outer"])[np.digitize(angle, [2.5 * np.pi, 3.5 * np.pi])]
    return pa.table({"x": points[:, 0], "y": points[:, 1], "z": points[:, 2], "turn": turn})
