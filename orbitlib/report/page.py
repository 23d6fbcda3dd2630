"""The report as one HTML file: words from the template, and data for its own scripts to draw."""

from __future__ import annotations

import json
import math
from collections import defaultdict
from datetime import UTC, datetime
from importlib.resources import files
from typing import Any

import jinja2
import numpy as np

from orbitlib import __version__
from orbitlib.errors import InputError
from orbitlib.locations import Location
from orbitlib.report import findings
from orbitlib.report.allowance import Allowance
from orbitlib.report.history import describe_history
from orbitlib.report.manifolds import describe_manifolds
from orbitlib.report.phases import describe_phases
from orbitlib.report.sensitivity import describe_sensitivity
from orbitlib.report.tables import Row, RunTables
from orbitlib.store.comparison import numerical_settings
from orbitlib.store.layout import Run, Store
from orbitlib.store.publishing import unfinished_runs
from orbitlib.store.query import database

_KINDS = {
    "lyapunov": ("Lyapunov exponents", describe_sensitivity, findings.sensitivity_findings),
    "fit": ("Orbit manifold", describe_manifolds, findings.manifold_findings),
    "ensemble": ("Random networks", describe_phases, findings.phase_findings),
}
_SCRIPTS = "elements charts cloud sensitivity manifolds phases history main"
_LONGEST_SETTING = 300


def write_report(store: Store, output: Location, job: str | None = None) -> None:
    """Write the page for each job's latest run and its history, or for `job` alone."""
    if output.is_folder():
        raise InputError(f"{output}: this is a folder. Give --output the name of an HTML file.")
    unfinished = unfinished_runs(store)
    if job and job not in {run.job for run in unfinished}:
        job = store.find(job).job
    jobs = describe_jobs(store, job)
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
        unfinished=[run for run in unfinished if job in (None, run.job)][-20:],
        style=asset("page.css"),
        script="\n".join(asset(f"{name}.js") for name in _SCRIPTS.split()),
        data=data.replace("<", "\\u003c"),
    )
    output.write(page.encode(errors="backslashreplace"))


def describe_jobs(store: Store, job: str | None = None) -> list[Row]:
    """All that the page says of each job, grouped by kind."""
    runs: dict[str, list[Run]] = defaultdict(list)
    for run in store.runs(job):
        if run.kind in _KINDS:
            runs[run.job].append(run)
    order = sorted(runs, key=lambda name: (list(_KINDS).index(runs[name][-1].kind), name))
    return [_describe(store, runs[name], Allowance.among(len(runs))) for name in order]


def _describe(store: Store, runs: list[Run], allowance: Allowance) -> Row:
    run = runs[-1]
    title, describe, conclude = _KINDS[run.kind]
    with database() as connection:
        tables = RunTables(connection, store, run)
        results = describe(tables, allowance)
        history = describe_history(tables, runs, allowance)
    answers = list(conclude(results))
    if run.kind != "ensemble":
        answers.append(findings.change_finding(history))
    for step in history["runs"]:
        step["settings"] = {n: list(map(_brief, pair)) for n, pair in step["settings"].items()}
    settings = numerical_settings(run)
    return {
        "job": run.job,
        "kind": run.kind,
        "title": title,
        "run_id": run.run_id,
        "finished": run.finished,
        "settings": {name: _brief(value) for name, value in settings.items() if value is not None},
        "findings": [vars(answer) for answer in answers],
        "results": results,
        "history": history,
    }


def _brief(setting: Any) -> str:
    """A setting may list thousands of files."""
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
    return value
