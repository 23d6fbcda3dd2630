"""What is decided from a sample before any chart is fitted: the frame, and the first cells."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch

from orbitlib.errors import InputError, check_integer, check_positive
from orbitlib.manifold.archive import nested, within
from orbitlib.manifold.charts.atlas import Atlas, Kind
from orbitlib.manifold.charts.cells import Cell, Tree, best_cut, is_stray, plan_cells
from orbitlib.manifold.charts.softplus.atlas import SoftplusAtlas
from orbitlib.manifold.charts.softplus.solver import Solver
from orbitlib.manifold.charts.softplus.subdivision import Tolerance, fit_cells
from orbitlib.manifold.charts.spline.subdivision import Subdivision, cut_of
from orbitlib.manifold.charts.spline.surface import Surface, sides_of
from orbitlib.manifold.frame import FEW_AXES, Frame
from orbitlib.manifold.options import device_of, seed_of
from orbitlib.manifold.sides import has_one_height
from orbitlib.manifold.splits import point_hashes
from orbitlib.manifold.stream import Moments, Rows

GROUP_VALUES = 2_000_000
"""About the most coordinates that are fitted together."""

DEFAULT_CHARTS = 128
MOST_CHARTS = 1_000_000
_SAMPLE_VALUES = 16_000_000
_FEWEST_OF_A_SURFACE = 24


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
            charts,
            None if tolerance is None else check_positive("tolerance", tolerance),
            bool(given["standardize"]),
            seed_of(given["random_state"]),
            device_of(given["device"]),
        )

    def subdivides(self, kind: Kind) -> bool:
        """Whether the cells are cut further as they are fitted."""
        is_open = self.charts is None and kind != "softplus"
        return is_open or self.tolerance is not None or kind == "surface"

    def sample_size(self, columns: int) -> int:
        return min(max(131_072, 200 * (self.charts or 0)), _SAMPLE_VALUES // columns)


@dataclass(frozen=True, eq=False)
class Plan:
    """An atlas's frame and first cells, which workers share.

    `counts` estimates each leaf's points. `radius` is the cloud's, without its strays.
    """

    kind: Kind
    frame: Frame
    pca: Frame
    tree: Tree
    counts: np.ndarray
    radius: float

    @cached_property
    def _pruned(self) -> tuple[Tree, list[Tree]]:
        most = min(GROUP_VALUES / len(self.frame.basis), max(self.counts.sum() / 4, 16_384))
        return self.tree.pruned(self.counts, most)

    @cached_property
    def groups(self) -> list[range]:
        """Runs of leaves that fit in memory together. Small clouds still make a few."""
        ends = np.cumsum([subtree.leaves for subtree in self._pruned[1]]).tolist()
        return list(map(range, [0, *ends], ends))

    def _thinning(self, group: int) -> int:
        """The n for which a cell too large for memory keeps one point in n.

        It is a power of two, so that it stays the same while the cloud changes a little.
        """
        values = self.counts[self.groups[group]].sum() * len(self.frame.basis)
        return int(2 ** np.ceil(np.log2(max(values / (2 * GROUP_VALUES), 1))))

    def sort(self, points: np.ndarray | Rows) -> Iterator[Cell]:
        """The points to be fitted, in working coordinates, for each group in turn."""
        working = self.frame.lower(points)
        for group, (rows, outside) in enumerate(self._pruned[0].route(working)):
            every = self._thinning(group)
            kept = point_hashes(points[rows], -1) % every == 0 if every > 1 else slice(None)
            yield Cell(working[rows[kept]], outside[kept])

    def fit(
        self,
        group: int,
        whole: Cell,
        options: AtlasOptions,
        earlier: Mapping[int, Any],
        alive: Callable[[], None] = lambda: None,
    ) -> list[tuple[Tree, list[Any]]]:
        """For each of a group's leaves, how it was cut further and each piece's chart.

        A cell whose points are those of one of the `earlier` charts, by digest, takes that chart.
        """
        routes = self._pruned[1][group].route(whole.points, outside=whole.outside)
        cells = [Cell(whole.points[rows], outside) for rows, outside in routes]
        fitted = list[tuple[Tree, list[Any]]]()
        # Under a limit, each leaf has its share of the charts that are left.
        most = np.full(len(cells), np.inf if options.subdivides(self.kind) else 1)
        if options.charts and options.subdivides(self.kind):
            shares = np.cumsum([0, *self.counts]) / self.counts.sum()
            extra = np.diff(np.rint(shares * (options.charts - len(self.counts))))
            most = 1 + extra[self.groups[group]]
        if self.kind == "softplus":
            stretch, tolerance = self.frame.basis * self.frame.scale, None
            if options.tolerance:
                tolerance = Tolerance(options.tolerance, stretch, most.sum())
            solver = Solver(options.dim, options.device, alive)
            fitted += fit_cells(cells, solver, options.seed, tolerance, earlier)
        else:
            distance = (options.tolerance or 0) / self.frame.scale.max()
            uses_every_chart = bool(options.charts and not options.tolerance)
            subdivision = Subdivision(
                self.kind == "terrain", distance, uses_every_chart, options.seed, earlier, alive
            )
            fitted += map(subdivision.fit, cells, most)
        for _, charts in fitted:
            for number, chart in enumerate(charts):
                if chart and chart.digest not in earlier:
                    charts[number] = replace(chart, count=self._thinning(group) * chart.count)
        return fitted

    def assemble(self, fitted: Sequence[tuple[Tree, Sequence[Any]]], device: torch.device) -> Atlas:
        """The atlas of what `fit` returned for each group in turn."""
        tree = self.tree.grafted([subtree for subtree, _ in fitted])
        leaves = [chart for _, charts in fitted for chart in charts]
        if not any(leaves):
            raise InputError("the points lie too far apart to form a surface. Check the columns.")
        if self.kind == "softplus":
            return SoftplusAtlas(self.frame, tree, leaves, device)
        sides = None if self.kind == "terrain" else sides_of(list(filter(None, leaves)))
        return Surface(self.frame, tree, leaves, sides)

    def arrays(self) -> dict[str, np.ndarray]:
        frames = nested("frame", vars(self.frame)) | nested("pca", vars(self.pca))
        return frames | nested("tree", self.tree.arrays()) | {"counts": self.counts}

    @classmethod
    def from_arrays(cls, kind: Kind, radius: float, arrays: dict[str, np.ndarray]) -> Plan:
        frame, pca = (Frame(**within(name, arrays)) for name in ("frame", "pca"))
        tree = Tree.from_arrays(within("tree", arrays))
        return cls(kind, frame, pca, tree, arrays["counts"], radius)


def fitted_splits(dim: int, columns: int) -> tuple[int, ...]:
    """The splits that charts are fitted to. A surface's need no points to validate on."""
    return (0, 1) if (dim, columns) == (2, 3) else (0,)


