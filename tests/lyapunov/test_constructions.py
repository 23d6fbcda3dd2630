import math

import numpy as np
import pytest
import torch

from orbitlib.errors import InputError
from orbitlib.lyapunov.angles import angle_dynamics
from orbitlib.lyapunov.constructions import chaotic_tanh_network, sensitive_relu_network
from orbitlib.lyapunov.spectra import lyapunov_spectrum


def run(network, state):
    for layer in network.layers:
        state = layer(state)
    return state


@pytest.mark.parametrize("exponent", [0.1, 3, 50, 600])
def test_theorem_2_reaches_the_exponent_from_a_nonzero_state(exponent):
    network = chaotic_tanh_network(exponent)
    assert run(network, torch.tensor(network.start)).tolist() == pytest.approx([0.5, 0])
    spectrum = lyapunov_spectrum(network.layers, network.start, burn_in=50)
    assert spectrum.exponents == pytest.approx([exponent, math.log(0.75 * math.log(3))])


@pytest.mark.parametrize("seed", range(5))
def test_theorem_2_separates_two_real_trajectories_from_any_start(seed):
    rng = np.random.default_rng(seed)
    exponent, start = rng.uniform(0.1, 1.5), rng.uniform(-0.9, 0.9, 2 + seed)
    network = chaotic_tanh_network(exponent, depth=6, start=start)
    here, there = run(network, torch.tensor(np.array([start, start + 1e-9 * network.direction])))
    assert here.numpy() == pytest.approx(start)
    assert math.log((there - here).norm() / 1e-9) / 6 == pytest.approx(exponent, abs=1e-4)


@pytest.mark.parametrize(("sensitivity", "depth"), [(0.1, 1), (1000, 10), (1024, 11), (1e30, 100)])
def test_theorem_3_against_autograd(sensitivity, depth):
    network = sensitive_relu_network(sensitivity)
    turn = torch.zeros((), dtype=torch.float64, requires_grad=True)
    rotation = torch.stack([turn.cos(), -turn.sin(), turn.sin(), turn.cos()]).reshape(2, 2)
    x, y = run(network, rotation @ torch.tensor(network.start))
    (derivative,) = torch.autograd.grad(torch.atan2(y, x), turn)
    assert len(network.weights) == depth
    assert derivative.item() == pytest.approx(2.0**depth)
    assert derivative > sensitivity


@pytest.mark.parametrize("sensitivity", [1000, 1e300])
def test_theorem_3_by_angle_dynamics(sensitivity):
    network = sensitive_relu_network(sensitivity)
    orbit = angle_dynamics(network.weights, network.start)
    assert orbit.log_sensitivity[-1] > math.log(sensitivity)
    assert orbit.exponent == pytest.approx(math.log(2))


@pytest.mark.parametrize(
    "change",
    [
        {"exponent": 0},
        {"exponent": 1000},
        {"depth": 0},
        {"start": [0.5]},
        {"start": [0, 0]},
        {"start": [1, 0]},
        {"start": [0.5, math.nan]},
    ],
)
def test_impossible_tanh_networks(change):
    with pytest.raises(InputError, match=f"^{next(iter(change))}:"):
        chaotic_tanh_network(**{"exponent": 1, **change})


@pytest.mark.parametrize("sensitivity", [0, math.inf, math.nan])
def test_impossible_relu_networks(sensitivity):
    with pytest.raises(InputError, match=r"^sensitivity"):
        sensitive_relu_network(sensitivity)
