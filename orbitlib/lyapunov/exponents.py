"""Finite-depth Lyapunov exponents of a network at each of its inputs: λᵢ = ln σᵢ(J) / depth."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from orbitlib.errors import InputError
from orbitlib.lyapunov import DEFAULT_TOLERANCE
from orbitlib.lyapunov.jacobians.general import GeneralNetwork
from orbitlib.lyapunov.jacobians.modes import evaluating
from orbitlib.lyapunov.jacobians.operators import Network
from orbitlib.lyapunov.measure.batches import sent_ahead
from orbitlib.lyapunov.measure.derivative import require_derivatives
from orbitlib.lyapunov.measure.evaluator import Evaluator, exact_float32, joined
from orbitlib.lyapunov.measure.optional import Columns
from orbitlib.lyapunov.measure.options import BackendName, Options, Precision
from orbitlib.lyapunov.models.networks import as_network


@dataclass(frozen=True)
class LyapunovResult:
    """One entry to an input, on the CPU. Logarithms are natural.

    A number that even float64 cannot resolve is NaN, and −inf is for a Jacobian that is zero.
    """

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
    """The residual is within the tolerance, and σ₁ is the largest singular value: the chance that
    the true one is more than 0.5% higher is at most 1 in 1,000."""
    residual: Tensor
    iterations: Tensor
    layer_growth: Tensor
    """ln of the leading direction's norm after each block: (inputs, blocks). It follows that one
    direction, and is no block's own σ₁."""
    layer_noise_growth: Tensor
    """The same for a random direction, averaged over the `trials`."""
    blocks: tuple[str, ...]
    """The blocks' names, in that order."""
    predicted: Tensor | None = None
    margin: Tensor | None = None
    """The largest logit less the second."""
    features: Tensor | None = None
    direction: Tensor | None = None
    """The unit perturbation that grows most, shaped like the inputs."""
    backend: str = "torch"
    """The back end that did the work."""
    boundary_distance: Tensor | None = None
    """To the linearised network's nearest decision boundary, in the input's units times `std`."""
    confidence: Tensor | None = None
    """The largest of `probabilities`."""
    probabilities: Tensor | None = None
    """The softmax of the logits, or their sigmoids if it `is_multi_label`: (inputs, classes)."""
    is_multi_label: Tensor | None = None
    entropy: Tensor | None = None
    """Σ max(log₂ σᵢ, 0) / depth over all singular values, in bits a layer."""
    entropy_error: Tensor | None = None
    """Its 95% half-width, with the quadrature's bias."""
    expanding: Tensor | None = None
    """How many σᵢ are above 1."""
    stable_rank: Tensor | None = None
    """Σ σᵢ² / σ₁²."""
    density: Tensor | None = None
    """The spectrum as pairs of ln σ and a count, which may be 0: (inputs, 64, 2)."""


