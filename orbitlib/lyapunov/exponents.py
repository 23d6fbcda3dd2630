"""Finite-depth Lyapunov exponents of a network at each of its inputs: λᵢ = ln σᵢ(J) / depth."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor, nn

from orbitlib.errors import InputError
from orbitlib.lyapunov import DEFAULT_TOLERANCE, batches
from orbitlib.lyapunov.lanczos import SingularValues, polish, top_singular_values
from orbitlib.lyapunov.networks import as_network
from orbitlib.lyapunov.operators import Jacobian, Network, Trajectory, norms
from orbitlib.lyapunov.perturbation import Directions, finite_growth

Precision = Literal["float32", "float16", "bfloat16"]
_REDUCED = {"float32": None, "float16": torch.float16, "bfloat16": torch.bfloat16}


@dataclass(frozen=True)
class LyapunovResult:
    """One entry to an input, on the CPU. Logarithms are natural, and ln 0 is −inf."""

    depth: int
    log_growth: Tensor
    """ln σ₁."""
    relative_log_growth: Tensor
    """ln(σ₁ ‖x‖ / ‖h‖), which rescaling h does not change."""
    exponent: Tensor
    spectrum: Tensor
    """ln σᵢ / depth: (inputs, top_k)."""
    perturbation_exponent: Tensor
    """The mean over random directions of ln(growth) / depth."""
    converged: Tensor
    residual: Tensor
    iterations: Tensor
    layer_growth: Tensor
    """ln of the leading direction's norm after each block: (inputs, blocks)."""
    predicted: Tensor | None = None
    margin: Tensor | None = None
    """The largest logit less the second."""
    features: Tensor | None = None
    direction: Tensor | None = None
    """The unit perturbation that grows most, shaped like the inputs."""


@contextmanager
def exact_float32() -> Iterator[None]:
    """No TF32 or autocast, which keep too few digits, and no inference mode, in which
    `torch.func` can return zeros."""
    backends: Any = torch.backends
    switches = [backends.cudnn.conv, backends.cuda.matmul]
    before = [switch.fp32_precision for switch in switches]
    try:
        for switch in switches:
            switch.fp32_precision = "ieee"
        with (
            torch.inference_mode(False),
            torch.no_grad(),
            torch.autocast("cpu", enabled=False),
            torch.autocast("cuda", enabled=False),
        ):
            yield
    finally:
        for switch, precision in zip(switches, before, strict=True):
            switch.fp32_precision = precision


