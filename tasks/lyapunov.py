"""The stages of a Lyapunov run."""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import replace

import ray

from orbitlib.errors import InputError, OrbitError
from orbitlib.lyapunov.jacobians.operators import Network
from orbitlib.lyapunov.method import Method
from orbitlib.readers.image_sets import Entry, Listing, Reject
from orbitlib.store.image_index import Index, Partition, partition
from orbitlib.store.image_rows import ImageRows, Recipe, reject_rows, vanished_images
from orbitlib.store.summaries import summarise_images, summarise_rejects
from tasks.placement import Compute, place
from tasks.policy import Sizing
from tasks.runs import ActiveRun, Guards, stage
from tasks.shards import Stage
from tasks.workers.archives import index_archives
from tasks.workers.feeding import READERS
from tasks.workers.images import ImageWork, compute_images
from tasks.workers.runtime import Usage, unseen

SIZING = {
    "cuda": Sizing(64, 4096, 32, per_worker=30_000, reads_ahead=True),
    "cpu": Sizing(4, 4096, 1, per_worker=100, reads_ahead=True),
}
_log = logging.getLogger("orbitlib")


@stage
def list_inputs(
    active: ActiveRun,
    listing: Listing,
    index: Index,
    limit: int | None,
    seed: int,
    compute: Compute,
) -> list[Partition]:
    """Open the archives that are new, on Ray, and draw the sample."""
    if new := index.lacking(listing.archives):
        work = Stage[Entry](
            "Listing",
            "archives",
            index_archives,
            (index,),
            largest_size=64,
            name_of=lambda e: e.path,
        )
        denied = dict(active.run(work, new, place(compute.on_cpus())).results)
        archives = [archive for archive in listing.archives if archive not in denied]
        listing = Listing(listing.entries, archives, [*listing.rejects, *denied.values()])
    partitions, rejects = partition(listing, index, limit, seed, save=True)
    active.draft.write("rejects", reject_rows(rejects))
    return partitions


@stage
def plan_shards(
    active: ActiveRun, partitions: list[Partition], recipe: Recipe, recompute: bool
) -> ImageRows:
    draft = active.draft
    return ImageRows(draft.store, draft.job, draft.earlier, partitions, recipe, recompute)


@stage
def compute_exponents(
    active: ActiveRun,
    rows: ImageRows,
    method: Method,
    load: Callable[[], Network],
    compute: Compute,
) -> list[Reject]:
    """Returns the rejects that only the driver can know of."""
    if not (pending := rows.ledger.unsettled()):
        return []
    network, placement = ray.cloudpickle.dumps(load()), place(compute, len(pending))
    _log.info("%s of %s files are new or changed; computing on %s.", f"{len(pending):,}",
              f"{rows.ledger.entries + rows.unchanged_rows:,}", placement.device)  # fmt: skip
    tiles = active.draft.store.root / "_tiles"
    images = ImageWork(
        method, ray.put(network), rows.shards, tiles, compute.readers, compute.decoders
    )
    solved = rows.ledger.hashes(complete=False)
    work = Stage[Entry](
        "Computing",
        "images",
        compute_images,
        (images, solved, rows.ledger.hashes(complete=True) if method.boundary else solved),
        name_of=lambda entry: entry.path,
        review=_judge_unread,
        may_reject=True,
        sizing=replace(SIZING["cpu"], groups=(groups := pending.row_group_starts())),
        gpu_sizing=replace(SIZING["cuda"], groups=groups),
    )
    outcome = active.run(work, pending, placement)
    if outcome.devices == {"cuda"} and (advice := starvation(outcome.usage.values())):
        _log.warning("%s", advice)
    crashed = "crashed: it kept killing its worker, or timing out"
    return [reject for _, reject in outcome.results] + [
        Reject(e.path, crashed) for e in outcome.killers
    ]


def starvation(usage: Iterable[Usage]) -> str | None:
    """What to tell the user, if the GPUs waited for input for more than a twentieth of the time."""
    waiting: Counter[str] = Counter()
    seconds = 0.0
    for worker in usage:
        waiting.update(worker.waiting)
        seconds += worker.computing + sum(worker.waiting.values())
    if waiting.total() <= seconds / 20:
        return None
    advice = {
        "readers": f"storage. Raise --readers, which is {READERS['cuda']} by default.",
        "decoders": "decoding. Give each GPU more CPUs, or raise --decoders.",
    }
    return (
        f"The GPUs waited for input {waiting.total() / seconds:.0%} of the time, mostly for "
        + advice[waiting.most_common(1)[0][0]]
    )


def _judge_unread(entry: Entry, host: str) -> Reject:
    """A file that a worker could not read is a reject only if the driver cannot read it either."""
    try:
        entry.file.probe()
    except PermissionError:
        return Reject(entry.path, "unreadable: Permission denied")
    except FileNotFoundError:
        if not entry.file.parent.entries():
            raise OrbitError(
                f"{entry.file.parent} has vanished during the run. Check that its storage is "
                "mounted, and run again to resume."
            ) from None
        return Reject(entry.path, "missing: deleted during the run")
    raise unseen(entry.file, host)


@stage
def gather_rows(active: ActiveRun, rows: ImageRows, late: list[Reject]) -> tuple[int, int]:
    """Account for every input. Returns the rows, and how many of them were reused."""
    return rows.write(active.draft, late)


@stage
def check_guards(
    active: ActiveRun, partitions: list[Partition], images: int, guards: Guards, limit: int | None
) -> int:
    """`images` have rows. Returns how many inputs were rejected."""
    draft = active.draft
    kinds = summarise_rejects(draft.parts("rejects"))
    failed = sum(kind["count"] for kind in kinds if kind["is_image"])
    example = kinds[0]["example"] if kinds else "there is none"
    if not images:
        raise InputError(f"No image is usable ({example}).")
    guards.check_rejected(failed, failed + images, example)
    if draft.earlier and draft.earlier[-1].settings.get("limit") == limit:
        guards.check_vanished(*vanished_images(draft, draft.earlier[-1], partitions))
    for kind in kinds:
        _log.warning("Rejected, %s: %s", kind["kind"], f"{kind['count']:,}")
    return sum(kind["count"] for kind in kinds)


@stage
def summarise_classes(active: ActiveRun, is_mapped: bool) -> None:
    """`is_mapped` says whether labels were mapped to the model's outputs."""
    classes = summarise_images(active.draft.parts("lyapunov"))
    active.draft.write("lyapunov_classes", classes)
    rows = classes.to_pylist() if is_mapped else []
    last = [row for row in rows if row["checkpoint"] == rows[-1]["checkpoint"]]
    if unknown := [row for row in last if row["accuracy"] is None]:
        _log.warning(
            "%s images have a label that --classes lacks, so their correct is null: %s%s",
            f"{sum(row['count'] + row['excluded'] for row in unknown):,}",
            ", ".join(str(row["label"]) for row in unknown[:10]),
            f" and {len(unknown) - 10:,} more" if unknown[10:] else "",
        )
