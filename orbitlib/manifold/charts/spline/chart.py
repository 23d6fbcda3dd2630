"""One chart of a surface, and many as the arrays of a saved file."""

from __future__ import annotations

import lzma
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True, eq=False)
class SplineChart:
    """The graph centre + [half ⊙ t, h(t)] · axes, for times t in [−1, 1]².

    h is a bicubic B-spline, whose coefficients are `step` × `weights`. `domain` is a grid over the
    times, true where the chart answers for the surface. In each of its cells, a new point's height
    is expected to be off by `noise` × 2^(`grades` / 2), and the share `leverage` of that
    variance is the spline's own. On terrain, `counts` has each cell's points.
    `spacing` is the side of the area that a
    point has to itself, and `digest` identifies the cell whose `count` points it was fitted to.
    """

    centre: np.ndarray
    axes: np.ndarray
    half: np.ndarray
    weights: np.ndarray
    step: float
    domain: np.ndarray
    grades: np.ndarray
    counts: np.ndarray
    noise: float
    leverage: float
    spacing: float
    count: int
    digest: int


_NUMBERS = dict.fromkeys(("axes", "step", "noise", "leverage", "spacing"), "f4")
_NUMBERS |= {"centre": "f8", "half": "f8", "count": "i8", "digest": "i8"}


def to_arrays(charts: Sequence[SplineChart]) -> dict[str, np.ndarray]:
    if not charts:
        return {}
    steps = [np.diff(np.diff(c.weights, axis=0, prepend=0), axis=1, prepend=0) for c in charts]
    flat = np.concatenate([each.ravel() for each in steps], dtype=np.int32)
    # Small numbers of either sign then have only zeros in their upper bytes.
    planes = ((flat << 1) ^ (flat >> 31)).astype("<i4").view(np.uint8).reshape(-1, 4).T
    return {
        name: np.array([getattr(c, name) for c in charts], kind) for name, kind in _NUMBERS.items()
    } | {
        "shapes": np.array([c.weights.shape + c.grades.shape for c in charts], np.int16),
        "weights": _deflated(planes),
        "domains": _deflated(np.concatenate([chart.domain.ravel() for chart in charts])),
        "counts": _deflated(np.concatenate([chart.counts.ravel() for chart in charts])),
        "grades": _deflated(
            np.concatenate([np.diff(c.grades, prepend=0).ravel() for c in charts], dtype=np.int8)
        ),
    }


def from_arrays(arrays: dict[str, np.ndarray]) -> list[SplineChart]:
    if not arrays:
        return []
    shapes = arrays["shapes"].astype(np.int64)
    folded = np.ascontiguousarray(_inflated(arrays["weights"]).reshape(4, -1).T).view("<i4")[:, 0]
    steps = np.split((folded >> 1) ^ -(folded & 1), shapes[:, :2].prod(axis=1).cumsum())
    domains, grades, counts = (
        np.split(_inflated(arrays[name]), shapes[:, 2:].prod(axis=1).cumsum())
        for name in ("domains", "grades", "counts")
    )
    return [
        SplineChart(
            **{
                name: arrays[name][n].astype(float)
                if arrays[name].ndim > 1
                else arrays[name][n].item()
                for name in _NUMBERS
            },
            weights=steps[n].reshape(shape[:2]).cumsum(0).cumsum(1).astype(np.int32),
            domain=domains[n].reshape(shape[2:]).astype(bool),
            counts=counts[n].reshape(shape[2:]),
            grades=grades[n].view(np.int8).reshape(shape[2:]).cumsum(1).astype(np.int8),
        )
        for n, shape in enumerate(shapes)
    ]


def _deflated(values: np.ndarray) -> np.ndarray:
    return np.frombuffer(
        lzma.compress(values.tobytes(), preset=6 if values.size < 2**21 else 0), np.uint8
    )


def _inflated(content: np.ndarray) -> np.ndarray:
    return np.frombuffer(lzma.decompress(content.tobytes()), np.uint8)
