"""Choosing the number of flows."""

from collections.abc import Callable
from math import exp, lgamma

_WORTHWHILE = 0.88
"""One more flow must leave less than this share of the error that it would leave in pure noise."""

_THICK = 0.1
"""A cloud this far, relative to its radius, from a hypersurface fills the space that it spans."""


def choose_dimension(error: Callable[[int], float], most: int, span: int, threshold: float) -> int:
    """The smallest m with `error(m)` at most `threshold`, else the elbow; at most `most`.

    `error` gives the relative validation error, and `span` is the dimension that the points span.
    The elbow is the first m after which another flow does little but absorb one direction of noise.
    """
    dim, current = 1, error(1)
    while current > threshold and dim < most:
        normals = span - dim
        if normals <= 1:
            return dim + 1 if current > _THICK else dim
        following = error(dim + 1)
        in_noise = current * _noise_length(normals - 1) / _noise_length(normals)
        if following > max(_WORTHWHILE * in_noise, threshold):
            break
        dim, current = dim + 1, following
    return dim


def _noise_length(directions: int) -> float:
    """The mean length of a standard Gaussian vector, over √2."""
    return exp(lgamma((directions + 1) / 2) - lgamma(directions / 2))
