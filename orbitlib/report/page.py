"""The report as one HTML file: words from the template, and data for its own scripts to draw."""

from __future__ import annotations

import json
import logging
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import is_dataclass, replace
from datetime import UTC, datetime
from importlib.resources import files
from typing import Any

import jinja2
import numpy as np

from orbitlib import __version__
from orbitlib.errors import DamagedFile, InputError, OrbitError
from orbitlib.files.locations import Location
from orbitlib.report.answers import Answer
from orbitlib.report.answers.ensemble import chaos_answer
from orbitlib.report.answers.fit import fit_answers, movement_answers
from orbitlib.report.answers.history import change_answer
from orbitlib.report.answers.lyapunov import comparison_answer, lyapunov_answers
from orbitlib.report.fit import describe_fit
from orbitlib.report.history import describe_history
from orbitlib.report.limits import Limits
from orbitlib.report.lyapunov import describe_lyapunov
from orbitlib.store.layout import Run, Store
from orbitlib.store.notes import last_unchanged, read_due
from orbitlib.store.publishing import unfinished_runs
from orbitlib.store.query import database, naming_damage
from orbitlib.store.upkeep import faults
from orbitlib.verdict.chaos import find_chaos
from orbitlib.verdict.fit_quality import find_fit_quality
from orbitlib.verdict.history import TRACKING, find_history
from orbitlib.verdict.night import read_verdicts
from orbitlib.verdict.phrases import many
from orbitlib.verdict.run_tables import Row, RunTables
from orbitlib.verdict.sensitivity import compare_models, find_sensitivity
from orbitlib.verdict.settings import numerical_settings
from orbitlib.verdict.surfaces import stored_movement
from orbitlib.verdict.verdict import Verdict

_SCRIPTS = (
    *("elements", "tables", "charts", "class_curves", "scene", "cloud"),
    *("sensitivity", "predictions", "manifolds", "terrain", "ensemble", "history", "main"),
)
_MOST_RUNS = 400
_LONGEST_SETTING = 300
_log = logging.getLogger("orbitlib")

_Section = tuple[Row, list[Answer]]
"""The data that a job's charts are drawn from, and its answers."""


def _lyapunov(tables: RunTables, limits: Limits, others: list[Run]) -> _Section:
    found = find_sensitivity(tables)
    data = describe_lyapunov(tables, found, limits)
    answers = list(lyapunov_answers(found, data, tables.run))
    if others and (comparison := compare_models(tables, others)):
        baseline, findings = comparison
        answer = comparison_answer(f"How does it differ from {baseline.job}?", findings)
        answers.append(replace(answer, tone="plain"))  # neither job need be the better one
    return data, answers


def _fit(tables: RunTables, limits: Limits, others: list[Run]) -> _Section:
    found = find_fit_quality(tables)
    data = describe_fit(tables, found, limits)
    moved = stored_movement(tables) if data["terrain"] and data["terrain"]["change"] else ()
    return data, [*movement_answers(moved), *fit_answers(found, data)]


def _ensemble(tables: RunTables, limits: Limits, others: list[Run]) -> _Section:
    diagrams = find_chaos(tables)
    return {"diagrams": diagrams}, [chaos_answer(diagram) for diagram in diagrams]


def _other(tables: RunTables, limits: Limits, others: list[Run]) -> _Section:
    rows = many(tables.run.rows or 0, "row")
    return {}, [Answer("What did it store?", rows, "orbit query reads its tables.")]


_SECTIONS: dict[str, tuple[str, Callable[[RunTables, Limits, list[Run]], _Section]]] = {
    "lyapunov": ("Lyapunov exponents", _lyapunov),
    "fit": ("Orbit manifold", _fit),
    "ensemble": ("Random networks", _ensemble),
}
"""By kind, in the page's order, a title and a section. A kind that is not here gets `_other`."""


