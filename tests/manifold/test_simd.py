"""The C kernel at each vector width, against float64 in torch and SciPy."""

import shutil

import numpy as np
import pytest
import torch
from scipy.spatial import KDTree

from orbitlib.manifold.options import FIELDS
from orbitlib.manifold.orbit.integrate import simd
from orbitlib.manifold.orbit.integrate.flows import flow, rk4
from orbitlib.manifold.orbit.model.encoder import nearest
from orbitlib.native import compiled
from tests.manifold.cases import noise, random_field

pytestmark = pytest.mark.skipif(not shutil.which("cc"), reason="the kernel needs a C compiler")


@pytest.fixture(
    scope="module", params=["cc -DLANES=4", "cc -DLANES=8", "cc -DLANES=16", "no-such-compiler"]
)
def compiler(request):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CC", request.param)
        simd.kernel.cache_clear()
        assert (simd.kernel() is not None) == request.param.startswith("cc")
        yield
    simd.kernel.cache_clear()


def results(integrate, family, seed, dtype, count=None):
    size, rows, steps, units = np.random.default_rng(seed).integers(1, [20, 200, 5, 40]).tolist()
    field, count = random_field(family, size, seed, units).to(dtype), count or rows
    start, times = (x.to(dtype).requires_grad_() for x in (noise(count, size), noise(count)))
    end = integrate(field, start, times, steps)
    inputs = [start, times, *(p for p in field.parameters() if p.requires_grad)]
    return [end, *torch.autograd.grad(end, inputs, noise(count, size, seed=1).to(dtype))]


@pytest.mark.parametrize("family", FIELDS)
def test_flows_and_gradients_match_float64(compiler, family):
    for seed in range(8):
        found = results(flow, family, seed, torch.float32)
        for fast, true in zip(found, results(rk4, family, seed, torch.float64), strict=True):
            assert (fast - true).abs().max() <= 1e-4 * (1 + true.abs().max())


def test_tanh_is_good_to_float32_everywhere(compiler):
    """With dx/dt = 0 and dy/dt = tanh(x), a unit of time takes y from 0 to tanh(x)."""
    field = random_field("mlp", 2, units=1).float()
    field.outer.data = torch.tensor([[0.0, 0, 0, 0], [0, 0, 0, 1]])
    field.inner.data = torch.tensor([[1.0, 0, 0]])
    powers = torch.logspace(-30, 30, 601)
    x = torch.cat([torch.linspace(-12, 12, 20_001), powers, -powers, torch.tensor([np.nan])])
    y = flow(field, torch.stack([x, torch.zeros_like(x)], dim=1), torch.ones_like(x), 1)[:, 1]
    np.testing.assert_allclose(y.detach(), x.double().tanh(), rtol=5e-7)


def test_the_nearest_centre_is_scipys(compiler):
    for seed in range(10):
        size, count, cells = np.random.default_rng(seed).integers(2, [12, 3000, 400]).tolist()
        points, centres = noise(count, size, seed=seed), noise(cells, size, seed=seed + 1)
        found = nearest(points.float(), centres.float())
        least = KDTree(centres).query(points)[0]
        np.testing.assert_allclose((points - centres[found]).norm(dim=1), least, atol=1e-3)


def test_points_that_are_not_finite_still_get_a_centre(compiler):
    points = torch.tensor([[np.nan, 0], [np.inf, -np.inf], [1, 1]])
    found = nearest(points, torch.tensor([[0.0, 0], [1, 1], [1, 1]]))
    assert set(found.tolist()) <= {0, 1, 2}
    assert found[2] == 1


@pytest.mark.parametrize("compiler", ["cc"], indirect=True)
def test_threads_do_not_change_a_bit(compiler):
    threads, found = torch.get_num_threads(), []
    for count in (1, 3):
        torch.set_num_threads(count)
        found.append(results(flow, "mlp", 0, torch.float32, 500))
    torch.set_num_threads(threads)
    assert all(map(torch.equal, *found))


@pytest.mark.parametrize("compiler", ["cc"], indirect=True)
def test_shapes_that_disagree_are_refused(compiler):
    field = random_field("mlp", 3).float()
    for start, times in [((5, 4), 5), ((5, 3), 4)]:
        with pytest.raises(RuntimeError, match="do not agree"):
            flow(field, torch.zeros(start), torch.zeros(times), 1)
    with pytest.raises(RuntimeError, match="do not agree"):
        nearest(torch.zeros(5, 3), torch.zeros(2, 4))


def test_a_compilers_error_is_shown(tmp_path, caplog, monkeypatch):
    monkeypatch.setenv("CC", "cc")  # the last `compiler` lasts until the module's end
    (tmp_path / "broken.c").write_text("int flow( {")
    assert compiled(tmp_path / "broken.c", "manifolds") is None
    assert "broken.c did not compile" in caplog.text
    assert "broken.c:1:" in caplog.text
