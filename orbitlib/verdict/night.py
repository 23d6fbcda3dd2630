"""Judge a job's night, keep the result beside its run, and read the verdict back."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

import pyarrow as pa

from orbitlib.errors import DamagedFile
from orbitlib.store.checks import run_checks
from orbitlib.store.layout import Run, Store
from orbitlib.store.missing import SERIOUS, MissingInputs, unexpired
from orbitlib.store.notes import last_unchanged
from orbitlib.store.parts import read_part, write_part
from orbitlib.store.publishing import unfinished_runs
from orbitlib.store.query import database, naming_damage
from orbitlib.store.schemas import table_of
from orbitlib.store.upkeep import faults
from orbitlib.verdict.chaos import describe_sweep
from orbitlib.verdict.comparison import pair_images
from orbitlib.verdict.files import changed_rejects
from orbitlib.verdict.fits import describe_fit, error_findings, fit_findings
from orbitlib.verdict.images import describe_images, overall_accuracy
from orbitlib.verdict.phrases import NAMED, few, many, name, sentences
from orbitlib.verdict.regressions import image_findings
from orbitlib.verdict.run_tables import Row, RunTables, changed_settings
from orbitlib.verdict.verdict import Finding, Level, Verdict, worst_first

_DESCRIBE = {"lyapunov": describe_images, "fit": describe_fit, "ensemble": describe_sweep}
"""By kind of job, the findings of a run that need no other run."""
_OWN_TOPICS = (
    *("weak_classes", "sensitivity", "boundary_link", "doubtful_label"),
    *("closeness", "class_error", "chaos"),
)
"""The topics of those findings."""
_CLASSES = {"lyapunov": "lyapunov_classes", "fit": "point_classes"}


def judge_night(store: Store, run: Run, before: Run | None, checks: Mapping[str, str]) -> Verdict:
    """Write the run's `findings`, and then its `checks`, which may query those.

    The job is still held, so the files of the run `before` are there even if `keep` has hidden it.
    """

    def write(table: str, rows: list[Row]) -> None:
        file = store.folder(table, run.job, run.run_id) / "part-00000.parquet"
        write_part(file, table_of(table, rows))

    found = worst_first(_findings(store, run, before))
    write("findings", [vars(each) | {"numbers": json.dumps(each.numbers)} for each in found])
    write("checks", run_checks(store, run, before, checks))
    return _verdict(store, run, before)


def read_verdicts(store: Store, job: str | None = None) -> list[Verdict]:
    """On each job's last night, the worst first."""
    unfinished = sorted(unfinished_runs(store), key=lambda run: run.started)
    if job and job not in {run.job for run in unfinished}:
        job = store.find(job).job
    verdicts = {
        run.job: Verdict.of_failure(run.job, run.error)
        for run in unfinished
        if run.state != "running" and job in (None, run.job)
    }
    latest: dict[str, tuple[Run, Run | None]] = {}
    for run in store.runs(job):
        latest[run.job] = run, latest[run.job][0] if run.job in latest else None
    for each in latest.keys() - verdicts.keys():
        verdicts[each] = _verdict(store, *latest[each])
    return sorted(verdicts.values(), key=lambda verdict: (verdict.level.rank, verdict.job))


def stored_findings(store: Store, run: Run) -> list[Finding]:
    """Empty for a run that was never judged. Raises `DamagedFile`."""
    return [
        Finding(r["topic"], Level(r["level"]), r["headline"], r["detail"], json.loads(r["numbers"]))
        for r in _stored(store, run, "findings") or ()
    ]


def _stored(store: Store, run: Run, table: str) -> list[Row] | None:
    parts = store.parts(table, run)
    return pa.concat_tables(map(read_part, parts)).to_pylist() if parts else None


def _verdict(store: Store, run: Run, before: Run | None) -> Verdict:
    """From what its night stored. A run that has no findings is judged now."""
    try:
        for fault in faults(store, run):
            raise fault
        found = stored_findings(store, run) or list(_findings(store, run, before))
        if (checks := _stored(store, run, "checks")) is None:
            not_run = {"passed": False, "rows": None, "example": "The run ended before it."}
            checks = [{"name": name} | not_run for name in run.settings.get("checks") or ()]
        found += _check_findings(checks)
    except DamagedFile as error:
        found = [Finding("damage", Level.FAILED, "The results are damaged", str(error))]
    return Verdict(run.job, run.run_id, worst_first(found))


def _check_findings(checks: list[Row]) -> Iterator[Finding]:
    for check in (check for check in checks if not check["passed"]):
        name, rows, example = check["name"], check["rows"], check["example"]
        words = f'Check "{name}" could not run', example
        if rows:
            words = f'Check "{name}" failed', f"It found {many(rows, 'row')}, first: {example}"
        yield Finding("check", Level.CHECK_FAILED, *words, {"name": name, "rows": rows})
    if passed := [check["name"] for check in checks if check["passed"]]:
        headline = f"{many(len(passed), 'check')} passed"
        detail = sentences(few([f'"{name}"' for name in passed]))
        yield Finding("check", Level.OK, headline, detail, {"names": passed})