def plan_atlas(
    sample: np.ndarray,
    count: int,
    options: AtlasOptions,
    earlier: Atlas | None = None,
    alive: Callable[[], None] = lambda: None,
) -> Plan:
    """Plan from a shuffled sample of `count` points, keeping `earlier` cells that still fit."""
    columns, dim, density = sample.shape[1], options.dim, count / max(len(sample), 1)
    with np.errstate(over="ignore", invalid="ignore"):
        if len(sample) > dim:
            units = Moments.of(sample).units(options.standardize)
            sample = sample[~is_stray(sample / units)]
        moments = Moments.of(sample)
    if len(sample) <= dim:
        raise InputError(f"the training points are too few for dim={dim}. Check the columns.")
    scale = moments.scale(options.standardize)
    pca = Frame.principal(sample, moments.mean, scale, dim)
    frame = pca if columns > FEW_AXES else Frame(moments.mean, scale, np.eye(columns))
    kind: Kind = "softplus"
    if (dim, columns) == (2, 3) and len(np.unique(sample[:4096], axis=0)) >= _FEWEST_OF_A_SURFACE:
        kind = "terrain" if has_one_height(frame.lower(sample[:32_768]), 0.01) else "surface"

    def cut(points: np.ndarray) -> Any:
        alive()
        if kind == "softplus":
            return best_cut(points, dim, density)
        return cut_of(points, density, kind == "terrain")

    can_adapt = options.subdivides(kind) and (options.tolerance or not options.charts)
    if earlier and not (earlier.kind == kind and _frame_still_fits(earlier.frame, frame, sample)):
        earlier = None
    if earlier and not all(cut.normal.any() for cut in earlier.tree.nodes if cut):
        earlier = None  # it parts sheets, and so cannot route points
    if earlier and (can_adapt or _cells_still_fit(earlier, sample, density)):
        frame, tree = earlier.frame, earlier.tree
    elif options.subdivides(kind):
        tree = Tree()
    else:
        tree = plan_cells(frame.lower(sample), options.charts or DEFAULT_CHARTS, cut, True)
    points = frame.lower(sample)
    if options.subdivides(kind):
        # Each of these cells is cut further by its own task, so here they need only fit in memory.
        remaining, subtrees = (options.charts or MOST_CHARTS) - tree.leaves, []
        for rows, _ in tree.route(points, overlap=False):
            needed = int(len(rows) * density * points.shape[1] / GROUP_VALUES * 1.5)
            wanted = 1 + min(needed, remaining)
            subtrees.append(plan_cells(points[rows], wanted, cut, False))
            remaining -= subtrees[-1].leaves - 1
        tree = tree.grafted(subtrees)
    counts = density * np.bincount(tree.locate(points), minlength=tree.leaves)
    return Plan(kind, frame, pca.leading(dim), tree, counts, moments.radius)


def _frame_still_fits(before: Frame, now: Frame, sample: np.ndarray) -> bool:
    """Whether a frame still fits the cloud: within a radius of its centre, of like size, and with
    axes that leave out little more than new ones would."""
    if before.scale.shape != now.scale.shape:
        return False
    missed, least = (frame.height(sample[:2048]).mean() for frame in (before, now))
    if missed > 1.2 * least + 1e-5:
        return False
    shift = np.linalg.norm((now.centre - before.centre) / before.scale)
    return bool(shift < 1 and np.abs(np.log2(now.scale / before.scale)).max() < 1)


def _cells_still_fit(earlier: Atlas, sample: np.ndarray, density: float) -> bool:
    """Whether earlier cells can be kept.

    They cannot if the cloud has spread, since all new points would fall to the charts at its edge.
    """
    leaves = earlier.tree.locate(earlier.frame.lower(sample))
    counts = np.bincount(leaves, minlength=earlier.tree.leaves)
    before = np.array([chart.count if chart else 0 for chart in earlier.leaves]) / density
    expected = before * counts.sum() / before.sum()
    return bool((counts <= 2 * expected + 20).all() and (counts > 0).mean() > 0.75)
