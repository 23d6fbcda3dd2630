"""Fit an atlas to segments: plan its cells, sort the points into them, fit groups, and assemble.

Each step leaves one file for each of its items, which is how a rerun knows what is done.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from orbitlib.errors import InputError
from orbitlib.files.locations import Location
from orbitlib.manifold import OrbitAtlas
from orbitlib.manifold.archive import nested, pack, unpack, within
from orbitlib.manifold.charts.cells import Cell
from orbitlib.manifold.charts.plan import AtlasOptions, Plan, fitted_splits, plan_atlas
from orbitlib.manifold.charts.saving import leaf_arrays, leaves_of
from orbitlib.manifold.charts.softplus.atlas import Atlas
from orbitlib.manifold.charts.spline.surface import Surface
from orbitlib.manifold.orbit_atlas import JUDGED_POINTS
from tasks.cluster.context import Context
from tasks.cluster.policy import Sizing
from tasks.cluster.workload import Device, Workload
from tasks.fit.cloud import ClassGroups, ReadCloud
from tasks.fit.segments import Group, Segments, SegmentStream
from tasks.fit.worker import ClassModel, Naming, describe
from tasks.runs import ActiveRun, stage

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

    def cells(self, points: Group) -> Location:
        """Each group of charts' first row as int64, and then rows of (outside, working point)."""
        return self.folder / "cells" / f"{points.segment}-{points.split}.f64"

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
def _plan(files: AtlasFiles, attempt: str) -> Plan:
    """`attempt` keeps a worker from serving a plan of another run."""
    header, arrays = unpack(_PLAN, (files.folder / "plan.safetensors").read())
    return Plan.from_arrays(header["charts"], header["radius"], arrays)


@lru_cache(maxsize=4)
def _earlier(file: Location | None) -> Atlas | Surface | None:
    return OrbitAtlas.load(file).atlas_ if file else None


def plan_atlases(
    shares: Sequence[Share], context: Context, segments: Segments, atlas: OrbitAtlas
) -> list[None]:
    options = AtlasOptions.of(atlas.get_params())
    for files, groups, _ in shares:
        sample = SegmentStream(segments, groups, context).sample(
            0, options.sample_size(segments.dimension)
        )
        splits = fitted_splits(options.dim, segments.dimension)
        count = sum(group.size for group in groups if group.split in splits)
        try:
            with context.computing():
                plan = plan_atlas(sample, count, options, _earlier(files.earlier), context.alive)
        except InputError as error:
            if not segments.per_class:
                raise
            files.outline.write(json.dumps({"groups": 0, "unfit": str(error)}).encode())
            continue
        header = {"charts": plan.kind, "radius": plan.radius}
        (files.folder / "plan.safetensors").write(pack(_PLAN, header, plan.arrays()))
        files.outline.write(json.dumps({"groups": len(plan.groups)}).encode())
    return [None] * len(shares)


def sort_into_cells(shares: Sequence[Share], context: Context, segments: Segments) -> list[None]:
    """Each item is one segment's points of one class and split."""
    for files, (group,), _ in shares:
        with context.computing():
            points = segments.coordinates(group.segment, group.start, group.size)
            cells = _plan(files, str(context.attempt)).sort(points)
            rows = [np.column_stack([cell.outside, cell.points]) for cell in cells]
        starts = np.cumsum([0, *map(len, rows)], dtype="<i8")
        files.cells(group).write(starts.tobytes() + np.concatenate(rows, dtype="<f8").tobytes())
    return [None] * len(shares)


def fit_groups(shares: Sequence[Share], context: Context, atlas: OrbitAtlas) -> list[None]:
    options = AtlasOptions.of(atlas.get_params())
    for files, groups, number in shares:
        plan, earlier = _plan(files, str(context.attempt)), _earlier(files.earlier)
        known = {chart.digest: chart for chart in earlier.charts} if earlier else {}
        cell = _gathered(files, groups, plan, number, context)
        with context.computing() as device:
            fitted = plan.fit(number, cell, replace(options, device=device), known, context.alive)
        arrays: dict[str, np.ndarray] = {}
        for leaf, (tree, charts) in zip(plan.groups[number], fitted, strict=True):
            arrays |= nested(str(leaf), leaf_arrays(tree, charts))
        reused = sum(chart.digest in known for _, charts in fitted for chart in charts if chart)
        files.charts(number).write(pack(_CHARTS, {"reused": reused}, arrays))
    return [None] * len(shares)


