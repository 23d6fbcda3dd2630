"""Every tensor of a checkpoint is used or refused. The truth is the model that saved it."""

import pytest
import timm
import torch
import torchvision
import transformers
from torch import nn
from torch.nn.utils import prune

from orbitlib import InputError, load_model, prepare_images
from tests.networks import noise, randomised


@pytest.fixture
def file(tmp_path):
    return tmp_path / "best.pt"


def assert_alike(model, truth, size=32):
    x = noise(1, 3, size, size)
    found, wanted = (getattr(y := net.eval()(x), "logits", y) for net in (model, truth))
    assert torch.allclose(found, wanted, atol=1e-5)


def small_vit(folder=None, size=16, classes=3):
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.ViTConfig(**sizes, image_size=size, patch_size=8, num_labels=classes)
    model = transformers.ViTForImageClassification(config)
    if folder:
        model.save_pretrained(folder)
        transformers.ViTImageProcessor(size=size).save_pretrained(folder)
    return model


def test_pruned_weights_are_masked(file):
    truth = randomised(timm.create_model("test_resnet"))
    prune.l1_unstructured(truth.layer1[0].conv1, "weight", 0.5)
    prune.l1_unstructured(truth.fc, "weight", 0.5)
    torch.save(truth.state_dict(), file)
    assert_alike(load_model("timm/test_resnet", file), truth)


@pytest.mark.parametrize("library", ["timm", "hf"])
def test_a_vit_takes_the_size_of_its_position_embeddings(library, file, tmp_path):
    small_vit(tmp_path)
    truth = small_vit(size=48) if library == "hf" else timm.create_model("test_vit", img_size=48)
    torch.save(truth.state_dict(), file)
    model = load_model(f"hf/{tmp_path}" if library == "hf" else "timm/test_vit", file)
    assert prepare_images([torch.ones(3, 9, 9)], model).shape[-2:] == (48, 48)
    assert_alike(model, truth, 48)


@pytest.mark.filterwarnings("ignore:The default weight init")
@pytest.mark.parametrize("has_auxiliary", [False, True])
def test_auxiliary_heads_may_be_there_or_not(has_auxiliary, file):
    options = {"num_classes": 4, "transform_input": True, "init_weights": False}
    truth = torchvision.models.googlenet(aux_logits=has_auxiliary, **options)
    torch.save(truth.state_dict(), file)
    assert_alike(load_model("googlenet", file), truth)


@pytest.mark.parametrize("prefix", ["", "model.head."])
def test_a_head_saved_alone_goes_on_the_pretrained_body(prefix, file, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    resnet = randomised(torchvision.models.resnet18())
    url = torchvision.models.ResNet18_Weights.IMAGENET1K_V1.url
    (cache := tmp_path / "hub/checkpoints").mkdir(parents=True)
    torch.save(resnet.state_dict(), cache / url.rpartition("/")[2])
    cases = [
        ("resnet18", resnet, "fc", 512),
        (f"hf/{tmp_path}", small_vit(tmp_path, 32), "classifier", 8),
    ]
    for name, truth, place, width in cases:
        setattr(truth, place, head := nn.Linear(width, 5))
        torch.save({prefix + key: tensor for key, tensor in head.state_dict().items()}, file)
        with pytest.warns(UserWarning, match="only a classifier"):
            assert_alike(load_model(name, file), truth)


@pytest.mark.parametrize("library", ["timm", "hf"])
@pytest.mark.parametrize(
    ("extra", "words"),
    [
        ("model.{layer}.lora_A.default.weight", "LoRA"),
        ("lora.0.down", "LoRA"),
        ("model.{layer}.adapter.weight", r"has no .*adapter\.weight"),
        ("projector.weight", r"projector\.weight lies beside.*--weights-key model"),
    ],
)
def test_a_tensor_that_would_go_unused_is_refused(library, extra, words, file, tmp_path):
    truth = small_vit(tmp_path, 32) if library == "hf" else timm.create_model("test_resnet")
    name = f"hf/{tmp_path}" if library == "hf" else "timm/test_resnet"
    state = {f"model.{key}": tensor for key, tensor in truth.state_dict().items()}
    extra = extra.format(layer=list(truth.state_dict())[6].rpartition(".")[0])
    torch.save(state | {extra: torch.ones(2, 8)}, file)
    with pytest.raises(InputError, match=words):
        load_model(name, file)
    if not extra.startswith("model."):
        assert_alike(load_model(name, file, weights_key="model"), truth)


def test_what_a_file_leaves_open_of_the_input_is_asked_for(file, tmp_path):
    torch.save(nn.Sequential(nn.Identity(), timm.create_model("test_resnet")).state_dict(), file)
    small_vit().save_pretrained(tmp_path)
    for model in (load_model("timm/test_resnet", file), load_model(f"hf/{tmp_path}")):
        with pytest.raises(InputError, match="--mean and --std"):
            prepare_images([torch.ones(3, 9, 9)], model)
        assert prepare_images([torch.ones(3, 9, 9)], model, mean=[0] * 3, std=[1] * 3).max() == 1
