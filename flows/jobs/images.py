"""Look at a Lyapunov job's inputs: its images and its model."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

from flows.jobs.inspection import has_cluster
from flows.jobs.settings import LyapunovJob
from orbitlib.errors import InputError, UnusableImage
from orbitlib.locations import Location, denials
from orbitlib.readers.image_sets import (
    Entry,
    Listing,
    Reject,
    list_archive,
    list_images,
    read_entries,
    tars,
)
from orbitlib.readers.image_sets.entries import is_hidden
from orbitlib.store.image_index import Index, partition
from orbitlib.store.layout import Store

if TYPE_CHECKING:
    from flows.jobs.models import Models


@dataclass(frozen=True)
class ImageInputs:
    listing: Listing
    models: Models


def index_of(job: LyapunovJob) -> Index:
    return Index(Location.of(job.out) / "_index" / job.name, job.label_column)


def inspect(job: LyapunovJob) -> ImageInputs:
    _require_store_outside(Location.of(job.images), Location.of(job.out))
    listing = list_images(job.images, job.label_column)
    latest = Store(Location.of(job.out)).latest(job.name)
    # Once a job has run, its unchanged files are not read again, even for this.
    if not latest or not (listing.entries or listing.archives):
        _require_an_image(listing, job)

    from flows.jobs.models import open_models  # this brings in torch, which takes seconds

    models = open_models(job, latest)
    _check_backend(job)
    return ImageInputs(listing, models)


def describe(job: LyapunovJob) -> list[str]:
    from orbitlib.store.image_rows import ImageRows

    inputs, store = inspect(job), Store(Location.of(job.out))
    whole, rejects = partition(inputs.listing, index_of(job), None, job.seed, save=False)
    images, others, labels = 0, len(rejects), set()
    for entries, refused in (piece for part in whole for piece in part.read()):
        meant = entries.filter(entries["is_image"])
        images, others = images + len(meant), others + len(entries) - len(meant) + len(refused)
        labels.update(meant["label"].unique().to_pylist())
    parts = (
        partition(inputs.listing, index_of(job), job.limit, job.seed, False)[0]
        if job.limit
        else whole
    )
    pending = total = 0
    for weights in inputs.models.weights:
        rows = ImageRows(
            store, job.name, store.runs(job.name), parts, weights.recipe, job.recompute
        )
        pending += len(rows.ledger.unsettled())
        total += rows.ledger.entries + rows.unchanged_rows
    method, series = weights.method, len(inputs.models.weights) if weights.checkpoint else 0
    return [
        f"found {images:,} images in {len(labels):,} classes, and {others:,} other files",
        f"model {method.model}, depth {method.depth}, "
        + (f"{series:,} checkpoints" if series else f"weights {method.weights_sha256[:12]}"),
        f"would read and compute up to {pending:,}, and reuse {total - pending:,}",
    ]


def _check_backend(job: LyapunovJob) -> None:
    """On a cluster, only the workers can tell whether they have a GPU."""
    import torch

    from orbitlib.lyapunov.evaluator import require_backend

    if job.device == "cpu" or not (torch.cuda.is_available() or has_cluster(job)):
        require_backend(job.backend, torch.device("cpu"))


def _require_store_outside(images: Location, out: Location) -> None:
    is_inside = f"{out.path}/".startswith(f"{images.path}/")
    if is_inside and not is_hidden(out.path.removeprefix(images.path)):
        raise InputError(
            f"{out} is inside {images}, where the next run would take its files for inputs. "
            "Put --out elsewhere."
        )


def _require_an_image(listing: Listing, job: LyapunovJob) -> None:
    from orbitlib.readers.images import decode_image

    reasons = [f"{reject.source}: {reject.reason}" for reject in listing.rejects[:1]]

    def members(archive: Entry) -> Iterator[Entry]:
        try:
            with denials():
                yield from tars.first_images(archive) if archive.file.suffix == ".tar" else ()
            inside = list_archive(archive, job.label_column)
        except PermissionError:
            inside = Listing(rejects=[Reject(archive.path, "unreadable: Permission denied")])
        reasons.extend(f"{reject.source}: {reject.reason}" for reject in inside.rejects[:1])
        yield from inside.entries if archive.file.suffix != ".tar" else ()

    loose = sorted(listing.entries, key=lambda entry: not entry.is_meant_as_image)
    if any(a.file.suffix == ".parquet" and not a.file.is_local for a in listing.archives):
        return  # to see one image would be to download its whole row group
    packed = itertools.chain.from_iterable(map(members, listing.archives))
    for entry in itertools.chain(packed, loose):
        try:
            with denials():
                decode_image(next(read_entries([entry])))
        except (UnusableImage, PermissionError, FileNotFoundError) as error:
            reasons = [*reasons[:1], f"{entry.path}: {error}"]
        else:
            return
    raise InputError(
        f"{job.images}: no usable image" + (f" ({reasons[0]})." if reasons else "; it is empty.")
    )
