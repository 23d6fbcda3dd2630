"""The stages of a manifold run."""

from __future__ import annotations

import json
import logging
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from orbitlib.errors import InputError
from orbitlib.manifold import OrbitManifold
from orbitlib.manifold.splits import minimum_points
from orbitlib.readers.clouds import CloudPlan, Piece
from orbitlib.store.manifold_sets import SavedManifold, write_index
from orbitlib.store.parts import list_parts, read_part
from orbitlib.store.schemas import table_of
from orbitlib.store.summaries import summarise_fits, summarise_points
from tasks.placement import Compute, place
from tasks.runs import Effort, Guards, stage
from tasks.shards import Stage
from tasks.workers.clouds import Blocks, Group, read_pieces
from tasks.workers.manifolds import Encoding, Fit, Start, describe, encode_blocks, fit_starts

_Key = TypeVar("_Key")
_log = logging.getLogger("orbitlib")


@dataclass(frozen=True)
class ReadCloud:
    blocks: Blocks
    columns: Sequence[str]
    groups: list[Group]
    rejected: dict[str, int]

    @property
    def points(self) -> int:
        return _count(self.groups)


def _count(groups: Iterable[Group]) -> int:
    return sum(group.size for group in groups)


def _grouped(groups: Iterable[Group], key: Callable[[Group], _Key]) -> dict[_Key, list[Group]]:
    found = defaultdict(list)
    for group in groups:
        found[key(group)].append(group)
    return found


@stage
def read_sources(
    effort: Effort, plan: CloudPlan, blocks: Blocks, guards: Guards, compute: Compute
) -> ReadCloud:
    pieces = list(enumerate(plan.pieces))
    if pending := [
        (number, piece) for number, piece in pieces if not blocks.receipt(number).exists()
    ]:
        work = Stage[tuple[int, Piece]](
            "Reading", "pieces", read_pieces, (blocks,), name_of=lambda item: item[1].file.name
        )
        effort.run(work, pending, place(replace(compute, device="cpu")))
    cloud = ReadCloud(blocks, plan.columns, [], {})
    for number, _ in pieces:
        receipt = json.loads(blocks.receipt(number).read())
        cloud.groups.extend(Group(*group) for group in receipt["groups"])
        cloud.rejected.update(receipt["rejected"])
    if cloud.rejected:
        rejected = sum(cloud.rejected.values())
        (first,) = read_part(blocks.rejects(min(cloud.rejected)))[:1].to_pylist()
        example = f"{first['source']}, row {first['row']}: {first['reason']}"
        guards.check_rejected(rejected, rejected + cloud.points, example)
    if earlier := effort.draft.earlier:
        before = earlier[-1].rows + earlier[-1].rejected
        guards.check_vanished(before - cloud.points - sum(cloud.rejected.values()), before)
    return cloud


@stage
def fit_manifolds(
    effort: Effort, cloud: ReadCloud, orbit: OrbitManifold, starts: int | None, compute: Compute
) -> list[Fit]:
    """Independent starts for each class, of which the best on validation is kept."""
    classes = _grouped(cloud.groups, lambda group: group.label)
    labels = sorted(classes, key=lambda label: (label is None, label))
    fewest = minimum_points(orbit.dim if isinstance(orbit.dim, int) else 1)
    large = [label for label in labels if _count(classes[label]) >= fewest]
    too_few = InputError(
        f"No class has enough distinct points for --dim {orbit.dim}, which needs {fewest}. "
        "Lower --dim, or leave out --per-class."
    )
    if not large:
        raise too_few
    placement = place(compute)
    folder = cloud.blocks.folder / "starts"
    # A rerun on a cluster of another size makes the same starts, and so finds the same manifold.
    if not (decided := folder / "count").exists():
        decided.write(b"%d" % (starts or max(1, placement.capacity() // len(large))))
    ids = {label: f"fit-{number:04d}" for number, label in enumerate(labels)}
    attempts = {
        label: [Start(ids[label], n, classes[label], folder) for n in range(int(decided.read()))]
        for label in large
    }
    pending = [s for group in attempts.values() for s in group if not s.file("json").exists()]
    pending.sort(key=lambda start: -_count(start.groups))
    if pending:
        work = Stage[Start]("Fitting", "starts", fit_starts, (cloud.blocks, orbit, cloud.columns))
        effort.run(work, pending, placement)
    fits = [_best(ids[label], label, attempts.get(label, [])) for label in labels]
    if not any(fit.model for fit in fits):
        raise too_few
    for status, words in (
        ("too_small", "Too small to fit"),
        ("pca_fallback", "No orbit beat PCA, whose subspace was kept"),
    ):
        if names := [str(fit.label) for fit in fits if fit.description["status"] == status]:
            which = (
                f": {', '.join(names[:20])}{', …' * (len(names) > 20)}"
                if cloud.blocks.per_class
                else "."
            )
            _log.warning("%s%s", words, which)
    return fits


def _best(fit_id: str, label: str | None, starts: list[Start]) -> Fit:
    notes = [(json.loads(start.file("json").read()), start) for start in starts]
    if not (fitted := [(note, start) for note, start in notes if "unfit" not in note]):
        return Fit(fit_id, label, None, {"status": "too_small"})
    note, start = min(fitted, key=lambda pair: pair[0]["validation_error"])
    return Fit(fit_id, label, start.file("safetensors"), note)


@stage
def copy_manifolds(cloud: ReadCloud, saved: Sequence[SavedManifold]) -> list[Fit]:
    """Put manifolds that are to be applied in the store, where every worker can see them."""
    fits = []
    for number, manifold in enumerate(saved):
        copy = cloud.blocks.folder / "applied" / f"{number}.safetensors"
        copy.write(manifold.file.read())
        description = describe(manifold.orbit) | {"status": "applied"}
        fits.append(Fit(f"fit-{number:04d}", manifold.label, copy, description))
    return fits


@stage
def encode_points(effort: Effort, cloud: ReadCloud, encoding: Encoding, compute: Compute) -> int:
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
        effort.run(work, pending, place(compute))
    return cloud.points - sum(map(_count, pending))


@stage
def summarise_errors(
    effort: Effort, cloud: ReadCloud, encoding: Encoding, keep_points: bool
) -> None:
    """Stage every table of the run."""
    draft = effort.draft
    parts = list_parts(cloud.blocks.folder / "points")
    classes, measured = summarise_points(parts, cloud.points), summarise_fits(parts)
    rows, index = [], {}
    for fit in encoding.fits:
        row: dict[str, Any] = {
            "fit_id": fit.fit_id,
            "label": fit.label,
            "columns": cloud.columns,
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
