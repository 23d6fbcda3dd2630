"""The report as one HTML file: words from the template, and data for its own scripts to draw."""

from __future__ import annotations

import json
import logging
import math
from collections import defaultdict
from datetime import UTC, datetime
from importlib.resources import files
from typing import Any

import jinja2
import numpy as np

from orbitlib import __version__
from orbitlib.errors import DamagedFile, InputError
from orbitlib.kinds import KINDS
from orbitlib.locations import Location
from orbitlib.report import findings
from orbitlib.report.allowance import Allowance
from orbitlib.report.history import describe_history
from orbitlib.report.tables import Row, RunTables, section_of
from orbitlib.store.comparison import numerical_settings
from orbitlib.store.layout import Run, Store
from orbitlib.store.publishing import unfinished_runs
from orbitlib.store.query import database, naming_damage
from orbitlib.store.upkeep import faults

_SCRIPTS = (
    *("elements", "tables", "charts", "courses", "scene", "cloud"),
    *("sensitivity", "predictions", "manifolds", "phases", "history", "main"),
)
_LONGEST_SETTING = 300
_log = logging.getLogger("orbitlib")


def write_report(store: Store, output: Location, job: str | None = None) -> None:
    """Write the page for each job's latest run and its history, or for `job` alone."""
    if output.is_folder():
        raise InputError(f"{output}: this is a folder. Give --output the name of an HTML file.")
    unfinished = unfinished_runs(store)
    if job and job not in {run.job for run in unfinished}:
        job = store.find(job).job
    jobs = describe_jobs(store, job)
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
        unfinished=[run for run in unfinished if job in (None, run.job)][-20:],
        style=asset("page.css"),
        script="\n".join(asset(f"{name}.js") for name in _SCRIPTS),
        data=data.replace("<", "\\u003c"),
    )
    output.write(page.encode(errors="backslashreplace"))


def describe_jobs(store: Store, job: str | None = None) -> list[Row]:
    """All that the page says of each job, grouped by kind."""
    runs: dict[str, list[Run]] = defaultdict(list)
    for run in store.runs(job):
        if run.kind in KINDS:
            runs[run.job].append(run)
    order = sorted(runs, key=lambda name: (list(KINDS).index(runs[name][-1].kind), name))
    latest, allowance = [runs[name][-1] for name in order], Allowance.among(len(runs))
    return [
        _describe(store, runs[name], allowance, latest[:index]) for index, name in enumerate(order)
    ]


def _describe(store: Store, runs: list[Run], allowance: Allowance, others: list[Run]) -> Row:
    """A job whose results cannot be read has none, and its `damage` says why."""
    run, section = runs[-1], section_of(runs[-1])
    settings = numerical_settings(run)
    job: Row = {
        "job": run.job,
        "kind": run.kind,
        "title": section.title,
        "run_id": run.run_id,
        "finished": run.finished,
        "checkpoint": run.checkpoint,
        "settings": {name: _brief(value) for name, value in settings.items() if value is not None},
    }
    damage = [str(fault) for fault in faults(store, run)]
    try:
        with naming_damage(store, run.job), database() as connection:
            tables = RunTables(connection, store, run)
            results = section.describe(tables, allowance)
            history = describe_history(tables, runs, allowance)
            answers = list(section.conclude(results))
            if section.rival:
                answers += section.rival(tables, [o for o in others if o.kind == run.kind])
    except DamagedFile as error:
        damage = _few([*damage, str(error)])
        return job | {"findings": [], "results": None, "history": None, "damage": damage}
    if section.tracking:
        answers.append(findings.change_finding(history))
    for step in history["runs"]:
        step["settings"] = {n: list(map(_brief, pair)) for n, pair in step["settings"].items()}
    return job | {
        "findings": [vars(answer) for answer in answers],
        "results": results,
        "history": history,
        "damage": _few(damage + history["damage"]),
    }


def _few(damage: list[str]) -> list[str]:
    """A lost folder is a fault for each of its files."""
    distinct = list(dict.fromkeys(damage))
    more = f"There are {len(distinct) - 3:,} more faults, which `orbit verify` lists."
    return distinct if len(distinct) <= 4 else [*distinct[:3], more]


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
