import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

from orbitlib.errors import InputError
from orbitlib.files.locations import Location
from orbitlib.lyapunov.models.networks import as_network
from orbitlib.lyapunov.models.preprocessing import Preprocessing
from orbitlib.report.explain import explain_image, follow

SMALL = Preprocessing(size=8)
IMAGE = torch.rand(3, 20, 30, generator=torch.Generator().manual_seed(0))


@pytest.fixture
def model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv2d(3, 4, 3), nn.Tanh(), nn.Conv2d(4, 2, 3), nn.Tanh())


def explain(model, file, **options):
    return explain_image(model, IMAGE, Location.of(file), preprocessing=SMALL, depth=2, **options)


def test_the_perturbed_trajectory_parts_as_the_dense_jacobian_says(model, tmp_path):
    result = explain(model, tmp_path / "figure.png")
    batch = SMALL(IMAGE)[None]
    jacobian = torch.autograd.functional.jacobian(model, batch).reshape(-1, batch.numel())
    largest = torch.linalg.svdvals(jacobian)[0].item()
    assert result.log_growth.item() == pytest.approx(np.log(largest), abs=5e-3)

    paths = follow(as_network(model, depth=2), batch, result.direction, 1e-6, seed=0)
    assert paths.leading[-1] == pytest.approx(largest, rel=5e-3)
    np.testing.assert_allclose(np.log(paths.leading), result.layer_growth[0], atol=1e-4)
    assert paths.random[-1] < largest / 2
    units = (jacobian @ result.direction.flatten()).abs().topk(2).indices
    np.testing.assert_allclose(
        paths.original[-1], model(batch).flatten()[units].detach(), atol=1e-6
    )
    with Image.open(tmp_path / "figure.png") as figure:
        assert len(figure.getcolors(2**24)) > 200


@pytest.mark.parametrize(("name", "start"), [("f.PDF", b"%PDF"), ("f.svg", b"<?xml")])
def test_the_suffix_chooses_the_format(model, tmp_path, name, start):
    explain(model, tmp_path / name, epsilon=0.01)
    assert (tmp_path / name).read_bytes().startswith(start)


def test_refusals_leave_no_file(model, tmp_path):
    with pytest.raises(InputError, match=r"must end in \.png, \.pdf, \.svg"):
        explain(model, tmp_path / "figure.gif")
    nn.init.zeros_(model[0].weight)
    with pytest.raises(InputError, match="no direction leads"):
        explain(model, tmp_path / "figure.png")
    assert not list(tmp_path.iterdir())
