"""The numbers for one batch of inputs, from any back end's Jacobians."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from orbitlib.errors import InputError
from orbitlib.lyapunov.jacobians.lanczos import SingularValues, polish, top_singular_values
from orbitlib.lyapunov.jacobians.operators import Jacobian, Lineariser, Network, Trajectory, norms
from orbitlib.lyapunov.measure.batches import Batch
from orbitlib.lyapunov.measure.options import Options
from orbitlib.lyapunov.perturbation import finite_growth

Columns = dict[str, Tensor]
_RIVALS = 5
_REDUCED = {"float32": None, "float16": torch.float16, "bfloat16": torch.bfloat16}


def estimate(network: Network, lineariser: Lineariser, options: Options, batch: Batch) -> Columns:
    """The fields of a `LyapunovResult`, on the CPU."""
    batch = batch.to(network.device)
    inputs, count = batch.inputs, len(batch)
    trajectory, jacobian = lineariser.linearise(inputs)
    check_rank(options.top_k, inputs, trajectory)
    starts = _starts(jacobian.flatten(batch.first), options)
    first = jacobian.apply(starts[:, 0])
    if options.epsilon is None:
        others = map(jacobian.flatten, batch.directions.several(range(1, options.trials)))
        lengths = [norms(first.double()), *(norms(jacobian.apply(v).double()) for v in others)]
        growth = torch.stack(lengths, 1)
    else:
        growth = finite_growth(network, inputs, batch.directions, options.trials, options.epsilon)
    found = _singular_values(jacobian, starts, first, options)

    output = trajectory.output.reshape(count, -1)
    ratio = norms(inputs.double()) / norms(output.double())
    # A mask hides a NaN in the state, and would leave a plausible Jacobian.
    lost = ~output.isfinite().all(1).cpu()
    found.values[lost], found.residual[lost], growth[lost] = torch.nan, torch.nan, torch.nan
    logs = found.values.log()
    columns = {
        "log_growth": logs[:, 0],
        "relative_log_growth": logs[:, 0] + ratio.log().cpu(),
        "exponent": logs[:, 0] / network.depth,
        "spectrum": logs / network.depth,
        "perturbation_exponent": growth.log().mean(1) / network.depth,
        "converged": found.residual <= options.tolerance,
        "residual": found.residual,
        "iterations": found.iterations,
        "layer_growth": _block_norms(jacobian, found).double().log(),
        **_prediction(trajectory.logits),
    }
    for name in options.columns:
        columns[name] = OPTIONAL[name](network, inputs, trajectory, jacobian)
    if options.direction:
        columns["direction"] = jacobian.unflatten(found.vectors[:, 0]).contiguous()
    return {name: column.cpu() for name, column in columns.items()}


def estimate_only(
    network: Network, lineariser: Lineariser, names: Sequence[str], batch: Batch
) -> Columns:
    """The prediction, and the optional columns among `names`, without the exponents."""
    inputs = batch.inputs.to(network.device)
    trajectory, jacobian = lineariser.linearise(inputs)
    columns = _prediction(trajectory.logits)
    for name in OPTIONAL.keys() & names:
        columns[name] = OPTIONAL[name](network, inputs, trajectory, jacobian)
    return {name: column.cpu() for name, column in columns.items()}


def _boundary_distance(
    network: Network, inputs: Tensor, trajectory: Trajectory, jacobian: Jacobian
) -> Tensor:
    """The least (z₁ − zⱼ) / ‖∇(z₁ − zⱼ)‖ over the five largest logits after the first, with the
    gradient taken in pixels from 0 to 1."""
    logits = require_logits(trajectory, "--boundary")
    top = _with_both_classes(logits).topk(min(1 + _RIVALS, max(logits.shape[1], 2)))
    units = torch.nn.functional.one_hot(top.indices, max(logits.shape[1], 2)).to(logits.dtype)
    deviations = getattr(network, "deviations", None) or ()
    is_image = inputs.ndim == 4 and len(deviations) == inputs.shape[1]
    scale = inputs.new_tensor(deviations)[:, None, None] if is_image else 1.0
    distances = []
    for rival in range(1, top.indices.shape[1]):
        u = (units[:, 0] - units[:, rival])[:, -logits.shape[1] :]
        gradient = jacobian.unflatten(jacobian.pull_logits(u)) / scale
        distances.append((top.values[:, 0] - top.values[:, rival]) / norms(gradient.double()))
    return torch.stack(distances).amin(0)


OPTIONAL: dict[str, Callable[[Network, Tensor, Trajectory, Jacobian], Tensor]] = {
    "features": lambda network, inputs, trajectory, jacobian: require_features(trajectory),
    "boundary_distance": _boundary_distance,
}


def require_logits(trajectory: Trajectory, setting: str) -> Tensor:
    if trajectory.logits is None:
        raise InputError(f"The model has no classifier, and so no logits. Leave out {setting}.")
    return trajectory.logits


def require_features(trajectory: Trajectory) -> Tensor:
    if trajectory.features is None:
        raise InputError(
            "The model pools its state into no vector. Leave out --features, or give --model a "
            "factory that pools it."
        )
    return trajectory.features


def _with_both_classes(logits: Tensor) -> Tensor:
    """A binary classifier's other logit is zero."""
    return torch.cat([torch.zeros_like(logits), logits], 1) if logits.shape[1] == 1 else logits


