"""What is decided from a sample before any chart is fitted: the frame, and the first cells."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch

from orbitlib.errors import InputError
from orbitlib.manifold.atlas.cells import Cell, Tree, plan_cells
from orbitlib.manifold.atlas.chart import Chart
from orbitlib.manifold.atlas.growth import Tolerance, fit_cells
from orbitlib.manifold.atlas.model import Atlas
from orbitlib.manifold.atlas.solver import Solver
from orbitlib.manifold.model.archive import nested, within
from orbitlib.manifold.model.frame import Frame
from orbitlib.manifold.moments import Moments
from orbitlib.manifold.options import device_of, seed_of
from orbitlib.manifold.splits import point_hashes
from orbitlib.validation import check_integer, check_positive

GROUP_VALUES = 2_000_000
"""About the most coordinates that are fitted together."""

DEFAULT_CHARTS = 128
MOST_CHARTS = 1_000_000
_WORKING_AXES = 64
_SAMPLE_VALUES = 16_000_000


@dataclass(frozen=True)
class AtlasOptions:
    """See `OrbitAtlas`."""

    dim: int
    charts: int | None
    tolerance: float | None
    standardize: bool
    seed: int
    device: torch.device

    @classmethod
    def of(cls, given: Mapping[str, Any]) -> AtlasOptions:
        charts, tolerance = given["charts"], given["tolerance"]
        if charts is not None and check_integer("charts", charts, 1, ", or None") > MOST_CHARTS:
            raise InputError(f"charts={charts} is too many. Give at most {MOST_CHARTS:,}.")
        return cls(
            check_integer("dim", given["dim"], 1),
            DEFAULT_CHARTS if charts is None and tolerance is None else charts,
            None if tolerance is None else check_positive("tolerance", tolerance),
            bool(given["standardize"]),
            seed_of(given["random_state"]),
            device_of(given["device"]),
        )

    def sample_size(self, columns: int) -> int:
        return min(max(131_072, 200 * (self.charts or 0)), _SAMPLE_VALUES // columns)


@dataclass(frozen=True, eq=False)
class Plan:
    """`counts` estimates each leaf's training points."""

    frame: Frame
    pca: Frame
    tree: Tree
    counts: np.ndarray

    def groups(self) -> list[range]:
        """Runs of leaves that fit in memory together. Small clouds still make a few."""
        most = min(GROUP_VALUES / len(self.frame.basis), max(self.counts.sum() / 8, 16_384))
        ends = np.flatnonzero(np.diff((np.cumsum(self.counts) - self.counts) // most)) + 1
        return list(map(range, [0, *ends], [*ends, len(self.counts)]))

    @cached_property
    def _thinning(self) -> np.ndarray:
        """The n for which a cell too large for memory keeps one point in n.

        It is a power of two, so that it stays the same while the cloud changes a little.
        """
        excess = self.counts * len(self.frame.basis) / (2 * GROUP_VALUES)
        return 2 ** np.ceil(np.log2(np.maximum(excess, 1))).astype(np.uint64)

    def cells(self, points: np.ndarray) -> Iterator[Cell]:
        """Training points in working coordinates, for each leaf in turn."""
        working = self.frame.lower(points)
        for every, (rows, outside) in zip(self._thinning, self.tree.route(working), strict=True):
            kept = point_hashes(points[rows], -1) % every == 0 if every > 1 else slice(None)
            yield Cell(working[rows[kept]], outside[kept])

    def fit(
        self,
        leaves: range,
        cells: Sequence[Cell],
        options: AtlasOptions,
        solver: Solver,
        earlier: Mapping[int, Chart],
    ) -> list[tuple[Tree, list[Chart | None]]]:
        """`fit_cells` for one of the `groups`."""
        fitted = fit_cells(cells, solver, options.seed, self._tolerance(options, leaves), earlier)
        for every, (_, charts) in zip(self._thinning[leaves].tolist(), fitted, strict=True):
            for number, chart in enumerate(charts):
                if chart and chart.digest not in earlier:
                    charts[number] = replace(chart, count=every * chart.count)
        return fitted

    def arrays(self) -> dict[str, np.ndarray]:
        frames = nested("frame", vars(self.frame)) | nested("pca", vars(self.pca))
        return frames | nested("tree", self.tree.arrays()) | {"counts": self.counts}

    @classmethod
    def from_arrays(cls, arrays: dict[str, np.ndarray]) -> Plan:
        frame, pca = (Frame(**within(name, arrays)) for name in ("frame", "pca"))
        return cls(frame, pca, Tree.from_arrays(within("tree", arrays)), arrays["counts"])

    def _tolerance(self, options: AtlasOptions, leaves: range) -> Tolerance | None:
        """The tolerance for a group of leaves, with its share of any limit on the charts."""
        if options.tolerance is None:
            return None
        share = self.counts[leaves].sum() / self.counts.sum()
        most = np.inf
        if options.charts is not None:
            most = len(leaves) + math.floor((options.charts - len(self.counts)) * share)
        return Tolerance(options.tolerance, self.frame.basis * self.frame.scale, most)


def plan_atlas(
    sample: np.ndarray,
    moments: Moments,
    options: AtlasOptions,
    earlier: Atlas | None = None,
    alive: Callable[[], None] = lambda: None,
) -> Plan:
    """Plan from shuffled training points, keeping an `earlier` frame and cells if they suit."""
    columns, dim = sample.shape[1], options.dim
    if not np.isfinite(moments.radius):
        raise InputError("the coordinates are too large to square. Rescale them.")
    if not moments.radius or len(sample) <= dim:
        raise InputError(
            "the training points are too few, or all the same point. Check the columns."
        )
    units = moments.units(options.standardize)
    scale = units * np.linalg.norm(moments.deviations / units)
    most = min(columns, max(_WORKING_AXES, 2 * dim))
    pca = Frame.principal(sample, moments.mean, scale, dim + 1, most)
    frame = pca if columns > _WORKING_AXES else Frame(moments.mean, scale, np.eye(columns))
    density = moments.count / len(sample)
    is_near = earlier and _is_near(earlier.frame, frame)
    if earlier and is_near and (options.tolerance or _still_suits(earlier, sample, density)):
        frame, tree = earlier.frame, earlier.tree
    elif options.tolerance:
        tree = Tree()
    else:
        tree = plan_cells(frame.lower(sample), dim, options.charts or 1, density, alive=alive)
    points = frame.lower(sample)
    if options.tolerance:
        # Each of these cells is cut further by its own task, so here they need only fit in memory.
        spare, subtrees = (options.charts or MOST_CHARTS) - tree.leaves, []
        for rows, _ in tree.route(points, overlap=False):
            wanted = 1 + min(int(len(rows) * density * points.shape[1] / GROUP_VALUES * 1.5), spare)
            subtrees.append(plan_cells(points[rows], dim, wanted, density, False, alive))
            spare -= subtrees[-1].leaves - 1
        tree = tree.grafted(subtrees)
    counts = density * np.bincount(tree.locate(points), minlength=tree.leaves)
    return Plan(frame, pca.leading(dim), tree, counts)


def _is_near(before: Frame, now: Frame) -> bool:
    """Whether a frame still fits the cloud: within a radius of its centre, and of like size."""
    if before.scale.shape != now.scale.shape:
        return False
    shift = np.linalg.norm((now.centre - before.centre) / before.scale)
    return bool(shift < 1 and np.abs(np.log2(now.scale / before.scale)).max() < 1)


def _still_suits(earlier: Atlas, sample: np.ndarray, density: float) -> bool:
    """Whether earlier cells can be kept.

    They cannot if the cloud has spread, since all new points would fall to the charts at its edge.
    """
    leaves = earlier.tree.locate(earlier.frame.lower(sample))
    counts = np.bincount(leaves, minlength=earlier.tree.leaves)
    before = np.array([chart.count if chart else 0 for chart in earlier.leaves]) / density
    expected = before * counts.sum() / before.sum()
    return bool((counts <= 2 * expected + 20).all() and (counts > 0).mean() > 0.75)
