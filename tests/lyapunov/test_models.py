import copy
import hashlib
import os
import shutil
import subprocess
import sys
from argparse import Namespace
from collections import defaultdict, deque
from datetime import date
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
import torchvision
from torch import nn

from orbitlib import InputError, load_model, lyapunov_exponents, prepare_images
from orbitlib.lyapunov.jacobians.frozen import FrozenResNet
from orbitlib.lyapunov.models.class_names import ClassNames
from orbitlib.lyapunov.models.networks import as_network
from tests.networks import noise, randomised


@pytest.fixture(scope="module")
def tuned():
    torch.manual_seed(0)
    return randomised(torchvision.models.resnet18(num_classes=7))


def prefixed(prefix):
    return lambda state: {prefix + key: tensor for key, tensor in state.items()}


@pytest.mark.parametrize(
    "wrap",
    [
        lambda state: {"state_dict": prefixed("module.")(state), "epoch": 3},
        lambda state: {"model": prefixed("_orig_mod.module.")(state), "optimizer": {"lr": 0.1}},
        prefixed("backbone."),
        lambda state: {key.replace("fc.", "fc.1."): tensor for key, tensor in state.items()},
    ],
)
def test_checkpoints_as_training_scripts_save_them(tuned, tmp_path, wrap):
    torch.save(wrap(tuned.state_dict()), tmp_path / "tuned.pt")
    x = noise(1, 3, 32, 32)
    assert torch.equal(load_model("resnet18", tmp_path / "tuned.pt")(x), tuned(x))


def test_safetensors_are_hashed_and_fit_either_library(tuned, tmp_path):
    file, x = tmp_path / "tuned.bin", noise(1, 3, 32, 32)
    safetensors.torch.save_file(tuned.state_dict(), file)
    model = load_model("timm/resnet18", file)
    assert model.weights_sha256 == hashlib.sha256(file.read_bytes()).hexdigest()
    assert torch.allclose(model(x), tuned(x), atol=1e-5)


def test_a_missing_head_is_never_filled_with_random_weights(tuned, tmp_path):
    body = {key: t for key, t in tuned.state_dict().items() if not key.startswith("fc.")}
    torch.save(body, tmp_path / "body.pt")
    with pytest.warns(UserWarning, match="no classifier"):
        model = load_model("resnet18", tmp_path / "body.pt")
    batch = noise(1, 3, 32, 32)
    result = lyapunov_exponents(model, batch)
    assert (result.predicted, result.margin) == (None, None)
    assert torch.equal(result.log_growth, lyapunov_exponents(tuned, batch).log_growth)
    with pytest.raises(InputError, match="no classifier"):
        lyapunov_exponents(model, batch, at="logits")


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda state: state.pop("layer3.0.bn1.running_var"), "lacks layer3.0.bn1.running_var"),
        (lambda state: state.update({"layer4.2.conv1.weight": torch.ones(1)}), "has no layer4.2"),
        (lambda state: state.update({"bn1.bias": torch.ones(3)}), r"bn1.bias is \(3,\)"),
        (lambda state: state.update({"bn1.bias": torch.full([64], torch.nan)}), "holds NaN"),
    ],
)
def test_an_unmatched_backbone_is_an_error(tuned, tmp_path, change, words):
    change(state := dict(tuned.state_dict()))
    torch.save(state, tmp_path / "bad.pt")
    with pytest.raises(InputError, match=words):
        load_model("resnet18", tmp_path / "bad.pt")


def test_a_pickled_object_is_refused_without_being_run(tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"state_dict": Payload()}, tmp_path / "object.pt")
    with pytest.raises(InputError, match="not safe"):
        load_model("resnet18", tmp_path / "object.pt")
    assert not (tmp_path / "ran").exists()


def test_a_misspelt_name_gets_the_nearest():
    with pytest.raises(InputError, match="Did you mean resnet101"):
        load_model("resnet-101")


