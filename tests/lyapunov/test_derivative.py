"""A derivative that is not the model's own is refused, and no right one is."""

import pytest
import timm
import torch
import torchdiffeq
from torch import nn

from orbitlib import InputError, lyapunov_exponents
from orbitlib.lyapunov.jacobians import general
from tests.networks import noise

BATCH = noise(2, 3, 16, 16)


class Net(nn.Module):
    def __init__(self, step=lambda block, x: block(x), head=lambda layer, x: layer(x)):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.second = nn.Conv2d(3, 7, 3, padding=1), nn.Conv2d(7, 7, 3, padding=1)
        self.out, self.step, self.head = nn.Linear(7, 5), step, head

    def forward(self, x):
        return self.head(self.out, self.step(self.second, self.first(x).relu()).mean((2, 3)))


class Reversed(torch.autograd.Function):
    forward = staticmethod(lambda context, x: x.clone())
    backward = staticmethod(lambda context, u: -u)


@pytest.mark.parametrize(
    "step",
    [
        lambda block, x: block(x.detach()),
        lambda block, x: x + block(x).detach(),
        lambda block, x: x + 0.05 * block(x).detach(),
        lambda block, x: x + torch.no_grad()(block)(x),
        lambda block, x: block(x - x.mean((2, 3), keepdim=True).detach()),
        lambda block, x: block(x / x.flatten(1).norm(dim=1).detach().view(-1, 1, 1, 1)),
        lambda block, x: x + block(Reversed.apply(x)),
        lambda block, x: block(x + (x.round() - x).detach()),
    ],
)
@pytest.mark.parametrize("options", [{}, {"at": "logits", "depth": 3}])
def test_a_derivative_that_is_not_the_models_is_refused(step, options):
    with pytest.raises(InputError, match=r"detaches.*no_grad.*quantised"):
        lyapunov_exponents(Net(step), BATCH, **options)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("seed", "scale"), [(0, 8), (1, 8), (2, 4), (3, 2), (4, 1)])
def test_quantised_layers_are_refused(seed, scale):
    torch.manual_seed(seed)
    model = timm.create_model("test_vit", img_size=16, depth=2, num_classes=4).eval()
    for weight in (each for each in model.parameters() if each.ndim == 2):
        weight.data *= scale
    with pytest.raises(InputError, match=r"leaves out quantized::linear_dynamic.*quantised"):
        lyapunov_exponents(torch.ao.quantization.quantize_dynamic(model, {nn.Linear}), BATCH)


def test_a_detached_head_spoils_only_the_boundary():
    model = Net(head=lambda layer, x: layer(x.detach()))
    found, plain = (lyapunov_exponents(each, BATCH).log_growth for each in (model, Net()))
    assert torch.equal(found, plain)
    with pytest.raises(InputError, match="detaches"):
        lyapunov_exponents(model, BATCH, boundary=True)


@pytest.mark.parametrize("activation", [nn.ReLU, nn.Tanh, nn.Hardswish])
@pytest.mark.parametrize("gain", [1, 2.5, 6])
def test_no_flat_steep_or_kinked_network_is_refused(activation, gain):
    for layers in (3, 15, 25, 30, 80):
        torch.manual_seed(layers)
        stack = [nn.Linear(16, 16) for _ in range(layers)]
        for layer in stack:
            layer.weight.data *= gain
        model = nn.Sequential(*(part for layer in stack for part in (layer, activation())))
        assert lyapunov_exponents(model, noise(1, 16), depth=layers, max_iterations=1).iterations


def test_running_out_of_memory_for_a_second_derivative_halves_the_batch(monkeypatch):
    sizes, recorded = [], general.GeneralJacobian._first_tangents

    def short_of_memory(self, v):
        sizes.append(len(v))
        if len(v) > 1:
            raise torch.OutOfMemoryError
        return recorded(self, v)

    truth = lyapunov_exponents(Net(), BATCH).log_growth
    monkeypatch.setattr(general.GeneralJacobian, "_first_tangents", short_of_memory)
    assert torch.allclose(lyapunov_exponents(Net(), BATCH, batch_size=2).log_growth, truth)
    assert sizes[-3:] == [2, 1, 1]


class Recurrent(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.cell, self.out = kind(4, 6, batch_first=True), nn.Linear(6, 3)

    def forward(self, x):
        return self.out(self.cell(x)[0][:, -1])


class Ode(nn.Module):
    def __init__(self, solve):
        super().__init__()
        self.stem, self.field, self.solve = nn.Linear(4, 6), nn.Linear(6, 6), solve

    def forward(self, x):
        def field(time, state):
            return self.field(state).tanh()

        named = {"adjoint_params": ()} if self.solve is torchdiffeq.odeint_adjoint else {}
        times = x.new_tensor([0, 1])
        return self.solve(field, self.stem(x), times, rtol=1e-5, atol=1e-6, **named)[-1].mean(1)


@pytest.mark.parametrize(
    ("kind", "part"),
    [
        *((Recurrent, cell) for cell in (nn.LSTM, nn.GRU, nn.RNN)),
        *((Ode, solve) for solve in (torchdiffeq.odeint, torchdiffeq.odeint_adjoint)),
    ],
)
def test_the_depth_of_a_loop_is_asked_for(kind, part):
    torch.manual_seed(0)
    model, batch = kind(part), noise(1, 10, 4)
    with pytest.raises(InputError, match=r"loop.*depth="):
        lyapunov_exponents(model, batch, at="logits")
    result = lyapunov_exponents(model, batch, at="logits", depth=10)
    jacobian = torch.autograd.functional.jacobian(model, batch).reshape(-1, 40)
    truth = torch.linalg.matrix_norm(jacobian, 2).log().item()
    assert result.exponent.item() == pytest.approx(truth / 10, abs=1e-4)


@pytest.mark.parametrize("is_frozen", [False, True])
def test_layers_that_are_shared_without_a_loop_are_counted(is_frozen):
    both_ways = Net(lambda block, x: block(x) + block(x.flip(3))).requires_grad_(not is_frozen)
    assert lyapunov_exponents(both_ways, BATCH).depth == 2
    shared, others = nn.Linear(4, 4), [nn.Linear(4, 4) for _ in range(3)]
    between = nn.Sequential(*(part for other in others for part in (shared, other)))
    assert (
        lyapunov_exponents(between.requires_grad_(not is_frozen), noise(1, 4), at="logits").depth
        == 6
    )
    with pytest.raises(InputError, match="loop"):
        lyapunov_exponents(nn.Sequential(*[shared, nn.Tanh()] * 4), noise(1, 4), at="logits")


@pytest.mark.parametrize("batch", [BATCH.numpy(), list(BATCH), {"pixel_values": BATCH}])
def test_a_batch_that_is_no_tensor_is_named(batch):
    with pytest.raises(InputError, match=f"of type {type(batch).__name__}"):
        lyapunov_exponents(Net(), batch)
