"""All that is found of a run, by itself and against the run before."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from orbitlib.errors import DamagedFile
from orbitlib.store.layout import Run, Store
from orbitlib.store.missing import AREA, SERIOUS, MissingInputs
from orbitlib.store.query import database, naming_damage
from orbitlib.verdict.chaos import describe_sweep
from orbitlib.verdict.comparison import pair_images
from orbitlib.verdict.files import changed_rejects
from orbitlib.verdict.fits import describe_fit, error_findings, fit_findings
from orbitlib.verdict.images import describe_images
from orbitlib.verdict.phrases import NAMED, few, many, name, sentences
from orbitlib.verdict.regressions import image_findings
from orbitlib.verdict.run_tables import RunTables, changed_settings
from orbitlib.verdict.verdict import Finding, Level

_DESCRIBE = {"lyapunov": describe_images, "fit": describe_fit, "ensemble": describe_sweep}
"""By kind of job, the findings of a run that need no other run."""
_RAGGED_EDGE = 0.01
"""The share of its area by which two scans of one site may differ without that being news."""
_CLASSES = {"lyapunov": "lyapunov_classes", "fit": "point_classes"}


def findings_of(store: Store, run: Run, before: Run | None) -> Iterator[Finding]:
    """All but the checks. Of one level, those that come first here are shown first."""
    yield from _losses(run.missing)
    if nodes := run.lost_nodes:
        headline = f"The run lost {many(len(nodes), 'node')}, and others did the work"
        yield Finding("nodes", Level.CHANGED, headline, sentences(few(nodes)), {"nodes": nodes})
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
            yield from _DESCRIBE[run.kind](tables) if run.kind in _DESCRIBE else ()


def _losses(losses: Sequence[MissingInputs]) -> Iterator[Finding]:
    """For each kind of input, the largest."""
    told = (loss for loss in losses if loss.share > (_RAGGED_EDGE if loss.unit == AREA else 0))
    ranked = sorted(told, key=lambda loss: loss.share)
    for loss in {loss.unit: loss for loss in ranked}.values():
        is_bad = loss.share > SERIOUS and not loss.accepted
        advice = "If that is meant, run orbit accept" * is_bad
        lost = f"{loss.lost:,} of {many(loss.had, loss.unit)}"
        against = f"That is {loss.share:.1%} of those in run {loss.run_id}"
        if loss.unit == AREA:
            lost, against = f"{loss.share:.0%} of its area", f"Run {loss.run_id} covered it"
        yield Finding(
            "loss",
            Level.REGRESSED if is_bad else Level.CHANGED,
            f"The job has lost {lost}",
            sentences(against, "The loss is accepted" if loss.accepted else advice),
            {"unit": loss.unit, "lost": loss.lost, "had": loss.had, "run_id": loss.run_id},
        )


def _changes(tables: RunTables, before: Run | None) -> Iterator[Finding]:
    run = tables.run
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
        noun = "sampled image" if run.left_out else "image"
        counts = numbers | {"relabelled": images.relabelled}
        news = [f"{many(count, noun)} {word}" for word, count in counts.items() if count]
        old, new = (
            {c.get("sha256") for c in r.settings.get("checkpoints") or ()} for r in (before, run)
        )
        news += [f"{many(len(new - old), 'checkpoint')} new"] if new - old else []
    elif run.kind == "fit":
        has_moved = bool(tables.use("volumes").rows("SELECT 1 FROM volumes WHERE regions > 0"))
        yield from error_findings(tables, before, has_moved)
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


def _rejects(tables: RunTables, before: Run | None) -> Iterator[Finding]:
    if not tables.run.rejected:
        return
    found = changed_rejects(tables, before, NAMED)
    headline = f"{many(tables.run.rejected, 'input')} rejected, {found.new or 'none'} of them new"
    each = [f"{reject['source']} ({reject['reason']})" for reject in found.listed]
    numbers = {"rejected": tables.run.rejected, "new": found.new}
    level = Level.CHANGED if found.new else Level.OK
    yield Finding("rejects", level, headline, sentences(few(each, found.new)), numbers)
