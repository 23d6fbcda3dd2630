"""The report as one HTML file: each job's verdict, and then its cards, which Plotly draws."""

from __future__ import annotations

import json
import logging
import math
from collections import defaultdict
from collections.abc import Sequence
from datetime import UTC, datetime
from importlib.resources import files
from typing import Any

import jinja2
import numpy as np
from plotly.offline import get_plotlyjs

from orbitlib import __version__
from orbitlib.errors import DamagedFile, InputError, OrbitError
from orbitlib.files.locations import Location
from orbitlib.report.cards import Limits, key_figures
from orbitlib.report.ensemble import ensemble_cards
from orbitlib.report.fits import fit_cards
from orbitlib.report.history import History
from orbitlib.report.images import image_cards
from orbitlib.store.layout import Run, Store
from orbitlib.store.notes import as_last_seen, read_due
from orbitlib.store.publishing import unfinished_runs
from orbitlib.store.query import database, naming_damage
from orbitlib.store.upkeep import faults
from orbitlib.verdict.night import read_verdicts, stored_findings
from orbitlib.verdict.run_tables import Row, RunTables
from orbitlib.verdict.verdict import Verdict

_SECTIONS = {
    "lyapunov": ("Lyapunov exponents", image_cards),
    "fit": ("Orbit manifold", fit_cards),
    "ensemble": ("Random networks", ensemble_cards),
}
"""By kind of job, a title and its cards. Any other kind has only its count of rows."""
_log = logging.getLogger("orbitlib")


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
        jobs = _sections(store, job, verdicts)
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
    cards = {entry["run"].job: entry["cards"] for entry in jobs}
    data = json.dumps(_plain(cards), separators=(",", ":"), allow_nan=False)
    page = environment.from_string(asset("page.html")).render(
        store=store.root,
        written=datetime.now(UTC),
        version=__version__,
        jobs=jobs,
        verdicts=verdicts,
        running=[run for run in running if job in (None, run.job)],
        due=due,
        style=asset("page.css"),
        plotly=get_plotlyjs() if jobs else "",
        script=asset("page.js"),
        # "<" is the only character with which data could end its script element.
        data=data.replace("<", "\\u003c"),
    )
    output.write(page.encode(errors="backslashreplace"))


def _sections(store: Store, job: str | None, verdicts: list[Verdict]) -> list[Row]:
    """In the order of the verdicts, for the jobs that have a finished run."""
    runs: dict[str, list[Run]] = defaultdict(list)
    for run in store.runs(job):
        runs[run.job].append(run)
    limits = Limits.among(len(runs))
    return [_section(store, runs[v.job], v, limits) for v in verdicts if v.job in runs]


def _section(store: Store, runs: list[Run], verdict: Verdict, limits: Limits) -> Row:
    """A job whose results cannot be read has no cards, and its `damage` says why."""
    run, cards = as_last_seen(store, runs[-1]), []
    title, own_cards = _SECTIONS.get(run.kind, (run.kind, None))
    damage = [str(fault) for fault in faults(store, run)]
    try:
        with naming_damage(store, run.job), database() as connection:
            tables = RunTables(connection, store, run)
            findings = verdict.findings if verdict.run_id else stored_findings(store, run)
            own = (
                own_cards(tables, findings, limits)
                if own_cards
                else [key_figures({"Rows": run.rows})]
            )
            history = History(tables, [each for each in runs if each.kind == run.kind], limits)
            cards = [*history.changes(), *own, *history.past()]
            damage += history.damage
    except DamagedFile as error:
        damage.append(str(error))
    told = {finding.detail for finding in verdict.findings}
    damage = [fault for fault in damage if fault not in told]
    return {"run": run, "title": title, "cards": cards, "damage": _few(damage)}


def _few(damage: list[str]) -> list[str]:
    """The first few faults, since a lost folder has one for each of its files."""
    distinct = list(dict.fromkeys(damage))
    more = f"There are {len(distinct) - 3:,} more faults, which `orbit verify` lists."
    return distinct if len(distinct) <= 4 else [*distinct[:3], more]


def _plain(value: Any) -> Any:
    """What JSON can hold, in few digits: null for a number that is not finite."""
    match value:
        case float() if not math.isfinite(value):
            return None
        case float():  # a place on a map needs more than six digits
            return round(value, 3) if abs(value) >= 1000 else float(f"{value:.6g}")
        case dict():
            return {key: _plain(entry) for key, entry in value.items()}
        case np.ndarray():
            return _plain(value.tolist()) if value.dtype.kind == "f" else value.tolist()
        case list() | tuple():
            return [_plain(entry) for entry in value]
    return value
