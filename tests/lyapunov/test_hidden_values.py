"""What `converged` promises, on spectra whose leading values are planted to be missed."""

import math
from dataclasses import dataclass

import pytest
import torch
from scipy.stats import binom
from torch import nn

from orbitlib import lyapunov_exponents
from orbitlib.lyapunov.jacobians.lanczos import polished, top_singular_values
from tests.networks import noise

BULKS = {
    "flat": torch.ones,
    "clustered": lambda n: torch.tensor([1, 0.999, 0.7, 0.699, 0.2]).repeat(n)[:n],
    "decaying": lambda n: torch.arange(1, n + 1) ** -0.5,
    "even": lambda n: torch.linspace(1, 0, n),
}


@dataclass
class Spectra:
    """Each row's values, with the first along `axis`, so that rounding falls as in a network."""

    values: torch.Tensor
    axis: torch.Tensor
    dtype: torch.dtype = torch.float32

    def reflected(self, v):
        normal = self.axis.clone()
        normal[0] -= 1
        return v - (v * normal).sum(1, keepdim=True) * (2 * normal / normal.square().sum())

    def apply(self, v):
        return self.reflected(self.values * self.reflected(v)).to(self.dtype).float()

    transpose = apply

    def trace(self, v):
        product = self.apply(v)
        return product, product.norm(dim=1, keepdim=True)

    def select(self, rows):
        return Spectra(self.values[rows], self.axis, self.dtype)


def planted(bulk, size, count, seed):
    leads = torch.logspace(-2, 0, count)[:, None]
    values = torch.cat([1 + leads, BULKS[bulk](size - 1).expand(count, -1)], 1)
    return Spectra(values, nn.functional.normalize(noise(size, seed=seed), dim=0))


def misses(found, spectra):
    assert found.converged.all()
    assert (found.values[:, 0] <= 1.0001 * spectra.values[:, 0]).all()
    return int((spectra.values[:, 0] > 1.005 * found.values[:, 0]).sum())


@pytest.mark.parametrize("bulk", BULKS)
@pytest.mark.parametrize(("size", "count"), [(20, 3000), (1000, 1000), (150_000, 12)])
def test_a_hidden_value_is_missed_by_no_more_than_the_stated_chance(bulk, size, count):
    count //= 4 if bulk == "even" else 1  # it takes five times the rounds
    spectra, starts = planted(bulk, size, count, seed=size), noise(count, 1, size, seed=size + 1)
    found = top_singular_values(spectra, starts, 3e-3, 120, traces=True)
    assert misses(found, spectra) <= binom.ppf(0.99, count, 1e-3)


def unlucky(spectra, chance):
    """Starts whose part along the leading vector is as small as a random one's is by `chance`."""
    count, size = spectra.values.shape
    starts = noise(count, size, seed=3)
    starts = nn.functional.normalize(starts - (starts @ spectra.axis)[:, None] * spectra.axis)
    return (starts + chance * math.sqrt(math.pi / 2 / size) * spectra.axis)[:, None]


@pytest.mark.parametrize("bulk", BULKS)
@pytest.mark.parametrize(("size", "count"), [(1000, 100), (150_000, 4)])
def test_only_the_unluckiest_starts_in_a_thousand_can_miss(bulk, size, count):
    spectra = planted(bulk, size, count, seed=1)
    found = top_singular_values(spectra, unlucky(spectra, 1.2e-3), 3e-3, 120, traces=True)
    assert misses(found, spectra) == 0


def test_a_far_unluckier_start_does_miss_so_the_bound_wastes_few_rounds():
    spectra = planted("decaying", 1000, 100, seed=1)
    assert misses(top_singular_values(spectra, unlucky(spectra, 1e-5), 3e-3, 120), spectra) > 0


@pytest.mark.parametrize("bulk", ["flat", "clustered", "decaying"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_the_bound_holds_after_polishing(bulk, dtype):
    spectra = planted(bulk, 5000, 40, seed=1)
    starts, rough = unlucky(spectra, 2e-2), Spectra(spectra.values, spectra.axis, dtype)
    first = spectra.apply(starts[:, 0])
    found = polished(spectra, rough, torch.finfo(dtype).eps, starts, 3e-3, 120, first)
    assert misses(found, spectra) == 0


def test_polishing_does_not_trust_a_rough_operator_that_lost_the_leading_value():
    spectra, starts = planted("decaying", 50, 20, seed=1), noise(20, 1, 50, seed=2)
    lost = Spectra(spectra.values * (torch.arange(50) > 0), spectra.axis)
    found = polished(spectra, lost, 1e-3, starts, 3e-3, 120, spectra.apply(starts[:, 0]))
    assert misses(found, spectra) == 0


@pytest.mark.parametrize("bulk", ["flat", "clustered", "decaying"])
@pytest.mark.parametrize(
    "leading", [(2, 1.5, 1.01), (1.03, 1.02, 1.01), (1.5, 1.5, 1.5), (1.104, 1.102, 1.1)]
)
def test_the_top_values_are_all_found(bulk, leading):
    values = torch.cat([torch.tensor(leading), BULKS[bulk](2000)]).expand(50, -1)
    spectra = Spectra(values, nn.functional.normalize(noise(2003), dim=0))
    found = top_singular_values(spectra, noise(50, 4, 2003, seed=1), 3e-3, 180)
    assert found.converged.all()
    assert (found.values / values[:, :4]).log().abs().max() < 5e-3


def test_one_stretched_direction_is_found_at_an_images_size():
    class Stretch(nn.Module):
        def forward(self, x):
            return x + 0.5 * (x.flatten(1) @ axis)[:, None, None, None] * axis.view(3, 224, 224)

    axis = nn.functional.normalize(noise(3 * 224 * 224), dim=0)
    result = lyapunov_exponents(Stretch(), noise(20, 3, 224, 224, seed=1), depth=1)
    assert result.converged.all()
    assert (result.log_growth - math.log(1.5)).abs().max() < 1e-4
