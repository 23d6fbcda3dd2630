"""The life of a job, whatever its kind."""

from __future__ import annotations

import contextlib
import importlib.metadata
import json
import logging
import platform
import shlex
import sys
import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from datetime import datetime
from typing import TYPE_CHECKING, Any

import orbitlib
from flows import console, messages
from orbitlib.errors import CheckFailed, InputError, OrbitError, cause_of, naming_own_code
from orbitlib.files.locations import Location
from orbitlib.report.verdicts import title
from orbitlib.store.jobs import check_bucket, check_folders, check_owner
from orbitlib.store.layout import Run
from orbitlib.store.locks import JobLock
from orbitlib.store.notes import STAMPED, Due, as_last_seen, mark, marked, note_due, note_unchanged
from orbitlib.store.publishing import Draft, open_run, record_failure
from orbitlib.verdict.verdict import Level, Verdict
from tasks.cluster.connection import ray_scope
from tasks.job import GuardedJob, Job
from tasks.kinds import inputs_of, stages_of
from tasks.runs import ActiveRun, RunRecord, stage

if TYPE_CHECKING:
    from apprise import Apprise

_LIBRARIES = ("torch", "torchvision", "timm", "numpy", "pillow", "pyarrow", "ray", "prefect")
_models = contextlib.ExitStack()
_log = logging.getLogger("orbitlib")


@contextlib.contextmanager
def shared_by_jobs() -> Iterator[None]:
    """Ray, and the models that were tried ahead of their turn, last until this ends."""
    with ray_scope(), _models:
        yield


def try_model(job: Job) -> bool:
    """False if it is refused. The job meets any fault again in its turn, and records it."""
    try:
        _models.enter_context(inputs_of(job).model_checked(job))
    except Exception as error:
        return not isinstance(error, InputError)
    return True


def run_job(job: Job) -> Verdict:
    """Do the job's night, and tell of its verdict or its failure, which is then raised.

    The supervisor tells of a signal, since Ray may end this process before it could.
    """
    recipients = messages.recipients()
    try:
        run, verdict = _night(job, recipients)
    except Exception as error:
        messages.send(recipients, Verdict.of_failure(job.name, cause_of(error)), job.out)
        raise
    console.print_run(job.store, job.summary, run)
    console.print_findings(title(verdict), verdict.findings)
    if verdict.level.is_bad:
        accept = shlex.join(["orbit", "accept", job.out, "--job", job.name])
        _log.info("This stands until the job's results change, or until you run: %s", accept)
    return verdict


def record_failures(failures: Sequence[tuple[Job, str]], since: datetime | None) -> None:
    """Of jobs that never began, or whose runs `since` then were cut off, each with its cause."""
    for job, cause in failures:
        with contextlib.suppress(OrbitError, OSError):  # the page tells of it all the same
            _check_destination(job)
            record_failure(job.store, job.name, job.kind, cause, since)
            if since:  # clears a killed driver's claim, which other machines take for alive
                with JobLock(job.store.work(job.name) / "lock", uuid.uuid4().hex, waits=False):
                    pass


def write_reports(jobs: Sequence[Job], failures: Mapping[str, str]) -> None:
    """Each of the jobs' pages, once. It shows tonight's `failures` even if the store lacks them."""
    for (out, page), job in {(job.out, job.report): job for job in jobs}.items():
        if page and (Location.of(page).exists() or job.store.root.exists()):
            from orbitlib.report import write_report

            names = [each.name for each in jobs if each.out == out and each.name in failures]
            failed = [Verdict.of_failure(name, failures[name]) for name in names]
            write_report(job.store, Location.of(page), failed=failed)
            _log.info("Report: %s", page)


def note_next_night(job: Job, file_name: str, due: Due | None) -> None:
    with contextlib.suppress(OrbitError, OSError):  # the job meets it again, and tells of it
        if due:
            _check_destination(job)
        note_due(job.store, file_name, due)


def require_checks_passed(verdicts: Iterable[Verdict]) -> None:
    failed = [
        f"{verdict.job}: {finding.headline}."
        for verdict in verdicts
        for finding in verdict.findings
        if finding.level is Level.CHECK_FAILED
    ]
    if failed:
        raise CheckFailed(" ".join(failed))