def test_the_default_is_resnet101_with_its_first_imagenet_weights(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    seeded = torchvision.models.resnet101()
    url = torchvision.models.ResNet101_Weights.IMAGENET1K_V1.url
    (folder := tmp_path / "hub" / "checkpoints").mkdir(parents=True)
    torch.save(seeded.state_dict(), folder / url.rpartition("/")[2])
    assert torch.equal(load_model().layer3[22].conv2.weight, seeded.layer3[22].conv2.weight)


def test_a_failed_download_says_what_to_do(tmp_path):
    offline = {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path), "HF_HUB_CACHE": str(tmp_path)}
    code = "import orbitlib; orbitlib.load_model('timm/resnet18.a1_in1k')"
    done = subprocess.run(
        [sys.executable, "-c", code], env=os.environ | offline, capture_output=True, text=True
    )
    last = done.stderr.splitlines()[-1]
    assert "could not be downloaded" in last
    assert "--weights FILE" in last


@pytest.mark.parametrize(
    "wrap",
    [
        lambda state: {"state_dict": state, "best": np.float64(0.7), "curve": np.arange(3.0)},
        lambda state: {"model": state, "args": Namespace(data=Path("a"), when=date(2026, 1, 1))},
        lambda state: {"net": state, "hparams": defaultdict(list, a=[1]), "seen": deque([1])},
        lambda state: state | {"total_ops": torch.ones(1), "fc.total_params": torch.ones(1)},
        lambda state: prefixed("module.")(state) | {"n_averaged": torch.tensor(3)},
        lambda state: {"state_dict": prefixed("model.")(state) | {"loss.weight": torch.ones(7)}},
        lambda state: [state, {"lr": 0.1}, 12],
    ],
)
def test_whatever_is_saved_beside_the_weights_is_passed_over(tuned, tmp_path, wrap):
    torch.save(wrap(dict(tuned.state_dict())), tmp_path / "tuned.pt")
    x = noise(1, 3, 32, 32)
    assert torch.equal(load_model("resnet18", tmp_path / "tuned.pt")(x), tuned(x))


def test_an_object_beside_the_weights_is_not_run_either(tuned, tmp_path):
    class Payload:
        def __reduce__(self):
            return shutil.copy, (__file__, str(tmp_path / "ran"))

    torch.save({"model": tuned.state_dict(), "extra": Payload()}, tmp_path / "both.pt")
    load_model("resnet18", tmp_path / "both.pt")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("wrap", "key"),
    [
        (lambda plain, ema: {"state_dict_ema": ema, "state_dict": plain}, "state_dict_ema"),
        (lambda plain, ema: {"model": plain, "model_ema": prefixed("module.")(ema)}, "model_ema"),
        (lambda plain, ema: {"state_dict": prefixed("ema.")(ema) | prefixed("net.")(plain)}, "ema"),
    ],
)
def test_averaged_weights_are_named_and_can_be_chosen(tuned, tmp_path, wrap, key):
    plain = tuned.state_dict()
    torch.save(wrap(plain, {name: 2 * t for name, t in plain.items()}), file := tmp_path / "a.pt")
    with pytest.warns(UserWarning, match=f"EMA.*--weights-key .*{key}"):
        assert torch.equal(load_model("resnet18", file).fc.bias, tuned.fc.bias)
    assert torch.equal(load_model("resnet18", file, weights_key=key).fc.bias, 2 * tuned.fc.bias)
    with pytest.raises(InputError, match='no network under "teacher"'):
        load_model("resnet18", file, weights_key="teacher")


def test_two_networks_ask_for_a_key(tuned, tmp_path):
    torch.save({"student": tuned.state_dict(), "teacher": tuned.state_dict()}, tmp_path / "a.pt")
    with pytest.raises(InputError, match=r"several networks \(student, teacher\).*--weights-key"):
        load_model("resnet18", tmp_path / "a.pt")


