"""Look at a Lyapunov job's inputs: its images and its model."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import TYPE_CHECKING

from orbitlib.errors import InputError
from orbitlib.files.locations import Location
from orbitlib.files.patterns import is_hidden
from orbitlib.readers.images.entries import Reject
from orbitlib.readers.images.fetching import require_an_image
from orbitlib.readers.images.listing import list_images
from orbitlib.settings import fingerprint
from orbitlib.store.layout import Run
from orbitlib.store.reuse.image_index import Index, Partition, partition
from tasks.lyapunov.model_stamp import settings_stamp
from tasks.runs import ActiveRun, Tally

if TYPE_CHECKING:
    from tasks.lyapunov.models import Weights
    from tasks.lyapunov.settings import LyapunovJob

_MOST_KEPT = 4
"""Checked models that wait in memory for their jobs. Any more are loaded again."""
_checked: dict[tuple[str, str], tuple[str | None, list[Weights]]] = {}
_log = logging.getLogger("orbitlib")


@contextlib.contextmanager
def model_checked(job: LyapunovJob) -> Iterator[None]:
    """A model that the job's last run used, and that has not changed, is not loaded."""
    key, stamp, latest = (job.out, job.name), settings_stamp(job), job.store.latest(job.name)
    if not (stamp and latest and stamp == latest.settings_stamp):
        _checked[key] = stamp, _open(job, latest)
        if len(_checked) > _MOST_KEPT:
            del _checked[key]
    try:
        yield
    finally:
        _checked.pop(key, None)


def _open(job: LyapunovJob, latest: Run | None) -> list[Weights]:
    _log.info("Loading %s.", job.model)
    from tasks.lyapunov.models import open_models

    return open_models(job, latest)


class ImageInputs:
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
        self.settings_stamp = settings_stamp(job)
        self._is_known = bool(earlier and self._has_model_of(earlier[-1]))
        if self._is_known:
            _log.info("Input: %s.", earlier[-1].settings["recipe"])

    def _has_model_of(self, run: Run) -> bool:
        return bool(self.settings_stamp) and self.settings_stamp == run.settings_stamp

    @cached_property
    def models(self) -> list[Weights]:
        stamp, models = _checked.pop((self.job.out, self.job.name), (None, []))
        if not models or stamp != self.settings_stamp:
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

    def are_those_of(self, run: Run) -> bool:
        if not self._has_model_of(run) or self.index.lacking(self.listing.archives):
            return False
        return self.input_stamp == run.input_stamp

    def run(self, active: ActiveRun) -> Tally:
        models = self.models
        from tasks.lyapunov.stages import measure_images

        return measure_images(active, self, models)

    def describe(self) -> list[str]:
        from orbitlib.store.reuse.image_rows import ImageRows

        job, last = self.job, self.models[-1]
        whole, rejects = partition(self.listing, self.index, None, job.seed, save=False)
        images, others, labels = 0, len(rejects), set()
        for entries, refused in (piece for part in whole for piece in part.read()):
            meant = entries.filter(entries["is_image"])
            images, others = images + len(meant), others + len(entries) - len(meant) + len(refused)
            labels.update(meant["label"].unique().to_pylist())
        pending = total = 0
        for weights in self.models:
            sample = self.partitioned[0] if job.limit else whole
            rows = ImageRows(job.store, job.name, self.earlier, sample, weights.rows, job.recompute)
            pending += len(rows.ledger.unsettled())
            total += rows.ledger.entries + rows.unchanged_rows
        series, single = f"{len(self.models):,} checkpoints", last.method.weights_sha256[:12]
        return [
            f"found {images:,} images in {len(labels):,} classes, and {others:,} other files",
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
