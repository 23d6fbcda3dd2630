"""The frozen Jacobian against its twin, which is `torch.func`."""

import pickle

import pytest
import timm
import torch
import torchvision
from torch import nn

import orbitlib
from orbitlib.lyapunov.exponents import exact_float32
from orbitlib.lyapunov.jacobians.frozen import FrozenResNet
from orbitlib.lyapunov.jacobians.general import GeneralNetwork
from orbitlib.lyapunov.models.networks import as_network
from tests.networks import noise, randomised, relative_gap, small_resnet


def build(name, **options):
    torch.manual_seed(0)
    if name.startswith("timm/"):
        return randomised(timm.create_model(name.removeprefix("timm/"), **options))
    return randomised(torchvision.models.get_model(name, **options))


def assert_twins(model, at, size, within):
    fast, general = as_network(model, at), as_network(model, at, fast=False)
    assert isinstance(fast, FrozenResNet)
    assert isinstance(general, GeneralNetwork)
    x, v = (noise(2, 3, *size, seed=s).to(fast.device, fast.dtype) for s in (1, 2))
    with exact_float32():
        (ours, frozen), (theirs, twin) = fast.linearise(x), general.linearise(x)
        u = noise(*theirs.output.shape, seed=3).to(x)

        def frozen_order(output):
            return frozen.flatten(output) if output.ndim == 4 else output

        pushed = twin.apply(twin.flatten(v)).view_as(u)
        pulled = twin.unflatten(twin.transpose(u.flatten(1)))
        assert relative_gap(frozen.apply(frozen.flatten(v)), frozen_order(pushed)) < within
        assert relative_gap(frozen.unflatten(frozen.transpose(frozen_order(u))), pulled) < within
        norms = twin.block_norms(twin.flatten(v))
        assert relative_gap(frozen.block_norms(frozen.flatten(v)), norms) < within
        assert relative_gap(ours.features, theirs.features) < within
        assert relative_gap(ours.logits, theirs.logits) < within
        states = zip(fast.trajectory(x).blocks, general.trajectory(x).blocks, strict=True)
        assert all(relative_gap(*pair) < within for pair in states)
    return fast.depth


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize(
    ("name", "at", "depth"),
    [
        ("resnet101", "hidden", 100),
        ("wide_resnet50_2", "hidden", 49),
        ("resnext50_32x4d", "logits", 50),
        ("timm/resnet18", "logits", 18),
        ("timm/resnext50_32x4d", "hidden", 49),
    ],
)
def test_products_in_float64(name, at, depth, device):
    assert assert_twins(build(name).to(device, torch.float64), at, (37, 50), 1e-9) == depth


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("resnet18", {}),
        ("resnext50_32x4d", {}),
        ("resnet50", {"replace_stride_with_dilation": [False, False, True]}),
    ],
)
def test_products_in_float32(name, options):
    assert_twins(build(name, **options), "hidden", (33, 40), 1e-4)


def hooked():
    model = small_resnet()
    model.layer2[0].register_forward_hook(lambda module, x, y: 2 * y)
    return model


def leaky():
    model = small_resnet()
    model.layer3[0].relu = nn.LeakyReLU(0.3)
    return model


def average_pooled():
    model = small_resnet()
    model.maxpool = nn.AvgPool2d(3, 2, 1)
    return model


@pytest.mark.parametrize(
    "make",
    [
        hooked,
        leaky,
        average_pooled,
        lambda: build("timm/seresnet18"),
        lambda: build("timm/resnet10t"),
    ],
)
def test_a_resnet_with_an_unknown_part_takes_the_general_path(make):
    model = make().double()
    assert isinstance(as_network(model), GeneralNetwork)
    x = noise(1, 3, 8, 8).double()
    dense = torch.func.jacrev(model)(x).reshape(-1, x.numel())
    result = orbitlib.lyapunov_exponents(model, x, at="logits", tolerance=1e-6)
    assert (result.log_growth - torch.linalg.svdvals(dense)[0].log()).abs() < 1e-6


def test_a_network_that_was_used_can_still_be_sent_to_workers():
    network, batch = as_network(small_resnet()), noise(1, 3, 32, 32)
    before = orbitlib.lyapunov_exponents(network, batch)
    after = orbitlib.lyapunov_exponents(pickle.loads(pickle.dumps(network)), batch)
    assert torch.equal(before.log_growth, after.log_growth)
