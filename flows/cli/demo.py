"""`orbit demo`: handwritten digits that scikit-learn ships, and terrain that Matplotlib ships."""

from __future__ import annotations

import io
import logging
from importlib.resources import files
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
from PIL import Image

from flows.jobs_file import JobsFile
from orbitlib.locations import Location
from orbitlib.store.parts import write_part
from tasks.fit.settings import FitJob
from tasks.lyapunov.settings import LyapunovJob
from tasks.settings import parse

if TYPE_CHECKING:
    from torch import nn

MODEL = "flows.cli.demo:digit_network"
_HELD_OUT = 400
_SAVED_EPOCHS = (1, 2, 4, 8, 16)
_METRES_PER_DEGREE = 111_200
_log = logging.getLogger("orbitlib")


def demo_jobs(out: Location, flags: dict[str, Any]) -> JobsFile:
    """Write the sample data under `out`, unless it is there, and describe the two jobs."""
    folder = out / "_demo"
    images, weights, classes = folder / "digits", folder / "training", folder / "classes.txt"
    cloud = folder / "terrain.parquet"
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
    fit = {"job": "terrain", "clouds": [str(cloud)], "charts": 64, "label": "ground"}
    jobs = (
        parse(LyapunovJob, shared | lyapunov),
        parse(FitJob, shared | fit | {"report": str(out / "report.html")}),
    )
    _log.info("Demo: a small network as it learns handwritten digits, and an atlas of mountains.")
    if not cloud.exists():  # it is written last, so an interrupted start begins again
        _write_digits(images, weights, classes)
        write_part(cloud, _terrain())
    return JobsFile(name="demo", jobs=jobs)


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


def _terrain() -> pa.Table:
    """Part of an elevation model of the Jacksboro Fault in Tennessee, in metres."""
    content = (files("matplotlib") / "mpl-data/sample_data/jacksboro_fault_dem.npz").read_bytes()
    with np.load(io.BytesIO(content)) as model:
        height, spacing = model["elevation"][230:330, 160:280], model["dx"] * _METRES_PER_DEGREE
        narrowing = np.cos(np.radians(model["ymax"]))
    row, column = np.indices(height.shape).reshape(2, -1)
    z = height.ravel().astype(float)
    ground = np.array(["valley", "slope", "summit"])[np.digitize(z, [420, 800])]
    return pa.table(
        {"x": column * spacing * narrowing, "y": -row * spacing, "z": z, "ground": ground}
    )
