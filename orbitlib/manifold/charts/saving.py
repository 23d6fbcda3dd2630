"""Either kind of atlas as the arrays of a saved file."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from orbitlib.manifold.archive import nested, within
from orbitlib.manifold.charts.cells import Tree
from orbitlib.manifold.charts.softplus import chart as softplus_charts
from orbitlib.manifold.charts.softplus.atlas import Atlas
from orbitlib.manifold.charts.spline import chart as spline_charts
from orbitlib.manifold.charts.spline.surface import Surface
from orbitlib.manifold.frame import Frame

Arrays = dict[str, np.ndarray]


def atlas_arrays(atlas: Atlas | Surface) -> Arrays:
    arrays = nested("frame", vars(atlas.frame)) | leaf_arrays(atlas.tree, atlas.leaves)
    has_sides = isinstance(atlas, Surface) and atlas.sides is not None
    return arrays | ({"sides": atlas.sides} if has_sides else {})  # type: ignore


def atlas_of(arrays: Arrays, device: torch.device) -> Atlas | Surface:
    frame, (tree, leaves) = Frame(**within("frame", arrays)), leaves_of(arrays)
    if within("splines", arrays):
        return Surface(frame, tree, leaves, arrays.get("sides"))
    return Atlas(frame, tree, leaves, device)


def leaf_arrays(tree: Tree, leaves: Sequence[Any]) -> Arrays:
    charts, has_chart = [c for c in leaves if c], np.array([c is not None for c in leaves])
    arrays = nested("tree", tree.arrays() | {"has_chart": has_chart})
    if charts and isinstance(charts[0], spline_charts.SplineChart):
        return arrays | nested("splines", spline_charts.to_arrays(charts))
    return arrays | nested("charts", softplus_charts.to_arrays(charts))


def leaves_of(arrays: Arrays) -> tuple[Tree, list[Any]]:
    splines = spline_charts.from_arrays(within("splines", arrays))
    charts = iter(splines or softplus_charts.from_arrays(within("charts", arrays)))
    leaves = [next(charts) if has_chart else None for has_chart in arrays["tree.has_chart"]]
    return Tree.from_arrays(within("tree", arrays)), leaves
