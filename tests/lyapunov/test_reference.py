"""Pretrained networks on photographs, against singular values that SciPy found."""

import csv

import pytest
import torch

import orbitlib


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize(
    ("name", "depth"), [("timm/resnet18.a1_in1k", 17), ("timm/resnet50.a1_in1k", 49)]
)
def test_top_three_and_random_growth(shared_data, name, depth, device):
    folder = shared_data / "lyapunov-reference"
    with (folder / "expected.tsv").open() as file:
        rows = [row for row in csv.DictReader(file, delimiter="\t") if row["model"] == name]
    files = [folder / "images" / row["path"] for row in rows]
    model = orbitlib.load_model(name).to(device)
    batch = orbitlib.prepare_images(
        [orbitlib.read_image(f) for f in files], model, resize="stretch"
    )
    truth = torch.tensor([[float(row[f"ln_sigma_{i}"]) for i in (1, 2, 3)] for row in rows])
    random = torch.tensor([float(row["ln_random_growth"]) for row in rows])

    result = orbitlib.lyapunov_exponents(model, batch, top_k=3, trials=16)
    assert result.depth == depth
    assert result.converged.all()
    assert (result.spectrum * depth - truth).abs().max() < 5e-3
    assert (result.perturbation_exponent * depth - random).abs().max() < 0.2
    alone = orbitlib.lyapunov_exponents(model, batch, seed=1)
    assert (alone.log_growth - truth[:, 0]).abs().max() < 5e-3
