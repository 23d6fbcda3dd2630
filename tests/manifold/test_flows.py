"""Fields and integrators, against closed forms, torchdiffeq and finite differences."""

import numpy as np
import pytest
import torch
from scipy.linalg import expm

from orbitlib.manifold.options import FIELDS
from orbitlib.manifold.orbit.fit.levenberg_marquardt import jacobian_rows
from orbitlib.manifold.orbit.integrate.flows import (
    AffineFlow,
    Curve,
    dopri5,
    flow,
    flow_by_stride,
    rk4,
)
from orbitlib.manifold.orbit.model.decoder import Decoder, project
from orbitlib.manifold.orbit.model.fields import CONTRACTION
from tests.manifold.cases import noise, random_field, rotation, sphere_decoder

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("size", [2, 3, 7])
def test_affine_flows_match_the_matrix_exponential(size, device):
    field, start, times = random_field("affine", size), noise(20, size), noise(20, seed=1)
    generator = np.vstack([field.outer.detach(), np.zeros(size + 1)])
    exact = [
        (expm(t * generator) @ [*y, 1])[:size] for y, t in zip(start, times.numpy(), strict=True)
    ]
    given = field.to(device), start.to(device), times.to(device)
    with torch.no_grad():
        ends = flow(*given, 200), flow_by_stride(*given, 0.01), dopri5(*given, 1e-10)
        ends += (AffineFlow.of(given[0])(*given[1:]),)
    for end in ends:
        np.testing.assert_allclose(end.cpu(), exact, atol=1e-7)


def test_a_screw_has_a_closed_form_and_a_shear_is_left_to_runge_kutta():
    screw, shear, times = rotation(0, 1), rotation(0, 1), 9 * noise(20)
    screw.outer.data[2, 3], shear.outer.data[0, 1] = 0.5, 0
    helix = AffineFlow.of(screw)(torch.eye(3).double()[[0] * 20], times)
    torch.testing.assert_close(helix, torch.stack([times.cos(), times.sin(), times / 2], dim=1))
    assert AffineFlow.of(shear) is None


@pytest.mark.parametrize("family", FIELDS)
def test_runge_kutta_converges_to_torchdiffeq_at_fourth_order(family):
    given = random_field(family, 3), noise(50, 3), noise(50, seed=1)
    with torch.no_grad():
        truth = dopri5(*given, 1e-12)
        coarse, fine = ((flow(*given, steps) - truth).abs().max() for steps in (16, 32))
    assert fine < max(coarse / 12, 1e-11)


@pytest.mark.parametrize(("dtype", "within"), [(torch.float64, 1e-10), (torch.float32, 1e-4)])
@pytest.mark.parametrize("family", ["mlp", "affine", "recurrent"])
def test_the_second_order_jacobian_equals_autograd(family, dtype, within):
    """float32 goes through the C kernel, and float64 through torch."""
    decoder = Decoder(noise(3), [random_field(family, 3, seed) for seed in (1, 2)], [2, 3]).to(
        dtype
    )
    times, directions = noise(75, 2).to(dtype), noise(75, 3, seed=1).to(dtype)
    found = jacobian_rows(decoder, times, directions)
    learnt = [parameter for parameter in decoder.parameters() if parameter.requires_grad]
    for row in (0, 7, 20, 74):
        here = decoder.origin[None]
        for field, time, steps in zip(decoder.fields, times[row], decoder.steps, strict=True):
            here = rk4(field, here, time[None], steps)
        parts = torch.autograd.grad(here[0] @ directions[row], learnt)
        expected = torch.cat([part.flatten() for part in parts])
        torch.testing.assert_close(found[row], expected, atol=within, rtol=within)


def test_the_first_flow_read_off_one_curve_is_the_circle():
    decoder, times = sphere_decoder(), torch.linspace(-3, 3, 101, dtype=torch.float64)
    with torch.no_grad():
        points = Curve(decoder.fields[0], decoder.origin.data, 3.0, 100)(times)
    circle = torch.stack([times.cos(), 0 * times, times.sin()], dim=1)
    torch.testing.assert_close(points, circle, atol=1e-7, rtol=0)


def test_projection_finds_the_nearest_point_of_a_sphere():
    decoder, times = sphere_decoder(), 0.4 * noise(100, 2)
    with torch.no_grad():
        outside = 1.1 * decoder(times)
    found, distances = project(decoder, outside, times + 0.2 * noise(100, 2, seed=1), 10)
    torch.testing.assert_close(found, times, atol=1e-4, rtol=0)
    torch.testing.assert_close(distances, torch.full_like(distances, 0.1))


def test_the_origin_moves_to_the_nearest_point_of_the_hull():
    square = torch.tensor([[0.0, 0, 0], [0, 1, 0], [0, 0, 1], [0, 1, 1]], dtype=torch.float64)
    decoder = sphere_decoder()
    decoder.origin.data += square.new_tensor([0, 0.25, 3])
    decoder.confine(square)
    torch.testing.assert_close(decoder.origin.data, square.new_tensor([0, 0.25, 1]))


@pytest.mark.parametrize("family", ["mlp", "affine"])
@pytest.mark.parametrize(("stable", "bounded"), [(True, False), (False, True), (True, True)])
def test_constraints_hold_for_the_jacobian_everywhere(family, stable, bounded):
    for seed in range(8):
        field = random_field(family, 4, seed)
        field.outer.data *= 5
        field.constrain(stable, bounded)
        jacobians = torch.func.vmap(torch.func.jacrev(field))(noise(40, 4, seed=seed))
        if stable:
            assert torch.linalg.eigvalsh(jacobians + jacobians.mT).max() <= -2 * CONTRACTION + 1e-9
        if bounded:
            assert torch.linalg.matrix_norm(jacobians, 2).max() <= 1 + 1e-9
            assert field.parts()[1].norm() <= 1 + 1e-9