def _findings(store: Store, run: Run, before: Run | None) -> Iterator[Finding]:
    """All but the checks. Of one level, those that come first here are shown first."""
    losses = run.missing
    if unchanged := last_unchanged(store, run):
        before, losses = run, unexpired(losses, unchanged)
    yield from _losses(losses)
    with database("1GB") as connection:
        tables = RunTables(connection, store, run)
        try:
            with naming_damage(store, run.job):
                yield from fit_findings(tables, before) if run.kind == "fit" else ()
                yield from _changes(tables, before)
                yield from _rejects(tables, before)
        except DamagedFile as error:
            yield Finding("inputs", Level.CHANGED, "The run before cannot be compared", str(error))
        with naming_damage(store, run.job):
            yield from overall_accuracy(tables) if run.kind == "lyapunov" else ()
            yield from _own_findings(tables, before)


def _own_findings(tables: RunTables, before: Run | None) -> Iterable[Finding]:
    """A night that has the rows of the run before takes that run's, and so reads none."""
    if before and _has_same_rows(tables.run, before):
        with contextlib.suppress(DamagedFile):
            found = stored_findings(tables.store, before)
            if kept := [each for each in found if each.topic in _OWN_TOPICS]:
                return kept
    describe = _DESCRIBE.get(tables.run.kind)
    return describe(tables) if describe else ()


def _losses(losses: Sequence[MissingInputs]) -> Iterator[Finding]:
    """For each kind of input, the largest."""
    ranked = sorted((loss for loss in losses if loss.lost), key=lambda loss: loss.share)
    for loss in {loss.unit: loss for loss in ranked}.values():
        is_bad = loss.share > SERIOUS and not loss.accepted
        advice = "If that is meant, run once with --accept-loss" * is_bad
        yield Finding(
            "loss",
            Level.REGRESSED if is_bad else Level.CHANGED,
            f"The job has lost {loss.lost:,} of {many(loss.had, loss.unit)}",
            sentences(
                f"That is {loss.share:.1%} of those in run {loss.run_id}",
                "The loss is accepted" if loss.accepted else advice,
            ),
            {"unit": loss.unit, "lost": loss.lost, "had": loss.had, "run_id": loss.run_id},
        )


def _changes(tables: RunTables, before: Run | None) -> Iterator[Finding]:
    run = tables.run
    if before and _has_same_rows(run, before):
        yield Finding("inputs", Level.OK, "Nothing has changed", f"Since run {before.run_id}.")
        return
    if not before and (series := run.settings.get("checkpoints") or [])[1:]:
        before = replace(run, checkpoint=series[-2]["name"])
    if not before:
        yield Finding("inputs", Level.OK, "There is no earlier run to compare with")
        return
    yield from _vanished_classes(tables, before)
    settings, numbers = changed_settings(before, run), {}
    rows = many(run.rows or 0, "point" if run.kind == "fit" else "row")
    news = [f"it ran again, on {rows}"]
    if run.rows != before.rows:
        news = [f"it has {rows}, where it had {before.rows or 0:,}"]
    elif run.release != before.release and run.input_stamp == before.input_stamp:
        news = []
    if run.kind == "lyapunov":
        images = pair_images(tables, before)
        yield from image_findings(tables, images)
        settings, numbers = images.settings, {"new": images.only_second, "gone": images.only_first}
        news = [f"{many(count, 'image')} {word}" for word, count in numbers.items() if count]
        old, new = (
            {c.get("sha256") for c in r.settings.get("checkpoints") or ()} for r in (before, run)
        )
        news += [f"{many(len(new - old), 'checkpoint')} new"] if new - old else []
    elif run.kind == "fit":
        yield from error_findings(tables, before)
    news += [f"settings changed: {few(list(settings))}"] if settings else []
    headline = "; ".join(news) or (
        "the images' contents and the settings are the same"
        if run.kind == "lyapunov"
        else f"release {run.release} computed it again, and its inputs are the same"
    )
    since = f"Since run {before.run_id}" + (f", {before.checkpoint}" if before.checkpoint else "")
    if before.run_id == run.run_id:
        headline = "the last checkpoint is compared with the one before"
        since = f"From {before.checkpoint} to {run.checkpoint}"
    yield Finding(
        "inputs",
        Level.CHANGED if news else Level.OK,
        headline[0].upper() + headline[1:],
        sentences(since),
        {**numbers, "settings": list(settings)},
    )


def _vanished_classes(tables: RunTables, before: Run) -> Iterator[Finding]:
    if table := _CLASSES.get(tables.run.kind):
        sql = f"SELECT label FROM {table} ORDER BY label"
        old, new = (tables.of(run).use(table).columns(sql)["label"] for run in (before, tables.run))
        if gone := sorted(set(old) - set(new), key=name):
            headline = f"{many(len(gone), 'class')} vanished: {few(list(map(name, gone)))}"
            yield Finding("classes", Level.CHANGED, headline, numbers={"labels": gone})


def _has_same_rows(run: Run, before: Run) -> bool:
    """Told without reading any: a part of images is named after all that decides its rows."""
    if run.kind == "fit" and run.fingerprint and run.computed == 0:
        return run.fingerprint == before.fingerprint
    new, old = (
        {part.name for part in each.manifest or () if part.table == "lyapunov"}
        for each in (run, before)
    )
    return run == before or (run.computed == 0 and bool(new) and new == old)


def _rejects(tables: RunTables, before: Run | None) -> Iterator[Finding]:
    if not tables.run.rejected:
        return
    found = changed_rejects(tables, before, NAMED)
    headline = f"{many(tables.run.rejected, 'input')} rejected, {found.new or 'none'} of them new"
    each = [f"{reject['source']} ({reject['reason']})" for reject in found.listed]
    numbers = {"rejected": tables.run.rejected, "new": found.new}
    level = Level.CHANGED if found.new else Level.OK
    yield Finding("rejects", level, headline, sentences(few(each, found.new)), numbers)
