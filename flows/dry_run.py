"""`--dry-run`: what was found and what would be done, without Ray, Prefect or a write."""

from __future__ import annotations

from typing import Any

from flows import kinds
from flows.settings import AnyJob, EnsembleJob, FitJob, LyapunovJob
from orbitlib.locations import Location
from orbitlib.readers.image_sets import list_archive, sample_across_classes
from orbitlib.store.layout import Store
from orbitlib.store.ledger import Ledger


def describe(job: AnyJob) -> str:
    store = Store(Location.of(job.out))
    title = f"Job {job.name} ({job.kind}), into {job.out}:"
    if isinstance(job, FitJob) and job.features_from and not store.latest(job.features_from):
        return f"{title}\n  would fit the features of {job.features_from}, once that has run"
    inputs = kinds.inspect(job)
    if isinstance(job, LyapunovJob):
        lines = _images(job, inputs, store)
    elif isinstance(job, FitJob):
        lines = _cloud(job, inputs, store)
    else:
        lines = _ensemble(job)
    return "\n  ".join([title, *lines])


def _images(job: LyapunovJob, inputs: Any, store: Store) -> list[str]:
    listing, method = inputs.listing, inputs.method
    entries = listing.entries + [e for a in listing.archives for e in list_archive(a).entries]
    images = [entry for entry in entries if entry.is_meant_as_image]
    others = len(entries) - len(images) + len(listing.rejects)
    classes = len({entry.label for entry in images})
    if job.limit:
        entries = sample_across_classes(entries, job.limit, job.seed)
    ledger = Ledger.of_job(store, job.name, method.fingerprints, job.recompute)
    pending = len(ledger.unsettled(entries))
    return [
        f"found {len(images):,} images in {classes:,} classes, and {others:,} other files",
        f"model {method.model}, depth {method.depth}, weights {method.weights_sha256[:12]}",
        f"would read and compute up to {pending:,}, and reuse {len(entries) - pending:,}",
    ]


def _cloud(job: FitJob, inputs: Any, store: Store) -> list[str]:
    plan, last = inputs.plan, store.latest(job.name)
    rows = "" if plan.rows is None else f" with {plan.rows:,} rows"
    if last and last.fingerprint == inputs.fingerprint and not job.recompute:
        action = f"would do nothing: run {last.run_id} had this input and these settings"
    elif inputs.saved:
        action = f"would apply {len(inputs.saved)} saved manifolds"
    else:
        action = f"would fit {job.fields} fields, dim {job.dim}" + ", to each class" * job.per_class
    return [f"found {len(plan.files):,} files{rows}", f"columns {plan.description}", action]


def _ensemble(job: EnsembleJob) -> list[str]:
    return [f"would sweep {len(job.cells):,} cells of {job.networks} {job.activation} networks"]
