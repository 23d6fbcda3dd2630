"""The stages of a manifold run."""

from __future__ import annotations

import json
import logging
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from orbitlib.errors import InputError
from orbitlib.locations import Location
from orbitlib.manifold import OrbitManifold
from orbitlib.manifold.splits import minimum_points
from orbitlib.readers.clouds import CloudPlan, Piece
from orbitlib.store.manifold_sets import SavedManifold, write_index
from orbitlib.store.parts import list_parts, read_part
from orbitlib.store.schemas import table_of
from orbitlib.store.summaries import summarise_fits, summarise_points
from tasks.placement import Compute, place
from tasks.runs import ActiveRun, Guards, stage
from tasks.shards import Stage
from tasks.workers.clouds import Blocks, Group, read_pieces
from tasks.workers.manifolds import (
    ClassModel,
    Encoding,
    Naming,
    Start,
    describe,
    encode_blocks,
    fit_starts,
    measure_planes,
)

_Key = TypeVar("_Key")
_log = logging.getLogger("orbitlib")


@dataclass(frozen=True)
class ReadCloud:
    """`left_out` counts the rows that --where did not want."""

    blocks: Blocks
    naming: Naming
    groups: list[Group]
    rejected: dict[str, int]
    left_out: int

    @property
    def points(self) -> int:
        return _count(self.groups)


@dataclass(frozen=True)
class Classes:
    """Each class's `fit_id`, in order. `large` adds the groups, for those that can be fitted."""

    ids: dict[str | None, str]
    large: dict[str | None, tuple[str, list[Group]]]
    per_class: bool
    too_few: InputError

    @classmethod
    def of(cls, cloud: ReadCloud, dim: int | str) -> Classes:
        groups = _grouped(cloud.groups, lambda group: group.label)
        labels = sorted(groups, key=lambda label: (label is None, label))
        ids = {label: f"fit-{number:04d}" for number, label in enumerate(labels)}
        fewest = minimum_points(dim if isinstance(dim, int) else 1)
        large = {c: (ids[c], groups[c]) for c in labels if _count(groups[c]) >= fewest}
        too_few = InputError(
            f"No class has enough distinct points for --dim {dim}, which needs {fewest}. "
            "Lower --dim, or leave out --per-class."
            if cloud.blocks.per_class
            else f"Only {cloud.points} points are left, and --dim {dim} needs {fewest}."
        )
        if not large:
            raise too_few
        return cls(ids, large, cloud.blocks.per_class, too_few)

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


def _count(groups: Iterable[Group]) -> int:
    return sum(group.size for group in groups)


def _grouped(groups: Iterable[Group], key: Callable[[Group], _Key]) -> dict[_Key, list[Group]]:
    found = defaultdict(list)
    for group in groups:
        found[key(group)].append(group)
    return found


@stage
def read_sources(
    active: ActiveRun, plan: CloudPlan, blocks: Blocks, guards: Guards, compute: Compute
) -> ReadCloud:
    pieces = list(enumerate(plan.pieces))
    if pending := [
        (number, piece) for number, piece in pieces if not blocks.receipt(number).exists()
    ]:
        work = Stage[tuple[int, Piece]](
            "Reading", "pieces", read_pieces, (blocks,), name_of=lambda item: item[1].file.name
        )
        active.run(work, pending, place(compute.on_cpus()))
    receipts = [json.loads(blocks.receipt(number).read()) for number, _ in pieces]
    left_out, withheld = (sum(r[name] for r in receipts) for name in ("left_out", "withheld"))
    cloud = ReadCloud(
        blocks,
        Naming(plan.columns, plan.crs),
        [Group(*group) for receipt in receipts for group in receipt["groups"]],
        {block: count for receipt in receipts for block, count in receipt["rejected"].items()},
        left_out,
    )
    rejected = sum(cloud.rejected.values())
    rows = cloud.points + rejected + left_out
    if plan.pieces[0].where:
        _log.info("--where left out %s of %s points.", f"{left_out:,}", f"{rows:,}")
    if withheld:
        _log.info("%s points are flagged as withheld, and go to rejects.", f"{withheld:,}")
    if rejected > withheld:
        (first,) = read_part(blocks.rejects(min(cloud.rejected)))[:1].to_pylist()
        example = f"{first['source']}, row {first['row']}: {first['reason']}"
        guards.check_rejected(rejected - withheld, rows, example)
    if earlier := active.draft.earlier:
        before = earlier[-1].rows + earlier[-1].rejected + (earlier[-1].left_out or 0)
        guards.check_vanished(before - rows, before)
    return cloud


