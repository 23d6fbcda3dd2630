"""The stage that reads a cloud into segments, and the classes that it finds there."""

from __future__ import annotations

import json
import logging
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from orbitlib.elevation import crs
from orbitlib.errors import InputError
from orbitlib.files.locations import Location
from orbitlib.manifold.splits import minimum_points
from orbitlib.readers.clouds import CloudPlan, Piece
from orbitlib.readers.clouds.table import DISOWNED
from orbitlib.store.parts import read_part
from tasks.cluster.workload import Workload
from tasks.fit.segments import Group, Segments, read_pieces
from tasks.fit.worker import ClassModel, Naming
from tasks.job import GuardedJob
from tasks.runs import ActiveRun, stage

_Key = TypeVar("_Key")
_log = logging.getLogger("orbitlib")


@dataclass(frozen=True)
class ReadCloud:
    """`left_out` counts the rows that --where did not want. `disowned` counts, by their reason,
    the rejects that the files themselves mark as no points. `sources` has each piece's file."""

    segments: Segments
    naming: Naming
    groups: list[Group]
    rejected: dict[str, int]
    left_out: int
    disowned: dict[str, int]
    sources: list[str]

    @property
    def points(self) -> int:
        return count_of(self.groups)

    @property
    def rows_read(self) -> int:
        return self.points + sum(self.rejected.values()) + self.left_out


@stage
def read_sources(
    active: ActiveRun, plan: CloudPlan, segments: Segments, job: GuardedJob
) -> ReadCloud:
    pieces = list(enumerate(plan.pieces))
    pending = [(number, piece) for number, piece in pieces if not segments.counts(number).exists()]
    work = Workload[tuple[int, Piece]](
        "Reading", "pieces", read_pieces, (segments,), name_of=lambda item: item[1].file.name
    )
    active.run(work, pending, "cpu")
    counts = [json.loads(segments.counts(number).read()) for number, _ in pieces]
    left_out = sum(each["left_out"] for each in counts)
    disowned = {reason: sum(each["disowned"][reason] for each in counts) for reason in DISOWNED}
    cloud = ReadCloud(
        segments,
        Naming(plan.columns, plan.crs, plan.input_crs, _unit_of(plan)),
        [Group(*group) for each in counts for group in each["groups"]],
        {segment: count for each in counts for segment, count in each["rejected"].items()},
        left_out,
        disowned,
        [piece.file.name for piece in plan.pieces],
    )
    if plan.pieces[0].where:
        _log.info("--where left out %s of %s points.", f"{left_out:,}", f"{cloud.rows_read:,}")
    for reason in filter(disowned.get, DISOWNED):
        _log.info("%s points go to rejects: %s.", f"{disowned[reason]:,}", reason)
    if faulty := sum(cloud.rejected.values()) - sum(disowned.values()):
        parts = (read_part(segments.rejects(segment)) for segment in sorted(cloud.rejected))
        rows = (row for part in parts for row in part.to_pylist())
        first = next(row for row in rows if row["reason"] not in DISOWNED)
        example = f"{first['source']}, row {first['row']}: {first['reason']}"
        job.check_rejected(faulty, cloud.rows_read, example)
    return cloud


def _unit_of(plan: CloudPlan) -> str | None:
    """That of every length in the fit. Other columns beside x, y and z have units of their own."""
    return crs.unit_of(plan.crs) if len(plan.pieces[0].choice.axes) == plan.dimension else None


@dataclass(frozen=True)
class ClassGroups:
    """Each class's `fit_id`, in order. `fittable` adds the groups of those with enough points."""

    ids: dict[str | None, str]
    fittable: dict[str | None, tuple[str, list[Group]]]
    per_class: bool
    too_few: InputError

    @classmethod
    def of(cls, cloud: ReadCloud, dim: int | str) -> ClassGroups:
        groups = grouped(cloud.groups, lambda group: group.label)
        labels = sorted(groups, key=lambda label: (label is None, label))
        ids = {label: f"fit-{number:04d}" for number, label in enumerate(labels)}
        fewest = minimum_points(dim if isinstance(dim, int) else 1)
        fittable = {c: (ids[c], groups[c]) for c in labels if count_of(groups[c]) >= fewest}
        too_few = InputError(
            f"No class has enough distinct points for --dim {dim}, which needs {fewest}. "
            "Lower --dim, or leave out --per-class."
            if cloud.segments.per_class
            else f"Only {cloud.points} points are left, and --dim {dim} needs {fewest}."
        )
        if not fittable:
            raise too_few
        return cls(ids, fittable, cloud.segments.per_class, too_few)

    def fits(
        self, models: Mapping[str | None, tuple[Location, dict[str, Any]]]
    ) -> list[ClassModel]:
        """From the file and the description of each class that could be fitted."""
        if not models:
            raise self.too_few
        missing = (None, {"status": "too_small"})
        fits = [ClassModel(name, c, *models.get(c, missing)) for c, name in self.ids.items()]
        for status, words in (
            ("too_small", "Too small to fit"),
            ("pca_fallback", "No orbit beat PCA, whose subspace was kept"),
        ):
            if names := [str(fit.label) for fit in fits if fit.description["status"] == status]:
                which = f": {', '.join(names[:20])}{', …' * (len(names) > 20)}"
                _log.warning("%s%s", words, which if self.per_class else ".")
        return fits


def count_of(groups: Iterable[Group]) -> int:
    return sum(group.size for group in groups)


def grouped(groups: Iterable[Group], key: Callable[[Group], _Key]) -> dict[_Key, list[Group]]:
    found = defaultdict(list)
    for group in groups:
        found[key(group)].append(group)
    return found
