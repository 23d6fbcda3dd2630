"""Models as their libraries save them. The truth is the library's own model."""

import json
import pickle
import random
from argparse import Namespace

import pytest
import timm
import torch
import torchvision
import transformers
from torch import nn

from orbitlib import InputError, load_model, lyapunov_exponents
from orbitlib.lyapunov.models.networks import as_network
from tasks.lyapunov.models import pickled
from tests import stock_models
from tests.networks import noise

UNUSUAL = ["mnasnet0_5", "squeezenet1_1", "timm/levit_128", "hf/CLIPForImageClassification"]
SAMPLE = random.Random(0).sample(stock_models.names(), 6)


@pytest.fixture
def file(tmp_path):
    return tmp_path / "best.pt"


def assert_alike(model, truth, size):
    x = noise(1, 3, size, size)
    torch.testing.assert_close(model(x), truth.eval()(x))


@pytest.mark.parametrize("name", sorted({*UNUSUAL, *SAMPLE} - stock_models.REFUSED.keys()))
def test_a_sample_of_the_sweep(name, tmp_path):
    stock_models.check(name, tmp_path)


def test_torchvision_reads_what_its_older_versions_saved(file):
    """Its published ViTs have these names."""
    with stock_models.without_initial_weights():
        truth = torchvision.models.vit_b_32(image_size=32)
        state = stock_models.with_random_weights(truth, shares_memory=True).state_dict()
        for new, old in (("mlp.0", "mlp.linear_1"), ("mlp.3", "mlp.linear_2")):
            state = {name.replace(new, old): tensor for name, tensor in state.items()}
        torch.save(state, file)
        assert_alike(load_model("vit_b_32", file), truth, 32)


def test_a_timm_backbone_takes_the_head_that_a_checkpoint_gave_it(file):
    name, sizes = "vit_small_patch14_dinov2", {"depth": 1, "img_size": 28}
    torch.save((truth := timm.create_model(name, num_classes=5, **sizes)).state_dict(), file)
    assert_alike(load_model(f"timm/{name}", file, arguments=sizes), truth, 28)


def test_timm_reads_the_checkpoints_of_an_architectures_authors(file):
    truth = stock_models.with_random_weights(timm.create_model("test_vit", init_values=1))
    state = {k.replace("ls1.gamma", "gamma_1"): t for k, t in truth.state_dict().items()}
    state = {k.replace("ls2.gamma", "gamma_2"): t for k, t in state.items()}  # as DeiT III's
    shape = {"embed_dim": 64, "depth": 6, "num_heads": 2, "img_size": 160, "mlp_ratio": 3}
    torch.save({"model": state, "epoch": 3}, file)
    arguments = shape | {"no_embed_class": False}
    assert_alike(load_model("timm/deit3_small_patch16_224", file, arguments=arguments), truth, 160)
    torch.save({"model": state | {"blocks.0.adapter.weight": torch.ones(2)}}, file)
    with pytest.raises(InputError, match=r"no blocks\.0\.adapter"):
        load_model("timm/deit3_small_patch16_224", file, arguments=arguments)


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("test_vit", {"global_pool": "avg"}),
        ("test_vit", {"global_pool": "map", "reg_tokens": 2, "class_token": False}),
        ("test_vit", {"qk_norm": True, "qkv_bias": False}),
        ("test_resnet", {"global_pool": "catavgmax"}),
    ],
)
def test_a_checkpoint_is_told_the_arguments_that_it_needs(name, arguments, file):
    truth = timm.create_model(name, num_classes=5, **arguments)
    torch.save({"model": truth.state_dict()}, file)
    with pytest.raises(InputError, match="Give --model-args") as refusal:
        load_model(f"timm/{name}", file)
    told = str(refusal.value).partition("--model-args ")[2].removesuffix(".").split()
    assert set(told) == {f"{k}={json.dumps(v)}".replace('"', "") for k, v in arguments.items()}
    model = load_model(f"timm/{name}", file, arguments=arguments)
    assert_alike(model, truth, 160)
    assert model.code_hash


