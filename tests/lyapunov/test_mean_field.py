import math

import mpmath
import numpy as np
import pytest

from orbitlib.errors import InputError
from orbitlib.lyapunov.mean_field import critical_variance, mean_field_exponent


def test_known_values():
    assert mean_field_exponent("tanh", 4) == pytest.approx(0.1547, abs=5e-5)
    assert critical_variance("tanh", 0.05) == pytest.approx(1.761, abs=5e-4)
    assert critical_variance("tanh") == 1
    assert critical_variance("relu") == critical_variance("relu", 0.3) == 2
    assert mean_field_exponent("relu", 8) == pytest.approx(math.log(2))


@pytest.mark.parametrize("variance", [1e-300, 0.5, 1, 1 + 1e-15])
def test_an_ordered_tanh_network_is_linear(variance):
    assert mean_field_exponent("tanh", variance) == pytest.approx(math.log(variance) / 2, abs=1e-12)


@pytest.mark.parametrize("q", [0.01, 0.9, 1.1, 30, 1e6])
@pytest.mark.parametrize("bias_share", [0, 0.4])
def test_against_adaptive_quadrature(q, bias_share):
    # Choosing q* and solving for the variance needs no root finder.
    def mean(function):
        def integrand(h):
            return function(h) * mpmath.fp.exp(-h * h / (2 * q))

        return 2 * mpmath.fp.quad(integrand, [0, 0.3, 1, 4, 40]) / math.sqrt(2 * math.pi * q)

    variance = (1 - bias_share) * q / (1 - mean(lambda h: math.cosh(h) ** -2))
    expected = math.log(variance * mean(lambda h: math.cosh(h) ** -4)) / 2
    assert mean_field_exponent("tanh", variance, bias_share * q) == pytest.approx(
        expected, abs=1e-9
    )


def test_the_boundary_separates_order_from_chaos_and_rises_with_the_bias():
    biases = np.sort(10 ** np.random.default_rng(0).uniform(-6, 4, 8))
    edges = [critical_variance("tanh", bias) for bias in biases]
    assert np.all(np.diff(edges) > 0)
    for bias, edge in zip(biases, edges, strict=True):
        assert mean_field_exponent("tanh", edge * 0.999, bias) < 0
        assert mean_field_exponent("tanh", edge * 1.001, bias) > 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("gelu", 1), "tanh or relu"),
        (("tanh", 0), "^variance"),
        (("tanh", math.nan), "^variance"),
        (("relu", math.inf), "^variance"),
        (("tanh", 1, -0.1), "^bias_variance"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(InputError, match=message):
        mean_field_exponent(*arguments)
