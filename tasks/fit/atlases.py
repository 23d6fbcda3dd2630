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

from orbitlib.elevation import reprojection
from orbitlib.elevation.overlaps import disagreements
from orbitlib.files.locations import Location
from orbitlib.manifold import OrbitAtlas
from orbitlib.manifold.archive import nested, pack, unpack, within
from orbitlib.manifold.charts.atlas import Atlas
from orbitlib.manifold.charts.cells import Cell
from orbitlib.manifold.charts.plan import AtlasOptions, Plan, fitted_splits, plan_atlas
from orbitlib.manifold.charts.saving import leaf_arrays, leaves_of
from orbitlib.manifold.orbit_atlas import CALIBRATION_POINTS, SCORED_POINTS
from tasks.cluster.context import Context
from tasks.cluster.policy import Sizing
from tasks.cluster.workload import Device, Workload
from tasks.fit.cloud import ClassGroups, ReadCloud, grouped
from tasks.fit.segments import Group, Segments, SegmentStream
from tasks.fit.worker import ClassModel, Naming, describe, noting_unfit
from tasks.runs import ActiveRun, stage

_PLAN, _CHARTS = "atlas plan", "group of charts"
_COMPARED_POINTS = 2_000_000


@dataclass(frozen=True)
class AtlasFiles:
    """Where one class's atlas is made. Unchanged cells take their charts from the `earlier` one."""

    folder: Location
    earlier: Location | None

    @property
    def plan(self) -> Location:
        return self.folder / "plan.safetensors"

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


class Item(NamedTuple):
    """An item of work: the `groups` of points that it reads, and any charts that it fits."""

    files: AtlasFiles
    groups: Sequence[Group]
    number: int = 0

    def __str__(self) -> str:
        return f"{self.files.folder.name}, part {self.number}"


@lru_cache(maxsize=4)
def _plan(files: AtlasFiles, attempt: str) -> Plan:
    """`attempt` keeps a worker from serving a plan of another run."""
    header, arrays = unpack(_PLAN, files.plan.read())
    return Plan.from_arrays(header["charts"], header["radius"], arrays)


@lru_cache(maxsize=4)
def _earlier(file: Location | None) -> Atlas | None:
    return OrbitAtlas.load(file).manifold_ if file else None


def plan_atlases(
    items: Sequence[Item], context: Context, segments: Segments, atlas: OrbitAtlas
) -> list[None]:
    options = AtlasOptions.of(atlas.get_params())
    for files, groups, _ in items:
        sample = SegmentStream(segments, groups, context).sample(
            0, options.sample_size(segments.dimension)
        )
        splits = fitted_splits(options.dim, segments.dimension)
        count = sum(group.size for group in groups if group.split in splits)
        with noting_unfit(files.outline, segments):
            with context.computing():
                plan = plan_atlas(sample, count, options, _earlier(files.earlier), context.alive)
            header = {"charts": plan.kind, "radius": plan.radius}
            files.plan.write(pack(_PLAN, header, plan.arrays()))
            files.outline.write(json.dumps({"groups": len(plan.groups)}).encode())
    return [None] * len(items)


def sort_into_cells(items: Sequence[Item], context: Context, segments: Segments) -> list[None]:
    """Each item is one segment's points of one class and split."""
    for files, (group,), _ in items:
        with context.computing():
            points = segments.coordinates(group.segment, group.start, group.size)
            cells = _plan(files, str(context.attempt)).sort(points)
            rows = [np.column_stack([cell.outside, cell.points]) for cell in cells]
        starts = np.cumsum([0, *map(len, rows)], dtype="<i8")
        files.cells(group).write(starts.tobytes() + np.concatenate(rows, dtype="<f8").tobytes())
    return [None] * len(items)


