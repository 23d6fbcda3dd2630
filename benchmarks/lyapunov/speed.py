"""The Lyapunov kernel, against the SciPy peer and against the machine's matrix-product rate."""

import os
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import torch
from sklearn.datasets import load_sample_images
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode
from torchvision.models import resnet101

import orbitlib
from benchmarks.lyapunov.peer import STRICT, peer_log_spectrum
from benchmarks.table import Row, fastest, timed
from orbitlib.lyapunov.measure.batches import batch_size
from orbitlib.lyapunov.measure.evaluator import Evaluator, exact_float32
from orbitlib.lyapunov.measure.options import Options
from orbitlib.lyapunov.models.networks import as_network

MODEL = "timm/resnet50.a1_in1k"
_GENERAL = {
    "ViT-B/16": "hf/google/vit-base-patch16-224",
    "ConvNeXt-T": "timm/convnext_tiny.fb_in1k",
}
_TURN = 4
"""The two sides take turns of this many images on a CPU, so that both meet the same load."""


def photographs(
    count: int, model: nn.Module | None = None, size: int | None = None
) -> tuple[Tensor, str]:
    """Caltech images spread over the classes if ORBIT_TEST_DATA has them; and what they are."""
    files = sorted(Path(os.environ.get("ORBIT_TEST_DATA", ""), "caltech101").glob("*/*.jpg"))
    if files:
        chosen = np.linspace(0, len(files) - 1, count).astype(int)
        images = [orbitlib.read_image(files[index]) for index in chosen]
        return orbitlib.prepare_images(
            images, model, image_size=size, resize="stretch"
        ), f"{count} Caltech images"
    whole = [torch.tensor(image).permute(2, 0, 1) / 255 for image in load_sample_images().images]
    corners = np.random.default_rng(0).integers(0, (127, 340), (count, 2))
    crops = [whole[n % 2][:, y : y + 300, x : x + 300] for n, (y, x) in enumerate(corners)]
    return orbitlib.prepare_images(
        crops, model, image_size=size, resize="stretch"
    ), f"{count} crops of two photographs"


def seeded_resnet101(batch: Tensor) -> nn.Module:
    """Seeded weights, with batch norms set from `batch`. About half of each ReLU is then open."""
    torch.manual_seed(0)
    model = resnet101(norm_layer=partial(nn.BatchNorm2d, momentum=None)).requires_grad_(False)
    for name, part in model.named_modules():
        if name.endswith("bn3"):  # training leaves a branch smaller than the path beside it
            part.weight.fill_(0.25)
    model(batch)
    return model.eval()


def rows(device: str, quick: bool, weights: str | None = None) -> Iterator[Row]:
    model = orbitlib.load_model(MODEL, weights).to(device)
    yield peer_row(model, 4 if quick else 16, 1)
    yield product_row(device)
    yield peer_row(model, 1 if quick else 4, 8)


def general_rows(device: str, quick: bool) -> Iterator[Row]:
    for title, name in _GENERAL.items():
        model = orbitlib.load_model(name).to(device).requires_grad_(False)
        yield peer_row(model, 1 if quick else 4, 1, title=title)


def peer_row(
    model: nn.Module, count: int, k: int, backend: str = "torch", title: str = "ResNet-50"
) -> Row:
    network = as_network(model)
    batch, source = photographs(count, model)
    batch = batch.to(network.device)
    ours, theirs, seconds = [], [], np.zeros(3)
    evaluator = Evaluator(network, Options(k, backend=backend))

    def kernel(images: Tensor) -> np.ndarray:
        return evaluator(images)["spectrum"].numpy() * network.depth

    def take_turns(images: Tensor) -> list[float]:
        return [
            timed(lambda: ours.extend(kernel(images))),
            timed(lambda: theirs.extend(peer_log_spectrum(model, each, k) for each in images)),
            timed(
                lambda: k == 1 and [peer_log_spectrum(model, each, k, STRICT) for each in images]
            ),
        ]

    tight = orbitlib.lyapunov_exponents(network, batch, k, tolerance=1e-4, seed=1, backend="torch")
    truth = tight.spectrum.numpy() * network.depth
    kernel(batch[:1])
    with exact_float32():
        model(batch[:1])
        for images in batch.split(len(batch) if batch.is_cuda else _TURN):
            seconds += take_turns(images)
    gaps = [np.abs(np.array(found) - truth).max(axis=1) for found in (ours, theirs)]
    each = seconds / count
    return Row(
        f"{'λ₁' if k == 1 else f'Top {k}'}, {title}, {source}: {each[0]:.3g} s each",
        f"SciPy `eigsh`: {each[1]:.3g} s" + f"; as safe, {each[2]:.3g} s" * (k == 1),
        f"{each[1] / each[0]:.1f}×" + f"; {each[2] / each[0]:.1f}×" * (k == 1),
        "ln σ off by {:.0e} against {:.0e} at the median; {:.0e} against {:.0e} at worst".format(
            *map(np.median, gaps), *map(np.max, gaps)
        ),
    )


def product_row(device: str) -> Row:
    """Operations are counted as a dense pass would do them, though the CPU kernel skips zeros."""
    batch = photographs(4)[0]
    model = seeded_resnet101(batch).to(device)
    network = as_network(model)
    count = batch_size(network, batch[0].numel(), 1)
    batch = batch[torch.arange(count) % len(batch)].to(device)
    side = 8192 if batch.is_cuda else 2048
    matrix = torch.randn(side, side, device=device)
    with exact_float32():
        with FlopCounterMode(display=False) as counter:
            model(batch[:1])
        jacobian = network.linearise(batch)[1]
        direction = torch.randn_like(batch)
        v = jacobian.flatten(direction)
        products, square = fastest(
            [lambda: jacobian.transpose(jacobian.apply(v)), lambda: matrix @ matrix], 10
        )
        found = jacobian.unflatten(jacobian.transpose(jacobian.apply(v)))[0].flatten()
        twin = as_network(model, fast=False).linearise(batch[:1])[1]
        truth = twin.transpose(twin.apply(twin.flatten(direction[:1])))[0]
    rate, peak = 2 * counter.get_total_flops() * count / products, 2 * side**3 / square
    return Row(
        f"J·v and Jᵀ·u, seeded ResNet-101: {1e3 * products / count:.3g} ms, "
        f"as {rate / 1e9:,.0f} dense GFLOP/s",
        f"a matrix product: {peak / 1e9:,.0f} GFLOP/s",
        f"{rate / peak:.0%}",
        f"{(found - truth).norm() / truth.norm():.0e} from `torch.func`, relative",
    )
