"""Which stored number ranks images as a real minimal attack does."""

import math
from collections.abc import Iterator

import torch
from scipy.stats import spearmanr
from torch import Tensor, nn

import orbitlib
from benchmarks.lyapunov.speed import photographs
from benchmarks.table import Row
from orbitlib.lyapunov.models.preprocessing import Preprocessing

_MODEL = "timm/resnet18.a1_in1k"
_STEPS = 60


def smallest_attacks(model: nn.Module, batch: Tensor) -> Tensor:
    """The L2 size, in pixels from 0 to 1, of the least change found to flip each prediction.

    It descends on the margin within a ball, which shrinks while the prediction is flipped and
    grows while it is not. Every image starts at the same radius, so no estimate guides it.
    """
    preprocessing = Preprocessing.of(model)
    mean, std = (
        batch.new_tensor(values)[:, None, None]
        for values in (preprocessing.mean, preprocessing.std)
    )
    pixels, predicted = batch * std + mean, model(batch).argmax(1, keepdim=True)
    change, radii = torch.zeros_like(pixels), batch.new_full((len(batch), 1, 1, 1), 0.2)
    smallest = torch.full_like(radii, math.inf)

    def lengths(x: Tensor) -> Tensor:
        return torch.linalg.vector_norm(x, dim=(1, 2, 3), keepdim=True)

    for step in range(_STEPS):
        logits = model((pixels + change.requires_grad_() - mean) / std)
        margins = logits.gather(1, predicted)[:, 0] - logits.scatter(1, predicted, -1e9).amax(1)
        (slope,) = torch.autograd.grad(margins.sum(), change)
        change, is_flipped = change.detach(), (margins < 0).view_as(radii)
        smallest = torch.where(is_flipped, smallest.minimum(lengths(change)), smallest)
        pace = 0.5 * 0.02 ** (step / _STEPS)
        radii = radii * (1 + pace) ** torch.where(is_flipped, -1, 1)
        change = change - (pace + 0.1) * radii * slope / lengths(slope)
        change = (pixels + change * (radii / lengths(change)).clamp(max=1)).clamp(0, 1) - pixels
    return smallest.flatten().cpu()


def rows(device: str, quick: bool) -> Iterator[Row]:
    model = orbitlib.load_model(_MODEL).to(device).requires_grad_(False)
    batch, source = photographs(8 if quick else 102)
    result = orbitlib.lyapunov_exponents(model, batch, boundary=True)
    attacks = torch.cat([smallest_attacks(model, some.to(device)) for some in batch.split(8)])
    peer = f"the smallest attack, found for {int(attacks.isfinite().sum())}"
    for name in ("boundary_distance", "margin", "exponent"):
        values = getattr(result, name)
        size = f"; {(values / attacks).median():.2f} times its size at the median"
        yield Row(
            f"`{name}`, ResNet-18, {source}",
            peer,
            "",
            f"rank correlation {spearmanr(values, attacks).statistic:.2f}"
            + size * (name == "boundary_distance"),
        )