def lyapunov_exponents(
    model: nn.Module | Network,
    batch: Tensor,
    top_k: int = 1,
    *,
    at: Literal["hidden", "logits"] = "hidden",
    depth: int | None = None,
    trials: int = 1,
    epsilon: float | None = None,
    tolerance: float = DEFAULT_TOLERANCE,
    max_iterations: int | None = None,
    precision: Precision = "float32",
    seed: int = 0,
    features: bool = False,
    direction: bool = False,
    batch_size: int | None = None,
) -> LyapunovResult:
    """The top `top_k` exponents of `model` at each input of `batch`, which may be of any length.

    The work is done on the model's device and in its float type, and the model is left as it
    was. `at` and `depth` apply to a module; a network from `as_network` already has its own.
    `precision` is the float type of a ResNet's tangents; the result is checked in the model's.
    """
    if batch.ndim < 2 or not batch.numel() or not batch.is_floating_point():
        raise InputError(
            f"The batch is {batch.dtype} of shape {tuple(batch.shape)}. It must hold floats, one "
            "input to a row; prepare_images makes one from images."
        )
    counts = {"top_k": top_k, "trials": trials, "max_iterations": max_iterations}
    others = {"batch_size": batch_size, "epsilon": epsilon, "tolerance": tolerance}
    for name, value in (counts | others).items():
        if value is not None and not value > 0:
            raise InputError(f"{name}={value}: it must be above zero.")
    if precision not in _REDUCED:
        raise InputError(f"precision={precision!r}: choose one of {', '.join(_REDUCED)}.")
    rounds = max_iterations or 100 + 20 * top_k

    def compute(chunk: Tensor) -> dict[str, Tensor]:
        inputs = chunk.detach().to(network.device, network.dtype, copy=True)
        trajectory, jacobian = network.linearise(inputs)
        check_rank(top_k, inputs, trajectory)
        directions = Directions(inputs, seed)
        starts = torch.stack([jacobian.flatten(directions[i]) for i in range(top_k)], 1)
        first = jacobian.apply(starts[:, 0])
        if epsilon is None:
            others = (jacobian.apply(jacobian.flatten(directions[i])) for i in range(1, trials))
            growth = torch.stack([norms(first.double()), *(norms(o.double()) for o in others)], 1)
        else:
            growth = finite_growth(network, inputs, directions, trials, epsilon)
        found = _singular_values(jacobian, starts, first, tolerance, rounds, precision)

        ratio = norms(inputs.double()) / norms(trajectory.output.reshape(len(inputs), -1).double())
        # A mask hides a NaN in the state, and would leave a plausible Jacobian.
        lost = ~trajectory.output.reshape(len(inputs), -1).isfinite().all(1).cpu()
        found.values[lost], found.residual[lost], growth[lost] = torch.nan, torch.nan, torch.nan
        logs = found.values.log()
        columns = {
            "log_growth": logs[:, 0],
            "relative_log_growth": logs[:, 0] + ratio.log().cpu(),
            "exponent": logs[:, 0] / network.depth,
            "spectrum": logs / network.depth,
            "perturbation_exponent": growth.log().mean(1) / network.depth,
            "converged": found.residual <= tolerance,
            "residual": found.residual,
            "iterations": found.iterations,
            "layer_growth": jacobian.block_norms(found.vectors[:, 0]).double().log(),
            **_prediction(trajectory.logits),
        }
        if features:
            columns["features"] = trajectory.features
        if direction:
            columns["direction"] = jacobian.unflatten(found.vectors[:, 0]).contiguous()
        return {name: column.cpu() for name, column in columns.items()}

    with exact_float32():
        if isinstance(model, nn.Module):
            network = as_network(model, at, depth, dtype=batch.dtype)
        else:
            network = model
        size = batch_size or batches.batch_size(network, batch[0].numel(), top_k)
        parts = batches.in_batches(compute, batch, size)
    joined = {name: torch.cat([part[name] for part in parts]) for name in parts[0]}
    return LyapunovResult(depth=network.depth, **joined)


def check_rank(top_k: int, inputs: Tensor, trajectory: Trajectory) -> None:
    most = min(inputs[0].numel(), trajectory.output[0].numel())
    if top_k > most:
        raise InputError(f"top_k={top_k}: this Jacobian has only {most} singular values.")


def _singular_values(
    jacobian: Jacobian,
    starts: Tensor,
    first: Tensor,
    tolerance: float,
    rounds: int,
    precision: Precision,
) -> SingularValues:
    dtype = _REDUCED[precision]
    reduced = jacobian.reduced(dtype) if dtype else None
    if dtype is None or reduced is None:
        return top_singular_values(jacobian, starts, tolerance, rounds, first)
    # Half the tolerance leaves the other half to rounding, so the check usually passes at once.
    aim = max(tolerance / 2, torch.finfo(dtype).eps / 4)
    rough = top_singular_values(reduced, starts, aim, rounds, first)
    return polish(jacobian, rough, starts, tolerance, rounds)


def _prediction(logits: Tensor | None) -> dict[str, Tensor]:
    if logits is None:
        return {}
    if logits.shape[1] == 1:  # a binary classifier, whose other logit is zero
        logits = torch.cat([torch.zeros_like(logits), logits], 1)
    top = logits.topk(2)
    return {
        "predicted": top.indices[:, 0],
        "margin": (top.values[:, 0] - top.values[:, 1]).double(),
    }
