"""Layers that are recorded as linear maps, against float64 products."""

import copy

import pytest
import torch
from timm.models.convnext import ConvNeXt
from torch import nn
from torch.nn import functional

from orbitlib.lyapunov.jacobians import linear_layers
from orbitlib.lyapunov.models.networks import as_network
from tests.networks import noise, relative_gap


@pytest.mark.parametrize("is_checkpointed", [False, True])
def test_large_dense_and_grouped_layers_give_float64s_products(is_checkpointed):
    torch.manual_seed(0)
    model = ConvNeXt(depths=(1,) * 4, dims=(64,) * 4, num_classes=7, ls_init_value=1).eval()
    model.stem[0] = nn.Conv2d(3, 63, 5, stride=(2, 3), padding=1, dilation=2, groups=3, bias=False)
    model.stem.insert(1, nn.Sequential(nn.ReLU(inplace=True), nn.Conv2d(63, 64, 1)))
    x, v = noise(2, 3, 64, 64), torch.randn(2, 3, 64, 64)
    exact = copy.deepcopy(model).double().forward_features
    pushed = torch.func.jvp(exact, (x.double(),), (v.double(),))[1]
    pulled = torch.func.vjp(exact, x.double())[1](pushed)[0]

    model.set_grad_checkpointing(is_checkpointed)
    jacobian = as_network(model, example=x).linearise(x)[1]
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        found = jacobian.apply(v.flatten(1))
    for product, truth in ((found, pushed), (jacobian.transpose(found), pulled)):
        assert (product - truth.flatten(1)).norm() < 1e-4 * truth.norm()
    convolutions = sum(event.name == "aten::convolution" for event in profile.events())
    assert is_checkpointed or 0 < convolutions < 64


class Layers(nn.Module):
    """Each layer that is recorded as a linear map, in its plain and its awkward uses."""

    def __init__(self):
        super().__init__()
        self.patches, self.uneven = nn.Conv2d(2, 4, 2, 2), nn.Conv2d(4, 4, 2, 2)
        self.depthwise, self.norm = nn.Conv2d(4, 4, 3, padding=1, groups=4), nn.LayerNorm(4)

    def forward(self, x):
        x = self.uneven(self.depthwise(self.patches(x)).relu_()).flatten(2).mT
        x += self.norm(x.clone()).tanh_()
        x = functional.layer_norm(functional.gelu(x, approximate="tanh"), x.shape[1:])
        x = x + functional.layer_norm(x, [4], x.mean((0, 1)))
        x = x + functional.scaled_dot_product_attention(x, x.sin(), x.cos(), scale=0.7)
        x = x + functional.scaled_dot_product_attention(x, x, functional.gelu(x), is_causal=True)
        return functional.scaled_dot_product_attention(x, x, x, x[..., :1] * x[..., 1:2].mT)


class Force(nn.Linear):
    """Its forward pass takes a gradient, so its Jacobian needs GELU's second derivative."""

    def forward(self, x):
        energy = functional.gelu(super().forward(x)).sum()
        return torch.autograd.grad(energy, x, create_graph=True)[0]


@pytest.mark.parametrize(("make", "shape"), [(Layers, (2, 10, 10)), (lambda: Force(5, 7), (5,))])
def test_layers_recorded_as_linear_maps_give_the_dense_jacobians_products(make, shape):
    torch.manual_seed(0)
    model, x = make().double(), noise(1, *shape).double()
    for weight in model.parameters():
        weight.data.normal_(std=0.5)
    dense = torch.autograd.functional.jacobian(model, x).reshape(-1, x.numel())
    jacobian = as_network(model, "logits", example=x).linearise(x)[1]
    v, u = noise(1, x.numel(), seed=1).double(), noise(1, len(dense), seed=2).double()
    assert torch.allclose(jacobian.apply(v), v @ dense.T, atol=1e-10)
    assert torch.allclose(jacobian.transpose(u), u @ dense, atol=1e-10)


@pytest.mark.parametrize("setting", ["as it is", "oneDNN", "no room"])
def test_packed_weights_follow_training_and_the_batchs_size(setting, monkeypatch):
    if setting == "oneDNN":
        monkeypatch.setattr(linear_layers, "_has_fast_mkl", lambda: False)
    if setting == "no room":
        monkeypatch.setattr(linear_layers, "_MOST_PACKED_BYTES", 0)
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(256, 384), nn.ReLU(inplace=True))
    network = as_network(model, "logits", example=noise(1, 50, 256))
    for count in (1, 1, 2):
        model[0].weight.data[7] += 1
        x, v = noise(count, 50, 256), noise(count, 50, 256, seed=1)
        weight, mask = model[0].weight.data.double(), model(x) > 0
        pushed = v.double() @ weight.T * mask
        jacobian = network.linearise(x)[1]
        found = jacobian.apply(v.flatten(1))
        assert relative_gap(found, pushed.flatten(1)) < 1e-5
        assert relative_gap(jacobian.transpose(found), (pushed @ weight).flatten(1)) < 1e-5
