import hashlib
import os
import subprocess
import sys

import pytest
import safetensors.torch
import torch
import torchvision

from orbitlib import InputError, load_model, lyapunov_exponents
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