@stage
def fit_manifolds(
    active: ActiveRun, cloud: ReadCloud, orbit: OrbitManifold, starts: int | None, compute: Compute
) -> list[ClassModel]:
    """Independent starts for each class, of which the best on validation is kept."""
    classes, placement = Classes.of(cloud, orbit.dim), place(compute)
    folder = cloud.blocks.folder / "starts"
    # A rerun on a cluster of another size makes the same starts, and so finds the same manifold.
    if not (decided := folder / "count").exists():
        decided.write(b"%d" % (starts or max(1, placement.capacity() // len(classes.large))))
    attempts = {
        label: [Start(name, number, groups, folder) for number in range(int(decided.read()))]
        for label, (name, groups) in classes.large.items()
    }
    pending = [s for group in attempts.values() for s in group if not s.file("json").exists()]
    pending.sort(key=lambda start: -_count(start.groups))
    if pending:
        work = Stage[Start]("Fitting", "starts", fit_starts, (cloud.blocks, orbit, cloud.naming))
        active.run(work, pending, placement)
    return classes.fits({label: best for label, own in attempts.items() if (best := _best(own))})


def _best(starts: list[Start]) -> tuple[Location, dict[str, Any]] | None:
    found = ((start.file("safetensors"), json.loads(start.file("json").read())) for start in starts)
    fitted = [(file, note) for file, note in found if "unfit" not in note]
    return min(fitted, key=lambda pair: pair[1]["validation_error"], default=None)


@stage
def measure_local_pca(
    active: ActiveRun, cloud: ReadCloud, fits: Sequence[ClassModel], compute: Compute
) -> list[ClassModel]:
    """The fits, each with the error of the yardstick on the same points."""
    groups = _grouped(cloud.groups, lambda group: group.label)
    items = [(fit.description["dim"], groups[fit.label]) for fit in fits if fit.model]
    work = Stage[tuple[int, list[Group]]](
        "Measuring local PCA",
        "classes",
        measure_planes,
        (cloud.blocks,),
        largest_size=64,
        name_of=lambda item: f"class {item[1][0].label}",
    )
    outcome = active.run(work, items, place(compute.on_cpus(), len(items)))
    errors = {own[0].label: error for (_, own), error in outcome.results}
    return [
        replace(fit, description=fit.description | {"local_pca_error": errors.get(fit.label)})
        for fit in fits
    ]


@stage
def copy_manifolds(cloud: ReadCloud, saved: Sequence[SavedManifold]) -> list[ClassModel]:
    """Put manifolds that are to be applied in the store, where every worker can see them."""
    fits = []
    for number, manifold in enumerate(saved):
        copy = cloud.blocks.folder / "applied" / f"{number}.safetensors"
        copy.write(manifold.file.read())
        description = describe(manifold.orbit) | {"status": "applied"}
        description["crs"] = cloud.naming.crs or manifold.orbit.crs_
        fits.append(ClassModel(f"fit-{number:04d}", manifold.label, copy, description))
    return fits


@stage
def encode_points(active: ActiveRun, cloud: ReadCloud, encoding: Encoding, compute: Compute) -> int:
    """Returns how many points an interrupted run had encoded."""
    blocks = _grouped(cloud.groups, lambda group: group.block)
    pending = [g for block, g in blocks.items() if not encoding.part(cloud.blocks, block).exists()]
    if pending:
        work = Stage[list[Group]](
            "Encoding",
            "blocks",
            encode_blocks,
            (cloud.blocks, encoding),
            name_of=lambda g: f"block {g[0].block}",
        )
        active.run(work, pending, place(compute))
    return cloud.points - sum(map(_count, pending))


@stage
def summarise_errors(
    active: ActiveRun, cloud: ReadCloud, encoding: Encoding, keep_points: bool
) -> list[dict[str, Any]]:
    """Stage every table of the run, and return the rows of `fits`."""
    draft = active.draft
    parts = list_parts(cloud.blocks.folder / "points")
    classes, measured = summarise_points(parts, cloud.points), summarise_fits(parts, cloud.points)
    rows, index = [], {}
    for fit in encoding.fits:
        row: dict[str, Any] = {
            "fit_id": fit.fit_id,
            "label": fit.label,
            "columns": cloud.naming.columns,
            "crs": cloud.naming.crs,
            "points": 0,
        }
        row |= fit.description | measured.get(fit.fit_id, {})
        if fit.model is not None:
            name = f"{fit.fit_id}.safetensors"
            (draft.staged("models") / name).write(fit.model.read())
            row["model_path"], index[name] = f"models/{draft.job}/{draft.run_id}/{name}", fit.label
        rows.append(row)
    if encoding.by_class:
        write_index(draft.staged("models"), index)
    draft.write("fits", table_of("fits", rows))
    draft.write("point_classes", classes)
    for block in cloud.rejected:
        draft.write("rejects", read_part(cloud.blocks.rejects(block)))
    if not cloud.rejected:
        draft.write("rejects", table_of("rejects", []))
    for part in parts if keep_points else []:
        draft.adopt("points", part)
    return rows
