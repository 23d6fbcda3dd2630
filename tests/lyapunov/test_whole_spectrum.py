"""`entropy=True` against dense spectra, and its stated error against how often it holds."""

import math
from itertools import pairwise

import pytest
import torch
from scipy.linalg import hessenberg
from torch import nn

from benchmarks.lyapunov.hard_spectra import SPECTRA, Diagonal, estimated, exact
from orbitlib import lyapunov_exponents
from orbitlib.lyapunov.jacobians import probes, whole_spectrum
from orbitlib.lyapunov.jacobians.packed import on_progress
from orbitlib.lyapunov.jacobians.quadrature import Bracket, Rule
from tests.networks import narrow_resnet, noise

COLUMNS = ("entropy", "entropy_error", "expanding", "stable_rank", "density")


def linear(values, outputs=None, dtype=torch.float32):
    """A layer with those singular values, and random singular vectors."""
    values = torch.as_tensor(values, dtype=torch.float64)
    size, layer = len(values), nn.Linear(1, 1, bias=False)
    left = torch.linalg.qr(noise(outputs or size, size, seed=1, dtype=torch.float64)).Q
    right = torch.linalg.qr(noise(size, size, seed=2, dtype=torch.float64)).Q
    layer.weight = nn.Parameter(((left * values) @ right).to(dtype), requires_grad=False)
    layer.out_features, layer.in_features = layer.weight.shape
    return layer


def of_layer(layer, count=2):
    batch = noise(count, layer.in_features, dtype=layer.weight.dtype)
    return lyapunov_exponents(layer, batch, depth=1, entropy=True)


def perceptron(activation, *widths, gain):
    torch.manual_seed(0)
    layers = [nn.Linear(*pair) for pair in pairwise(widths)]
    for layer in layers:
        nn.init.normal_(layer.weight, std=gain / layer.in_features**0.5)
    return nn.Sequential(*(part for layer in layers for part in (layer, activation())))


def dense_spectra(function, batch):
    def spectrum(x):
        is_active = function(x) != 0
        rows = torch.func.jacrev(lambda x: function(x)[is_active])(x).detach().flatten(1).double()
        return torch.linalg.eigvalsh(rows @ rows.T).clamp(min=0).sqrt()

    return nn.utils.rnn.pad_sequence([spectrum(x) for x in batch.split(1)], batch_first=True)


def assert_near(result, spectra, misses=0):
    nats, expanding, stable_rank = exact(spectra)
    entropy = nats / math.log(2) / result.depth
    gaps = (result.entropy - entropy).abs()
    assert (gaps > result.entropy_error.minimum(0.05 * entropy)).sum() <= misses
    assert (result.entropy_error <= 0.05 * result.entropy).all()
    assert result.expanding == pytest.approx(expanding, rel=0.15)
    assert result.stable_rank == pytest.approx(stable_rank, rel=0.1)


def test_the_stated_error_holds_on_hard_spectra():
    misses, seeds = torch.zeros(4), 20
    for spectrum in SPECTRA.values():
        spectra = spectrum.float().expand(seeds, -1)
        found, (entropy, expanding, stable_rank) = estimated(spectra), exact(spectra)
        assert (found.error <= 0.05 * found.entropy).all()
        own = [
            ~((found.entropy - entropy).abs() <= found.error),
            ~((found.entropy / entropy - 1).abs() <= 0.05),
            (found.expanding / expanding - 1).abs() > 0.15,
            ~((found.stable_rank / stable_rank - 1).abs() <= 0.1),
        ]
        assert torch.stack(own).sum(1).max() <= 3
        misses += torch.stack(own).sum(1)
    assert misses.max() <= seeds * len(SPECTRA) / 20


