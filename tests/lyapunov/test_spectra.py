import math

import numpy as np
import pytest
import torch
from scipy.special import digamma, polygamma

from orbitlib.errors import InputError
from orbitlib.lyapunov.spectra import lyapunov_spectrum, matrix_spectrum


def test_logistic_map():
    spectrum = lyapunov_spectrum(lambda x: 4 * x * (1 - x), 0.3, steps=1000)
    assert spectrum.exponents == pytest.approx([math.log(2)], abs=0.005)


def test_henon_map():
    def henon(state):
        x, y = state
        return torch.stack([1 - 1.4 * x * x + y, 0.3 * x])

    spectrum = lyapunov_spectrum(henon, [0.1, 0.1], steps=2050, burn_in=50)
    assert np.all(abs(spectrum.exponents - [0.41922, -1.62319]) < 3 * spectrum.standard_error)
    assert np.all(spectrum.standard_error < 0.015)
    assert spectrum.history.sum(axis=1) == pytest.approx(np.full(2000, math.log(0.3)))


def test_newman_spectrum_and_its_standard_error():
    matrices = np.random.default_rng(0).normal(0, 0.7, (4000, 4, 4))
    spectrum = matrix_spectrum(matrices)
    half = np.arange(4, 0, -1) / 2
    error = np.sqrt(polygamma(1, half) / 4 / 4000)
    newman = math.log(0.7) + (math.log(2) + digamma(half)) / 2
    assert np.all(abs(spectrum.exponents - newman) < 3 * error)
    assert spectrum.standard_error == pytest.approx(error, rel=0.5)


def test_history_is_the_running_mean_after_the_burn_in():
    spectrum = matrix_spectrum(np.exp([9, 1, 3, -4]), burn_in=1)
    assert spectrum.history[:, 0] == pytest.approx([1, 2, 0])
    assert spectrum.exponents == spectrum.history[-1]
    assert matrix_spectrum([2]).standard_error == [math.inf]


def test_exponents_of_one_matrix_are_its_eigenvalues_however_far_apart():
    spectrum = matrix_spectrum([[[1e-40, 0, 0], [1, 3, 0], [2, 1, 0.5]]] * 60, burn_in=40)
    assert spectrum.exponents == pytest.approx(np.log([3, 0.5, 1e-40]))


@pytest.mark.parametrize("seed", range(3))
def test_a_network_against_its_dense_jacobians(seed):
    torch.manual_seed(seed)
    layers = [torch.nn.Linear(4, 4).double() if i % 2 else torch.nn.Tanh() for i in range(6)]
    network, start = torch.nn.Sequential(*layers), torch.randn(4, dtype=torch.float64)
    jacobian = torch.autograd.functional.jacobian
    dense = [jacobian(network[i], network[:i](start)).numpy() for i in range(6)]

    spectrum = lyapunov_spectrum(network, start)
    assert spectrum.history == pytest.approx(matrix_spectrum(dense).history)
    assert 6 * spectrum.exponents.sum() == pytest.approx(jacobian(network, start).slogdet()[1])
    assert all(parameter.grad is None for parameter in network.parameters())


def test_top_k_gives_the_leading_part():
    matrices = [np.diag([0.5, 4, 1, 2])] * 50
    assert matrix_spectrum(matrices, top_k=2, burn_in=40).exponents == pytest.approx(np.log([4, 2]))


def test_erased_directions_are_minus_infinity():
    relu = lyapunov_spectrum(lambda x: torch.relu_(x).mul(2), [-1, 1, 1], steps=9, burn_in=1)
    assert relu.exponents == pytest.approx([math.log(2), math.log(2), -math.inf])
    assert relu.standard_error[2] == 0
    narrow = matrix_spectrum([np.ones((1, 2)), np.ones((3, 1)), 5 * np.eye(3)], burn_in=2)
    assert narrow.exponents == pytest.approx([math.log(5), -math.inf])
    assert lyapunov_spectrum(torch.floor, [0.5], steps=3).exponents == [-math.inf]


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_float32_and_changing_shapes_without_gradients(mode):
    with mode():
        maps = [lambda x: 3 * x.T, torch.flatten, lambda x: 9 * x]
        spectrum = lyapunov_spectrum(maps, torch.ones(2, 3))
    assert spectrum.exponents == pytest.approx([math.log(3)] * 6, rel=1e-5)


@pytest.mark.parametrize(
    ("maps", "start", "options", "message"),
    [
        (torch.sin, 1, {}, "single map"),
        (torch.sin, 1, {"steps": 0}, "^steps"),
        ([], 1, {}, "too few"),
        ([torch.sin], 1, {"steps": 2}, "too few"),
        ([np.eye(1)], 1, {}, "not callable"),
        ([torch.sin], math.nan, {}, "not finite"),
        ([torch.sin], 1, {"top_k": 2}, "^top_k"),
        ([torch.sin], 1, {"burn_in": 1}, "^burn_in"),
        ([torch.detach], 1, {}, "cannot be differentiated"),
        (torch.exp, 1, {"steps": 9}, "after step 4"),
        ([torch.sqrt], 0, {}, "Jacobian of step 1"),
    ],
)
def test_bad_maps(maps, start, options, message):
    with pytest.raises(InputError, match=message):
        lyapunov_spectrum(maps, start, **options)


@pytest.mark.parametrize("matrices", [[], [np.eye(2), np.eye(3)], [np.ones((2, 2, 2))]])
def test_bad_matrices(matrices):
    with pytest.raises(InputError, match=r"^jacobians"):
        matrix_spectrum(matrices)
