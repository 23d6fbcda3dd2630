"""The stage that fits an atlas to each class."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from typing import Any

from orbitlib.files.locations import Location
from orbitlib.manifold import OrbitAtlas
from orbitlib.manifold.plan import fitted_splits
from tasks.cluster.policy import Sizing
from tasks.cluster.workload import Device, Workload
from tasks.fit import atlas_worker as atlases
from tasks.fit.atlas_worker import AtlasFiles, Share
from tasks.fit.cloud import Classes, ReadCloud
from tasks.fit.worker import ClassModel
from tasks.runs import ActiveRun, stage


@stage
def fit_atlases(
    active: ActiveRun, cloud: ReadCloud, atlas: OrbitAtlas, earlier: Mapping[str | None, Location]
) -> list[ClassModel]:
    """`earlier` has the last run's atlas of each class, if it was fitted in the same way."""

    def run(
        title: str, unit: str, work: Callable[..., Any], shared: Any, items: list[Share]
    ) -> None:
        device: Device | None = None if work is atlases.fit_groups else "cpu"
        active.run(Workload[Share](title, unit, work, shared, Sizing(largest=16)), items, device)

    classes, segments = Classes.of(cloud, atlas.dim), cloud.segments
    whole = {
        label: Share(AtlasFiles(segments.folder / "atlases" / name, earlier.get(label)), groups)
        for label, (name, groups) in classes.large.items()
    }
    pending = [share for share in whole.values() if not share.files.outline.exists()]
    run("Planning", "atlases", atlases.plan_atlases, (segments, atlas), pending)

    counts = {label: json.loads(s.files.outline.read())["groups"] for label, s in whole.items()}
    whole = {label: share for label, share in whole.items() if counts[label]}
    sorting, fitting = [], []
    for label, (files, groups, _) in whole.items():
        train = [
            group for group in groups if group.split in fitted_splits(atlas.dim, segments.dimension)
        ]
        sorting += [Share(files, [g]) for g in train if not files.cells(g).exists()]
        fitting += [Share(files, train, n) for n in range(counts[label])]
    run("Sorting", "segments", atlases.sort_into_cells, (segments,), sorting)
    pending = [share for share in fitting if not share.files.charts(share.number).exists()]
    run("Fitting", "groups of charts", atlases.fit_groups, (atlas,), pending)
    pending = [share for share in whole.values() if not share.files.description.exists()]
    run("Assembling", "atlases", atlases.assemble_atlases, (segments, atlas, cloud.naming), pending)
    found = {c: (s.files.model, json.loads(s.files.description.read())) for c, s in whole.items()}
    return classes.fits({label: fit for label, fit in found.items() if "unfit" not in fit[1]})
