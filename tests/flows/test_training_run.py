"""A researcher's own network, followed through its training."""

import csv
import io
import json
import re
import runpy
from types import SimpleNamespace

import pyarrow.parquet as pq
import pytest
import torch

import orbitlib
from tests.flows.conftest import Night
from tests.pictures import samples, write_folders

CODE = """
from torch import nn

class Net(nn.Sequential):
    def __init__(self, width):
        layers = nn.Conv2d(3, width, 3), nn.Tanh(), nn.AdaptiveAvgPool2d(2), nn.Flatten()
        super().__init__(*layers, nn.Linear(4 * width, 2))
"""


def training(folder):
    """Each call trains for an epoch, saves a checkpoint, and returns the accuracy."""
    (folder / "net.py").write_text(CODE)
    (folder / "classes.txt").write_text("bee\nant\n")
    (folder / "ckpt").mkdir()
    files = sorted(write_folders(folder / "in", samples(8)).glob("*/*"))
    batch = orbitlib.prepare_images(map(orbitlib.read_image, files), image_size=8)
    targets = torch.tensor([file.parent.name == "ant" for file in files]).long()
    torch.manual_seed(0)
    model = runpy.run_path(str(folder / "net.py"))["Net"](6)
    adam = torch.optim.Adam(model.parameters(), 0.03)

    def epoch(number):
        for _ in range(number**2 // 4):
            adam.zero_grad()
            torch.nn.functional.cross_entropy(model(batch), targets).backward()
            adam.step()
        torch.save(
            {"model": model.state_dict(), "adam": adam.state_dict()},
            folder / f"ckpt/epoch_{number}.pt",
        )
        return float((model(batch).argmax(1) == targets).double().mean())

    return epoch


@pytest.fixture(scope="module")
def story(cluster, tmp_path_factory):
    """Nights with three checkpoints; with a fourth, its copy, half of a fifth and a diverged sixth;
    with more columns and one image relabelled; with that image back; and a dry run with other code.
    """
    folder, nights = tmp_path_factory.mktemp("training"), {}
    epoch, more = training(folder), ["--boundary", "--classes", folder / "classes.txt"]

    def night(name, *flags):
        model = ["--model", f"{folder}/net.py:Net", "--model-args", "width=6", "--image-size", 8]
        model += ["--features"]
        flags = [*model, "--job", "run", "--weights", folder / "ckpt/epoch_*.pt", *flags]
        nights[name] = Night.of(folder / "out", "lyapunov", folder / "in", *flags)

    accuracies = [epoch(number) for number in (1, 2, 9)]
    night("first")
    accuracies.append(epoch(10))
    (folder / "ckpt/epoch_11.pt").write_bytes((folder / "ckpt/epoch_10.pt").read_bytes()[:500])
    diverged = torch.load(folder / "ckpt/epoch_10.pt")
    torch.save(diverged, folder / "ckpt/epoch_last.pt")
    diverged["model"]["0.bias"][0] = torch.nan
    torch.save(diverged, folder / "ckpt/epoch_12.pt")
    night("trained")
    (folder / "in/wasp").mkdir()
    (folder / "in/ant/000.png").rename(folder / "in/wasp/000.png")
    night("relabelled", *more)
    (folder / "in/wasp/000.png").rename(folder / "in/ant/000.png")
    night("last", *more)
    (folder / "net.py").write_text(CODE.replace("Tanh", "Softsign"))
    night("edited", "--dry-run")
    (folder / "net.py").write_text(CODE)
    return SimpleNamespace(**nights, folder=folder, accuracies=accuracies)


def test_a_night_computes_only_the_new_checkpoint(story):
    assert story.first.last_run("rows, computed, nodes") == (24, 24, 2)
    assert story.trained.last_run() == (32, 8)


def test_a_checkpoint_that_is_half_written_is_skipped(story):
    assert "epoch_11.pt is skipped" in story.trained.err


def test_a_diverged_checkpoint_is_a_reject_and_a_copy_counts_once(story):
    assert story.last.query("SELECT source, reason FROM rejects") == [
        ("epoch_12.pt", "diverged checkpoint: its weights hold NaN")
    ]
    assert "epoch_last.pt is a copy of epoch_10.pt" in story.trained.err


def test_a_fit_names_the_checkpoint_whose_features_it_takes(story, bare_orbit):
    command = ["fit", "--out", story.last.store, "--dim", 1, "--dry-run", "--features-from"]
    for source, taken in (("run", "epoch_10.pt"), ("run@2", "epoch_2.pt")):
        said = bare_orbit(*command, source, status=2).err
        assert f"features under checkpoint {taken}" in said
        part = re.search(r"(\S+\.parquet): too few points: 8 ", said)[1]
        assert pq.read_table(part)["checkpoint"].unique().to_pylist() == [taken]
    assert 'no checkpoint "3"' in bare_orbit.refuses(*command, "run@3")


def test_a_label_that_the_classes_lack_is_named(story):
    assert "1 images have a label that --classes lacks" in story.relabelled.err


def test_new_columns_and_labels_leave_the_exponents_as_they_are(story):
    assert story.relabelled.last_run() == story.last.last_run() == (32, 0)
    sql = "SELECT step, path, log_growth FROM lyapunov WHERE step < 10 ORDER BY ALL"
    assert story.last.query(sql) == story.first.query(sql)


def test_the_accuracies_are_those_of_the_training(story):
    curve = "SELECT checkpoint, avg(accuracy) FROM lyapunov_classes GROUP BY 1, step ORDER BY step"
    assert story.last.query(curve) == [
        (f"epoch_{n}.pt", a) for n, a in zip((1, 2, 9, 10), story.accuracies, strict=True)
    ]
    assert story.accuracies[0] < story.accuracies[-1] == 1


def test_a_row_is_the_librarys_own(story):
    folder = story.folder
    last = orbitlib.load_model(
        f"{folder}/net.py:Net", folder / "ckpt/epoch_10.pt", arguments={"width": 6}
    )
    batch = orbitlib.prepare_images([orbitlib.read_image(folder / "in/ant/000.png")], image_size=8)
    truth = orbitlib.lyapunov_exponents(last, batch, boundary=True, std=last.preprocessing.std)
    one = "SELECT predicted_label, boundary_distance, log_growth FROM lyapunov"
    name, *numbers = story.last.query(f"{one} WHERE step = 10 ORDER BY path")[0]
    assert name == "ant"
    assert numbers == pytest.approx([truth.boundary_distance.item(), truth.log_growth.item()], 1e-3)


def test_two_checkpoints_are_compared(story, bare_orbit):
    command = ["compare", story.last.store, "run@1", "run"]
    compared = json.loads(bare_orbit(*command, "--format", "json").out)
    gaps = "SELECT a.relative_log_growth - b.relative_log_growth AS x FROM lyapunov a"
    gaps += " JOIN lyapunov b USING (path) WHERE a.step = 10 AND b.step = 1"
    ((mean, largest),) = story.last.query(f"SELECT avg(x), max(abs(x)) FROM ({gaps})")
    assert compared["overall"]["ci_low"] < compared["overall"]["difference"] == pytest.approx(mean)
    assert abs(compared["moved"][0]["difference"]) == pytest.approx(largest)
    became_right = round(8 - 8 * story.accuracies[0])
    assert [row["correct_after"] for row in compared["flipped"]] == [True] * became_right
    assert compared["settings"].keys() == {"checkpoint", "weights_sha256"}
    sheet = bare_orbit(*command, "--format", "csv").out
    assert [row["label"] for row in csv.DictReader(io.StringIO(sheet))] == ["ant", "bee"]


def test_edited_code_reuses_nothing(story):
    assert "compute up to 40, and reuse 0" in story.edited.out
