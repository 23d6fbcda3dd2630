"""The steps of a training run's checkpoints."""

import numpy as np
import pytest
import torch

from orbitlib import InputError
from orbitlib.files.locations import Location
from orbitlib.lyapunov.models.series import list_checkpoints


def steps(folder, pattern="*"):
    return [(each.name, each.step) for each in list_checkpoints(Location.of(folder / pattern))]


def save(folder, *names):
    for number, name in enumerate(names):
        (folder / name).parent.mkdir(exist_ok=True)
        torch.save({"w": torch.full([2], number)}, folder / name)


def test_a_series_is_in_numeric_order_with_each_files_own_step(tmp_path, caplog):
    save(tmp_path, "v2_epoch_10.pt", "v2_epoch_9.pt")
    torch.save({"model": {"w": torch.ones(3)}, "epoch": np.int64(4)}, tmp_path / "v2_best.pt")
    (tmp_path / "v2_epoch_11.pt").write_bytes((tmp_path / "v2_best.pt").read_bytes()[:-99])
    assert steps(tmp_path) == [("v2_best.pt", 4), ("v2_epoch_9.pt", 9), ("v2_epoch_10.pt", 10)]
    assert "v2_epoch_11.pt is skipped" in caplog.text


@pytest.mark.parametrize(
    "wanted",
    [
        {"epoch01-loss0.91.pt": 1, "epoch02-loss0.74.pt": 2, "epoch03-loss0.48.pt": 3},
        {
            "epoch=0-step=500.ckpt": 500,
            "epoch=0-step=900.ckpt": 900,
            "epoch=1-step=1300.ckpt": 1300,
        },
        {"Epoch 2 acc91.pth": 2, "Epoch 10 acc88.pth": 10},
        {"lr_step30_ep2.pt": 2, "lr_step30_ep3.pt": 3},
        {"weights.01-0.91.h5": 1, "weights.02-0.74.h5": 2},
        {"9_resnet50_224.pth.tar": 9, "10_resnet50_224.pth.tar": 10},
        {"net_1_lr1e-3.pt": 1, "net_2_lr5e-4.pt": 2},
        {"iter_500k.pt": 500_000, "iter_1M.pt": 1_000_000},
        {"checkpoint-500/model.bin": 500, "checkpoint-1000/model.bin": 1000},
        {"resnet18_seed3.pt": None},
    ],
)
def test_a_step_is_the_named_number_or_the_only_whole_one_that_differs(tmp_path, wanted):
    save(tmp_path, *wanted)
    assert steps(tmp_path, "*/*" if "/" in min(wanted) else "*") == list(wanted.items())


@pytest.mark.parametrize(
    "names",
    [("net_1_91.pt", "net_2_74.pt"), ("loss0.91.pt", "loss0.74.pt"), ("epoch1.pt", "best.pt")],
)
def test_an_unknown_order_is_refused(tmp_path, names):
    save(tmp_path, *names)
    with pytest.raises(InputError, match="at which step"):
        steps(tmp_path)


@pytest.mark.parametrize("has_epochs", [False, True])
def test_a_copy_counts_once_but_an_epoch_without_change_counts(tmp_path, has_epochs):
    for name, epoch in {"epoch1": 1, "epoch2": 2, "epoch3": 3, "last": 3, "best_91_7": 1}.items():
        saved = {"model": {"w": torch.full([2], min(epoch, 2))}, "optimizer": [torch.rand(2)]}
        torch.save(saved | ({"epoch": epoch} if has_epochs else {}), tmp_path / f"{name}.ckpt")
    assert steps(tmp_path) == [(f"epoch{n}.ckpt", n) for n in (1, 2, 3)]