def fit_groups(items: Sequence[Item], context: Context, atlas: OrbitAtlas) -> list[None]:
    options = AtlasOptions.of(atlas.get_params())
    for files, groups, number in items:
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
    return [None] * len(items)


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
    items: Sequence[Item],
    context: Context,
    segments: Segments,
    atlas: OrbitAtlas,
    naming: Naming,
    sources: Sequence[str],
) -> list[None]:
    for files, groups, _ in items:
        plan, fitted, reused = _plan(files, str(context.attempt)), [], 0
        for number, leaves in enumerate(plan.groups):
            header, arrays = unpack(_CHARTS, files.charts(number).read())
            fitted += [leaves_of(within(str(leaf), arrays)) for leaf in leaves]
            reused += header["reused"]
            context.alive()
        cloud = SegmentStream(segments, groups, context)
        samples = [cloud.sample(split, SCORED_POINTS) for split in (0, 1)]
        test = cloud.sample(2, min(CALIBRATION_POINTS, 2**23 // segments.dimension))
        with noting_unfit(files.description, segments):
            with context.computing():
                atlas.assemble(plan, fitted, samples, test)
            naming.named(atlas).save(files.model)
            described = describe(atlas) | {"charts_reused": reused}
            if atlas.has_heights:
                described["disagreement"] = _disagreement(cloud, sources, naming)
            files.description.write(json.dumps(described).encode())
    return [None] * len(items)


def _disagreement(cloud: SegmentStream, sources: Sequence[str], naming: Naming) -> str | None:
    """Which files give the same ground different heights, and where, in words."""
    by_file = grouped(cloud.groups, lambda group: sources[group.piece])
    if len(by_file) < 2:
        return None
    most = max(_COMPARED_POINTS // len(by_file), 1000)
    samples = {name: replace(cloud, groups=own).sample(0, most) for name, own in by_file.items()}
    with cloud.context.computing():
        found = disagreements(samples)
    if not found:
        return None
    first, second, rise, *corners, _ = found[0]
    corners = reprojection.convert(np.array(corners), naming.crs, naming.input_crs).tolist()
    low, high = (f"({x:.8g}, {y:.8g})" for x, y in corners)
    upper, lower = (first, second) if rise > 0 else (second, first)
    length = f"{abs(rise):.3g} {naming.unit or ''}".strip()
    more = f", and {len(found):,} pairs of files disagree in all" if found[1:] else ""
    return f"{upper} lies about {length} above {lower}, between {low} and {high}{more}"


@stage
def fit_atlases(
    active: ActiveRun, cloud: ReadCloud, atlas: OrbitAtlas, earlier: Mapping[str | None, Location]
) -> list[ClassModel]:
    """`earlier` has the last run's atlas of each class, if it was fitted in the same way."""

    def run(
        title: str, unit: str, work: Callable[..., Any], shared: Any, items: list[Item]
    ) -> None:
        device: Device | None = None if work is fit_groups else "cpu"
        active.run(Workload[Item](title, unit, work, shared, Sizing(largest=16)), items, device)

    classes, segments = ClassGroups.of(cloud, atlas.dim), cloud.segments
    whole = {
        label: Item(AtlasFiles(segments.folder / "atlases" / name, earlier.get(label)), groups)
        for label, (name, groups) in classes.fittable.items()
    }
    pending = [item for item in whole.values() if not item.files.outline.exists()]
    run("Planning", "atlases", plan_atlases, (segments, atlas), pending)

    counts = {c: json.loads(item.files.outline.read()).get("groups") for c, item in whole.items()}
    whole = {label: item for label, item in whole.items() if counts[label]}
    sorting, fitting = [], []
    for label, (files, groups, _) in whole.items():
        train = [
            group for group in groups if group.split in fitted_splits(atlas.dim, segments.dimension)
        ]
        sorting += [Item(files, [g]) for g in train if not files.cells(g).exists()]
        fitting += [Item(files, train, n) for n in range(counts[label])]
    run("Sorting", "segments", sort_into_cells, (segments,), sorting)
    pending = [item for item in fitting if not item.files.charts(item.number).exists()]
    run("Fitting", "groups of charts", fit_groups, (atlas,), pending)
    pending = [item for item in whole.values() if not item.files.description.exists()]
    shared = (segments, atlas, cloud.naming, cloud.sources)
    run("Assembling", "atlases", assemble_atlases, shared, pending)
    found = {c: (i.files.model, json.loads(i.files.description.read())) for c, i in whole.items()}
    return classes.fits({label: fit for label, fit in found.items() if "unfit" not in fit[1]})
