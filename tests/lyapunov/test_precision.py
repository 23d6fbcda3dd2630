"""Deep products that leave float32's range or digits: right, or NaN and not converged."""

import math

import pytest
import torch
from torch import nn

from orbitlib import lyapunov_exponents
from tests.networks import noise


def tanh_network(layers, gain, width=32):
    stack = [nn.Linear(width, width, bias=False) for _ in range(layers)]
    for seed, layer in enumerate(stack):
        layer.weight.data = gain * noise(width, width, seed=seed + 1) / width**0.5
    return nn.Sequential(*(part for layer in stack for part in (layer, nn.Tanh())))


def dense_logs(model, x):
    jacobian = torch.autograd.functional.jacobian(model.double(), x.double(), vectorize=True)
    return torch.linalg.svdvals(jacobian).log()


def scaling(factor, layers):
    stack = [nn.Linear(2, 2, bias=False) for _ in range(layers)]
    for layer in stack:
        layer.weight.data = torch.diag(torch.tensor([factor, factor / 2]))
    return nn.Sequential(*stack)


@pytest.mark.parametrize("layers", [60, 130, 200])
def test_a_contraction_below_float32s_range_is_right(layers):
    model, batch = tanh_network(layers, 0.5), noise(1, 32)
    result = lyapunov_exponents(model, batch, depth=layers)
    assert result.converged.all()
    assert result.log_growth.item() == pytest.approx(
        dense_logs(model, batch[0])[0].item(), abs=1e-4
    )
    others = (result.relative_log_growth, result.perturbation_exponent, result.layer_growth)
    assert all(column.isfinite().all() for column in others)


def test_values_below_float32s_digits_are_right_and_those_below_float64s_are_nan():
    model, batch = tanh_network(50, 2.5), noise(1, 32)
    result = lyapunov_exponents(model, batch, 32, depth=50)
    found, truth = 50 * result.spectrum[0], dense_logs(model, batch[0])
    is_resolved = found.isfinite()
    assert is_resolved[truth > truth[0] - 24].all() and found[~is_resolved].isnan().all()
    assert (found - truth)[is_resolved].abs().max() < 5e-3
    assert found[-1].isnan() and not result.converged.any()
    count = int(is_resolved.sum())
    assert count > 6 and lyapunov_exponents(model.float(), batch, count - 1, depth=50).converged


@pytest.mark.parametrize("factor", [1e-20, 1e20])
def test_growth_whose_square_float64_cannot_hold_is_right(factor):
    result = lyapunov_exponents(scaling(factor, 12), noise(1, 2), depth=12)
    assert result.converged.all()
    assert result.exponent.item() == pytest.approx(math.log(factor))


@pytest.mark.parametrize(("factor", "layers"), [(1e-20, 20), (1e-20, 40), (1e20, 20)])
def test_growth_beyond_float64_is_nan_and_not_converged(factor, layers):
    result = lyapunov_exponents(scaling(factor, layers), noise(1, 2), depth=layers)
    assert result.exponent.isnan().all() and not result.converged.any()


def test_a_model_that_runs_only_in_float32_gets_no_number_below_its_range():
    class Single(nn.Module):
        def forward(self, x):
            return x.float() @ (1e-30 * torch.eye(2)) @ (1e-30 * torch.eye(2))

    result = lyapunov_exponents(Single(), noise(1, 2), depth=2)
    assert result.exponent.isnan().all() and not result.converged.any()
