"""The paper's bound, and the held-out one."""

import math

import numpy as np
import pytest
from scipy.integrate import quad

from benchmarks.manifold.clouds import cloud
from orbitlib.errors import InputError
from orbitlib.manifold import (
    Covering,
    ModelClass,
    excess_risk_bound,
    held_out_bound,
    rademacher_bound,
)

ENCODERS = Covering(parameters=100, size=10.0)
EXAMPLES = {
    "stable": lambda m: ModelClass.stable(m, 3, 1.0, ENCODERS, Covering(12, 5.0), 1.0, 0.5),
    "affine": lambda m: ModelClass.affine(m, 3, 1.0, ENCODERS, 1.0),
    "recurrent": lambda m: ModelClass.recurrent(m, 3, 1.0, ENCODERS, 1.0),
}


def bound(example, dim):
    return rademacher_bound(EXAMPLES[example](dim), 1000)


@pytest.mark.parametrize("example", EXAMPLES)
def test_the_bound_falls_as_the_root_of_the_count(example):
    few, many = (excess_risk_bound(EXAMPLES[example](2), count) for count in (100, 10_000))
    assert few / many == pytest.approx(10)


def test_example_one_grows_as_the_three_halves_power():
    assert math.log2(bound("stable", 64) / bound("stable", 32)) == pytest.approx(1.5, abs=0.05)


def test_example_two_grows_exponentially():
    assert math.log(bound("affine", 41) / bound("affine", 40)) == pytest.approx(1, abs=0.05)


def test_example_three_grows_polynomially():
    powers = [math.log2(bound("recurrent", 2 * m) / bound("recurrent", m)) for m in (16, 32)]
    assert all(1.5 < power < 2.1 for power in powers)


def test_the_infimum_is_just_below_the_papers_equal_shares():
    family, m, contraction = EXAMPLES["stable"](2), 2, 0.5

    def integrand(delta):
        radius = contraction / m * delta / 3
        terms = ((m * 100, 10 / radius), (m * 12, 5 / radius), (3, 1 / (delta / 3)))
        return math.sqrt(sum(count * max(math.log(ratio), 0) for count, ratio in terms))

    equal = quad(integrand, 0, family.diameter)[0]
    assert 0.85 * equal < rademacher_bound(family, 1) < equal


def test_theorem_two_adds_the_confidence_term_and_scales_with_the_constant():
    family = EXAMPLES["affine"](2)
    deviation = family.diameter * math.sqrt(2 * math.log(100) / 500)
    expected = 4 * 3 * rademacher_bound(family, 500) + deviation
    assert excess_risk_bound(family, 500, 0.99, constant=3) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("draw", "risk"),
    [
        (lambda generator, n: generator.random(n), 0.5),
        (lambda generator, n: 1.0 * (generator.random(n) < 0.05), 0.05),
        (lambda generator, n: generator.exponential(0.3, n), 0.3 * (1 - math.exp(-1 / 0.3))),
    ],
    ids=["uniform", "rare failures", "clipped tail"],
)
@pytest.mark.parametrize("count", [10, 200])
def test_the_held_out_bound_reaches_its_coverage(draw, risk, count):
    generator = np.random.default_rng(count)
    uppers = np.array([held_out_bound(draw(generator, count), 1.0, 0.9).upper for _ in range(200)])
    assert np.mean(uppers >= risk) >= 0.9


def test_small_errors_get_a_far_tighter_bound_than_hoeffdings():
    errors = np.random.default_rng(0).exponential(0.005, 2000)
    slack = held_out_bound(errors, 2.0).upper - errors.mean()
    assert 0 < slack < 2.0 * math.sqrt(math.log(20) / (2 * 2000)) / 8


def test_the_held_out_bound_states_its_ceiling_and_what_it_clipped(helix):
    found = held_out_bound([0.0, 1.0, 50.0], ceiling=2.0)
    assert (found.ceiling, found.count, found.clipped, found.mean) == (2.0, 3, 1, 1.0)
    fitted = helix.risk_bound(cloud("helix", 1, 5000))
    assert fitted.ceiling == 2 * helix.radius_
    assert -helix.score(cloud("helix", 2)) < fitted.upper < 0.005 * helix.radius_


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: held_out_bound([], 1.0), "empty"),
        (lambda: held_out_bound([np.nan], 1.0), "missing"),
        (lambda: held_out_bound([0.1], 0.0), "ceiling"),
        (lambda: held_out_bound([0.1], 1.0, 95), "confidence"),
        (lambda: excess_risk_bound(EXAMPLES["affine"](1), 0), "count"),
        (lambda: EXAMPLES["affine"](1000), "overflows"),
    ],
)
def test_unusable_arguments_are_named(call, cause):
    with pytest.raises(InputError, match=cause):
        call()
