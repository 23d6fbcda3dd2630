from dataclasses import dataclass

import pytest
import torch

from orbitlib.lyapunov.jacobians.lanczos import top_singular_values
from tests.networks import noise


@dataclass
class Matrices:
    stack: torch.Tensor

    def apply(self, v):
        return (self.stack @ v[..., None])[..., 0]

    def transpose(self, u):
        return (self.stack.mT @ u[..., None])[..., 0]

    def select(self, rows):
        return Matrices(self.stack[rows])


def with_values(values, rows, columns, seed=0):
    left = torch.linalg.qr(noise(rows, len(values), seed=seed).double()).Q
    right = torch.linalg.qr(noise(columns, len(values), seed=seed + 1).double()).Q
    return left * torch.tensor(values, dtype=torch.float64) @ right.T


def solve(stack, k, tolerance=1e-9, rounds=200):
    starts = noise(len(stack), k, stack.shape[2], seed=5).to(stack.dtype)
    return top_singular_values(Matrices(stack), starts, tolerance, rounds)


@pytest.mark.parametrize(("dtype", "within"), [(torch.float64, 1e-9), (torch.float32, 1e-4)])
@pytest.mark.parametrize("largest", [5, 40])
def test_random_shapes_match_a_dense_svd(largest, dtype, within):
    for seed in range(60):
        rows, columns, k = torch.randint(1, largest, [3], generator=torch.manual_seed(seed))
        stack, k = noise(3, rows, columns, seed=100 + seed, dtype=dtype), min(k, 8, rows, columns)
        truth = torch.linalg.svdvals(stack.double())[:, :k]
        assert torch.allclose(solve(stack, int(k), within).values, truth, atol=10 * within), seed


@pytest.mark.parametrize(
    "values",
    [[3, 3, 3, 3, 1], [5, 2, 2, 2, 1], [2, 2, 1, 1, 1], [1] * 20, [4, 1, 0, 0, 0], [0] * 5],
)
def test_repeated_and_zero_values(values):
    found = solve(with_values(values, 30, 20)[None], 5)
    # Beside a value that is not zero, rounding leaves open whether another is.
    expected = [value or (torch.nan if values[0] else 0) for value in values[:5]]
    assert found.values[0].tolist() == pytest.approx(expected, abs=1e-8, nan_ok=True)
    assert found.converged[0] == (values != [4, 1, 0, 0, 0])
    assert found.residual[0] <= 1e-9


def test_the_reported_residual_is_the_real_one():
    stack = noise(4, 60, 50).double()
    found = solve(stack, 1, tolerance=1e-2, rounds=8)
    v, sigma = found.vectors[:, 0], found.values
    u = Matrices(stack).apply(v) / sigma
    real = (Matrices(stack).transpose(u) - sigma * v).norm(dim=1) / sigma[:, 0]
    assert torch.allclose(found.residual, real, rtol=1e-6)
    assert (real > 1e-4).all()


def test_each_row_stops_by_itself():
    easy = with_values([100] + [1] * 39, 40, 40)
    hard = with_values(torch.linspace(1, 0.9, 40).tolist(), 40, 40)
    found = solve(torch.stack([easy, hard, easy]), 1)
    assert found.iterations[0] == found.iterations[2] < 5 < found.iterations[1]
    assert found.values[:, 0].tolist() == pytest.approx([100, 1, 100])


def test_a_row_that_is_not_finite_spoils_no_other():
    stack = noise(3, 10, 10).double()
    truth = torch.linalg.svdvals(stack)[:, 0]
    stack[1, 0, 0] = torch.nan
    found = solve(stack, 1)
    assert found.values[1].isnan().all()
    assert torch.allclose(found.values[[0, 2], 0], truth[[0, 2]])


@pytest.mark.parametrize("scale", [1e-25, 1e25])
def test_float32_survives_values_whose_squares_it_cannot_hold(scale):
    stack = with_values([3 * scale, scale], 8, 8)[None].float()
    assert float(solve(stack, 1, 1e-4).values) / scale == pytest.approx(3, rel=1e-4)


@dataclass
class Traced(Matrices):
    """Its blocks are the halves of the product. It notes the rows of every product."""

    products: list

    def apply(self, v):
        self.products.append(len(v))
        return super().apply(v)

    def transpose(self, u):
        self.products.append(len(u))
        return super().transpose(u)

    def trace(self, v):
        product = self.apply(v)
        return product, product.unflatten(1, (2, -1)).norm(dim=2)

    def select(self, rows):
        return Traced(self.stack[rows], self.products)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
@pytest.mark.parametrize("second", [0.5, 0.98, 0.999])
def test_traced_rounds_save_products_and_report_the_real_residual(second, dtype):
    values = [1] + [second * 0.8**n for n in range(39)]
    exact = torch.stack([with_values(values, 60, 50, seed=2 * seed + 9) for seed in range(40)])
    starts = noise(40, 1, 50, seed=5).to(dtype)
    plain, traced = Traced(exact.to(dtype), []), Traced(exact.to(dtype), [])
    twin = top_singular_values(plain, starts, 3e-3, 100)
    found = top_singular_values(traced, starts, 3e-3, 100, traces=True)
    assert torch.equal(found.iterations, twin.iterations)
    assert torch.allclose(found.values, twin.values, atol=1e-5)
    assert sum(traced.products) == sum(plain.products)
    assert found.converged.all() and (found.residual <= 3e-3).all()

    v, sigma, truth = found.vectors[:, 0].double(), found.values, Traced(exact, [])
    product, block_norms = truth.trace(v)
    assert len(found.block_norms) > 10  # each of which saves a product
    for row, own in found.block_norms.items():
        assert torch.allclose(own, block_norms[row], atol=1e-5)
    # A half round's residual is ‖Jv − σu‖, and that of u = Jv / σ is no larger.
    backward = (truth.transpose(product / sigma) - sigma * v).norm(dim=1) / sigma[:, 0]
    assert (backward <= found.residual + 1e-5).all()


def test_traced_rounds_end_on_zero_repeated_and_broken_rows():
    spectra = [[0, 0], [2, 0], [3] * 8, [1e25, 5e24], [1e-25, 5e-26], [1, 0.5]]
    stack = torch.stack([with_values(values, 8, 8) for values in spectra]).float()
    stack[-1, 0, 0] = torch.nan
    found = top_singular_values(Traced(stack, []), noise(6, 1, 8, seed=5), 3e-3, 20, traces=True)
    assert found.values[:-1, 0].tolist() == pytest.approx([0, 2, 3, 1e25, 1e-25], rel=1e-4, abs=0)
    assert (found.residual <= 3e-3).tolist() == [True] * 5 + [False]
    assert found.values[-1].isnan().all()