@pytest.mark.parametrize("rounds", [2, 8, 30])
def test_the_bracket_holds_a_probes_own_sums_and_both_rules(rounds):
    values = SPECTRA["a power law"][:300] / 3
    weights = noise(300, dtype=torch.float64).square()
    weights /= weights.sum()
    # LAPACK's reduction of the matrix [0 Σ; Σ 0] has the same coefficients as Golub and Kahan's.
    start = torch.cat([weights.sqrt(), torch.zeros(300)])[:, None]
    turn = torch.linalg.qr(start, mode="complete").Q
    both = torch.kron(1 - torch.eye(2, dtype=torch.float64), values.diag())
    reduced = hessenberg(turn.T @ both @ turn)
    coefficients = torch.tensor(reduced).diag(1).abs()[None, : 2 * rounds + 1]
    bracket, rule = Bracket(1, 1 + 1e-9, 40.0), Rule.of(coefficients)
    bracket.extend(coefficients)
    middles, halves = bracket.sums()
    for nodes, shares in ((values, weights), (rule.values[0], rule.weights[0])):
        sums = torch.stack([nodes.clamp(min=1).log() @ shares, (nodes > 1).double() @ shares])
        assert ((sums - middles).abs() <= halves).all()
    assert rounds < 30 or halves[0, 0] < 0.02 * middles[0, 0]


@pytest.mark.parametrize(
    ("activation", "widths", "gain"),
    [(nn.Tanh, (300, 300, 300), 3.0), (nn.ReLU, (280, 600), 3.0)],
    ids=["square", "more outputs than inputs"],
)
def test_a_perceptron_is_near_its_dense_spectrum(activation, widths, gain):
    model, batch = perceptron(activation, *widths, gain=gain), noise(20, widths[0])
    result = lyapunov_exponents(model, batch, depth=len(widths) - 1, entropy=True)
    assert_near(result, dense_spectra(model, batch), misses=1)
    logs, counts = result.density.unbind(2)
    assert (logs.clamp(min=0) * counts).sum(1) / math.log(2) == pytest.approx(
        result.entropy * result.depth
    )
    assert ((logs > 0) * counts).sum(1) == pytest.approx(result.expanding)


def expanding_resnet():
    model = narrow_resnet(channels=(64, 32, 32, 192))
    model.conv1.weight *= 300
    return model


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_a_resnet_is_near_its_dense_spectrum_in_any_batch(device, caplog):
    model, batch = expanding_resnet(), noise(3, 3, 33, 33)
    spectra = dense_spectra(model.forward_features, batch)
    for backend in ["torch", "triton"][: 1 + (device == "cuda")]:
        options = {"entropy": True, "backend": backend}
        result = lyapunov_exponents(model.to(device), batch, **options)
        assert result.backend == backend and "computed again" not in caplog.text
        assert_near(result, spectra)
        alone = lyapunov_exponents(model, batch[1:2], **options)
        for name in COLUMNS[:4]:
            assert getattr(alone, name) == pytest.approx(getattr(result, name)[1:2], rel=5e-3)


def test_rows_that_end_apart_are_what_they_are_alone():
    spectra = torch.stack([each[:1000] for each in SPECTRA.values()][::2]).float()
    spectra[1, 100:], spectra[2, 700:], spectra[4, 5] = 0, 0, math.nan

    def found(rows):
        def random(number):
            return noise(*spectra.shape, seed=number)[rows]

        return whole_spectrum.whole_spectrum(Diagonal(spectra[rows]), random)

    together = found(list(range(len(spectra))))
    assert together.entropy.isnan().nonzero().tolist() == [[4]]
    for row in range(len(spectra)):
        for own, alone in zip(together[:4], found([row]), strict=False):
            assert torch.allclose(own[row], alone[0], rtol=1e-3, equal_nan=True)


