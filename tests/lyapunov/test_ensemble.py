import math
import subprocess
import sys

import mpmath
import numpy as np
import pytest
from scipy.special import digamma, polygamma
from scipy.stats import binom

from orbitlib.errors import InputError
from orbitlib.lyapunov.ensemble import (
    DEFAULT_VARIANCES,
    DEFAULT_WIDTHS,
    _layer_growth,
    ensemble_cell,
)


def test_width_one_is_never_chaotic():
    assert 1 in DEFAULT_WIDTHS
    assert max(ensemble_cell("tanh", 1, variance).exponent for variance in DEFAULT_VARIANCES) < 0


@pytest.mark.parametrize(("variance", "sign"), [(0.5, -1), (16, 1), (1000, -1)])
def test_width_sixteen_is_chaotic_only_between_order_and_saturation(variance, sign):
    assert 16 in DEFAULT_WIDTHS
    assert variance in DEFAULT_VARIANCES
    cell = ensemble_cell("tanh", 16, variance)
    assert sign * cell.exponent > 5 * cell.standard_error > 0
    assert len(cell.spectrum) == 16
    assert np.isfinite(cell.spectrum).all()


def test_an_ordered_tanh_network_has_the_newman_spectrum():
    cell = ensemble_cell("tanh", 5, 0.5, depth=400, networks=32)
    freedom = np.arange(5, 0, -1)
    newman = (math.log(0.5 / 5) + math.log(2) + digamma(freedom / 2)) / 2
    errors = np.sqrt(polygamma(1, freedom / 2) / 4 / (400 * 32))
    assert np.all(abs(cell.spectrum - newman) < 4 * errors)
    assert cell.standard_error == pytest.approx(errors[0], rel=0.4)


def test_a_wide_tanh_network_approaches_mean_field():
    cell = ensemble_cell("tanh", 256, 4, depth=100, networks=4, burn_in=10, top_k=1)
    assert cell.mean_field == pytest.approx(0.1547, abs=5e-5)
    assert abs(cell.exponent - cell.mean_field) < 3 * cell.standard_error < 0.03


def test_relu_against_its_closed_form():
    # With r units on, a unit vector's squared length becomes (variance / width) χ²_r.
    on = np.arange(1, 25)
    expected = binom.pmf(on, 24, 0.5) @ (math.log(2 * 3 / 24) + digamma(on / 2)) / 2
    cell = ensemble_cell("relu", 24, 3, depth=300, networks=16, top_k=2)
    # Four standard errors, and a quarter of the gap to mean field.
    assert cell.exponent == pytest.approx(expected, abs=0.015)


def test_relu_variance_only_shifts_the_spectrum_even_where_the_state_would_overflow():
    plain, huge = (ensemble_cell("relu", 24, variance, depth=50) for variance in (2, 2e100))
    assert np.subtract(huge.spectrum, 50 * math.log(10)) == pytest.approx(plain.spectrum)
    assert math.isfinite(plain.spectrum[1])
    assert plain.spectrum[12] == -math.inf


@pytest.mark.parametrize("width", [1, 3])
def test_dead_relu_networks(width):
    cell = ensemble_cell("relu", width, 2)
    assert (cell.exponent, cell.standard_error, cell.mean_field) == (-math.inf, 0, 0)
    assert cell.spectrum == (-math.inf,) * width


@pytest.mark.parametrize("scale", [1, 20, 200])
@pytest.mark.parametrize("k", [2, 4])
def test_saturation_against_the_dense_product_in_exact_arithmetic(scale, k):
    rng = np.random.default_rng(scale)
    weights, state = rng.normal(0, scale, (3, 4, 4)), rng.uniform(-1, 1, 4)
    growth = sum(_layer_growth("tanh", weights[:, None], state[None], k))[0]

    with mpmath.workdps(100 + 25 * scale):
        product = mpmath.eye(4)
        for weight in weights:
            slopes = mpmath.diag([mpmath.sech(h) ** 2 for h in weight @ state])
            product = slopes * mpmath.matrix(weight.tolist()) * product
            state = np.tanh(weight @ state)
        gram = product.T * product
        # mpmath's det gives up on graded matrices, so eliminate: pivot i is R[i, i]².
        for i in range(k):
            for j in range(i + 1, k):
                gram[j, :] -= gram[i, :] * (gram[j, i] / gram[i, i])
    assert growth == pytest.approx([float(mpmath.log(gram[i, i])) / 2 for i in range(k)], rel=1e-9)


def test_cells_are_deterministic_sorted_and_never_nan():
    rng = np.random.default_rng(0)
    for activation in ["tanh", "relu"] * 10:
        arguments = activation, int(rng.integers(1, 20)), 10 ** rng.uniform(-12, 12)
        cell = ensemble_cell(*arguments, depth=5, burn_in=2)
        assert cell == ensemble_cell(*arguments, depth=5, burn_in=2)
        assert not np.isnan([cell.standard_error, cell.mean_field, *cell.spectrum]).any()
        assert cell.exponent == cell.spectrum[0] == max(cell.spectrum)
        assert activation == "relu" or np.isfinite(cell.spectrum).all()


def test_the_standard_error_predicts_the_spread_between_seeds():
    cells = [ensemble_cell("tanh", 4, 8, depth=20, burn_in=5, seed=seed) for seed in range(60)]
    spread = np.std([cell.exponent for cell in cells], ddof=1)
    assert np.mean([cell.standard_error for cell in cells]) == pytest.approx(spread, rel=0.25)


def test_importing_it_does_not_load_torch():
    code = "import sys, orbitlib.lyapunov.ensemble; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"


@pytest.mark.parametrize(
    "change",
    [
        {"activation": "gelu"},
        {"width": 0},
        {"width": 2.5},
        {"variance": -1},
        {"depth": 0},
        {"networks": 1},
        {"burn_in": -1},
        {"top_k": 0},
        {"seed": -1},
    ],
)
def test_bad_arguments(change):
    with pytest.raises(InputError, match=f"^{next(iter(change))}:"):
        ensemble_cell(**{"activation": "tanh", "width": 2, "variance": 1, **change})
