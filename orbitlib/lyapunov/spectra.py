"""Lyapunov spectra of any sequence of maps, by repeated QR decomposition.

An orthonormal frame travels along the orbit x_t = T_t(x_{t−1}). With J_t the Jacobian of T_t,

    J_t Q_{t−1} = Q_t R_t,    λᵢ = (1/n) Σ_t ln |R_t[i, i]|,

which tends to the spectrum of the paper's section "Lyapunov Exponent" as n grows, and never forms
the product of the Jacobians, whose small singular values rounding would destroy.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice, repeat
from numbers import Integral

import numpy as np
import torch
from numpy.typing import ArrayLike

from orbitlib.errors import InputError, check_integer

Map = Callable[[torch.Tensor], torch.Tensor]
# Multiplies a frame, (d, k), by one step's Jacobian.
_Push = Callable[[np.ndarray], np.ndarray]

_BATCHES = 20


@dataclass(frozen=True, eq=False)
class Spectrum:
    """Lyapunov exponents in nats per step.

    `exponents`, (k,), descends; a direction that a zero row of a Jacobian or a narrow layer
    erases has −inf. `history`, (n, k), is the estimate after each counted step, and ends at
    `exponents`. `standard_error`, (k,), comes from the means of 20 consecutive batches of steps:
    it is 0 for an erased direction, and otherwise inf if there was only one step.
    """

    exponents: np.ndarray
    standard_error: np.ndarray
    history: np.ndarray


def lyapunov_spectrum(
    maps: Map | Iterable[Map],
    start: ArrayLike | torch.Tensor,
    *,
    steps: int | None = None,
    burn_in: int = 0,
    top_k: int | None = None,
    seed: int = 0,
) -> Spectrum:
    """Return the `top_k` largest exponents (default: all) along the orbit of `start`.

    `maps` is one torch function to iterate `steps` times, or an iterable of them such as a
    `torch.nn.Sequential`; each is called once, and may change the shape of the state. The first
    `burn_in` of the steps move the state and the frame but are not counted. A floating-point
    tensor `start` keeps its dtype and device; anything else becomes float64. `seed` draws the
    first frame, whose effect falls as 1/n.
    """
    state = as_state(start)
    return _follow(_linearise(unroll(maps, steps), state), state.numel(), burn_in, top_k, seed)


def matrix_spectrum(
    jacobians: Iterable[ArrayLike], *, burn_in: int = 0, top_k: int | None = None, seed: int = 0
) -> Spectrum:
    """Return the exponents of the product ⋯ J₂ J₁ of known matrices, each (d_t, d_{t−1})."""

    def push(jacobian: np.ndarray, frame: np.ndarray) -> np.ndarray:
        if jacobian.ndim != 2 or jacobian.shape[1] != len(frame):
            raise InputError(
                f"jacobians: shape {jacobian.shape} cannot follow a state of size {len(frame)}. "
                "Give each matrix as many columns as the one before it has rows."
            )
        return jacobian @ frame

    matrices = (np.atleast_2d(np.asarray(jacobian, dtype=float)) for jacobian in jacobians)
    first = next(matrices, None)
    if first is None:
        raise InputError("jacobians: the sequence is empty. Give at least one matrix.")
    pushes = (partial(push, matrix) for matrix in chain([first], matrices))
    return _follow(pushes, first.shape[-1], burn_in, top_k, seed)


def unroll(maps: Map | Iterable[Map], steps: int | None) -> Iterator[Map]:
    """Yield the map of each step: one map repeated, or the first `steps` of a sequence."""
    if steps is not None:
        check_integer("steps", steps, 1)
    if not isinstance(maps, Iterable):
        if steps is None:
            raise InputError("steps: a single map has no length. Say how often to apply it.")
        maps = repeat(maps)
    count = 0
    for step in islice(maps, steps):
        if not callable(step):
            raise InputError(f"maps: {type(step).__name__} is not callable. Give torch functions.")
        count += 1
        yield step
    if count < (steps or 1):
        raise InputError(f"maps: there are {count}, too few for {steps or 1} steps. Give more.")


def as_state(values: ArrayLike | torch.Tensor) -> torch.Tensor:
    """Return a floating-point tensor as it is, and anything else as a float64 tensor."""
    if isinstance(values, torch.Tensor):
        state = values.detach() if values.is_floating_point() else values.double()
    else:
        state = torch.from_numpy(np.array(values, dtype=float))
    if state.numel() == 0 or not state.isfinite().all():
        raise InputError("The starting state is empty or not finite. Give finite numbers.")
    return state


def _linearise(maps: Iterable[Map], state: torch.Tensor) -> Iterator[_Push]:
    for number, step in enumerate(maps, 1):
        with torch.inference_mode(False), torch.enable_grad():
            source = state.clone().requires_grad_()
            # The copy lets a map work in place.
            image = step(source.clone())
            if not isinstance(image, torch.Tensor) or not image.requires_grad:
                raise InputError(
                    f"maps: step {number} cannot be differentiated. Build its result from its "
                    "argument with torch operations, for example torch.stack, not torch.tensor."
                )
            if not image.isfinite().all():
                raise InputError(
                    f"maps: the state is not finite after step {number}. Start on a bounded "
                    "orbit, or take fewer steps."
                )
            # Jᵀu is linear in u, and its derivative there is J: k products need one call of
            # the map, so a random map is the same map for all of them.
            dual = image.new_zeros(image.numel(), requires_grad=True)
            (pulled,) = torch.autograd.grad(
                image.flatten() @ dual, source, create_graph=True, materialize_grads=True
            )
        yield partial(_push, pulled, dual)
        state = image.detach()


@torch.inference_mode(False)
@torch.enable_grad()
def _push(pulled: torch.Tensor, dual: torch.Tensor, frame: np.ndarray) -> np.ndarray:
    pushed = np.zeros((dual.numel(), frame.shape[1]))
    if pulled.requires_grad:
        for i, column in enumerate(torch.from_numpy(frame.T).to(pulled)):
            (product,) = torch.autograd.grad(
                pulled.flatten() @ column, dual, retain_graph=True, materialize_grads=True
            )
            pushed[:, i] = product.detach().cpu().double().numpy()
    return pushed


def _follow(
    pushes: Iterable[_Push], size: int, burn_in: int, top_k: int | None, seed: int
) -> Spectrum:
    k = size if top_k is None else top_k
    if not isinstance(k, Integral) or not 1 <= k <= size:
        raise InputError(f"top_k: {k!r} cannot be used. Give an integer from 1 to {size}.")
    check_integer("burn_in", burn_in, 0)
    check_integer("seed", seed, 0)

    frame = np.linalg.qr(np.random.default_rng(seed).standard_normal((size, k))).Q
    growth = []
    for number, push in enumerate(pushes, 1):
        pushed = push(frame)
        if not np.isfinite(pushed).all():
            raise InputError(
                f"The Jacobian of step {number} is not finite. Start where every map is smooth."
            )
        # In falling order of size, tiny rows are resolved and zero rows give exact zeros in R.
        rows = np.argsort(-np.abs(pushed).max(axis=1, initial=0))
        q, r = np.linalg.qr(pushed[rows])
        stretch = np.abs(r.diagonal())
        alive = np.flatnonzero(stretch)
        frame = q[np.argsort(rows)][:, alive]
        growth.append(np.full(k, -np.inf))
        growth[-1][: len(alive)] = np.log(stretch[alive])
    if len(growth) <= burn_in:
        raise InputError(f"burn_in: {burn_in} leaves none of the {len(growth)} steps. Lower it.")
    return _summarise(np.array(growth[burn_in:]))


def _summarise(growth: np.ndarray) -> Spectrum:
    steps = len(growth)
    growth = growth[:, np.argsort(-growth.sum(axis=0), kind="stable")]
    history = growth.cumsum(axis=0) / np.arange(1, steps + 1)[:, None]
    finite = np.isfinite(history[-1])
    error = np.where(finite, np.inf, 0.0)
    if steps > 1:
        batches = np.array_split(growth[:, finite], min(_BATCHES, steps))
        means = np.array([batch.mean(axis=0) for batch in batches])
        error[finite] = means.std(axis=0, ddof=1) / np.sqrt(len(means))
    return Spectrum(exponents=history[-1].copy(), standard_error=error, history=history)
