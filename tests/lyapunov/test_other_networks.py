"""Networks in training, and those of sequences and ODEs. docs/python.md has the plain cases."""

import copy

import pytest
import torch
import torchdiffeq
from torch import nn
from torch.nn.utils import prune

from orbitlib import InputError, lyapunov_exponents
from tests.networks import noise

POINTS, SEQUENCES = noise(4, 3), noise(4, 5, 4)


def log_growths(function, batch):
    jacobians = (torch.autograd.functional.jacobian(function, x[None]) for x in batch)
    values = [torch.linalg.matrix_norm(j.reshape(-1, batch[0].numel()), 2) for j in jacobians]
    return torch.stack(values).log().double()


def assert_matches_dense(model, batch, function=None, **options):
    result = lyapunov_exponents(model, batch, **options)
    assert result.converged.all()
    assert torch.allclose(result.log_growth, log_growths(function or model, batch), atol=1e-3)
    return result


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def perceptron():
    return nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 3))


class Adapted(nn.Linear):
    """As loralib's layers, it merges an update into its weight for evaluation. As BART does for
    LayerDrop, it draws a random number in either mode."""

    is_merged = False

    def train(self, mode=True):
        if self.is_merged == mode:
            self.weight.data += -0.5 if mode else 0.5
            self.is_merged = not mode
        return super().train(mode)

    def forward(self, x):
        torch.rand(())
        return super().forward(x) + (0 if self.is_merged else 0.5 * x.sum(1, keepdim=True))


def test_a_model_in_training_is_left_as_it_was():
    model = nn.Sequential(Adapted(3, 3), nn.BatchNorm1d(3).eval(), nn.Tanh(), nn.Dropout())
    twin, loss, random = copy.deepcopy(model), model(POINTS).sum(), torch.get_rng_state()
    found = lyapunov_exponents(model, POINTS, at="logits").log_growth
    assert torch.equal(random, torch.get_rng_state())
    assert [part.training for part in model] == [True, False, True, True]
    assert not model[0].is_merged and model[0].weight.grad is None
    torch.testing.assert_close(model.state_dict(), twin.state_dict())
    assert torch.allclose(found, log_growths(twin.eval(), POINTS), atol=1e-3)
    loss.backward()


def test_compiled_and_parallel_models_are_measured_as_they_are_written():
    def refuse(graph, inputs):
        raise AssertionError("A compiled graph has no second derivative.")

    plain = perceptron()
    model = copy.deepcopy(plain)
    model[0].compile(backend=refuse)
    wrapped = torch.compile(nn.DataParallel(model), backend=refuse)
    assert assert_matches_dense(wrapped, POINTS, plain, at="logits").blocks == ("0", "1", "2")


def test_a_pruned_model_can_be_taken_to_float64():
    model = perceptron()
    prune.l1_unstructured(model[0], "weight", 0.5)
    assert_matches_dense(model, POINTS, at="logits", epsilon=1e-6)


@pytest.mark.parametrize("layers", [1, 2])
def test_a_recurrent_state_that_is_not_led_by_the_batch(layers):
    gru = nn.GRU(4, 6, layers, batch_first=True)
    assert_matches_dense(gru, SEQUENCES, lambda x: gru(x)[1], depth=5, logits=1)


class TimeFirst(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(*(nn.TransformerEncoderLayer(4, 2, 8, 0) for _ in range(2)))

    def forward(self, x):
        return self.layers(x.transpose(0, 1)).transpose(0, 1)


def test_blocks_that_are_led_by_time_keep_their_inputs_apart():
    model = TimeFirst()
    result = assert_matches_dense(model, SEQUENCES, depth=2)
    assert torch.allclose(result.layer_growth[:, 1], result.log_growth, atol=1e-3)


@pytest.mark.parametrize("make", [lambda: nn.GRU(4, 6), lambda: TimeFirst().layers])
def test_a_layer_that_would_take_the_batch_for_time_is_refused(make):
    model = make()
    with pytest.raises(InputError, match="batch_first=True"):
        lyapunov_exponents(model, SEQUENCES, depth=5, logits=0 if type(model) is nn.GRU else None)


class Flow(nn.Module):
    def __init__(self, solve):
        super().__init__()
        self.field, self.head, self.solve = perceptron(), nn.Linear(3, 2), solve

    def forward(self, x):
        named = {"adjoint_params": ()} if self.solve is torchdiffeq.odeint_adjoint else {}
        times = x.new_tensor([0, 4])
        path = self.solve(lambda t, y: self.field(y), x, times, rtol=1e-6, atol=1e-6, **named)
        return self.head(path[-1])


@pytest.mark.parametrize("solve", [torchdiffeq.odeint, torchdiffeq.odeint_adjoint])
def test_an_adaptive_solvers_stages_are_neither_blocks_nor_the_hidden_state(solve):
    batch = POINTS[:2] * torch.tensor([[0.1], [30]])  # which take different numbers of steps
    assert assert_matches_dense(Flow(solve), batch, depth=1, batch_size=1).blocks == ("output",)


def test_an_operation_with_only_a_first_backward_pass_is_refused():
    class Once(torch.autograd.Function):
        forward = staticmethod(lambda context, x: 2 * x)
        backward = staticmethod(torch.autograd.function.once_differentiable(lambda _, u: 2 * u))

    model = perceptron()
    model.register_forward_hook(lambda layer, arguments, output: Once.apply(output))
    with pytest.raises(InputError, match="neither by a second derivative nor in forward mode"):
        lyapunov_exponents(model, POINTS, at="logits")


def test_padding_is_left_out_wherever_it_lies_and_whatever_it_holds():
    model = nn.TransformerEncoderLayer(4, 2, 8, 0, batch_first=True)
    mask = torch.tensor([[1, 1, 1, 1, 0], [0, 0, 0, 1, 1], [1, 1, 1, 1, 1], [1, 1, 0, 0, 0]])
    padded = SEQUENCES.masked_fill(mask[..., None] == 0, torch.nan)
    result = lyapunov_exponents(model, padded, depth=1, mask=mask, direction=True)
    for row, kept in enumerate(mask.bool()):

        def masked(x, kept=kept):
            return model(x, src_key_padding_mask=~kept[None])[:, kept]

        jacobian = torch.autograd.functional.jacobian(masked, SEQUENCES[row, None]).reshape(-1, 20)
        _, values, vectors = torch.linalg.svd(jacobian)
        assert result.log_growth[row] == pytest.approx(values[0].log().item(), abs=1e-3)
        assert abs(vectors[0] @ result.direction[row].flatten()) == pytest.approx(1, abs=1e-2)


@pytest.mark.parametrize("mask", [torch.ones(4, 4), torch.zeros(4, 5), torch.full((4, 5), -1e9)])
def test_a_mask_of_another_shape_or_kind_is_refused(mask):
    with pytest.raises(InputError, match="The mask"):
        lyapunov_exponents(nn.Linear(4, 4), SEQUENCES, depth=1, mask=mask)
