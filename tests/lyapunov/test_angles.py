import math

import numpy as np
import pytest
import torch

from orbitlib.errors import InputError
from orbitlib.lyapunov.angles import angle_dynamics


def test_a_diagonal_layer_multiplies_the_tangent_of_the_angle():
    orbit = angle_dynamics([np.diag([1, 3])] * 4, [math.cos(0.1), math.sin(0.1)])
    gain = 3.0 ** np.arange(5)
    angles = np.arctan(gain * math.tan(0.1))
    assert orbit.angles == pytest.approx(angles)
    assert np.exp(orbit.log_sensitivity) == pytest.approx(
        gain * (np.cos(angles) / math.cos(0.1)) ** 2
    )


def test_growth_in_length_is_not_chaos():
    orbit = angle_dynamics([1e200 * np.eye(2)] * 5, [1, 2])
    assert orbit.exponent == pytest.approx(0, abs=1e-12)
    assert orbit.angles == pytest.approx([math.atan(2)] * 6)


@pytest.mark.parametrize("seed", range(5))
def test_against_the_dense_jacobian_of_the_normalised_network(seed):
    rng = np.random.default_rng(seed)
    weights, (start, toward) = rng.normal(size=(5, 16, 16)), rng.normal(size=(2, 16))

    def network(state):
        for weight in torch.tensor(weights):
            state = torch.relu(weight @ state)
        return state / state.norm()

    unit, tangent = np.linalg.qr(np.column_stack([start, toward])).Q.T
    unit = torch.tensor(unit * np.sign(unit @ start))
    jacobian = torch.autograd.functional.jacobian(network, unit).numpy()
    orbit = angle_dynamics(weights, start, toward)
    assert orbit.states[-1] == pytest.approx(network(unit).numpy())
    assert orbit.exponent == pytest.approx(math.log(np.linalg.norm(jacobian @ tangent)) / 5)


def test_one_unit_on_erases_the_angle_and_none_ends_the_orbit():
    erased = angle_dynamics([[[0.3, 0.7], [-1, -1]], np.ones((2, 2))], [1, 2])
    assert erased.log_sensitivity.tolist() == [0, -math.inf, -math.inf]
    assert not erased.died
    dead = angle_dynamics([np.eye(2), -np.eye(2), np.eye(2)], [1, 2])
    assert (dead.died, dead.exponent, len(dead.states)) == (True, -math.inf, 2)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([np.eye(2)], [0, 0]), "^start"),
        (([np.eye(1)], [1]), "^start"),
        (([np.eye(2)], [1, 2], [-2, -4]), "^direction"),
        (([np.eye(2)], [1, 2], [1, 0, 0]), "^direction"),
        (([np.eye(3)], [1, 2]), "layer 1"),
        (([], [1, 2]), "empty"),
        (([np.eye(3)], [1, 2, 3]), "width 2"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(InputError, match=message):
        _ = angle_dynamics(*arguments).angles
