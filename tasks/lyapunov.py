"""The stages of a Lyapunov run."""

from __future__ import annotations

import logging
from collections import Counter
from dataclasses import dataclass, replace

import numpy as np
import ray

from orbitlib.errors import InputError, OrbitError
from orbitlib.lyapunov.method import Method
from orbitlib.lyapunov.operators import Network
from orbitlib.readers.image_sets import Entry, Listing, Reject, sample_across_classes
from orbitlib.store.layout import Run, Store
from orbitlib.store.ledger import Ledger
from orbitlib.store.parts import list_parts, read_part
from orbitlib.store.schemas import table_of
from orbitlib.store.summaries import summarise_images
from tasks.placement import Compute, place
from tasks.runs import Effort, Guards, Tally, stage
from tasks.shards import Stage
from tasks.workers.archives import index_archives, index_name, read_index
from tasks.workers.images import ImageWork, compute_images
from tasks.workers.runtime import unseen

_log = logging.getLogger("orbitlib")


@dataclass(frozen=True)
class ImagePlan:
    entries: list[Entry]
    rejects: list[Reject]
    method: Method
    ledger: Ledger
    known: np.ndarray


@stage
def list_inputs(
    effort: Effort, listing: Listing, limit: int | None, seed: int, compute: Compute
) -> Listing:
    """Open the archives that are new, on Ray, and draw the sample."""
    folder = effort.draft.store.root / "_index" / effort.draft.job
    indexed = {part.name for part in list_parts(folder)}
    if new := [archive for archive in listing.archives if index_name(archive) not in indexed]:
        work = Stage[Entry](
            "Listing", "archives", index_archives, (folder,), name_of=lambda e: e.path
        )
        effort.run(work, new, place(replace(compute, device="cpu")))
    entries, rejects = list(listing.entries), list(listing.rejects)
    for archive in listing.archives:
        members = read_index(archive, folder)
        entries += members.entries
        rejects += members.rejects
    for name in indexed - {index_name(archive) for archive in listing.archives}:
        (folder / name).remove()
    if limit is not None and limit < len(entries):
        return Listing(sample_across_classes(entries, limit, seed))
    return Listing(entries, rejects=rejects)


@stage
def plan_shards(effort: Effort, listing: Listing, method: Method, recompute: bool) -> ImagePlan:
    ledger = Ledger.of_job(effort.draft.store, effort.draft.job, method.fingerprints, recompute)
    return ImagePlan(listing.entries, listing.rejects, method, ledger, ledger.known_hashes())


@stage
def compute_exponents(
    effort: Effort, plan: ImagePlan, network: Network, compute: Compute
) -> list[Reject]:
    """Returns the rejects that only the driver can know of."""
    pending = plan.ledger.unsettled(plan.entries)
    if not pending:
        return []
    placement = place(compute, len(pending))
    _log.info("%s of %s files are new or changed; computing on %s.",
              f"{len(pending):,}", f"{len(plan.entries):,}", placement.device)  # fmt: skip
    work = Stage[Entry](
        "Computing",
        "images",
        compute_images,
        (ImageWork(plan.method, ray.put(network), plan.ledger.shards), plan.known),
        first_size=64 if placement.device == "cuda" else 4,
        largest_size=4096,
        name_of=lambda entry: entry.path,
        review=_judge_unread,
        may_reject=True,
    )
    outcome = effort.run(work, pending, placement)
    reason = "crashed: it kept killing its worker, or timing out"
    return [reject for _, reject in outcome.results] + [
        Reject(e.path, reason) for e in outcome.killers
    ]


def _judge_unread(entry: Entry, host: str) -> Reject:
    """A file that a worker could not open is a reject only if the driver cannot open it either."""
    try:
        entry.file.open().close()
    except PermissionError:
        return Reject(entry.path, "unreadable: Permission denied", entry.is_meant_as_image)
    except FileNotFoundError:
        if not entry.file.parent.entries():
            raise OrbitError(
                f"{entry.file.parent} has vanished during the run. Check that its storage is "
                "mounted, and run again to resume."
            ) from None
        return Reject(entry.path, "missing: deleted during the run", entry.is_meant_as_image)
    raise unseen(entry.file, host)


@stage
def gather_rows(
    effort: Effort, plan: ImagePlan, late: list[Reject], guards: Guards, limit: int | None
) -> Tally:
    """Account for every input, and write the run's own copy of every row."""
    draft, ledger = effort.draft, plan.ledger
    ledger.read(list_parts(plan.ledger.shards))
    entries = [entry for entry in plan.entries if ledger.hash_of(entry)]
    rejects = [*plan.rejects, *late, *filter(None, map(ledger.reject_of, plan.entries))]
    if lost := {e.path for e in ledger.unsettled(plan.entries)} - {r.source for r in late}:
        raise OrbitError(f"The finished shard of {min(lost)} is not in the store. Run again.")
    failed = [reject for reject in rejects if reject.is_meant_as_image]
    example = "; ".join(f"{r.source}: {r.reason}" for r in (failed or rejects)[:1])
    if not entries:
        raise InputError(f"No image is usable ({example}).")
    guards.check_rejected(len(failed), len(failed) + len(entries), example)
    hashes = [str(ledger.hash_of(entry)) for entry in entries]
    if draft.earlier and draft.earlier[-1].settings.get("limit") == limit:
        present = {
            *hashes,
            *(e.path for e in plan.entries),
            *(r.source for r in plan.rejects if not r.reason.startswith("missing")),
        }
        guards.check_vanished(
            _vanished(draft.store, draft.earlier[-1], present), draft.earlier[-1].rows
        )

    for table in ledger.rows(entries, plan.method.features):
        draft.write("lyapunov", table)
    rejects.sort(key=lambda reject: reject.source)
    draft.write("rejects", table_of("rejects", [reject._asdict() for reject in rejects]))
    for kind, count in Counter(reject.reason.partition(":")[0] for reject in rejects).items():
        _log.warning("Rejected, %s: %s", kind, f"{count:,}")
    reused = int(np.isin(np.array(hashes, dtype="S64"), plan.known).sum())
    return Tally(len(entries), reused, len(rejects), plan.method.fingerprint)


def _vanished(store: Store, last: Run, present: set[str]) -> int:
    """Images of the last run whose path is gone, and whose content is under no other."""
    tables = (read_part(part, ["path", "sha256"]) for part in store.parts("lyapunov", last))
    rows = (row for table in tables for row in table.to_pylist())
    return sum(row["path"] not in present and row["sha256"] not in present for row in rows)


@stage
def summarise_classes(effort: Effort) -> None:
    classes = summarise_images(list_parts(effort.draft.staged("lyapunov")))
    effort.draft.write("lyapunov_classes", classes)
