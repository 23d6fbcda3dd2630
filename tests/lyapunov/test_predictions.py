"""Predictions and boundaries, whatever a model ends in and whatever its input's units."""

import pytest
import timm
import torch
import transformers
from torch import nn

from orbitlib import InputError, lyapunov_exponents
from tests.networks import noise, small_resnet

BATCH = noise(3, 3, 8, 8) * torch.tensor([0.3, 1, 3]).view(3, 1, 1, 1)


class Ending(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def plain(classes, *end):
    torch.manual_seed(0)
    body = (nn.Conv2d(3, 6, 3), nn.Tanh(), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    head = nn.Linear(6, classes)
    head.weight.data *= 30
    head.bias.data[0] -= 3
    return nn.Sequential(*body, head, *end)


def resnet(classes, *end):
    model = small_resnet(classes=classes)
    model.fc = nn.Sequential(model.fc, *end)
    return model


def distances_to_zero(function):
    """Of each of a function's values from zero, by its dense Jacobian."""
    jacobians = torch.stack([torch.autograd.functional.jacobian(function, x[None]) for x in BATCH])
    values = function(BATCH).detach().reshape(3, -1)
    return (values.abs() / jacobians.reshape(*values.shape, -1).norm(dim=2)).double()


@pytest.mark.parametrize("make", [plain, resnet])
@pytest.mark.parametrize(
    "end", [nn.Softmax(1), nn.LogSoftmax(1), Ending(lambda z: z.log_softmax(1).exp())]
)
@pytest.mark.parametrize("at", ["hidden", "logits"])
def test_a_final_softmax_changes_nothing(make, end, at):
    found, truth = (
        lyapunov_exponents(model, BATCH, boundary=True, at=at) for model in (make(4, end), make(4))
    )
    names = ["boundary_distance", "margin", "probabilities", "predicted"]
    for name in names + ["log_growth"] * (at == "hidden" or type(end) is nn.Softmax):
        assert torch.allclose(getattr(found, name), getattr(truth, name), rtol=1e-3), name


@pytest.mark.parametrize("make", [plain, resnet])
@pytest.mark.parametrize(
    "end", [nn.Sigmoid(), Ending(lambda z: z.sigmoid_()), Ending(lambda z: z.sigmoid().squeeze())]
)
def test_a_binary_classifier_may_end_in_a_sigmoid(make, end):
    result, logit = lyapunov_exponents(make(1, end), BATCH, boundary=True), make(1)(BATCH)[:, 0]
    assert torch.equal(result.predicted, (logit > 0).long())
    assert torch.allclose(result.confidence.float(), logit.abs().sigmoid(), atol=1e-5)
    assert torch.allclose(result.boundary_distance, distances_to_zero(make(1))[:, 0], rtol=1e-3)


@pytest.mark.parametrize("make", [plain, resnet])
def test_labels_behind_sigmoids_do_not_compete(make):
    model = make(4, nn.Sigmoid())
    result = lyapunov_exponents(model, BATCH, boundary=True)
    assert torch.allclose(result.probabilities.float(), model(BATCH), atol=1e-5)
    assert torch.allclose(result.boundary_distance, distances_to_zero(make(4)).amin(1), rtol=1e-3)


def test_a_config_can_say_that_labels_do_not_compete():
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "num_labels": 3}
    config = transformers.ViTConfig(
        **sizes, image_size=8, patch_size=4, problem_type="multi_label_classification"
    )
    model = transformers.ViTForImageClassification(config).eval()
    found = lyapunov_exponents(model, BATCH, max_iterations=1).probabilities
    assert torch.allclose(found.float(), model(BATCH).logits.sigmoid(), atol=1e-6)


def test_a_map_that_is_given_a_depth_keeps_its_last_sigmoid():
    model, x = nn.Sequential(nn.Linear(4, 4), nn.Sigmoid()), noise(1, 4)
    truth = torch.linalg.matrix_norm(torch.autograd.functional.jacobian(model, x[0]), 2).log()
    assert lyapunov_exponents(model, x, depth=1).exponent.item() == pytest.approx(
        truth.item(), abs=1e-5
    )


@pytest.mark.parametrize("make", [plain, resnet])
def test_a_distance_is_in_the_inputs_units_unless_std_is_given(make):
    model, std = make(1), torch.tensor([0.5, 0.25, 1.0])
    found = lyapunov_exponents(model, BATCH, boundary=True).boundary_distance
    assert torch.allclose(found, distances_to_zero(model)[:, 0], rtol=1e-3)
    halved = lyapunov_exponents(model, BATCH, boundary=True, std=0.5).boundary_distance
    assert torch.allclose(halved, found / 2)

    pixels = (BATCH * std[:, None, None]).requires_grad_()
    logits = model(pixels / std[:, None, None])[:, 0]
    truth = logits.abs() / torch.autograd.grad(logits.sum(), pixels)[0].flatten(1).norm(dim=1)
    found = lyapunov_exponents(model, BATCH, boundary=True, std=std).boundary_distance
    assert torch.allclose(found.float(), truth, rtol=1e-3)


def test_a_librarys_model_knows_its_own_std():
    model = timm.create_model("test_resnet").eval()
    own, given = (
        lyapunov_exponents(model, BATCH, boundary=True, std=std).boundary_distance
        for std in (None, model.pretrained_cfg["std"])
    )
    assert torch.equal(own, given)


@pytest.mark.parametrize(("std", "words"), [((1, 1), "2 values"), (0, "above 0"), ("x", "above 0")])
def test_a_wrong_std_is_named(std, words):
    with pytest.raises(InputError, match=words):
        lyapunov_exponents(plain(2), BATCH, std=std)
