"""How hard a labelled sample is to separate: ε-complexity and margin (Definitions 2 to 4)."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike
from scipy.optimize import nnls

from orbitlib.errors import InputError, check_positive


@dataclass(frozen=True)
class Complexity:
    """Of the `occupied_cells` that hold a point, `hybrid_cells` hold more than one class."""

    hybrid_cells: int
    occupied_cells: int

    @property
    def bits(self) -> float:
        """The ε-complexity, log₂ `hybrid_cells`; 0 if no cell is hybrid."""
        return math.log2(max(self.hybrid_cells, 1))


def epsilon_complexity(
    points: ArrayLike, labels: ArrayLike, epsilon: float, *, origin: ArrayLike | None = None
) -> Complexity:
    """Count the cells of diameter ε in which classes mix: our reading of Definition 3.

    `points` is (N, d) or (N,), and `labels` is (N,). The cells are half-open cubes of side ε/√d,
    one of which has its lowest corner at `origin`, (d,), by default the sample's lowest corner.
    The count belongs to that one partition; a boundary along the faces of its cells is missed.
    """
    sample, classes = _labelled_sample(points, labels)
    dimension = sample.shape[1]
    check_positive("epsilon", epsilon)
    corner = sample.min(axis=0) if origin is None else np.asarray(origin, dtype=float)
    if corner.shape not in ((), (dimension,)) or not np.isfinite(corner).all():
        raise InputError(f"origin: it is not a point. Give {dimension} finite coordinates.")
    side = epsilon / math.sqrt(dimension)
    if np.abs(sample - corner).max() > side * 2**52:
        raise InputError(f"epsilon: {epsilon} is finer than float64 can resolve here. Raise it.")

    indices = np.floor((sample - corner) / side).astype(np.int64)
    cells = np.unique(indices, axis=0, return_inverse=True)[1].ravel()
    present = np.unique(np.column_stack([cells, classes]), axis=0)
    classes_per_cell = np.bincount(present[:, 0])
    return Complexity(int((classes_per_cell > 1).sum()), len(classes_per_cell))


def affine_margin(points: ArrayLike, labels: ArrayLike) -> float:
    """Return the largest ε with y (w·x + b) ≥ ε at every point, for some ‖w‖ = 1, or else 0.

    This is our reading of Definition 4, and the premise of Theorems 5 and 6. `points` is (N, d)
    or (N,), and `labels`, (N,), has two values, which stand for y = ±1. The margin is half the
    distance between the convex hulls of the classes.
    """
    sample, classes = _labelled_sample(points, labels)
    if classes.max() != 1:
        raise InputError(f"labels: there are {classes.max() + 1} classes. Give exactly two.")
    sample = sample - sample.mean(axis=0)
    first = classes == 0
    signed = np.where(first[:, None], sample, -sample) / (np.abs(sample).max() or 1)

    # The nearest points of the hulls; two heavy rows make each class's weights sum to 1.
    heavy = 1e4
    system = np.vstack([heavy * first, heavy * ~first, signed.T])
    weights = nnls(system, np.r_[heavy, heavy, np.zeros(sample.shape[1])])[0]
    normal = weights @ signed
    if not normal.any():
        return 0.0
    # Measuring along the normal gives a margin that is attained, whatever the solver's error.
    heights = sample @ (normal / np.linalg.norm(normal))
    return max(0.0, float(heights[first].min() - heights[~first].max()) / 2)


def _labelled_sample(points: ArrayLike, labels: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
    """Return the points, (N, d), and their classes numbered from 0, (N,)."""
    sample, names = np.asarray(points, dtype=float), np.asarray(labels)
    if sample.ndim not in (1, 2) or sample.size == 0 or not np.isfinite(sample).all():
        raise InputError("points: this is not a sample. Give finite numbers, a row for each point.")
    if names.shape != (len(sample),):
        raise InputError(
            f"labels: shape {names.shape} does not match {len(sample)} points. Give one for each."
        )
    try:
        classes = np.unique(names, return_inverse=True)[1]
    except TypeError as error:
        raise InputError(
            "labels: some are missing or of another type. Give all strings or all numbers."
        ) from error
    return sample.reshape(len(sample), -1), classes
