"""A Lyapunov job's inputs: its images and its model. Only loading the model needs torch."""

from __future__ import annotations

import contextlib
import importlib.metadata
import logging
from collections.abc import Iterator, Sequence
from functools import cached_property
from operator import attrgetter
from pathlib import Path
from typing import TYPE_CHECKING

import orbitlib
from orbitlib.errors import InputError
from orbitlib.files.locations import Location
from orbitlib.files.patterns import is_hidden, is_pattern, matching
from orbitlib.lyapunov import METHOD_VERSION
from orbitlib.readers.images.archives import read_members
from orbitlib.readers.images.entries import Reject
from orbitlib.readers.images.fetching import require_an_image
from orbitlib.readers.images.listing import Entry, Listing, list_images
from orbitlib.settings import Effect, fingerprint
from orbitlib.store.layout import Run
from orbitlib.store.notes import as_last_seen
from orbitlib.store.parts import write_part
from orbitlib.store.reuse.image_index import Index, Partition, partition
from orbitlib.store.reuse.image_rows import ImageRows, reject_rows
from tasks.cluster.context import Context, UnreadableOnNode
from tasks.cluster.policy import Sizing
from tasks.cluster.workload import Workload
from tasks.job import Inputs
from tasks.lyapunov.settings import LyapunovJob
from tasks.runs import ActiveRun, stage

if TYPE_CHECKING:
    from tasks.lyapunov.models import Weights

_MOST_KEPT = 4
"""Checked models that wait in memory for their jobs. Any more are loaded again."""
_checked: dict[tuple[str, str], tuple[str | None, list[Weights]]] = {}
_log = logging.getLogger("orbitlib")


def _open(job: LyapunovJob, latest: Run | None) -> list[Weights]:
    _log.info("Loading %s.", job.model)
    from tasks.lyapunov.models import open_models

    return open_models(job, latest)


class ImageInputs(Inputs):
    """The model is loaded only when it is needed, since torch alone takes seconds to import."""

    def __init__(self, job: LyapunovJob, earlier: Sequence[Run]) -> None:
        _require_store_outside(Location.of(job.images), job.store.root)
        _log.info("Listing %s.", job.images)
        self.job, self.earlier = job, earlier
        self.listing = list_images(job.images, job.label_column)
        self.index = Index(job.store.root / "_index" / job.name, job.label_column)
        # Once a job has run, its unchanged files are not read again, even for this.
        if not earlier or not (self.listing.entries or self.listing.archives):
            require_an_image(self.listing, job.images, job.label_column)
        self._stamp = settings_stamp(job)
        self._is_known = bool(earlier and self._stamp and self._stamp == earlier[-1].settings_stamp)
        if self._is_known:
            _log.info("Input: %s.", earlier[-1].settings["recipe"])

    @classmethod
    @contextlib.contextmanager
    def model_checked(cls, job: LyapunovJob) -> Iterator[None]:
        """A model that the job's last run used, and that has not changed, is not loaded."""
        key, stamp, latest = (job.out, job.name), settings_stamp(job), job.store.latest(job.name)
        latest = latest and as_last_seen(job.store, latest)
        if not (stamp and latest and stamp == latest.settings_stamp):
            _checked[key] = stamp, _open(job, latest)
            if len(_checked) > _MOST_KEPT:
                del _checked[key]
        try:
            yield
        finally:
            _checked.pop(key, None)

    @property
    def settings_stamp(self) -> str:
        """Where the user's code is run, only the model that it gives tells what has changed."""
        if self._stamp:
            return self._stamp
        loaded = [(w.rows.fingerprint, w.rows.columns()) for w in self.models]
        settings = self.job.with_effect(Effect.NUMBERS, Effect.COLUMNS)
        return fingerprint(settings, self.job.max_rejected, loaded)

    @cached_property
    def models(self) -> list[Weights]:
        stamp, models = _checked.pop((self.job.out, self.job.name), (None, []))
        if not models or stamp != self._stamp:
            models = _open(self.job, self.earlier[-1] if self.earlier else None)
        if not self._is_known:
            _log.info("Input: %s.", models[-1].method.preprocessing.description)
        return models

    @cached_property
    def partitioned(self) -> tuple[list[Partition], list[Reject]]:
        """The set or its sample, and the rejects that belong to no partition."""
        job = self.job
        return partition(self.listing, self.index, job.limit, job.seed, save=not job.dry_run)

    @property
    def input_stamp(self) -> str:
        partitions, rejects = self.partitioned
        return fingerprint([each.digest for each in partitions], rejects)

    def is_unchanged_since(self, run: Run) -> bool:
        if self.settings_stamp != run.settings_stamp or self.index.lacking(self.listing.archives):
            return False
        return self.input_stamp == run.input_stamp

    def whole_set(self) -> tuple[int, int, int]:
        """How many images, classes and other files there are, whatever the limit."""
        whole, rejects = partition(self.listing, self.index, None, 0, save=False, quiet=True)
        images, others, labels = 0, len(rejects), set()
        for entries, refused in (piece for part in whole for piece in part.read()):
            meant = entries.filter(entries["is_image"])
            images, others = images + len(meant), others + len(entries) - len(meant) + len(refused)
            labels.update(meant["label"].unique().to_pylist())
        return images, len(labels), others

    def describe(self) -> list[str]:
        job, last, sample = self.job, self.models[-1], self.partitioned[0]
        images, classes, others = self.whole_set()
        pending = total = 0
        for weights in self.models:
            rows = ImageRows(job.store, job.name, self.earlier, sample, weights.rows, job.recompute)
            pending += len(rows.ledger.unsettled())
            total += rows.ledger.entries + rows.unchanged_rows
        series, single = f"{len(self.models):,} checkpoints", last.method.weights_sha256[:12]
        return [
            f"found {images:,} images in {classes:,} classes, and {others:,} other files",
            f"model {job.model}, depth {last.method.depth}, "
            + (series if last.checkpoint else f"weights {single}"),
            f"would read and compute up to {pending:,}, and reuse {total - pending:,}",
        ]