@pytest.mark.parametrize("size", [40, 400], ids=["dense", "probed"])
class TestExactCases:
    @pytest.mark.parametrize("scale", [1, 2])
    def test_an_isometry(self, size, scale):
        result = of_layer(linear([scale] * size))
        assert result.entropy.tolist() == pytest.approx([size * math.log2(scale)] * 2, rel=1e-4)
        assert result.expanding.tolist() == pytest.approx([size * (scale - 1)] * 2, rel=1e-4)
        assert result.stable_rank.tolist() == pytest.approx([size] * 2, rel=1e-4)
        assert (result.entropy_error < 0.01).all()

    def test_outputs_that_repeat_each_other(self, size):
        layer = linear([1] * size, outputs=2 * size)
        layer.weight.data = torch.cat([torch.eye(size), -torch.eye(size)])
        assert of_layer(layer).entropy.tolist() == pytest.approx([size / 2] * 2, rel=1e-4)

    def test_a_contraction(self, size):
        values = torch.linspace(0.01, 0.9, size)
        result = of_layer(linear(values))
        assert result.entropy.tolist() == result.expanding.tolist() == [0, 0]
        assert (result.entropy_error < 0.01).all()
        assert result.stable_rank == pytest.approx(exact(values.expand(2, -1))[2], rel=0.1)

    def test_low_rank(self, size):
        result = of_layer(linear([16, 4, 4, 2, 0.5] + [0] * (size - 5)))
        assert result.entropy.tolist() == pytest.approx([9, 9], rel=1e-4)
        assert result.expanding.tolist() == pytest.approx([4, 4], rel=1e-4)
        assert result.stable_rank.tolist() == pytest.approx([292.25 / 256] * 2, rel=1e-4)

    def test_zero(self, size):
        result = of_layer(linear([0] * size))
        assert result.entropy.tolist() == result.expanding.tolist() == [0, 0]
        assert result.stable_rank.isnan().all() and not result.density.any()

    def test_float32s_rounding_of_a_huge_value_is_not_counted(self, size):
        layer = linear([0] * size)
        layer.weight.data = 2.0**30 * torch.outer(*noise(2, size).sign()) / size
        layer.weight.data[:, 0] *= 3
        result = of_layer(layer)
        truth = exact(torch.linalg.svdvals(layer.weight.double())[None])[0] / math.log(2)
        assert result.entropy == pytest.approx(truth.expand(2), rel=1e-4)

    def test_what_float64_cannot_resolve_is_unknown(self, size):
        result = of_layer(linear([1e30] + [0] * (size - 1), dtype=torch.float64))
        assert result.converged.all() and not result.density.any()
        assert all(getattr(result, name).isnan().all() for name in COLUMNS[:4])


def test_values_at_exactly_1_among_others_leave_the_count_unknown():
    found = estimated(SPECTRA["half of it at exactly 1"].float()[None])
    assert found.expanding.isnan().all() and found.entropy.isfinite().all()


def test_a_probe_that_overrates_a_huge_value_does_not_lose_its_row():
    spectra = SPECTRA["σ₁ of a million"].float()[None]

    def random(number):
        return noise(1, 1000, seed=number).index_fill(1, torch.tensor(0), 5 if number == 1 else 1)

    found = whole_spectrum.whole_spectrum(Diagonal(spectra), random)
    assert (found.entropy - exact(spectra)[0]).abs() <= found.error


def test_few_outputs_take_one_product_each_and_each_is_a_sign_of_life():
    rounds = []
    token = on_progress.set(lambda: rounds.append(1))
    found = estimated(torch.cat([torch.full((30,), math.e), torch.zeros(970)])[None])
    on_progress.reset(token)
    assert len(rounds) == 30 and found.entropy == pytest.approx(30)


def test_the_error_is_honest_when_memory_and_rounds_run_out(monkeypatch):
    monkeypatch.setattr(probes, "MOST_ROUNDS", 32)
    monkeypatch.setattr(probes, "MOST_TAKEN", 20)
    monkeypatch.setattr(whole_spectrum, "MOST_ROUNDS_IN_ALL", 128)
    held, new_part = [], probes._new_part

    def counted(vectors, *bases):
        held.append(sum(basis.shape[1] for basis in bases))
        return new_part(vectors, *bases)

    monkeypatch.setattr(probes, "_new_part", counted)
    spectra = SPECTRA["even in ln σ, from 100 to 0.01"].float().expand(20, -1)
    found = estimated(spectra)
    assert max(held) == 32 + 20
    assert (found.error > 0.05 * found.entropy).all()
    assert ((found.entropy - exact(spectra)[0]).abs() <= found.error).all()
