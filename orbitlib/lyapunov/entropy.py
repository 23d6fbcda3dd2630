"""Estimates of topological entropy, in bits per step: how fast distinguishable orbits multiply.

Two orbits of n steps are ε-separated if their Euclidean distance exceeds ε at any of the times
0, …, n. The number of separated orbits grows exponentially with n and with the dimension, so
counting them suits small systems only.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import ArrayLike
from scipy.spatial import KDTree

from orbitlib.errors import InputError, check_positive
from orbitlib.lyapunov.spectra import Map, as_state, unroll

# With fewer sample points than this to an orbit, a count measures the sample and not the map.
_POINTS_PER_ORBIT = 10


@dataclass(frozen=True, eq=False)
class OrbitCounts:
    """`counts[n]` ε-separated orbits of n steps were found among those of `points` starts."""

    counts: np.ndarray
    points: int

    @property
    def resolved_steps(self) -> int:
        """The last step up to which there are 10 or more points to each counted orbit."""
        enough = np.logical_and.accumulate(self.counts * _POINTS_PER_ORBIT <= self.points)
        return int(enough[1:].sum())

    @property
    def entropy(self) -> float:
        """The slope of log₂ `counts` over the later half of the resolved steps, at least 0.

        The slope leaves out the log₂ counts[0] / n that (1/n) log₂ counts[n] carries at finite n.
        It estimates h(T, ε), which rises to the topological entropy only as ε falls to 0.
        """
        last = self.resolved_steps
        if last == 0:
            raise InputError(
                f"points: {self.points} are too few to show growth, as {self.counts[1]} are "
                "separated after one step. Give more points or a larger epsilon."
            )
        steps = np.arange(last // 2, last + 1)
        return max(0.0, float(np.polyfit(steps, np.log2(self.counts[steps]), 1)[0]))


def spectrum_entropy(exponents: ArrayLike) -> float:
    """Return Σ max(λᵢ, 0) / ln 2, in bits, for exponents in nats: our reading of Theorem 1.

    The theorem assumes ergodic dynamics. The sum belongs to the orbit that gave the exponents,
    so a system with other, wilder orbits has a larger topological entropy.
    """
    spectrum = np.asarray(exponents, dtype=float)
    if spectrum.ndim > 1 or spectrum.size == 0 or not (spectrum < math.inf).all():
        raise InputError("exponents: this is not a spectrum. Give a list of finite or -inf values.")
    return float(np.maximum(spectrum, 0).sum() / math.log(2))


def separated_orbits(
    maps: Map | Iterable[Map],
    points: ArrayLike | torch.Tensor,
    epsilon: float,
    *,
    steps: int | None = None,
) -> OrbitCounts:
    """Count the ε-separated orbits that start at `points`, (N, d) or (N,), after each step.

    `maps` and `steps` are as in `lyapunov_spectrum`, but a map takes all the points at once.
    Orbits are kept greedily, in the order given. The kept set is separated (Definition 7) and
    spans the sample (Definition 1), so its size lies between the smallest spanning set and the
    largest separated set of the sample.
    """
    check_positive("epsilon", epsilon)
    orbits = _orbits(maps, as_state(points), steps)
    counts = [_count_separated(orbits[: n + 1], epsilon) for n in range(len(orbits))]
    return OrbitCounts(np.array(counts), len(orbits[0]))


def ensemble_entropy(
    networks: Iterable[Map | Iterable[Map]],
    points: ArrayLike | torch.Tensor,
    epsilon: float,
    *,
    steps: int | None = None,
) -> float:
    """Return H_e = (1/n) log₂ r_e, of the paper's section "Ensemble Topological Entropy".

    Each of M `networks` of n steps moves all L `points`, (L, d) or (L,), which together trace one
    path in dL dimensions. r_e is the number of ε-separated paths, counted greedily. It cannot
    exceed M: a result of log₂(M) / n says that the ensemble is too small to show the entropy.
    """
    check_positive("epsilon", epsilon)
    start = as_state(points)
    paths = [_orbits(network, start, steps) for network in networks]
    if len({tuple(state.shape for state in path) for path in paths}) != 1:
        raise InputError(
            "networks: their paths cannot be compared. Give one or more networks, all of the "
            "same depth and widths."
        )
    orbits = [np.stack(states).reshape(len(paths), -1) for states in zip(*paths, strict=True)]
    return math.log2(_count_separated(orbits, epsilon)) / (len(orbits) - 1)


@torch.no_grad()
def _orbits(maps: Map | Iterable[Map], start: torch.Tensor, steps: int | None) -> list[np.ndarray]:
    """Return the points at each time, as arrays (N, d_t)."""
    states = [torch.atleast_1d(start)]
    for number, step in enumerate(unroll(maps, steps), 1):
        # The copy lets a map work in place.
        image = torch.as_tensor(step(states[-1].clone()))
        if image.shape[:1] != states[0].shape[:1]:
            raise InputError(
                f"maps: step {number} turned {len(states[0])} points into shape "
                f"{tuple(image.shape)}. Return one row for each point."
            )
        if not image.isfinite().all():
            raise InputError(
                f"maps: a point is not finite after step {number}. Start on bounded orbits, or "
                "take fewer steps."
            )
        states.append(image)
    return [state.reshape(len(state), -1).cpu().double().numpy() for state in states]


def _count_separated(orbits: list[np.ndarray], epsilon: float) -> int:
    joined = np.hstack(orbits)
    offsets = np.cumsum([0] + [state.shape[1] for state in orbits[:-1]])
    tree = KDTree(joined)
    covered = np.zeros(len(joined), dtype=bool)
    count = 0
    for i, orbit in enumerate(joined):
        if covered[i]:
            continue
        count += 1
        # An orbit within ε at every time is within ε in every coordinate: search that box first.
        near = np.array(tree.query_ball_point(orbit, epsilon, p=math.inf))
        squares = np.add.reduceat(((joined[near] - orbit) / epsilon) ** 2, offsets, axis=1)
        covered[near[squares.max(axis=1) <= 1]] = True
    return count