def _require_store_outside(images: Location, out: Location) -> None:
    is_inside = f"{out.path}/".startswith(f"{images.path}/")
    if is_inside and not is_hidden(out.path.removeprefix(images.path)):
        raise InputError(
            f"{out} is inside {images}, where the next run would take its files for inputs. "
            "Put --out elsewhere."
        )


def settings_stamp(job: LyapunovJob) -> str | None:
    """A hash that tells whether the model may have changed, without loading it.

    It changes with the settings, the files that they name, and the libraries that read those.
    A factory or a transform has none, since the user's code may read anything.
    """
    if ":" in job.model or job.transform:
        return None
    files = [job.weights_file, None if job.classes == "imagenet" else job.classes]
    library, _, name = job.model.partition("/")
    if library in ("hf", "timm") and name.startswith("/"):
        files.append(f"{name}/*")
    elif library in ("hf", "timm"):  # a classifier that was saved alone takes these too
        files.append(_cached_revision(name if library == "hf" else job.model))
    versions = [orbitlib.__version__]
    for package in ("torch", "torchvision", "timm", "transformers"):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions.append(importlib.metadata.version(package))
    stamps = [_stamps(Location.of(file)) for file in files if file]
    settings = job.with_effect(Effect.NUMBERS, Effect.COLUMNS)
    return fingerprint(settings, job.max_rejected, stamps, versions, METHOD_VERSION)


def _cached_revision(repository: str) -> str | None:
    """The files of the revision that Hugging Face's cache would load."""
    from huggingface_hub import try_to_load_from_cache

    for name in ("config.json", "model.safetensors"):
        if isinstance(file := try_to_load_from_cache(repository, name), str):
            return f"{Path(file).parent}/*"
    return None


def _stamps(pattern: Location) -> list[object]:
    found = matching(pattern) if is_pattern(pattern) else [pattern.info()]
    files = (info for info in found if info.is_file)
    return [(f.path, f.size, f.mtime_ns, pattern.at(f.path).changed_ns()) for f in files]


@stage
def list_inputs(active: ActiveRun, inputs: ImageInputs) -> tuple[list[Partition], list[Reject]]:
    """Open the archives that are new, on Ray. Also returns those that may not be read."""
    listing, index = inputs.listing, inputs.index
    work = Workload[Entry](
        "Listing",
        "archives",
        index_archives,
        (index,),
        Sizing(largest=64),
        name_of=attrgetter("path"),
    )
    denied = dict(active.run(work, index.lacking(listing.archives), "cpu").results)
    archives = [archive for archive in listing.archives if archive not in denied]
    inputs.listing = Listing(listing.entries, archives, [*listing.rejects, *denied.values()])
    partitions, rejects = inputs.partitioned
    active.draft.write("rejects", reject_rows(rejects))
    return partitions, list(denied.values())


def index_archives(
    archives: Sequence[Entry], context: Context, index: Index
) -> list[Reject | None]:
    """The result for an archive that may not be read is a reject."""
    results: list[Reject | None] = []
    for archive in archives:
        try:
            members = read_members(archive, index.label_column, context.alive)
        except FileNotFoundError:
            raise UnreadableOnNode(archive.file) from None
        except PermissionError:
            results.append(Reject(archive.path, "unreadable: Permission denied"))
        else:
            write_part(index.part(archive), members)
            results.append(None)
        context.alive()
    return results
