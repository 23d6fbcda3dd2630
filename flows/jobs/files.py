"""JOBS.toml: several named jobs, what they share, and when they run."""

from __future__ import annotations

import graphlib
import posixpath
import re
import tomllib
import zoneinfo
from itertools import accumulate
from typing import Annotated, Any

from pydantic import Field, field_validator

from flows.jobs.settings import KINDS, ONE_ORBIT, AnyJob, Settings, parse, unknown_key
from orbitlib.errors import InputError
from orbitlib.fingerprints import fingerprint
from orbitlib.locations import Location
from orbitlib.store.layout import Store

_LARGEST, _DEEPEST = 2**20, 32
_STRING_OR_COMMENT = re.compile(
    r'"""(?:[^"\\]|\\.|"(?!""))*+"*|"(?:[^"\\\n]|\\.)*+"?|#[^\n]*'
    r"|'''(?:[^']|'(?!''))*+'*|'[^'\n]*'?",
    re.DOTALL,
)


class Schedule(Settings):
    cron: str = Field(description='when to run, such as "0 2 * * *"')
    timezone: str = "UTC"

    @field_validator("timezone")
    @classmethod
    def _is_a_zone(cls, name: str) -> str:
        if name not in zoneinfo.available_timezones():
            raise ValueError(f'"{name}" is no time zone. Give one such as "Europe/Berlin"')
        return name


class JobsFile(Settings):
    """`jobs` are in an order in which each follows the one that it depends on."""

    name: str
    jobs: tuple[Annotated[AnyJob, Field(discriminator="kind")], ...]
    schedule: Schedule | None = None


def read_jobs(path: str | Location) -> JobsFile:
    file = Location.of(path)
    if not file.info().is_file:
        raise InputError(f"{file}: no such jobs file.")
    try:
        document = _keys(tomllib.loads(_within_limits(file)), f"{file}: ")
    except UnicodeDecodeError:
        raise InputError(f"{file}: not UTF-8 text. Save it as UTF-8.") from None
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{file}: not valid TOML: {error}.") from None
    flags = {key for model in KINDS.values() for key in model.model_fields} - {"job"}
    for key in sorted(document.keys() - flags - {"jobs", "schedule", "name"}):
        raise unknown_key(key, ["jobs", "schedule", "name", *sorted(flags)], f"{file}: ")
    tables, schedule = document.pop("jobs", None), document.pop("schedule", None)
    # Two teams' jobs.toml must not replace each other's deployment on a shared server.
    name = document.pop("name", f"{posixpath.splitext(file.name)[0]}-{fingerprint(file)[:6]}")
    if (
        not isinstance(tables, dict)
        or not tables
        or not all(isinstance(t, dict) for t in tables.values())
    ):
        raise InputError(f"{file}: it has no jobs. Add a table such as [jobs.nightly] for each.")
    has_images = any(t.get("kind", document.get("kind")) == "lyapunov" for t in tables.values())
    jobs = {job: _job(file, job, table, document, has_images) for job, table in tables.items()}
    if schedule is not None:
        values = schedule if isinstance(schedule, dict) else {"cron": schedule}
        schedule = parse(Schedule, _keys(values, f"{file}: "), f"{file}: schedule: ")
    return JobsFile(name=str(name), jobs=_in_order(file, jobs), schedule=schedule)


def _within_limits(file: Location) -> str:
    """The file's text. tomllib takes minutes or overflows its stack on some that are small."""
    if file.info().size > _LARGEST:
        raise InputError(f"{file}: a jobs file holds at most {_LARGEST // 2**20} MiB. Split it.")
    text = file.read().decode("utf-8-sig")
    bare = _STRING_OR_COMMENT.sub(lambda found: "" if found[0][0] == "#" else "_", text)
    depths = accumulate(1 if mark in "[{" else -1 for mark in re.findall(r"[][{}]", bare))
    names = re.split(r"[][{}=,\n]", bare)
    for is_past, limit in (
        (max(depths, default=0) > _DEEPEST, f"brackets are nested more than {_DEEPEST} deep"),
        (max(n.count(".") for n in names) >= _DEEPEST, f"a key has more than {_DEEPEST} parts"),
        (re.search(r"(?<!\w)\d\w{100}", bare), "a number has more than 100 digits"),
    ):
        if is_past:
            raise InputError(f"{file}: {limit}, which is the limit. Correct it.")
    return text


def _keys(table: dict[str, Any], where: str) -> dict[str, Any]:
    """Keys may be spelt as flags are, with hyphens."""
    renamed = {key.replace("-", "_"): value for key, value in table.items()}
    if len(renamed) < len(table):
        raise InputError(f"{where}a key is given twice, once with - and once with _. Keep one.")
    return renamed


def _job(
    file: Location, name: str, table: dict[str, Any], shared: dict[str, Any], has_images: bool
) -> Any:
    where = f"{file}: [jobs.{name}]: "
    own = _keys(table, where)
    kind = own.get("kind", shared.get("kind"))
    if not isinstance(kind, str) or kind not in KINDS:
        known = sorted({key for model in KINDS.values() for key in model.model_fields})
        for key in own.keys() - known:
            raise unknown_key(key, known, where)
        raise InputError(f"{where}kind must be one of {', '.join(KINDS)}.")
    model = KINDS[kind]
    inherited = {key: value for key, value in shared.items() if key in model.model_fields}
    if kind == "fit" and has_images:  # at the top it is then a residual, and no distance
        inherited.pop("tolerance", None)
    if kind == "fit" and {"charts", "tolerance"} & (inherited.keys() | own.keys()):
        unwanted = ("charts", "tolerance") if "manifold" in own else ONE_ORBIT
        inherited = {key: value for key, value in inherited.items() if key not in unwanted}
    if own.setdefault("job", name) != name:
        raise InputError(f"{where}the table's name is the job's name. Remove the key job.")
    return parse(model, inherited | own, where, file.parent)


def _in_order(file: Location, jobs: dict[str, Any]) -> tuple[Any, ...]:
    needs: dict[str, list[str]] = {name: [] for name in jobs}
    for name, job in jobs.items():
        if not job.depends_on:
            continue
        if job.depends_on in jobs:
            source = jobs[job.depends_on]
            if not (getattr(source, "features", False) and source.out == job.out):
                raise InputError(
                    f"{file}: [jobs.{name}]: features_from needs a lyapunov job with "
                    f"features = true and the same out, which {source.name} is not."
                )
            needs[name].append(source.name)
        elif not Store(Location.of(job.out)).latest(job.depends_on):
            raise InputError(
                f'{file}: [jobs.{name}]: features_from: there is no job "{job.depends_on}" '
                f"here or in the store. This file has {', '.join(jobs)}."
            )
    return tuple(jobs[name] for name in graphlib.TopologicalSorter(needs).static_order())
