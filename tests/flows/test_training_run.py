"""A researcher's own network, followed through its training."""

import csv
import io
import json
import runpy

import pytest
import torch

import orbitlib
from tests.pictures import samples, write_folders

CODE = """
from torch import nn

class Net(nn.Sequential):
    def __init__(self, width):
        layers = nn.Conv2d(3, width, 3), nn.Tanh(), nn.AdaptiveAvgPool2d(2), nn.Flatten()
        super().__init__(*layers, nn.Linear(4 * width, 2))
"""


@pytest.fixture
def training(tmp_path):
    """Each call trains for an epoch, saves a checkpoint, and returns the accuracy."""
    (tmp_path / "net.py").write_text(CODE)
    (tmp_path / "classes.txt").write_text("bee\nant\n")
    (tmp_path / "ckpt").mkdir()
    files = sorted(write_folders(tmp_path / "in", samples(8)).glob("*/*"))
    batch = orbitlib.prepare_images(map(orbitlib.read_image, files), image_size=8)
    targets = torch.tensor([file.parent.name == "ant" for file in files]).long()
    torch.manual_seed(0)
    model = runpy.run_path(str(tmp_path / "net.py"))["Net"](6)
    adam = torch.optim.Adam(model.parameters(), 0.03)

    def epoch(number):
        for _ in range(number**2 // 4):
            adam.zero_grad()
            torch.nn.functional.cross_entropy(model(batch), targets).backward()
            adam.step()
        torch.save(
            {"model": model.state_dict(), "adam": adam.state_dict()},
            tmp_path / f"ckpt/epoch_{number}.pt",
        )
        return float((model(batch).argmax(1) == targets).double().mean())

    return epoch


def test_a_night_computes_only_the_new_checkpoint(orbit, training, tmp_path):
    out = tmp_path / "out"
    model = ["--model", f"{tmp_path}/net.py:Net", "--model-args", "width=6", "--image-size", 8]
    command = ["lyapunov", tmp_path / "in", *model, "--out", out, "--job", "run"]
    command += ["--weights", tmp_path / "ckpt/epoch_*.pt"]
    accuracies = [training(epoch) for epoch in (1, 2, 9)]
    orbit(*command)
    assert orbit.last_run(out, "rows, computed, nodes") == (24, 24, 2)
    sql = "SELECT step, path, log_growth FROM lyapunov WHERE step < 10 ORDER BY ALL"
    before = orbit.query(out, sql)

    accuracies.append(training(10))
    (tmp_path / "ckpt/epoch_11.pt").write_bytes((tmp_path / "ckpt/epoch_10.pt").read_bytes()[:500])
    assert "epoch_11.pt is skipped" in orbit(*command).err
    assert orbit.last_run(out, "rows, computed") == (32, 8)

    (tmp_path / "in/wasp").mkdir()
    (tmp_path / "in/ant/000.png").rename(tmp_path / "in/wasp/000.png")
    ending = orbit(*command, "--boundary", "--classes", tmp_path / "classes.txt")
    assert "1 images have a label that --classes lacks" in ending.err
    (tmp_path / "in/wasp/000.png").rename(tmp_path / "in/ant/000.png")
    orbit(*command, "--boundary", "--classes", tmp_path / "classes.txt")
    assert orbit.query(out, "SELECT computed FROM runs ORDER BY finished")[2:] == [(0,), (0,)]
    assert orbit.query(out, sql) == before
    curve = "SELECT checkpoint, avg(accuracy) FROM lyapunov_classes GROUP BY 1, step ORDER BY step"
    assert orbit.query(out, curve) == [
        (f"epoch_{n}.pt", a) for n, a in zip((1, 2, 9, 10), accuracies, strict=True)
    ]
    assert accuracies[0] < accuracies[-1] == 1
    last = orbitlib.load_model(
        f"{tmp_path}/net.py:Net", tmp_path / "ckpt/epoch_10.pt", arguments={"width": 6}
    )
    batch = orbitlib.prepare_images(
        [orbitlib.read_image(tmp_path / "in/ant/000.png")], image_size=8
    )
    truth = orbitlib.lyapunov_exponents(last, batch, boundary=True)
    one = "SELECT predicted_label, boundary_distance, log_growth FROM lyapunov"
    one += " WHERE step = 10 ORDER BY path"
    name, *numbers = orbit.query(out, one)[0]
    assert name == "ant"
    assert numbers == pytest.approx([truth.boundary_distance.item(), truth.log_growth.item()], 1e-3)

    compared = json.loads(orbit("compare", out, "run@1", "run", "--format", "json").out)
    gaps = "SELECT a.relative_log_growth - b.relative_log_growth AS x FROM lyapunov a"
    gaps += " JOIN lyapunov b USING (path) WHERE a.step = 10 AND b.step = 1"
    ((mean, largest),) = orbit.query(out, f"SELECT avg(x), max(abs(x)) FROM ({gaps})")
    assert compared["overall"]["ci_low"] < compared["overall"]["difference"] == pytest.approx(mean)
    assert abs(compared["moved"][0]["difference"]) == pytest.approx(largest)
    assert [row["correct_after"] for row in compared["flipped"]] == [True] * round(
        8 - 8 * accuracies[0]
    )
    assert compared["settings"].keys() == {"checkpoint", "weights_sha256"}
    sheet = orbit("compare", out, "run@1", "run", "--format", "csv").out
    assert [row["label"] for row in csv.DictReader(io.StringIO(sheet))] == ["ant", "bee"]

    (tmp_path / "net.py").write_text(CODE.replace("Tanh", "Softsign"))
    assert "compute up to 32, and reuse 0" in orbit(*command, "--dry-run").out
