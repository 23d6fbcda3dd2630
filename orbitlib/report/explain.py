"""One image's figure: where the network is most sensitive, and how a small push there spreads."""

from __future__ import annotations

import io
from dataclasses import dataclass

import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from scipy.ndimage import gaussian_filter
from torch import Tensor, nn

from orbitlib.errors import InputError
from orbitlib.files.locations import Location
from orbitlib.lyapunov.exponents import LyapunovResult, lyapunov_exponents
from orbitlib.lyapunov.jacobians.operators import Network
from orbitlib.lyapunov.measure.evaluator import exact_float32
from orbitlib.lyapunov.models.networks import as_network
from orbitlib.lyapunov.models.preprocessing import Preprocessing
from orbitlib.lyapunov.perturbation import Directions

FORMATS = (".png", ".pdf", ".svg")
_DEFAULT_STEP = 0.005
_BLUE, _ORANGE, _GREY = "#2f62c9", "#dd5f1b", "#77808f"


@dataclass(frozen=True)
class Divergence:
    """Two perturbed trajectories beside the original, with one row to a block."""

    original: np.ndarray
    """The original's values at the two units that the leading perturbation moves most."""
    perturbed: np.ndarray
    leading: np.ndarray
    """The distance from the original, over ε."""
    random: np.ndarray


def explain_image(
    model: nn.Module,
    image: Tensor,
    output: Location,
    *,
    preprocessing: Preprocessing | None = None,
    at: str | None = None,
    depth: int | None = None,
    epsilon: float | None = None,
    seed: int = 0,
    logits: str | None = None,
) -> LyapunovResult:
    """Write the figure for a float (3, H, W) image in [0, 1], in the format of `output`'s suffix.

    `epsilon` is the length of the perturbation of the normalised input x; by default 0.005 ‖x‖.
    """
    if output.suffix not in FORMATS:
        raise InputError(f"{output}: the name of a figure must end in {', '.join(FORMATS)}.")
    if output.is_folder():
        raise InputError(f"{output}: this is a folder. Give --output the name of a file.")
    scaling = preprocessing or Preprocessing.of(model)
    batch = scaling(image)[None]
    with exact_float32():
        network = as_network(model, at, depth, example=batch, logits=logits)
    result = lyapunov_exponents(network, batch, epsilon=epsilon, seed=seed, direction=True)
    assert result.direction is not None
    if not result.log_growth.isfinite().all():
        raise InputError(
            f"ln σ₁ is {result.log_growth.item()} at this image, so no direction leads. "
            "Check the model's weights."
        )
    step = epsilon or _DEFAULT_STEP * (float(batch.norm()) or 1.0)
    paths = follow(network, batch, result.direction, step, seed)

    figure = Figure(figsize=(10.5, 9.6), dpi=130, layout="constrained")
    (plain, heat), (plane, growth) = figure.subplots(2, 2, height_ratios=(1.15, 1))
    pixels = (batch[0].cpu().permute(1, 2, 0).numpy() * scaling.std + scaling.mean).clip(0, 1)
    pixels = np.broadcast_to(
        pixels[..., ::-1] if scaling.is_bgr else pixels, (*pixels.shape[:2], 3)
    )
    plain.imshow(pixels)
    _title(plain, "The network's input")
    _draw_heat(heat, pixels, result.direction[0].square().sum(0).numpy())
    _draw_plane(plane, paths)
    _draw_growth(growth, paths, result.layer_growth[0].numpy(), step)
    for axes in (plain, heat):
        axes.set_axis_off()
    for axes in (plane, growth):
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(color="#e8eaef")
        axes.legend(frameon=False, fontsize=9)
    figure.suptitle(_headline(result), fontsize=14)
    content = io.BytesIO()
    figure.savefig(content, format=output.suffix[1:])
    output.write(content.getvalue())
    return result


def follow(
    network: Network, batch: Tensor, direction: Tensor, step: float, seed: int
) -> Divergence:
    """Run x, x + ε·direction and x + ε·random, in float64 so that a tiny ε survives."""
    with exact_float32():
        start = batch.to(network.device, torch.float64)
        pushes = [torch.zeros_like(start), direction.to(start), Directions(start, seed)[0]]
        exact = network.to(network.device, torch.float64)
        blocks = exact.trajectory(start + step * torch.cat(pushes)).blocks
    rows = []
    for block in blocks:
        original, leading, random = block.reshape(3, -1).cpu()
        moves = (leading - original).abs()
        units = moves.topk(min(2, len(moves))).indices[[0, -1]]
        gaps = moves.norm() / step, (random - original).norm() / step
        rows.append((original[units], leading[units], *gaps))
    return Divergence(*(torch.stack(column).numpy() for column in zip(*rows, strict=True)))


def _headline(result: LyapunovResult) -> str:
    return (
        f"The leading perturbation grows {result.log_growth.exp().item():,.4g}-fold: "
        f"λ₁ = {result.exponent.item():.4f} per layer over {result.depth} layers"
        + ("" if result.converged.all() else " (not converged)")
    )


def _title(axes: Axes, text: str) -> None:
    axes.set_title(text, loc="left", fontsize=11, fontweight="bold")


def _draw_heat(axes: Axes, pixels: np.ndarray, energy: np.ndarray) -> None:
    # The direction alternates from pixel to pixel, so its raw size would show as speckle.
    size = np.sqrt(gaussian_filter(energy, len(energy) / 150))
    size /= size.max()
    axes.imshow(pixels.mean(2), cmap="gray", vmin=0, vmax=1.5)
    shown = axes.imshow(size, cmap="inferno", vmin=0, vmax=1, alpha=np.clip(0.3 + 2 * size, 0, 0.9))
    axes.figure.colorbar(shown, ax=axes, shrink=0.7, label="size, relative to the peak")
    needed = np.searchsorted(np.sort(energy, None)[::-1].cumsum(), 0.9 * energy.sum()) + 1
    _title(axes, f"Leading perturbation: 90% lies in {needed / energy.size:.1%} of pixels")


def _draw_plane(axes: Axes, paths: Divergence) -> None:
    for before, after in zip(paths.original, paths.perturbed, strict=True):
        axes.plot(*np.stack([before, after]).T, color=_GREY, linestyle=":", linewidth=0.8)
    count = len(paths.original)
    for name, colour in (("original", _BLUE), ("perturbed", _ORANGE)):
        points = getattr(paths, name)
        axes.plot(*points.T, "o-", color=colour, markersize=4, linewidth=1.1, label=name)
        for block in range(count - 1, -1, -1 - count // 10):
            axes.annotate(
                str(block + 1), points[block], (4, 4), textcoords="offset points", color=colour
            )
    axes.set(
        xlabel="the unit that moves most in each block", ylabel="the unit that moves next most"
    )
    _title(axes, "Two trajectories, numbered by block")


def _draw_growth(axes: Axes, paths: Divergence, layer_growth: np.ndarray, step: float) -> None:
    for values, style, colour, label in (
        (np.exp(layer_growth), "--", _ORANGE, "leading, infinitesimal"),
        (paths.leading, "o-", _ORANGE, f"leading, ε = {step:.3g}"),
        (paths.random, "o-", _GREY, f"random, ε = {step:.3g}"),
    ):
        axes.plot(np.append(1.0, values), style, color=colour, markersize=4, label=label)
    axes.set(xlabel="block (0 is the input)", ylabel="distance from the original / ε", yscale="log")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    _title(axes, "How far they part")