def _night(job: Job, recipients: Apprise | None) -> tuple[Run, Verdict]:
    """Lock, inspect, run and publish unless nothing has changed, judge, and send bad news.

    `open_run` records any failure from the inspection on, and keeps finished work for a rerun.
    """
    _check_destination(job)
    if not job.store.root.is_local:
        check_bucket(job.store)
    with (
        contextlib.redirect_stdout(sys.stderr),  # Ray prints its news of lost nodes
        open_run(
            job.store,
            job.name,
            job.kind,
            job.keep,
            job.grace,
            job.recompute,
            bool(job.job),
            job.jobs_file,
        ) as draft,
        naming_own_code(),
    ):
        _check_settings(job)
        _recall_notes(draft)
        run = _current_run(job, draft)
        if run.run_id != draft.run_id:
            _log.info("Nothing has changed since run %s.", run.run_id)
            note_unchanged(job.store, run)
            if isinstance(job, GuardedJob) and job.accept_loss:
                mark(job.store, run, "accepted", ["loss"])
        verdict = judge(job, run)
        # The job is still held, so a second night that waits for it finds the news sent.
        unsent = {each.key for each in verdict.bad_news} - marked(job.store, run, "sent")
        if unsent and messages.send(recipients, verdict, job.out):
            mark(job.store, run, "sent", unsent)
        return run, verdict


def _recall_notes(draft: Draft) -> None:
    """Give the draft what has happened since the last run: touched files, and an accepted loss."""
    if draft.earlier:
        draft.earlier[-1] = last = as_last_seen(draft.store, draft.earlier[-1])
        draft.reusable = draft.reusable and last
        draft.missing = () if "loss" in marked(draft.store, last, "accepted") else draft.missing


def _current_run(job: Job, draft: Draft) -> Run:
    """A new run, or the last one with tonight's stamps if the results would be the same."""
    active, inputs = ActiveRun(draft, job.compute), inputs_of(job)(job, draft.earlier)
    if (last := draft.reusable) and inputs.is_unchanged_since(last):
        inputs.save_index()
        return inputs.restamped(last)
    record = stages_of(job)(active, inputs)
    settings = job.model_dump(mode="json") | record.resolved | {"job": job.name}
    if last and record.may_repeat(last):
        from orbitlib.store.reuse.repeats import repeats

        if repeats(draft, last):
            tonight: dict[str, Any] = vars(record) | {"settings": settings}
            return replace(last, **{name: tonight[name] for name in STAMPED})
    return publish(active, job, record, settings)


def describe(job: Job) -> str:
    """`--dry-run`: what was found and what would be done, without Ray, Prefect or a write."""
    messages.recipients()
    _check_destination(job)
    _check_settings(job)
    if job.depends_on and not job.store.latest(job.depends_on):
        lines = [f"would take the features of {job.depends_on}, once that has run"]
    else:
        earlier = job.store.runs(job.name)
        earlier[-1:] = [as_last_seen(job.store, run) for run in earlier[-1:]]
        inputs = inputs_of(job)(job, earlier)
        lines = inputs.describe()
        if earlier and not job.recompute and inputs.is_unchanged_since(earlier[-1]):
            lines[-1] = f"would do nothing: run {earlier[-1].run_id} had this input and settings"
    return "\n  ".join([f"Job {job.name} ({job.kind}), into {job.out}:", *lines])


def _check_destination(job: Job) -> None:
    """The store can be written, and the job's name is free for its kind and its jobs file."""
    out = job.store.root
    if out.is_local:
        check_folders(job.store, job.name)
    elif out.info().is_file or not out.bucket.exists():
        raise InputError(f"{out}: no such bucket, or the name is a file's. Change --out.")
    if job.jobs_file:
        check_owner(job.store, job.name, job.jobs_file)
    last = job.store.latest(job.name)
    if last and last.kind != job.kind:
        raise InputError(f'"{job.name}" is a {last.kind} job in {out}. Choose another --job.')


def _check_settings(job: Job) -> None:
    if job.report and Location.of(job.report).is_folder():
        raise InputError(f"{job.report} is a folder. Give --report the name of an HTML file.")
    if job.device == "cuda" and job.compute.address == "local":
        import torch

        if not torch.cuda.is_available():
            raise InputError("--device cuda, but torch finds no GPU here. Use --device cpu.")


@stage
def publish(active: ActiveRun, job: Job, record: RunRecord, settings: dict[str, Any]) -> Run:
    versions = {"orbitlib": orbitlib.__version__, "python": platform.python_version()}
    versions |= {name: importlib.metadata.version(name) for name in _LIBRARIES}
    counts = {name: value for name, value in vars(record).items() if name != "resolved"}
    _log.info("Publishing run %s.", active.draft.run_id)
    return active.draft.publish(
        **counts,
        **active.who_worked(),
        computed=record.rows - record.reused,
        settings=json.dumps(settings, ensure_ascii=False),
        effects=json.dumps(job.effects()),
        versions=json.dumps(versions),
    )


@stage
def judge(job: Job, run: Run) -> Verdict:
    from orbitlib.verdict.night import judge_night

    return judge_night(job.store, run, job.checks or {})
