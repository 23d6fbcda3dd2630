"""A job's verdict: written once beside its run, and read back as it stands on any later night."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from dataclasses import replace
from datetime import datetime
from functools import cache

import pyarrow as pa

from orbitlib.errors import DamagedFile, InputError
from orbitlib.store.checks import run_checks
from orbitlib.store.layout import Run, Store
from orbitlib.store.notes import as_last_seen, is_old_news, mark, marked
from orbitlib.store.parts import read_part, write_part
from orbitlib.store.publishing import unfinished_runs
from orbitlib.store.schemas import SCHEMAS, conform, table_of
from orbitlib.store.upkeep import faults
from orbitlib.verdict.phrases import dated, few, many, sentences
from orbitlib.verdict.run_tables import Row
from orbitlib.verdict.verdict import Finding, Level, Verdict, worst_first

_LASTING = (
    *("overall_accuracy", "weak_classes", "sensitivity", "boundary_link", "doubtful_label"),
    *("status", "tolerance", "closeness", "class_error", "chaos"),
)
"""The topics that say how a run is, and not what it changed. They hold on an unchanged night."""


def judge_night(store: Store, run: Run, checks: Mapping[str, str]) -> Verdict:
    """Write what the job's current run lacks: its `findings`, and then the results of the `checks`
    that are new, edited or could not run. The job must be held."""

    def write(table: str, rows: list[Row]) -> None:
        file = store.folder(table, run.job, run.run_id) / "part-00000.parquet"
        write_part(file, table_of(table, rows))

    def sound(table: str) -> list[Row] | None:
        try:
            return _stored(store, run, table)
        except DamagedFile:
            return None

    before = cache(lambda: _run_before(store, run))
    if not sound("findings"):
        found = _judged(store, run, before())
        write("findings", [vars(each) | {"numbers": json.dumps(each.numbers)} for each in found])
    stored = sound("checks")
    results = {
        check["name"]: check
        for check in stored or ()
        if check["rows"] is not None and check["query"] == checks.get(check["name"], "")
    }
    if due := {name: sql for name, sql in checks.items() if name not in results}:
        results |= {check["name"]: check for check in run_checks(store, run, before(), due)}
    if (tonight := [results[name] for name in checks]) != stored:
        write("checks", tonight)
    return _verdict(store, run)


def _run_before(store: Store, run: Run) -> Run | None:
    """The run to hold this one against, even if `keep` has hidden it.

    Computing the same inputs again must not clear their bad news, so a run that has some for these
    inputs is passed over.
    """
    snapshot = store.snapshot(run.job)
    runs = (*snapshot.runs, *(hidden for hidden, _ in snapshot.pruned))
    earlier = sorted((r for r in runs if r.finished < run.finished), key=lambda r: r.finished)
    for each in reversed(earlier):
        seen = as_last_seen(store, each)
        is_repeated = (seen.fingerprint, seen.input_stamp) == (run.fingerprint, run.input_stamp)
        if not (run.input_stamp and is_repeated and _verdict(store, each).level.is_bad):
            return seen
    return next(reversed(earlier), None)


def _judged(store: Store, run: Run, before: Run | None) -> tuple[Finding, ...]:
    from orbitlib.verdict.findings import findings_of  # an unchanged night needs no statistics

    return worst_first(findings_of(store, run, before))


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
    latest = {run.job: run for run in store.runs(job)}
    for each in latest.keys() - verdicts.keys():
        verdicts[each] = _verdict(store, latest[each])
    return sorted(verdicts.values(), key=lambda verdict: (verdict.level.rank, verdict.job))


def accept_verdict(store: Store, job: str) -> list[Finding]:
    """Acknowledge the job's standing bad news, and return it."""
    (verdict,) = read_verdicts(store, job)
    if verdict.level is Level.FAILED or not verdict.run_id:
        worst = verdict.findings[0]
        raise InputError(
            f"{verdict.job}: {sentences(worst.headline, worst.detail)} A failure cannot be "
            "accepted. Run the job again, or remove it with orbit forget."
        )
    mark(store, store.find(verdict.run_id), "accepted", (each.key for each in verdict.bad_news))
    return verdict.bad_news