def _gathered(
    files: AtlasFiles, groups: Sequence[Group], plan: Plan, number: int, context: Context
) -> Cell:
    width, head, parts = 1 + len(plan.frame.basis), 8 * (len(plan.groups) + 1), []
    for group in groups:
        with files.cells(group).open() as file:
            first, last = (8 * width * np.frombuffer(file.read_at(16, 8 * number), "<i8")).tolist()
            parts.append(file.read_at(last - first, head + first) if last > first else b"")
        context.alive()
    rows = np.frombuffer(b"".join(parts), "<f8").reshape(-1, width)
    return Cell(rows[:, 1:], rows[:, 0])


def assemble_atlases(
    shares: Sequence[Share], context: Context, segments: Segments, atlas: OrbitAtlas, naming: Naming
) -> list[None]:
    for files, groups, _ in shares:
        plan, fitted, reused = _plan(files, str(context.attempt)), [], 0
        for number, leaves in enumerate(plan.groups):
            header, arrays = unpack(_CHARTS, files.charts(number).read())
            fitted += [leaves_of(within(str(leaf), arrays)) for leaf in leaves]
            reused += header["reused"]
            context.alive()
        cloud = SegmentStream(segments, groups, context)
        samples = [cloud.sample(split, 4096) for split in (0, 1)]
        test = cloud.sample(2, min(JUDGED_POINTS, 2**23 // segments.dimension))
        try:
            with context.computing():
                atlas.assemble(plan, fitted, samples, test)
        except InputError as error:
            if not segments.per_class:
                raise
            files.description.write(json.dumps({"unfit": str(error)}).encode())
            continue
        naming.named(atlas).save(files.model)
        files.description.write(json.dumps(describe(atlas) | {"charts_reused": reused}).encode())
    return [None] * len(shares)


@stage
def fit_atlases(
    active: ActiveRun, cloud: ReadCloud, atlas: OrbitAtlas, earlier: Mapping[str | None, Location]
) -> list[ClassModel]:
    """`earlier` has the last run's atlas of each class, if it was fitted in the same way."""

    def run(
        title: str, unit: str, work: Callable[..., Any], shared: Any, items: list[Share]
    ) -> None:
        device: Device | None = None if work is fit_groups else "cpu"
        active.run(Workload[Share](title, unit, work, shared, Sizing(largest=16)), items, device)

    classes, segments = ClassGroups.of(cloud, atlas.dim), cloud.segments
    whole = {
        label: Share(AtlasFiles(segments.folder / "atlases" / name, earlier.get(label)), groups)
        for label, (name, groups) in classes.fittable.items()
    }
    pending = [share for share in whole.values() if not share.files.outline.exists()]
    run("Planning", "atlases", plan_atlases, (segments, atlas), pending)

    counts = {label: json.loads(s.files.outline.read())["groups"] for label, s in whole.items()}
    whole = {label: share for label, share in whole.items() if counts[label]}
    sorting, fitting = [], []
    for label, (files, groups, _) in whole.items():
        train = [
            group for group in groups if group.split in fitted_splits(atlas.dim, segments.dimension)
        ]
        sorting += [Share(files, [g]) for g in train if not files.cells(g).exists()]
        fitting += [Share(files, train, n) for n in range(counts[label])]
    run("Sorting", "segments", sort_into_cells, (segments,), sorting)
    pending = [share for share in fitting if not share.files.charts(share.number).exists()]
    run("Fitting", "groups of charts", fit_groups, (atlas,), pending)
    pending = [share for share in whole.values() if not share.files.description.exists()]
    run("Assembling", "atlases", assemble_atlases, (segments, atlas, cloud.naming), pending)
    found = {c: (s.files.model, json.loads(s.files.description.read())) for c, s in whole.items()}
    return classes.fits({label: fit for label, fit in found.items() if "unfit" not in fit[1]})
