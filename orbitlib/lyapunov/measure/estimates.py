"""The numbers for one batch of inputs, from any back end's Jacobians."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from orbitlib.errors import InputError
from orbitlib.lyapunov.jacobians.lanczos import (
    MARGIN,
    SingularValues,
    polished,
    top_singular_values,
)
from orbitlib.lyapunov.jacobians.operators import Jacobian, Lineariser, Network, Trajectory, norms
from orbitlib.lyapunov.measure.optional import OPTIONAL, Columns, Linearised
from orbitlib.lyapunov.measure.options import Options
from orbitlib.lyapunov.perturbation import Directions, finite_growth

_REDUCED = {"float32": None, "float16": torch.float16, "bfloat16": torch.bfloat16}
_LOG_RANGE = {torch.float32: 35.0, torch.float64: 650.0}
"""Growth by more than e to this power, either way, leaves too little room in the float type."""


def estimate(
    network: Network, lineariser: Lineariser, options: Options, rounding: float, inputs: Tensor
) -> Columns:
    """The fields of a `LyapunovResult`, on the CPU. A number that this float type cannot resolve
    is NaN. `rounding` is the relative error of the lineariser's products."""
    inputs = inputs.to(network.device)
    directions = Directions(inputs, options.seed)
    inputs = inputs.to(network.dtype)
    trajectory, jacobian = lineariser.linearise(inputs)
    check_rank(options.top_k, inputs, trajectory)

    def direction(index: int) -> Tensor:
        return jacobian.flatten(directions[index]).to(inputs.dtype)

    starts = torch.stack([direction(index) for index in range(options.top_k)], 1)
    first, first_norms = jacobian.trace(starts[:, 0])  # it serves both estimates
    if options.epsilon is None:
        others = (_lengths(*jacobian.trace(direction(n))) for n in range(1, options.trials))
        growth = torch.stack([_lengths(first, first_norms), *others], 1)
    else:
        growth = finite_growth(network, inputs, directions, options.trials, options.epsilon)
    found = _singular_values(jacobian, starts, first, options, rounding)

    output = trajectory.output.reshape(len(inputs), -1)
    logs, growth = found.values.log(), growth.log().mean(1).cpu()
    layer_growth = _block_norms(jacobian, found).log()
    size = norms(output, torch.float64).log().cpu()
    # A mask hides a NaN in the state, and would leave a plausible Jacobian.
    is_lost = ~(size < math.inf) | logs[:, 0].isnan()
    sizes = torch.column_stack([logs, layer_growth, growth[:, :-1], size])
    is_lost |= _is_out_of_range(sizes, inputs.dtype)
    if (is_zero := logs[:, 0] == -math.inf).any():
        is_lost |= is_zero & ~_is_really_zero(jacobian, starts[:, 0], output)
    for column in (logs, growth, layer_growth, found.residual):
        column[is_lost] = torch.nan
    columns = {
        "log_growth": logs[:, 0],
        "relative_log_growth": logs[:, 0] + norms(inputs, torch.float64).log().cpu() - size,
        "exponent": logs[:, 0] / network.depth,
        "spectrum": logs / network.depth,
        "perturbation_exponent": growth[:, -1] / network.depth,
        "converged": found.converged & ~is_lost,
        "residual": found.residual,
        "iterations": found.iterations,
        "layer_growth": layer_growth,
        "layer_noise_growth": growth[:, :-1],
        **_prediction(trajectory),
    }
    linearised = Linearised(network, inputs, trajectory, jacobian, options.seed, rounding)
    for name in options.columns:
        columns |= OPTIONAL[name](linearised)
    if options.direction:
        columns["direction"] = jacobian.unflatten(found.vectors[:, 0]).contiguous()
    return {name: column.cpu() for name, column in columns.items()}


def _lengths(product: Tensor, block_norms: Tensor) -> Tensor:
    """A traced tangent's, after each block and then at the output."""
    return torch.column_stack([block_norms.double(), norms(product, torch.float64)])


def _is_out_of_range(logs: Tensor, dtype: torch.dtype) -> Tensor:
    return ((logs.abs() > _LOG_RANGE[dtype]) & (logs != -math.inf)).any(1)


def _is_really_zero(jacobian: Jacobian, v: Tensor, output: Tensor) -> Tensor:
    """Whether J·v = 0 is no underflow. Only float64 can tell: by a huge v, whose product would
    show, and by the tangent on its way, which would have faded and not been cut off."""
    if output.dtype != torch.float64:
        return torch.zeros(len(v), dtype=torch.bool)
    has_faded = _is_out_of_range(jacobian.block_norms(v).log(), v.dtype)
    return (~has_faded & (jacobian.apply(v * 1e280).nan_to_num(0) == 0).all(1)).cpu()


def estimate_only(
    network: Network,
    lineariser: Lineariser,
    names: Sequence[str],
    seed: int,
    rounding: float,
    inputs: Tensor,
) -> Columns:
    """The prediction, and the optional columns among `names`, without the exponents."""
    inputs = inputs.to(network.device, network.dtype)
    trajectory, jacobian = lineariser.linearise(inputs)
    columns = _prediction(trajectory)
    for name in OPTIONAL.keys() & names:
        columns |= OPTIONAL[name](Linearised(network, inputs, trajectory, jacobian, seed, rounding))
    return {name: column.cpu() for name, column in columns.items()}


def check_rank(top_k: int, inputs: Tensor, trajectory: Trajectory) -> None:
    most = min(inputs[0].numel(), trajectory.output[0].numel())
    if top_k > most:
        raise InputError(f"top_k={top_k}: this Jacobian has only {most} singular values.")


def _singular_values(
    jacobian: Jacobian, starts: Tensor, first: Tensor, options: Options, rounding: float
) -> SingularValues:
    tolerance, rounds = options.tolerance, options.max_iterations or 100 + 20 * options.top_k
    dtype = _REDUCED[options.precision]
    if dtype and starts.dtype == torch.float32 and (reduced := jacobian.reduced(dtype)):
        return polished(jacobian, reduced, torch.finfo(dtype).eps, starts, tolerance, rounds, first)
    # Tracing within the solver magnifies rounding, of which float16 has too much.
    traces, margin = not rounding, MARGIN - rounding
    return top_singular_values(jacobian, starts, tolerance, rounds, first, traces, margin)


def _block_norms(jacobian: Jacobian, found: SingularValues) -> Tensor:
    """The solver's, and for the rows that it has none of, those of one more product."""
    known, count = dict(found.block_norms), len(found.values)
    if lacking := [row for row in range(count) if row not in known]:
        rows = torch.tensor(lacking, device=found.vectors.device)
        own = jacobian.select(rows) if known else jacobian
        known |= zip(lacking, own.block_norms(found.vectors[rows, 0]).double().cpu(), strict=True)
    return torch.stack([known[row] for row in range(count)])


def _prediction(trajectory: Trajectory) -> Columns:
    if trajectory.logits is None:
        return {}
    scores = trajectory.logits.double()
    is_multi_label = trajectory.is_multi_label and scores.shape[1] > 1
    if scores.shape[1] == 1:  # a binary classifier's other logit is zero
        scores = torch.cat([torch.zeros_like(scores), scores], 1)
    probabilities, top = scores.sigmoid() if is_multi_label else scores.softmax(1), scores.topk(2)
    return {
        "probabilities": probabilities,
        "is_multi_label": torch.full((len(scores),), is_multi_label),
        "confidence": probabilities.amax(1),
        "predicted": top.indices[:, 0],
        "margin": top.values[:, 0] - top.values[:, 1],
    }