@pytest.mark.parametrize(
    ("parts", "shape"),
    [
        ({"conv1": nn.Conv2d(3, 64, 3, 1, 1, bias=False), "maxpool": nn.Identity()}, (3, 32, 32)),
        ({"conv1": nn.Conv2d(1, 64, 7, 2, 3, bias=False)}, (1, 224, 224)),
        ({"fc": [nn.Linear(512, 9), nn.ReLU(), nn.Dropout(), nn.Linear(9, 4)]}, (3, 224, 224)),
        ({"fc": [nn.Linear(512, 9), nn.BatchNorm1d(9), nn.ReLU(), nn.Linear(9, 4)]}, (3, 224, 224)),
    ],
)
def test_other_stems_and_heads_load_or_ask_for_a_factory(tuned, tmp_path, parts, shape):
    own = copy.deepcopy(tuned)
    for name, part in parts.items():
        setattr(own, name, nn.Sequential(*part) if isinstance(part, list) else part)
    torch.save(own.eval().state_dict(), tmp_path / "own.pt")
    name, size = "resnet18", None
    if shape[0] == 3:
        with pytest.raises(InputError, match=r"does not record.*--model net.py:build"):
            load_model(name, tmp_path / "own.pt")
        torch.save(own, tmp_path / "whole.pt")
        load = f"torch.load({str(tmp_path / 'whole.pt')!r}, weights_only=False)"
        (tmp_path / "net.py").write_text(f"import torch\ndef build(): return {load}")
        name, size = f"{tmp_path}/net.py:build", shape[-1]
    model = load_model(name, tmp_path / "own.pt")
    assert prepare_images([torch.rand(3, 40, 50)], model, image_size=size).shape[1:] == shape
    x = noise(2, shape[0], 12, 12)
    result, twin = (lyapunov_exponents(n, x) for n in (model, as_network(own, fast=False)))
    assert isinstance(as_network(model), FrozenResNet)
    assert torch.allclose(result.margin.float(), -own(x).topk(2).values.diff()[:, 0], atol=1e-4)
    assert torch.allclose(result.log_growth, twin.log_growth, atol=1e-3)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.txt", "\ufeffant\r\nhoney bee\r\n7\r\n\r\n"),
        ("a.csv", "id,name\n2,7\n0,ant\n1,honey bee\n"),
        ("a.tsv", "ant\t0\nhoney bee\t1\nn7\t2\n"),
        ("a.json", '["ant", "honey bee", 7]'),
        ("a.json", '{"honey bee": 1, "ant": 0}'),
        ("a.json", '{"id2label": {"0": "ant", "1": "honey bee", "2": "7"}}'),
        ("a.json", '{"0": ["n00000001", "ant"], "1": ["n00000002", "honey_bee"]}'),
    ],
)
def test_classes_as_people_save_them(tmp_path, name, text):
    (tmp_path / name).write_text(text, "utf-8", newline="")
    classes = ClassNames.read(str(tmp_path / name), 3)
    assert [classes.outputs_of(x) for x in ("ant", "Honey_Bee", "wasp", None)] == [
        {0},
        {1},
        set(),
        set(),
    ]
    assert classes.name_of(0, "wasp") == "ant"


def test_imagenet_takes_synsets_names_and_numbers_and_a_short_list_is_refused(tmp_path):
    classes = ClassNames.read("imagenet", 1000)
    found = [classes.outputs_of(x) for x in ("n01440764", "tench", "Tinca tinca", "999", "crane")]
    assert found == [{0}, {0}, {0}, {999}, {134, 517}]
    assert [classes.name_of(1, x) for x in ("n01440764", "tench", "0")] == [
        "n01443537",
        "goldfish",
        "1",
    ]
    (tmp_path / "two.txt").write_text("ant\nbee\n")
    with pytest.raises(InputError, match="names 2 classes, but the model has 3"):
        ClassNames.read(str(tmp_path / "two.txt"), 3)


def test_a_class_is_found_however_its_accents_are_stored(tmp_path):
    (tmp_path / "classes.txt").write_text("caf\u00e9\nnai\u0308ve\n", "utf-8")
    classes = ClassNames.read(str(tmp_path / "classes.txt"), 2)
    assert [classes.outputs_of(label) for label in ("cafe\u0301", "na\u00efve")] == [{0}, {1}]