def check_rank(top_k: int, inputs: Tensor, trajectory: Trajectory) -> None:
    most = min(inputs[0].numel(), trajectory.output[0].numel())
    if top_k > most:
        raise InputError(f"top_k={top_k}: this Jacobian has only {most} singular values.")


def _starts(first: Tensor, options: Options) -> Tensor:
    """Each input's first random direction, whose product serves twice, and then random vectors
    that all inputs share, which cost nothing to draw."""
    generator = torch.Generator(first.device).manual_seed(options.seed % 2**63)
    shared = first.new_empty(options.top_k - 1, first.shape[1]).normal_(generator=generator)
    shared /= norms(shared)[:, None]
    return torch.cat([first[:, None], shared.expand(len(first), -1, -1)], 1)


def _singular_values(
    jacobian: Jacobian, starts: Tensor, first: Tensor, options: Options
) -> SingularValues:
    tolerance, rounds = options.tolerance, options.max_iterations or 100 + 20 * options.top_k
    dtype = _REDUCED[options.precision]
    reduced = jacobian.reduced(dtype) if dtype else None
    if dtype is None or reduced is None:
        return top_singular_values(jacobian, starts, tolerance, rounds, first, traces=True)
    # Half the tolerance leaves the other half to rounding, so the check usually passes at once.
    aim = max(tolerance / 2, torch.finfo(dtype).eps / 4)
    rough = top_singular_values(reduced, starts, aim, rounds, first)
    return polish(jacobian, rough, starts, tolerance, rounds)


def _block_norms(jacobian: Jacobian, found: SingularValues) -> Tensor:
    if found.block_norms:
        return torch.stack([found.block_norms[row] for row in range(len(found.values))])
    return jacobian.block_norms(found.vectors[:, 0])


def _prediction(logits: Tensor | None) -> Columns:
    if logits is None:
        return {}
    scores = _with_both_classes(logits)
    top = scores.topk(2)
    # A model that ends in a softmax has given its probabilities already.
    is_softmax = (logits >= 0).all(1) & ((logits.sum(1) - 1).abs() < 1e-5) & (logits.shape[1] > 1)
    probabilities = torch.where(is_softmax[:, None], scores.double(), scores.double().softmax(1))
    return {
        "probabilities": probabilities,
        "confidence": probabilities.amax(1),
        "predicted": top.indices[:, 0],
        "margin": (top.values[:, 0] - top.values[:, 1]).double(),
    }
