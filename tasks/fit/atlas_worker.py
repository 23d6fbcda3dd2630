"""Fit an atlas to segments: plan its cells, sort the points into them, fit groups, and assemble.

Each step leaves one file for each of its items, which is how a rerun knows what is done.
"""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from orbitlib.errors import InputError
from orbitlib.locations import Location
from orbitlib.manifold import OrbitAtlas
from orbitlib.manifold.atlas.cells import Cell
from orbitlib.manifold.atlas.model import Atlas, leaf_arrays, leaves_of
from orbitlib.manifold.atlas.plan import AtlasOptions, Plan, plan_atlas
from orbitlib.manifold.atlas.solver import Solver
from orbitlib.manifold.model.archive import nested, pack, unpack, within
from tasks.cluster.context import Context
from tasks.fit.segments import Group, Segments, SegmentStream
from tasks.fit.worker import Naming, describe

_PLAN, _CHARTS = "atlas plan", "group of charts"


@dataclass(frozen=True)
class AtlasFiles:
    """Where one class's atlas is made. Unchanged cells take their charts from the `earlier` one."""

    folder: Location
    earlier: Location | None

    @property
    def outline(self) -> Location:
        """The number of groups, or why there can be no atlas. It is written after the plan."""
        return self.folder / "outline.json"

    @property
    def description(self) -> Location:
        """What the `fits` table takes from the model. It is written after the model."""
        return self.folder / "note.json"

    @property
    def model(self) -> Location:
        return self.folder / "atlas.safetensors"

    def cells(self, segment: str) -> Location:
        """Each group's first row as int64, and then rows of (leaf, outside, working point)."""
        return self.folder / "cells" / f"{segment}.f64"

    def charts(self, group: int) -> Location:
        return self.folder / "charts" / f"{group}.safetensors"


class Share(NamedTuple):
    """An item of work: the `groups` of points that it reads, and any charts that it fits."""

    files: AtlasFiles
    groups: Sequence[Group]
    number: int = 0

    def __str__(self) -> str:
        return f"{self.files.folder.name}, part {self.number}"


@lru_cache(maxsize=4)
def _plan(files: AtlasFiles, attempt: str) -> tuple[Plan, float]:
    """With the cloud's radius. `attempt` keeps a worker from serving a plan of another run."""
    header, arrays = unpack(_PLAN, (files.folder / "plan.safetensors").read())
    return Plan.from_arrays(arrays), header["radius"]


@lru_cache(maxsize=4)
def _earlier(file: Location | None) -> Atlas | None:
    return OrbitAtlas.load(file).atlas_ if file else None


def plan_atlases(
    shares: Sequence[Share], context: Context, segments: Segments, atlas: OrbitAtlas
) -> list[None]:
    options = AtlasOptions.of(atlas.get_params())
    for files, groups, _ in shares:
        cloud = SegmentStream(segments, groups, context)
        sample = cloud.sample(0, options.sample_size(segments.dimension))
        try:
            with context.computing():
                plan = plan_atlas(
                    sample, cloud.moments, options, _earlier(files.earlier), context.alive
                )
        except InputError as error:
            if not segments.per_class:
                raise
            files.outline.write(json.dumps({"groups": 0, "unfit": str(error)}).encode())
            continue
        header = {"radius": cloud.moments.radius}
        (files.folder / "plan.safetensors").write(pack(_PLAN, header, plan.arrays()))
        files.outline.write(json.dumps({"groups": len(plan.groups())}).encode())
    return [None] * len(shares)


def sort_into_cells(shares: Sequence[Share], context: Context, segments: Segments) -> list[None]:
    """Each item is one segment's training points of one class."""
    for files, (group,), _ in shares:
        plan = _plan(files, str(context.attempt))[0]
        with context.computing():
            cells = plan.cells(segments.coordinates(group.segment, group.start, group.size))
            rows = [
                np.column_stack([np.full(len(cell.points), leaf), cell.outside, cell.points])
                for leaf, cell in enumerate(cells)
            ]
        before = np.cumsum([0, *map(len, rows)], dtype="<i8")
        starts = before[[*(leaves.start for leaves in plan.groups()), -1]]
        files.cells(group.segment).write(
            starts.tobytes() + np.concatenate(rows, dtype="<f8").tobytes()
        )
    return [None] * len(shares)


def fit_groups(shares: Sequence[Share], context: Context, atlas: OrbitAtlas) -> list[None]:
    options = AtlasOptions.of(atlas.get_params())
    for files, groups, number in shares:
        plan, earlier = _plan(files, str(context.attempt))[0], _earlier(files.earlier)
        known = {chart.digest: chart for chart in earlier.charts} if earlier else {}
        leaves, cells = plan.groups()[number], _gathered(files, groups, plan, number, context)
        with context.computing() as device:
            fitted = plan.fit(
                leaves, cells, options, Solver(options.dim, device, context.alive), known
            )
        arrays: dict[str, np.ndarray] = {}
        for leaf, (tree, charts) in zip(leaves, fitted, strict=True):
            arrays |= nested(str(leaf), leaf_arrays(tree, charts))
        reused = sum(chart.digest in known for _, charts in fitted for chart in charts if chart)
        files.charts(number).write(pack(_CHARTS, {"reused": reused}, arrays))
    return [None] * len(shares)


def _gathered(
    files: AtlasFiles, groups: Sequence[Group], plan: Plan, number: int, context: Context
) -> list[Cell]:
    width, leaves, parts = 2 + len(plan.frame.basis), plan.groups()[number], []
    head = 8 * (len(plan.groups()) + 1)
    for group in groups:
        with files.cells(group.segment).open() as file:
            first, last = (8 * width * np.frombuffer(file.read_at(16, 8 * number), "<i8")).tolist()
            parts.append(file.read_at(last - first, head + first) if last > first else b"")
        context.alive()
    rows = np.frombuffer(b"".join(parts), "<f8").reshape(-1, width)
    rows = rows[np.argsort(rows[:, 0], kind="stable")]
    ends = np.searchsorted(rows[:, 0], [*leaves, leaves.stop])
    return [Cell(rows[start:end, 2:], rows[start:end, 1]) for start, end in pairwise(ends)]


def assemble_atlases(
    shares: Sequence[Share], context: Context, segments: Segments, atlas: OrbitAtlas, naming: Naming
) -> list[None]:
    for files, groups, _ in shares:
        (plan, radius), fitted, reused = _plan(files, str(context.attempt)), [], 0
        for number, leaves in enumerate(plan.groups()):
            header, arrays = unpack(_CHARTS, files.charts(number).read())
            fitted += [leaves_of(within(str(leaf), arrays)) for leaf in leaves]
            reused += header["reused"]
            context.alive()
        cloud = SegmentStream(segments, groups, context)
        with context.computing():
            atlas.assemble(plan, fitted, radius, cloud.sample(0, 4096), cloud.sample(1, 4096))
        naming.named(atlas).save(files.model)
        files.description.write(json.dumps(describe(atlas) | {"charts_reused": reused}).encode())
    return [None] * len(shares)