def lyapunov_exponents(
    model: nn.Module | Network,
    batch: Tensor,
    top_k: int = 1,
    *,
    at: str | None = None,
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
    backend: BackendName = "auto",
    boundary: bool = False,
    logits: int | str | None = None,
    std: float | Sequence[float] | None = None,
    entropy: bool = False,
    mask: Tensor | None = None,
) -> LyapunovResult:
    """The top `top_k` exponents of `model` at each input of `batch`, which may be of any length.

    The Jacobian ends `at` "hidden", "logits" or a layer's name. The default is "hidden"; a module
    with no such state that is given a `depth` is differentiated to its output instead. Otherwise
    depth is counted from the network. `logits` is the index or key of the logits, for a model
    that returns several outputs. `std` is what each channel was divided by, so that
    `boundary_distance` is in pixels. By default it is that of the model's recipe, if it has one.
    `entropy` adds the sums over the whole spectrum, at over ten times the cost.

    For padded sequences, `mask` is (inputs, positions), and is zero or false at the padding. Each
    input is then measured without its padding, where its `direction` is zero.

    The work is done on the model's device and in its float type, and the model is left as it
    was. `at`, `depth` and `std` are for a module; a network from `as_network` has its own.
    `precision` is the float type of a ResNet's tangents on the torch back end; the result is
    checked in the model's. On a GPU, `backend="auto"` compares the back ends on the first
    inputs: once for a network, but at every call for a module.
    """
    if not isinstance(batch, Tensor):
        raise InputError(
            f"The batch is of type {type(batch).__name__}. It must be one tensor of floats, an "
            "input to a row: use torch.as_tensor, torch.stack or prepare_images."
        )
    if batch.ndim < 2 or not batch.numel() or not batch.is_floating_point():
        raise InputError(
            f"The batch is {batch.dtype} of shape {tuple(batch.shape)}. It must hold floats, one "
            "input to a row; prepare_images makes one from images. For text, give the "
            "tokens' embeddings."
        )
    if top_k < 1:
        raise InputError(f"top_k={top_k}: it must be above zero.")
    options = Options(
        *(top_k, trials, epsilon, tolerance, max_iterations, precision, seed),
        *(features, direction, batch_size, backend, boundary, entropy),
    )

    if not isinstance(model, nn.Module) and std is not None:
        raise InputError("This network is prepared already. Give std= to as_network.")
    batch = batch.detach()
    kept = None if mask is None else _kept_positions(mask, batch)
    example = batch[:1] if kept is None else batch[:1, kept[0]]
    with exact_float32(), _left_as_it_was(model):
        network = model
        if isinstance(network, nn.Module):
            network = as_network(
                network, at, depth, dtype=batch.dtype, example=example, logits=logits, std=std
            )
        require_derivatives(network, example, options)
        evaluator = Evaluator(network, options)
        columns = _measured(evaluator, batch) if kept is None else _unpadded(evaluator, batch, kept)
        blocks = network.block_names(example)
    return LyapunovResult(depth=network.depth, blocks=blocks, backend=evaluator.backend, **columns)


@contextmanager
def _left_as_it_was(model: nn.Module | Network) -> Iterator[None]:
    """A training run must go on as it would have without the call. Some models draw random numbers
    even in evaluation mode."""
    module = model.model if isinstance(model, GeneralNetwork) else model
    if not isinstance(module, nn.Module):
        yield
        return
    devices = {weight.device for weight in module.parameters() if weight.is_cuda}
    with torch.random.fork_rng(devices), evaluating(module):
        yield


def _measured(evaluator: Evaluator, batch: Tensor) -> Columns:
    network = evaluator.network

    def send(chunk: Tensor, device: torch.device) -> Tensor:
        if device.type == "cuda" and chunk.is_cpu:
            chunk = chunk.pin_memory()
        is_async = device.type == "cuda"
        return chunk.to(device, network.dtype, is_async, copy=True)

    chunks = batch.split(evaluator.batch_size(batch[0].numel()))
    parts = [
        evaluator(each, backlog=len(batch) - number * len(chunks[0]))
        for number, each in enumerate(sent_ahead(send, chunks, network.device))
    ]
    return joined(parts)


def _kept_positions(mask: Tensor, batch: Tensor) -> Tensor:
    mask = torch.as_tensor(mask).cpu()
    if mask.shape != batch.shape[:2]:
        raise InputError(
            f"The mask has shape {tuple(mask.shape)}. It must be {tuple(batch.shape[:2])}: one "
            "entry for each position of each input."
        )
    if not (((mask == 0) | (mask == 1)).all() and mask.bool().any(1).all()):
        raise InputError(
            "The mask must be 0 at the padding and 1 elsewhere, with a 1 in each input."
        )
    return mask.bool()


def _unpadded(evaluator: Evaluator, batch: Tensor, kept: Tensor) -> Columns:
    """Inputs of one length are measured together, so the model needs no mask of its own."""
    lengths, parts = kept.sum(1), []
    for length in lengths.unique().tolist():
        own, positions = batch[lengths == length], kept[lengths == length]
        parts.append(found := _measured(evaluator, own[positions].unflatten(0, (-1, length))))
        if (direction := found.get("direction")) is not None:
            found["direction"] = direction.new_zeros(own.shape)
            found["direction"][positions] = direction.flatten(0, 1)
    places = lengths.argsort(stable=True).argsort()
    return {name: column[places] for name, column in joined(parts).items()}
