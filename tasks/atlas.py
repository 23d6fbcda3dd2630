"""The stage that fits an atlas to each class."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from orbitlib.locations import Location
from orbitlib.manifold import OrbitAtlas
from tasks.fit import Classes, ReadCloud
from tasks.placement import Compute, place
from tasks.runs import ActiveRun, stage
from tasks.shards import Stage
from tasks.workers import atlases
from tasks.workers.atlases import AtlasFiles, Share
from tasks.workers.manifolds import ClassModel


@stage
def fit_atlases(
    active: ActiveRun,
    cloud: ReadCloud,
    atlas: OrbitAtlas,
    earlier: Mapping[str | None, Location],
    compute: Compute,
) -> list[ClassModel]:
    """`earlier` has the last run's atlas of each class, if it was fitted in the same way."""

    def run(
        title: str,
        unit: str,
        work: Callable[..., Any],
        shared: tuple[Any, ...],
        pending: list[Share],
        device: Any = "cpu",
    ) -> None:
        if pending:
            placement = place(replace(compute, device=device))
            active.run(Stage[Share](title, unit, work, shared, largest_size=16), pending, placement)

    classes, blocks = Classes.of(cloud, atlas.dim), cloud.blocks
    whole = {
        label: Share(AtlasFiles(blocks.folder / "atlases" / name, earlier.get(label)), groups)
        for label, (name, groups) in classes.large.items()
    }
    pending = [share for share in whole.values() if not share.files.outline.exists()]
    run("Planning", "atlases", atlases.plan_atlases, (blocks, atlas), pending)

    counts = {label: json.loads(s.files.outline.read())["groups"] for label, s in whole.items()}
    whole = {label: share for label, share in whole.items() if counts[label]}
    sorting, fitting = [], []
    for label, (files, groups, _) in whole.items():
        train = [group for group in groups if group.split == 0]
        sorting += [Share(files, [g]) for g in train if not files.cells(g.block).exists()]
        fitting += [Share(files, train, n) for n in range(counts[label])]
    run("Sorting", "blocks", atlases.sort_into_cells, (blocks,), sorting)
    pending = [share for share in fitting if not share.files.charts(share.number).exists()]
    run("Fitting", "groups of charts", atlases.fit_groups, (atlas,), pending, compute.device)
    pending = [share for share in whole.values() if not share.files.note.exists()]
    run("Assembling", "atlases", atlases.assemble_atlases, (blocks, atlas, cloud.naming), pending)
    return classes.fits(
        {label: (s.files.model, json.loads(s.files.note.read())) for label, s in whole.items()}
    )
