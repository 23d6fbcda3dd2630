"""`orbit demo`: handwritten digits that scikit-learn ships, and terrain that Matplotlib ships."""

from __future__ import annotations

import io
import logging
from collections.abc import Sequence
from importlib.resources import files
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
from PIL import Image

from flows.jobs_file import JobsFile
from orbitlib.files.locations import Location
from orbitlib.store.parts import write_part
from tasks.fit.settings import FitJob
from tasks.lyapunov.settings import LyapunovJob
from tasks.settings import parse

if TYPE_CHECKING:
    from torch import nn

MODEL = "flows.cli.demo:digit_network"
_HELD_OUT = 400
_SAVED_EPOCHS = (1, 2, 4, 8, 16)
_EARTHWORKS = (((30, 40), 8, -70), ((42, 62), 7, 90))
"""A pit and a pile: the row and column of each, its radius in cells, and its height in metres."""
_log = logging.getLogger("orbitlib")


def demo_nights(out: Location, flags: dict[str, Any]) -> list[JobsFile]:
    """Write the sample data under `out`, unless it is there, and describe two nights: a first scan,
    and then a second one and the digits."""
    folder = out / "_demo"
    images, weights, classes = folder / "digits", folder / "training", folder / "classes.txt"
    scans = [folder / f"scan-{number}.parquet" for number in (1, 2)]
    shared = flags | {"out": str(out)}
    lyapunov = {
        "job": "digits",
        "images": str(images),
        "model": MODEL,
        "weights": str(weights / "epoch-*.safetensors"),
        "classes": str(classes),
        "boundary": True,
        "resize": "stretch",
        "image_size": 8,
        "mean": "0,0,0",
        "std": "1,1,1",
    }
    fit = shared | {"job": "terrain", "crs": "EPSG:4269", "charts": 16, "label": "ground"}
    first, second = (fit | {"clouds": [str(scan)]} for scan in scans)
    nights = [
        (parse(FitJob, first),),
        (
            parse(LyapunovJob, shared | lyapunov),
            parse(FitJob, second | {"report": str(out / "report.html")}),
        ),
    ]
    _log.info("Demo: a small network as it learns handwritten digits, and two scans of mountains.")
    if not scans[1].exists():  # it is written last, so an interrupted start begins again
        _write_digits(images, weights, classes)
        write_part(scans[0], _terrain(()))
        write_part(scans[1], _terrain(_EARTHWORKS))
    return [JobsFile(name="demo", jobs=jobs) for jobs in nights]


def digit_network() -> nn.Module:
    from torch import nn

    layers: list[nn.Module] = []
    for inputs, outputs, stride in ((3, 16, 1), (16, 16, 1), (16, 32, 2), (32, 32, 1)):
        convolution = nn.Conv2d(inputs, outputs, 3, stride, padding=1)
        nn.init.kaiming_normal_(convolution.weight)
        layers.append(nn.Sequential(convolution, nn.ReLU()))
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 10))


def _write_digits(images: Location, weights: Location, classes: Location) -> None:
    """Train on most of the digits, and write the others as a folder for each class."""
    from sklearn.datasets import load_digits

    digits = load_digits()
    pixels, labels = digits.images / 16, digits.target
    order = np.random.default_rng(0).permutation(len(labels))
    names = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]
    for index in order[:_HELD_OUT]:
        content = io.BytesIO()
        Image.fromarray((pixels[index] * 255).round().astype(np.uint8)).save(content, "PNG")
        (images / f"{names[labels[index]]}/{index:04}.png").write(content.getvalue())
    classes.write("\n".join(names).encode())
    _train(pixels[order[_HELD_OUT:]], labels[order[_HELD_OUT:]], weights)


def _train(pixels: np.ndarray, labels: np.ndarray, weights: Location) -> None:
    import safetensors.torch
    import torch

    inputs = torch.from_numpy(pixels).float()[:, None].repeat(1, 3, 1, 1)
    targets = torch.from_numpy(labels)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        network = digit_network()
        optimiser = torch.optim.Adam(network.parameters(), 3e-3)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, _SAVED_EPOCHS[-1])
        for epoch in range(1, _SAVED_EPOCHS[-1] + 1):
            for batch in torch.randperm(len(targets)).split(32):
                optimiser.zero_grad()
                torch.nn.functional.cross_entropy(network(inputs[batch]), targets[batch]).backward()
                optimiser.step()
            schedule.step()
            if epoch in _SAVED_EPOCHS:
                saved = safetensors.torch.save(network.state_dict())
                (weights / f"epoch-{epoch}.safetensors").write(saved)


def _terrain(earthworks: Sequence[tuple[tuple[int, int], float, float]]) -> pa.Table:
    """Part of an elevation model of the Jacksboro Fault in Tennessee, in degrees and metres."""
    content = (files("matplotlib") / "mpl-data/sample_data/jacksboro_fault_dem.npz").read_bytes()
    rows, columns = np.indices((100, 120)).reshape(2, -1)
    with np.load(io.BytesIO(content)) as model:
        z = model["elevation"][230 + rows, 160 + columns].astype(float)
        x = model["xmin"] + model["dx"] * (160 + columns)
        y = max(model["ymin"], model["ymax"]) - model["dy"] * (230 + rows)
    ground = np.array(["valley", "slope", "summit"])[np.digitize(z, [420, 800])]
    for (row, column), radius, height in earthworks:
        z += height * np.maximum(1 - np.hypot(rows - row, columns - column) / radius, 0)
    return pa.table({"x": x, "y": y, "z": z, "ground": ground})
