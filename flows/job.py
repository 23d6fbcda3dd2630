"""The life of a job, whatever its kind."""

from __future__ import annotations

import contextlib
import importlib.metadata
import json
import logging
import os
import platform
import sys
from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime
from pathlib import Path

import orbitlib
from flows import console, messages
from orbitlib.errors import CheckFailed, InputError, OrbitError, naming_own_code
from orbitlib.files.locations import Location
from orbitlib.report.verdicts import title
from orbitlib.settings import Effect
from orbitlib.store.layout import Run
from orbitlib.store.notes import Due, note_due, note_unchanged
from orbitlib.store.publishing import open_run, record_failure
from orbitlib.verdict.verdict import Level, Verdict
from tasks.cluster.connection import ray_scope
from tasks.job import GuardedJob, Job
from tasks.kinds import inputs_of, stages_of
from tasks.runs import ActiveRun, RunRecord, stage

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
    """Do the job's night, and tell of it however it ends. A failure is then raised."""
    recipients = messages.recipients()
    try:
        run, verdict = _night(job)
    except BaseException as error:
        verdict = Verdict.of_failure(job.name, str(error) if isinstance(error, Exception) else "")
        messages.send(recipients, verdict, job.out)
        _report_failures(job, [verdict])
        raise
    try:
        _report(job)
    finally:
        messages.send(recipients, verdict, job.out)
    console.print_run(job.store, job.summary, run)
    console.print_findings(title(verdict), verdict.findings)
    return verdict


def record_failures(failures: Sequence[tuple[Job, str]], since: datetime | None) -> None:
    """Of jobs that never began, or whose runs `since` that time were cut off, each with its cause.
    Each of their reports is written once."""
    for job, cause in failures:
        with contextlib.suppress(OrbitError, OSError):  # the page tells of it all the same
            _check_destination(job)
            record_failure(job.store, job.name, job.kind, cause, since)
    for last in {(job.out, job.report): job for job, _ in failures}.values():
        own = (Verdict.of_failure(j.name, cause) for j, cause in failures if j.out == last.out)
        _report_failures(last, list(own))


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


def _night(job: Job) -> tuple[Run, Verdict]:
    """Lock, inspect, run unless nothing has changed, publish, and judge.

    `open_run` records any failure from the inspection on, and keeps finished work for a rerun.
    """
    _check_destination(job)
    with (
        contextlib.redirect_stdout(sys.stderr),  # Ray prints its news of lost nodes
        open_run(
            job.store, job.name, job.kind, job.keep, job.grace, job.recompute, bool(job.job)
        ) as draft,
        naming_own_code(),
    ):
        _check_settings(job)
        active, inputs = ActiveRun(draft, job.compute), inputs_of(job)(job, draft.earlier)
        last = draft.reusable
        is_accepting = bool(draft.missing) and isinstance(job, GuardedJob) and job.accept_loss
        if last and not is_accepting and inputs.is_unchanged_since(last):
            _log.info("Nothing has changed since run %s.", last.run_id)
            inputs.save_index()
            run = _repeat(active, job, last)
        else:
            run = publish(active, job, stages_of(job)(active, inputs))
        before = next((each for each in draft.earlier[::-1] if each.run_id != run.run_id), None)
        return run, judge(job, run, before)


def describe(job: Job) -> str:
    """`--dry-run`: what was found and what would be done, without Ray, Prefect or a write."""
    messages.recipients()
    _check_destination(job)
    _check_settings(job)
    if job.depends_on and not job.store.latest(job.depends_on):
        lines = [f"would take the features of {job.depends_on}, once that has run"]
    else:
        inputs = inputs_of(job)(job, earlier := job.store.runs(job.name))
        lines = inputs.describe()
        if earlier and not job.recompute and inputs.is_unchanged_since(earlier[-1]):
            lines[-1] = f"would do nothing: run {earlier[-1].run_id} had this input and settings"
    return "\n  ".join([f"Job {job.name} ({job.kind}), into {job.out}:", *lines])


def _check_destination(job: Job) -> None:
    """The store can be written, and the job's name is free for its kind."""
    out = job.store.root
    if out.is_local:
        nearest = next(path for path in (Path(out.path), *Path(out.path).parents) if path.exists())
        if not nearest.is_dir() or not os.access(nearest, os.W_OK):
            raise InputError(f"{out}: {nearest} is not a folder that can be written. Change --out.")
    elif out.info().is_file or not out.bucket.exists():
        raise InputError(f"{out}: no such bucket, or the name is a file's. Change --out.")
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
def publish(active: ActiveRun, job: Job, record: RunRecord) -> Run:
    versions = {"orbitlib": orbitlib.__version__, "python": platform.python_version()}
    versions |= {name: importlib.metadata.version(name) for name in _LIBRARIES}
    counts = {name: value for name, value in vars(record).items() if name != "resolved"}
    settings = job.model_dump(mode="json") | record.resolved | {"job": job.name}
    _log.info("Publishing run %s.", active.draft.run_id)
    return active.draft.publish(
        **counts,
        **active.who_worked(),
        computed=record.rows - record.reused,
        settings=json.dumps(settings, ensure_ascii=False),
        effects=json.dumps(job.effects()),
        versions=json.dumps(versions),
    )


def _repeat(active: ActiveRun, job: Job, last: Run) -> Run:
    if not job.publishes_unchanged:
        note_unchanged(job.store, last)
        return last
    active.draft.link_all(last)
    resolved = last.settings | job.with_effect(Effect.OPERATIONAL)
    return publish(active, job, RunRecord.repeating(last, resolved=resolved))


@stage
def judge(job: Job, run: Run, before: Run | None) -> Verdict:
    from orbitlib.verdict.night import judge_night

    return judge_night(job.store, run, before, job.checks or {})


def _report(job: Job, failed: Sequence[Verdict] = ()) -> None:
    if job.report and (Location.of(job.report).exists() or job.store.root.exists()):
        from orbitlib.report import write_report

        write_report(job.store, Location.of(job.report), failed=failed)
        _log.info("Report: %s", job.report)


def _report_failures(job: Job, failed: Sequence[Verdict]) -> None:
    try:
        _report(job, failed)
    except Exception as second:  # it must not hide the run's own error
        _log.warning("The report was not written: %s", second)