def test_arguments_that_timms_script_saved_are_taken_and_wrong_ones_are_named(file):
    truth = timm.create_model("test_resnet", global_pool="max", act_layer="gelu")
    saved = Namespace(gp="max", model_kwargs={"act_layer": "gelu"})
    torch.save({"state_dict": truth.state_dict(), "args": saved}, file)
    assert_alike(load_model("timm/test_resnet", file), truth, 32)
    with pytest.raises(InputError, match=r"colour.*Check --model-args"):
        load_model("timm/test_resnet", file, arguments={"colour": 1})


@pytest.mark.filterwarnings("ignore:.*has no classifier")
@pytest.mark.parametrize(
    "kind", ["CLIPModel", "CLIPVisionModel", "SiglipModel", "SiglipVisionModel"]
)
def test_a_vision_tower_gives_its_own_hidden_state_and_pooled_output(kind, tmp_path):
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    vision, kind = sizes | {"image_size": 16, "patch_size": 8}, getattr(transformers, kind)
    both = {"vision_config": vision, "text_config": sizes | {"vocab_size": 9}}
    saved = kind(kind.config_class(**vision if "Vision" in kind.__name__ else both)).eval()
    saved.save_pretrained(tmp_path)
    truth = getattr(saved, "vision_model", saved)(x := noise(2, 3, 16, 16))
    found = as_network(load_model(f"hf/{tmp_path}"), example=x).trajectory(x)
    assert found.logits is None
    torch.testing.assert_close(found.output, truth.last_hidden_state)
    torch.testing.assert_close(found.features, truth.pooler_output)


def small(wrap=lambda layer: layer):
    torch.manual_seed(0)
    body = wrap(nn.Conv2d(3, 6, 3)), nn.ReLU(True), wrap(nn.Conv2d(6, 6, 3)), nn.ReLU(True)
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(6, 4), nn.Softmax(1)
    return nn.Sequential(*body, *head).eval()


def exported(model, **options):
    return torch.export.export(model, (noise(2 if options else 1, 3, 8, 8),), **options).module()


FORMS = {
    "weight_norm": lambda: small(nn.utils.parametrizations.weight_norm),
    "scripted": lambda: torch.jit.script(small()),
    "traced": lambda: torch.jit.trace(small(), noise(1, 3, 8, 8)),
    "scripted within": lambda: nn.Sequential(torch.jit.script(small()[:4]), *small()[4:]),
    "exported": lambda: exported(small()),
    "exported for any batch": lambda: exported(
        small(), dynamic_shapes=[{0: torch.export.Dim.AUTO}]
    ),
}


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_a_module_reaches_a_worker_and_gives_its_numbers(form, tmp_path):
    (tmp_path / "net.py").write_text(
        f"from tests.lyapunov.test_stock_models import FORMS\nbuild = FORMS[{form!r}]"
    )
    x, options = noise(3, 3, 8, 8), {"features": True, "boundary": True, "tolerance": 1e-5}
    network = as_network(load_model(f"{tmp_path}/net.py:build", "random"), example=x)
    found = lyapunov_exponents(pickle.loads(pickled(network, form)), x, **options)
    truth = lyapunov_exponents(small(), x, **options)
    for name in ("depth", "log_growth", "features", "confidence", "boundary_distance"):
        torch.testing.assert_close(getattr(found, name), getattr(truth, name), atol=1e-4, rtol=1e-3)


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_the_old_weight_norms_tensors_load_into_the_new(file, tmp_path):
    truth = small(nn.utils.weight_norm)
    (tmp_path / "net.py").write_text(
        "from tests.lyapunov.test_stock_models import FORMS\nbuild = FORMS['weight_norm']"
    )
    truth[0].weight_g.data *= 3
    torch.save(truth.state_dict(), file)
    assert_alike(load_model(f"{tmp_path}/net.py:build", file), truth, 8)


def test_what_cannot_reach_a_worker_is_named():
    model = small()
    model.progress = (step for step in range(3))
    with pytest.raises(InputError, match=r"cannot be sent.*generator"):
        pickled(as_network(model, example=noise(1, 3, 8, 8)), "net.py:build")
