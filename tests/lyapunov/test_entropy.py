import math
from itertools import product

import numpy as np
import pytest
import torch

from orbitlib.errors import InputError
from orbitlib.lyapunov.entropy import ensemble_entropy, separated_orbits, spectrum_entropy

INTERVAL = np.linspace(0, 1, 20_000)


def tent(slope):
    return lambda x: slope * torch.minimum(x, 1 - x)


def test_entropy_from_a_spectrum():
    assert spectrum_entropy([math.log(4), math.log(2), 0, -3, -math.inf]) == pytest.approx(3)
    assert spectrum_entropy([-1]) == 0


@pytest.mark.parametrize("slope", [2, 1.7])
def test_a_tent_map_has_the_entropy_of_its_slope(slope):
    coarse, fine = (separated_orbits(tent(slope), INTERVAL, e, steps=4) for e in (0.1, 0.01))
    assert coarse.entropy < fine.entropy
    assert fine.entropy == pytest.approx(math.log2(slope), abs=0.05)


def test_steps_that_exhaust_the_sample_are_left_out():
    counted = separated_orbits(tent(2), INTERVAL[::10], 0.1, steps=9)
    assert counted.counts[-1] > 600
    assert counted.resolved_steps == 4
    assert counted.entropy == pytest.approx(1, abs=0.15)
    with pytest.raises(InputError, match="more points"):
        _ = separated_orbits(tent(2), INTERVAL[::1000], 0.1, steps=3).entropy


def test_a_contraction_has_no_entropy_even_in_place():
    counted = separated_orbits(lambda x: x.mul_(0.5), np.arange(1000.0), 99, steps=4)
    assert counted.counts.tolist() == [10] * 5
    assert counted.entropy == pytest.approx(0, abs=1e-12)


@pytest.mark.parametrize("seed", range(4))
def test_counts_against_all_pairs(seed):
    rng = np.random.default_rng(seed)
    weights = [rng.normal(size=shape) for shape in [(2, 3), (3, 1), (1, 2)]]
    states, epsilon = [rng.uniform(-1, 1, (80, 2))], rng.uniform(0.2, 0.6)
    for weight in weights:
        states.append(np.sin(states[-1] @ weight))
    gaps = [np.linalg.norm(state[:, None] - state, axis=2) for state in states]
    expected = []
    for distance in np.maximum.accumulate(gaps):
        kept = []
        for i in range(80):
            if np.all(distance[i, kept] > epsilon):
                kept.append(i)
        expected.append(len(kept))

    maps = [lambda x, w=weight: torch.sin(x @ torch.tensor(w)) for weight in weights]
    assert separated_orbits(maps, states[0], epsilon).counts.tolist() == expected


@pytest.mark.parametrize(("epsilon", "paths"), [(0.1, 16), (3.9, 16), (4.1, 1)])
def test_ensemble_entropy_of_two_choices_a_layer(epsilon, paths):
    # Where two networks differ, each of the 4 points is 2 from its twin: 4 in the joint space.
    networks = product([lambda x: x * 0 + 1, lambda x: x * 0 - 1], repeat=4)
    entropy = ensemble_entropy(networks, [0, 1, 2, 3], epsilon)
    assert entropy == math.log2(paths) / 4


def test_repeated_networks_add_no_paths():
    networks = [torch.sin, torch.cos, torch.sin, torch.cos, torch.neg]
    assert ensemble_entropy(networks, [[1, 2]], 0.01, steps=2) == math.log2(3) / 2


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: spectrum_entropy([math.nan]), "^exponents"),
        (lambda: spectrum_entropy([]), "^exponents"),
        (lambda: separated_orbits([torch.sin], [1, 2], 0), "^epsilon"),
        (lambda: separated_orbits([torch.sum], [1, 2], 1), "one row for each"),
        (lambda: separated_orbits([torch.log], [0, 2], 1), "not finite"),
        (lambda: ensemble_entropy([], [1], 1), "^networks"),
        (lambda: ensemble_entropy([[torch.sin], [torch.sin] * 2], [1], 1), "same depth"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(InputError, match=message):
        call()