def write_report(
    store: Store, output: Location, job: str | None = None, failed: Sequence[Verdict] = ()
) -> None:
    """Write the page for each job's latest run and its history, or for `job` alone.

    The `failed` verdicts are tonight's. They replace the old page even if the store cannot be read.
    """
    if output.is_folder():
        raise InputError(f"{output}: this is a folder. Give --output the name of an HTML file.")
    try:
        known = {verdict.job for verdict in failed}
        verdicts = [*failed, *(v for v in read_verdicts(store, job) if v.job not in known)]
        verdicts.sort(key=lambda verdict: (verdict.level.rank, verdict.job))
        job = verdicts[0].job if job and verdicts else job
        jobs = describe_jobs(store, job, {verdict.job: verdict for verdict in verdicts})
        running = [r for r in unfinished_runs(store) if r.state == "running"]
        due = [each for each in read_due(store) if not job or job in each.jobs]
    except (OrbitError, OSError):
        if not failed:
            raise
        verdicts, jobs, running, due = list(failed), [], [], []
    for fault in (fault for entry in jobs for fault in entry["damage"]):
        _log.warning("%s", fault)
    assets = files("orbitlib.report") / "assets"

    def asset(name: str) -> str:
        return (assets / name).read_text("utf-8")

    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined)
    # "<" is the only character with which data could end its script element.
    data = json.dumps(_plain(jobs), separators=(",", ":"), allow_nan=False, default=str)
    page = environment.from_string(asset("page.html")).render(
        store=store.root,
        written=datetime.now(UTC),
        version=__version__,
        jobs=jobs,
        verdicts=verdicts,
        running=[run for run in running if job in (None, run.job)],
        due=due,
        style=asset("page.css"),
        script="\n".join(asset(f"{name}.js") for name in _SCRIPTS),
        data=data.replace("<", "\\u003c"),
    )
    output.write(page.encode(errors="backslashreplace"))


def describe_jobs(store: Store, job: str | None, verdicts: dict[str, Verdict]) -> list[Row]:
    """All that the page says of each job, grouped by kind."""
    runs: dict[str, list[Run]] = defaultdict(list)
    for run in store.runs(job):
        runs[run.job].append(run)
    places = {kind: place for place, kind in enumerate(_SECTIONS)}
    latest = [runs[name][-1] for name in sorted(runs.keys() & verdicts.keys())]
    latest.sort(key=lambda run: places.get(run.kind, len(places)))
    limits = Limits.among(len(latest))
    return [
        _describe(store, runs[run.job], verdicts[run.job], limits, latest[:n])
        for n, run in enumerate(latest)
    ]


def _describe(
    store: Store, runs: list[Run], verdict: Verdict, limits: Limits, others: list[Run]
) -> Row:
    """`others` are the latest runs of the jobs above it on the page.

    A job whose results cannot be read has none, and its `damage` says why.
    """
    run = runs[-1]
    runs, others = ([each for each in some if each.kind == run.kind] for some in (runs, others))
    title, section = _SECTIONS.get(run.kind, (run.kind, _other))
    settings = numerical_settings(run)
    job: Row = {
        "job": run.job,
        "kind": run.kind,
        "title": title,
        "run_id": run.run_id,
        "finished": run.finished,
        "checkpoint": run.checkpoint,
        "settings": {name: _brief(value) for name, value in settings.items() if value is not None},
    }
    damage = [str(fault) for fault in faults(store, run)]
    try:
        with naming_damage(store, run.job), database() as connection:
            tables = RunTables(connection, store, run)
            results, answers = section(tables, limits, others)
            recent = runs[-min(_MOST_RUNS, limits.classes) :]
            found = find_history(tables, recent, limits.classes // 2)
            history = describe_history(tables, found, len(runs), limits)
    except DamagedFile as error:
        damage = _few([*damage, str(error)])
        return job | {"findings": [], "results": None, "history": None, "damage": damage}
    if unchanged := last_unchanged(store, run):  # the run's changes are an earlier night's
        history["changes"] = None
    if unchanged or run.kind in TRACKING:
        answers.append(change_answer(found, unchanged, verdict))
    for step in history["runs"]:
        step["settings"] = {n: list(map(_brief, pair)) for n, pair in step["settings"].items()}
    damage = _few([*damage, *found.damage])
    return job | {"findings": answers, "results": results, "history": history, "damage": damage}


def _few(damage: list[str]) -> list[str]:
    """The first few faults, since a lost folder has one for each of its files."""
    distinct = list(dict.fromkeys(damage))
    more = f"There are {len(distinct) - 3:,} more faults, which `orbit verify` lists."
    return distinct if len(distinct) <= 4 else [*distinct[:3], more]


def _brief(setting: Any) -> str:
    """As text, cut short: a setting may list thousands of files."""
    text = setting if isinstance(setting, str) else json.dumps(setting, ensure_ascii=False)
    return text if len(text) <= _LONGEST_SETTING else text[:_LONGEST_SETTING] + "…"


def _plain(value: Any) -> Any:
    """What JSON can hold: six significant digits, and null for a number that is not finite."""
    match value:
        case float():
            return float(f"{value:.6g}") if math.isfinite(value) else None
        case dict():
            return {key: _plain(entry) for key, entry in value.items()}
        case np.ndarray():
            return _plain(value.tolist()) if value.dtype.kind == "f" else value.tolist()
        case list() | tuple():
            return [_plain(entry) for entry in value]
        case datetime():
            return f"{value.astimezone(UTC):%Y-%m-%d %H:%M}"
    return _plain(vars(value)) if is_dataclass(value) else value
