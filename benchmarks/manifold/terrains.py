"""Synthetic surveys, in metres at survey coordinates."""

from collections.abc import Callable
from functools import cache

import numpy as np
from scipy.ndimage import map_coordinates, spline_filter

CORNER = np.array([500_000, 4_000_000, 0])
_NODES = 1024


@cache
def _fractal(hurst: float) -> np.ndarray:
    """A periodic Gaussian field whose neighbouring nodes differ by one, as spline coefficients."""
    frequencies = np.hypot(np.fft.fftfreq(_NODES)[:, None], np.fft.rfftfreq(_NODES))
    white = np.fft.rfft2(np.random.default_rng(0).normal(size=(_NODES, _NODES)))
    field = np.fft.irfft2(white * np.maximum(frequencies, 4 / _NODES) ** -(1 + hurst))
    return spline_filter(field / np.diff(field).std(), mode="grid-wrap")


def _relief(x: np.ndarray, y: np.ndarray, hurst: float, node: float) -> np.ndarray:
    return map_coordinates(_fractal(hurst), [x / node, y / node], mode="grid-wrap", prefilter=False)


def hillside(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """A slope of 16°, rough down to a third of a metre."""
    return 0.287 * x + 0.06 * _relief(x, y, 0.8, 0.3)


def farmland(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Nearly level, with a ditch half a metre deep every 60 m."""
    return 0.01 * _relief(x, y, 0.9, 1.0) - 0.5 * np.exp(
        -np.square(((x + 0.3 * y) % 60 - 30) / 1.5)
    )


def survey(
    ground: Callable[[np.ndarray, np.ndarray], np.ndarray], count: int, seed: int = 0
) -> np.ndarray:
    """A square with one point to a square metre, and 3 cm of noise."""
    generator = np.random.default_rng(seed)
    x, y = generator.uniform(0, count**0.5, (2, count))
    return np.column_stack([x, y, ground(x, y) + generator.normal(0, 0.03, count)]) + CORNER
