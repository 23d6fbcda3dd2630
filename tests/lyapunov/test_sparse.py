import random
import shutil

import pytest
import torch
from torch.nn import functional

import orbitlib
from orbitlib.lyapunov.jacobians import sparse
from tests.networks import noise, relative_gap, small_resnet

pytestmark = pytest.mark.skipif(
    torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512") or not shutil.which("cc"),
    reason="the kernel needs AVX2 and a C compiler",
)


@pytest.fixture
def compile_with(monkeypatch):
    def choose(compiler):
        monkeypatch.setenv("CC", compiler)
        sparse.kernel.cache_clear()

    threads = torch.get_num_threads()
    yield choose
    sparse.kernel.cache_clear()
    torch.set_num_threads(threads)


@pytest.mark.parametrize("lanes", [8, 16])
def test_any_geometry_matches_torch_in_float64(compile_with, lanes):
    compile_with(f"cc -DLANES={lanes}")
    for seed in range(40):
        draw = random.Random(seed)
        torch.set_num_threads(draw.choice([1, 1, 2, 3]))
        side, stride, dilation = draw.choice([1, 3]), draw.choice([1, 2]), draw.choice([1, 2])
        geometry = (stride, dilation * (side // 2), dilation)
        weight = noise(64 * draw.randint(1, 4), 64 * draw.randint(1, 4), side, side, seed=seed)
        size = (draw.randint(1, 19), draw.randint(1, 19))
        x = noise(draw.randint(1, 3), weight.shape[1], *size, seed=seed + 1)
        x = x * (x > draw.choice([-9, 0, 1.5]))
        bias = noise(len(weight))
        y = functional.conv2d(x.double(), weight.double(), bias.double(), *geometry)
        onto, mask = noise(*y.shape, seed=2), (noise(*y.shape, seed=3) > 0).to(torch.uint8)

        forward = sparse.SparseConvolution(weight, *geometry, transposed=False)
        assert relative_gap(forward(x, size, onto.clone(), mask, bias), (y + onto) * mask) < 1e-5
        backward = sparse.SparseConvolution(weight, *geometry, transposed=True)
        u = onto * mask
        truth = torch.nn.grad.conv2d_input(x.shape, weight.double(), u.double(), *geometry)
        assert relative_gap(backward(u, size), truth) < 1e-5

        # Behind a mask that is mostly shut, the kernel skips outputs instead.
        shut = [(noise(*maps.shape, seed=4) > 1.2).to(torch.uint8) for maps in (y, x)]
        found = forward(x, size, onto.clone(), shut[0], opposite=backward)
        assert relative_gap(found, (y - bias[:, None, None] + onto) * shut[0]) < 1e-5
        found = backward(u, size, mask=shut[1], opposite=forward)
        assert relative_gap(found, truth * shut[1]) < 1e-5


def test_nan_is_not_skipped_as_a_zero():
    x = torch.zeros(1, 64, 2, 1)
    x[0, 5, 1] = torch.nan
    y = sparse.SparseConvolution(noise(64, 64, 1, 1), 1, 0, 1, transposed=False)(x, (2, 1))
    assert (y[0, :, 0] == 0).all()
    assert y[0, :, 1].isnan().all()


@pytest.mark.parametrize("compiler", ["no-such-compiler", "false"])
def test_without_a_compiler_the_numbers_are_the_same(compile_with, compiler):
    batch = noise(2, 3, 40, 40)
    assert sparse.kernel() is not None
    fast = orbitlib.lyapunov_exponents(small_resnet(), batch)
    compile_with(compiler)
    plain = orbitlib.lyapunov_exponents(small_resnet(), batch)
    assert sparse.kernel() is None
    assert torch.allclose(plain.log_growth, fast.log_growth, atol=1e-3)
