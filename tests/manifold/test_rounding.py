import numpy as np
import pytest
import torch
from torch.nn.functional import softplus

from orbitlib.manifold.charts.softplus.chart import (
    hidden_units,
    monomials,
    polynomial_terms,
    unit_inputs,
)
from orbitlib.manifold.charts.softplus.solver import rounded


def features(count, dim, generator):
    times = torch.tensor(generator.uniform(-1, 1, (count, dim)))
    hidden = softplus(unit_inputs(times, torch.tensor(hidden_units(dim)).double()))
    return torch.cat([monomials(times), hidden], 1)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("dim", [1, 2])
def test_rounding_moves_new_points_far_less_than_rounding_each_weight_alone(dim, seed):
    generator, terms = np.random.default_rng(seed), polynomial_terms(dim)
    seen, new = features(512, dim, generator), features(2000, dim, generator).numpy()
    exact = generator.normal(size=(seen.shape[1], 3))
    polynomial, weights, step = rounded(seen, torch.tensor(exact), terms)
    ours = new @ (np.concatenate([polynomial, step * weights]) - exact)
    alone = new[:, terms:] @ (step * np.rint(exact[terms:] / step) - exact[terms:])
    alone -= new[:, :terms] @ np.linalg.lstsq(new[:, :terms], alone, rcond=None)[0]
    assert np.abs(ours).mean() < np.abs(alone).mean() / 10


def test_a_flat_chart_stays_flat_even_with_fewer_points_than_weights():
    seen = features(3, 2, np.random.default_rng(0))
    exact = torch.zeros(seen.shape[1], 1).double()
    exact[:6] = 0.5
    polynomial, weights, _ = rounded(seen, exact, 6)
    assert (polynomial == 0.5).all()
    assert not weights.any()
