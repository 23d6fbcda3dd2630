"""Atlases as the arrays of a saved file. docs/atlas.md describes the keys."""

from __future__ import annotations

import lzma
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from orbitlib.manifold.archive import nested, within
from orbitlib.manifold.charts.atlas import Atlas
from orbitlib.manifold.charts.cells import Tree
from orbitlib.manifold.charts.softplus.atlas import SoftplusAtlas
from orbitlib.manifold.charts.softplus.chart import Chart
from orbitlib.manifold.charts.spline.chart import DEEP, SplineChart
from orbitlib.manifold.charts.spline.surface import Surface
from orbitlib.manifold.frame import Frame

Arrays = dict[str, np.ndarray]

_SHARED = {"centre": "f8", "axes": "f4", "step": "f4", "count": "i8", "digest": "i8"}
_SOFTPLUS = _SHARED | {"half": "f4", "polynomial": "f4"}
_SPLINE = _SHARED | {"half": "f8"} | dict.fromkeys(("noise", "leverage", "spacing", "fade"), "f4")
"""The saved types of the attributes that have the same shape in every chart."""


def atlas_arrays(atlas: Atlas) -> Arrays:
    arrays = nested("frame", vars(atlas.frame)) | leaf_arrays(atlas.tree, atlas.leaves)
    if isinstance(atlas, Surface) and atlas.sides is not None:
        arrays["sides"] = atlas.sides
    if isinstance(atlas, SoftplusAtlas):
        arrays |= nested("known", atlas.known)
    return arrays


def atlas_of(arrays: Arrays, device: torch.device) -> Atlas:
    frame, (tree, leaves) = Frame(**within("frame", arrays)), leaves_of(arrays)
    if within("splines", arrays):
        return Surface(frame, tree, leaves, arrays.get("sides"))
    return SoftplusAtlas(frame, tree, leaves, device, within("known", arrays))


def leaf_arrays(tree: Tree, leaves: Sequence[Any]) -> Arrays:
    charts, has_chart = [c for c in leaves if c], np.array([c is not None for c in leaves])
    arrays = nested("tree", tree.arrays() | {"has_chart": has_chart})
    if not charts:
        return arrays
    if isinstance(charts[0], SplineChart):
        return arrays | nested("splines", _spline_arrays(charts))
    return arrays | nested("charts", _softplus_arrays(charts))


def leaves_of(arrays: Arrays) -> tuple[Tree, list[Any]]:
    splines = within("splines", arrays)
    charts = _spline_charts(splines) if splines else _softplus_charts(within("charts", arrays))
    leaves = [next(charts) if has_chart else None for has_chart in arrays["tree.has_chart"]]
    return Tree.from_arrays(within("tree", arrays)), leaves


def _softplus_arrays(charts: Sequence[Chart]) -> Arrays:
    return _stacked(charts, _SOFTPLUS) | {
        "units": np.array([len(chart.weights) for chart in charts], np.int16),
        "weights": np.concatenate([chart.weights for chart in charts]),
        "grids": np.array([chart.domain.shape for chart in charts], np.int16),
        "domains": np.packbits(_joined(chart.domain for chart in charts)),
    }


def _softplus_charts(arrays: Arrays) -> Iterator[Chart]:
    weights = np.split(arrays["weights"], arrays["units"].cumsum())
    domains = _parted(np.unpackbits(arrays["domains"]).view(bool), arrays["grids"])
    for n, domain in enumerate(domains):
        yield Chart(**_row(arrays, _SOFTPLUS, n), weights=weights[n], domain=domain)


def _spline_arrays(charts: Sequence[SplineChart]) -> Arrays:
    steps = (np.diff(np.diff(c.weights, axis=0, prepend=0), axis=1, prepend=0) for c in charts)
    flat = _joined(steps).astype(np.int32)
    # Small numbers of either sign then have only zeros in their upper bytes.
    planes = ((flat << 1) ^ (flat >> 31)).astype("<i4").view(np.uint8).reshape(-1, 4).T
    return _stacked(charts, _SPLINE) | {
        "shapes": np.array([c.weights.shape + c.grades.shape for c in charts], np.int16),
        "weights": _deflated(planes),
        "domains": _deflated(_joined(chart.domain for chart in charts)),
        "counts": _deflated(_joined(chart.counts for chart in charts)),
        "depths": _deflated(_joined(chart.depths for chart in charts)),
        "grades": _deflated(_joined(np.diff(c.grades, prepend=0) for c in charts).astype(np.int8)),
    }


def _spline_charts(arrays: Arrays) -> Iterator[SplineChart]:
    folded = np.ascontiguousarray(_inflated(arrays["weights"]).reshape(4, -1).T).view("<i4")[:, 0]
    steps = _parted((folded >> 1) ^ -(folded & 1), arrays["shapes"][:, :2])
    domains, grades, counts = (
        _parted(_inflated(arrays[name]), arrays["shapes"][:, 2:])
        for name in ("domains", "grades", "counts")
    )
    depths = [np.full(domain.shape, DEEP, np.int8) for domain in domains]
    if "depths" in arrays:  # without them, a surface ends where its domains do
        depths = _parted(_inflated(arrays["depths"]).view(np.int8), arrays["shapes"][:, 2:])
    arrays = {"fade": arrays["spacing"]} | arrays
    arrays["axes"] = arrays["axes"].astype(float)
    for n, step in enumerate(steps):
        yield SplineChart(
            **_row(arrays, _SPLINE, n),
            weights=step.cumsum(0).cumsum(1).astype(np.int32),
            domain=domains[n].astype(bool),
            counts=counts[n],
            depths=depths[n],
            grades=grades[n].view(np.int8).cumsum(1).astype(np.int8),
        )


def _stacked(charts: Sequence[Any], types: Mapping[str, str]) -> Arrays:
    return {name: np.array([getattr(c, name) for c in charts], types[name]) for name in types}


def _row(arrays: Arrays, names: Iterable[str], chart: int) -> dict[str, Any]:
    """One chart's part of what `_stacked` made."""
    values = {name: arrays[name][chart] for name in names}
    return {name: value if value.ndim else value.item() for name, value in values.items()}


def _joined(grids: Iterable[np.ndarray]) -> np.ndarray:
    return np.concatenate([grid.ravel() for grid in grids])


def _parted(flat: np.ndarray, shapes: np.ndarray) -> list[np.ndarray]:
    """The inverse of `_joined`."""
    parts = np.split(flat, shapes.prod(axis=1, dtype=np.int64).cumsum())
    return [part.reshape(shape) for part, shape in zip(parts, shapes, strict=False)]


def _deflated(values: np.ndarray) -> np.ndarray:
    content = lzma.compress(values.tobytes(), preset=6 if values.size < 2**21 else 0)
    return np.frombuffer(content, np.uint8)


def _inflated(content: np.ndarray) -> np.ndarray:
    return np.frombuffer(lzma.decompress(content.tobytes()), np.uint8)
