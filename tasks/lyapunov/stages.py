"""The stages of a Lyapunov run."""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from operator import attrgetter

from orbitlib.errors import InputError, OrbitError
from orbitlib.lyapunov.models.loading import Diverged
from orbitlib.readers.images.entries import Entry, Reject
from orbitlib.store.missing import InputCount
from orbitlib.store.reuse.image_index import Partition
from orbitlib.store.reuse.image_rows import ImageRows, reject_rows, vanished_images
from orbitlib.store.summaries import summarise_images, summarise_rejects
from tasks.cluster.connection import connect
from tasks.cluster.context import UnreadableOnNode, Usage
from tasks.cluster.policy import Sizing
from tasks.cluster.workload import Workload
from tasks.lyapunov.feeding import READERS
from tasks.lyapunov.inputs import ImageInputs, list_inputs
from tasks.lyapunov.models import CheckpointSkipped, Weights, fingerprint_of, pickled, resolved_by
from tasks.lyapunov.settings import LyapunovJob
from tasks.lyapunov.worker import ImageWork, compute_images
from tasks.runs import ActiveRun, RunRecord, stage

SIZING = {
    "cuda": Sizing(64, 4096, 32, per_worker=30_000, reads_ahead=True),
    "cpu": Sizing(4, 4096, 1, per_worker=100, reads_ahead=True),
}
_log = logging.getLogger("orbitlib")


def measure_images(active: ActiveRun, inputs: ImageInputs) -> RunRecord:
    job, draft, models = inputs.job, active.draft, inputs.models
    partitions, to_retry = list_inputs(active, inputs)
    done: list[Weights] = []
    total = reused = skipped = 0
    for weights in models:
        rows = ImageRows(
            job.store, job.name, draft.earlier, partitions, weights.rows, job.recompute
        )
        try:
            unfinished = compute_exponents(active, job, rows, weights)
        except Diverged as error:
            _log.warning("%s", error)
            name = str(weights.rows.checkpoint)
            reject = Reject(name, "diverged checkpoint: its weights hold NaN", False)
            draft.write("rejects", reject_rows([reject], name))
            continue
        except CheckpointSkipped as error:
            _log.warning("%s", error)
            skipped += 1
            continue
        counts = gather_rows(active, rows, unfinished)
        done, total, reused = [*done, weights], total + counts[0], reused + counts[1]
        to_retry += unfinished
    left_out = max(inputs.whole_set()[0] - job.limit, 0) if job.limit else None
    images = total // max(len(done), 1)
    rejected = check_guards(active, job, partitions, images, left_out or 0, done)
    draft.expect("lyapunov", total)
    summarise_classes(active, job.classes is not None)
    is_final = not (to_retry or skipped)
    return RunRecord(
        total,
        reused,
        rejected,
        fingerprint_of(done),
        settings_stamp=inputs.settings_stamp,
        input_stamp=inputs.input_stamp if is_final else None,
        left_out=left_out,
        blocks=done[-1].blocks,
        resolved=resolved_by(done),
    )


@stage
def compute_exponents(
    active: ActiveRun, job: LyapunovJob, rows: ImageRows, weights: Weights
) -> list[Reject]:
    """Returns the rejects that only the driver can know of."""
    if not (pending := rows.ledger.unsettled()):
        return []
    import ray

    files = rows.ledger.entries + rows.unchanged_rows
    _log.info("%s of %s files are new or changed.", f"{len(pending):,}", f"{files:,}")
    network, tiles = pickled(weights.load(), job.model), job.store.root / "_tiles"
    connect(active.compute.address)
    images = ImageWork(
        weights.method, ray.put(network), rows.shards, tiles, job.readers, job.decoders
    )
    groups = pending.row_group_starts()
    work = Workload[Entry](
        "Computing",
        "images",
        compute_images,
        (images, rows.ledger.known()),
        replace(SIZING["cpu"], groups=groups),
        replace(SIZING["cuda"], groups=groups),
        name_of=attrgetter("path"),
        review=_reject_unreadable,
        may_reject=True,
    )
    outcome = active.run(work, pending, share_cores=True)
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


def _reject_unreadable(entry: Entry, host: str) -> Reject:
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
    raise UnreadableOnNode(entry.file, host)


@stage
def gather_rows(active: ActiveRun, rows: ImageRows, to_retry: list[Reject]) -> tuple[int, int]:
    """Account for every input. Returns the rows, and how many of them were reused."""
    return rows.write(active.draft, to_retry)


@stage
def check_guards(
    active: ActiveRun,
    job: LyapunovJob,
    partitions: list[Partition],
    images: int,
    left_out: int,
    done: list[Weights],
) -> int:
    """`images` have rows, under each of the weights that are `done`, and `--limit` has `left_out`
    others. Returns the rejects' count."""
    draft = active.draft
    kinds = summarise_rejects(draft.parts("rejects"))
    failed = sum(kind["count"] for kind in kinds if kind["is_image"])
    example = kinds[0]["example"] if kinds else "there is none"
    if not images:
        raise InputError(f"No image is usable ({example}).")
    job.check_rejected(failed, failed + images, example)
    if draft.earlier:
        last, counts = draft.earlier[-1], {}
        series = last.settings.get("checkpoints") or ()
        if done[0].checkpoint:
            counts["checkpoint"] = InputCount(len(series), len(done))
        if last.settings.get("limit") == job.limit:
            # A sample is drawn anew from a changed set, so an image that has left it is not lost.
            gone = 0 if left_out else vanished_images(draft, last, partitions)
            had = last.rows // max(len(series), 1) + (last.left_out or 0)
            unusable = failed - sum(kind["count"] for kind in kinds if kind["kind"] == "missing")
            counts["image"] = InputCount(had, images + left_out, gone, unusable)
        draft.missing = job.check_vanished(draft, counts)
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