def stored_findings(store: Store, run: Run) -> list[Finding]:
    """Empty for a run that was never judged. Raises `DamagedFile`."""
    return [
        Finding(r["topic"], Level(r["level"]), r["headline"], r["detail"], json.loads(r["numbers"]))
        for r in _stored(store, run, "findings") or ()
    ]


def _stored(store: Store, run: Run, table: str) -> list[Row] | None:
    parts = [conform(read_part(part), SCHEMAS[table]) for part in store.parts(table, run)]
    return pa.concat_tables(parts).to_pylist() if parts else None


def _verdict(store: Store, run: Run) -> Verdict:
    """From what its nights stored. A run that has no findings is judged now."""
    try:
        for fault in faults(store, run):
            raise fault
        found = stored_findings(store, run) or list(_judged(store, run, _run_before(store, run)))
        if (checks := _stored(store, run, "checks")) is None:
            not_run = {"passed": False, "rows": None, "example": "The run ended before it."}
            named = (run.settings.get("checks") or {}).items()
            checks = [{"name": name, "query": sql, "ran": None} | not_run for name, sql in named]
    except DamagedFile as error:
        damage = Finding("damage", Level.FAILED, "The results are damaged", str(error))
        return Verdict(run.job, run.run_id, (damage,))
    is_old = is_old_news(store, run)
    found = list(_on_an_unchanged_night(run, found)) if is_old else found
    for check in (check for check in checks if not check["passed"]):
        failed = _failed_check(check)
        found.append(_standing(failed, check["ran"] or run.finished) if is_old else failed)
    if passed := [check["name"] for check in checks if check["passed"]]:
        headline = f"{many(len(passed), 'check')} passed"
        detail = sentences(few([f'"{name}"' for name in passed]))
        found.append(Finding("check", Level.OK, headline, detail, {"names": passed}))
    accepted = marked(store, run, "accepted")
    found = [_accepted(f) if f.level.is_bad and f.key in accepted else f for f in found]
    return Verdict(run.job, run.run_id, worst_first(found))


def _on_an_unchanged_night(run: Run, found: list[Finding]) -> Iterator[Finding]:
    """Bad news stands. Other changes are no longer news, and are only recalled."""
    changes = [f.headline for f in found if f.level is Level.CHANGED and f.topic not in _LASTING]
    detail = sentences(f"That was the night of run {run.run_id}", *changes)
    headline = f"Nothing has changed since {dated(run.finished)}"
    yield Finding("inputs", Level.OK, headline, detail, {"since": run.finished.isoformat()})
    for finding in found:
        if finding.level.is_bad:
            yield _standing(finding, run.finished)
        elif finding.topic in _LASTING:
            yield replace(finding, level=Level.OK)


def _standing(finding: Finding, since: datetime) -> Finding:
    headline = f"{finding.headline} (on {dated(since)})"
    return replace(
        finding, headline=headline, numbers=finding.numbers | {"since": since.isoformat()}
    )


def _accepted(finding: Finding) -> Finding:
    headline, numbers = f"Accepted: {finding.headline}", finding.numbers | {"accepted": True}
    return replace(finding, level=Level.OK, headline=headline, numbers=numbers)


def _failed_check(check: Row) -> Finding:
    name, rows, example = check["name"], check["rows"], check["example"]
    words = f'Check "{name}" could not run', example
    if rows:
        words = f'Check "{name}" failed', f"It found {many(rows, 'row')}, first: {example}"
    numbers = {"name": name, "rows": rows, "query": check["query"]}
    return Finding("check", Level.CHECK_FAILED, *words, numbers)
