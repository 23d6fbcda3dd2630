"""JOBS.toml: several named jobs, what they share, and when they run."""

from __future__ import annotations

import graphlib
import itertools
import logging
import posixpath
import re
import shlex
import tomllib
import zoneinfo
from collections.abc import Callable, Sequence
from datetime import UTC, datetime, timedelta
from typing import TYPE_CHECKING, Annotated, Any, Union

from pydantic import Field, field_validator

from flows import console, messages, supervisor
from flows.job import describe, note_next_night, require_checks_passed, shared_by_jobs, try_model
from orbitlib.errors import InputError, OrbitError, cause_of
from orbitlib.files.locations import Location
from orbitlib.settings import fingerprint
from orbitlib.store.notes import Due
from orbitlib.verdict.verdict import Verdict
from tasks.job import Job
from tasks.kinds import KINDS
from tasks.settings import Settings, parse, unknown_key

if TYPE_CHECKING:
    _AnyJob = Job
else:
    _AnyJob = Annotated[Union[*KINDS.values()], Field(discriminator="kind")]

_LARGEST = 2**20
_OWN_KEYS = ("jobs", "schedule", "slurm", "name")
_USUAL_NIGHT_SECONDS = 3600
_log = logging.getLogger("orbitlib")


class Schedule(Settings):
    cron: str = Field(description='when to run, such as "0 2 * * *"')
    timezone: str = "UTC"

    @field_validator("timezone")
    @classmethod
    def _is_a_zone(cls, name: str) -> str:
        if name not in zoneinfo.available_timezones():
            raise ValueError(f'"{name}" is no time zone. Give one such as "Europe/Berlin"')
        return name

    def due(self, jobs: Sequence[Job]) -> Due | None:
        """The next night, by Prefect's own reading of the expression."""
        from prefect._vendor.croniter import croniter

        try:
            starts = croniter(self.cron, datetime.now(zoneinfo.ZoneInfo(self.timezone)))
            start = starts.get_next(datetime).astimezone(UTC)
        except ValueError:  # `orbit schedule` refuses it
            return None
        allowed = max(job.deadline or _USUAL_NIGHT_SECONDS for job in jobs)
        return Due([job.name for job in jobs], start, start + timedelta(seconds=allowed))


def slurm_flags(given: object, name: str) -> str | None:
    """srun would take a word that is no flag, nor a flag's value, for the program to run."""
    advice = 'Give flags of srun, such as "--nodes=2 --time=1:00:00".'
    if not isinstance(given, str) or "\0" in given:
        raise InputError(f"{name}: it should be one text. {advice}")
    try:
        words = shlex.split(given)
    except ValueError as error:
        raise InputError(f"{name}: {str(error).lower()}. {advice}") from None
    for before, word in itertools.pairwise(["", *words]):
        is_value = re.fullmatch(r"-\w|--[\w-]+", before)
        if not (is_value or re.match(r"--?\w", word)):
            raise InputError(f'{name}: "{word}" is no flag. {advice}')
    return given if words else None


class JobsFile(Settings):
    """`jobs` are in an order in which each follows the one that it depends on. With `slurm`, they
    run in an allocation that has those flags."""

    name: str
    jobs: tuple[_AnyJob, ...]
    schedule: Schedule | None = None
    slurm: str | None = None

    def run(self, run_job: Callable[[Job], Verdict]) -> None:
        """The jobs share one Ray. A failure stops only what depends on it, and a failed check
        nothing.

        Every model is tried first, and a job whose model is refused goes first, to record that.
        If that job has never run, the file has a mistake, and nothing else starts.
        """
        failures: dict[str, str] = {}
        verdicts: list[Verdict] = []
        unstarted: list[tuple[Job, str]] = []
        messages.recipients()
        with shared_by_jobs():
            refused = self._prepare(failures)
            mistake = None
            for job in sorted(self.jobs, key=lambda job: job not in refused):
                new = [j.name for j in refused if j.name in failures and not j.store.latest(j.name)]
                if new and job not in refused:
                    mistake = mistake or f"No job was started. {_reasons(failures)}"
                if job.name in failures:
                    continue
                if cause := mistake or _obstacle(job, failures):
                    failures[job.name] = cause
                    unstarted += [] if job.dry_run else [(job, cause)]
                    continue
                try:
                    if job.dry_run:
                        print(describe(job))
                    else:
                        verdicts.append(run_job(job))
                except Exception as error:
                    is_known = isinstance(error, OrbitError | OSError)
                    _log.error(
                        "Job %s failed: %s", job.name, cause_of(error), exc_info=not is_known
                    )
                    failures[job.name] = cause_of(error)
            supervisor.fail(unstarted)
        if mistake:
            raise InputError(mistake)
        if self.jobs[1:]:
            console.print_verdicts(
                [*map(Verdict.of_failure, failures, failures.values()), *verdicts]
            )
        if failures:
            count = f"{len(failures)} of {len(self.jobs)}"
            raise OrbitError(f"{count} jobs did not finish. {_reasons(failures)}")
        require_checks_passed(verdicts)

    def _prepare(self, failures: dict[str, str]) -> list[Job]:
        """Note when the next night is due, and try the models. Returns the jobs whose models are
        refused. One that hangs or kills the driver joins the `failures`, and is not tried again."""
        jobs, refused = [job for job in self.jobs if not job.dry_run], []
        firsts = {job.out: job for job in reversed(jobs)}
        for job in jobs:
            try:
                if job is firsts[job.out]:
                    due = self.schedule and self.schedule.due([j for j in jobs if j.out == job.out])
                    supervisor.call(note_next_night, job, self.name, due)
                is_tried = self.jobs[1:] and not supervisor.passed_limit(job)
                if is_tried and not supervisor.call(try_model, job):
                    refused.append(job)
            except supervisor.DriverLost as error:
                _log.error("Job %s failed: %s", job.name, error)
                failures[job.name] = str(error)
                supervisor.fail([(job, str(error))])
        return refused


def _obstacle(job: Job, failures: dict[str, str]) -> str | None:
    if job.depends_on in failures:
        return f"skipped, because {job.depends_on} failed."
    if limit := supervisor.passed_limit(job):
        return f"skipped, because {limit}."
    return None


def _reasons(failures: dict[str, str]) -> str:
    return " ".join(f"{name}: {reason}" for name, reason in failures.items())


def read_for_a_night(path: str) -> JobsFile:
    """A file that cannot be read names no store and no report, so only a message can tell of it."""
    try:
        return read_jobs(path)
    except (OrbitError, OSError) as error:
        verdict = Verdict.of_failure(posixpath.basename(path.partition("?")[0]), str(error))
        messages.send(messages.recipients(), verdict, "unknown")
        raise


def read_jobs(path: str | Location) -> JobsFile:
    file = Location.of(path)
    if not file.info().is_file:
        raise InputError(f"{file}: no such jobs file.")
    if file.info().size > _LARGEST:
        raise InputError(f"{file}: a jobs file holds at most {_LARGEST // 2**20} MiB. Split it.")
    try:
        document = tomllib.loads(file.read().decode("utf-8-sig"))
    except UnicodeDecodeError:
        raise InputError(f"{file}: not UTF-8 text. Save it as UTF-8.") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{file}: not valid TOML: {error}.") from None
    document = _keys(document, f"{file}: ")
    flags = {key for model in KINDS.values() for key in model.model_fields}
    flags -= {"job", "jobs_file"}
    for key in sorted(document.keys() - flags - {*_OWN_KEYS}):
        raise unknown_key(key, [*_OWN_KEYS, *sorted(flags)], f"{file}: ")
    tables, schedule = document.pop("jobs", None), document.pop("schedule", None)
    slurm = slurm_flags(document.pop("slurm", ""), f"{file}: slurm")
    # A file that moves keeps its jobs. But two teams' jobs.toml must not replace each other's
    # deployment on a shared server.
    document["jobs_file"] = owner = str(document.get("name", posixpath.splitext(file.name)[0]))
    name = document.pop("name", f"{owner}-{fingerprint(file)[:6]}")
    if (
        not isinstance(tables, dict)
        or not tables
        or not all(isinstance(t, dict) for t in tables.values())
    ):
        raise InputError(f"{file}: it has no jobs. Add a table such as [jobs.nightly] for each.")
    tables = {job: _keys(table, f"{file}: [jobs.{job}]: ") for job, table in tables.items()}
    kinds = {job: _kind(file, job, table, document) for job, table in tables.items()}
    _require_one_meaning(file, document, [(kinds[job], table) for job, table in tables.items()])
    jobs = {job: _job(file, job, kinds[job], table, document) for job, table in tables.items()}
    if schedule is not None:
        values = schedule if isinstance(schedule, dict) else {"cron": schedule}
        schedule = parse(Schedule, _keys(values, f"{file}: "), f"{file}: schedule: ")
    return JobsFile(name=str(name), jobs=_in_order(file, jobs), schedule=schedule, slurm=slurm)


def _keys(table: dict[str, Any], where: str) -> dict[str, Any]:
    """Keys may be spelt as flags are, with hyphens."""
    renamed = {key.replace("-", "_"): value for key, value in table.items()}
    if len(renamed) < len(table):
        raise InputError(f"{where}a key is given twice, once with - and once with _. Keep one.")
    return renamed


def _kind(file: Location, name: str, own: dict[str, Any], shared: dict[str, Any]) -> type[Job]:
    kind, where = own.get("kind", shared.get("kind")), f"{file}: [jobs.{name}]: "
    if not isinstance(kind, str) or kind not in KINDS:
        known = sorted({key for model in KINDS.values() for key in model.model_fields})
        for key in own.keys() - known:
            raise unknown_key(key, known, where)
        raise InputError(f"{where}kind must be one of {', '.join(KINDS)}.")
    return KINDS[kind]


def _require_one_meaning(
    file: Location, shared: dict[str, Any], jobs: list[tuple[type[Job], dict[str, Any]]]
) -> None:
    """`tolerance` is a residual for images, but a distance for a fit."""
    for key in shared:
        takers = (kind for kind, own in jobs if key in kind.model_fields and key not in own)
        if len(meanings := {str(kind.model_fields[key].description) for kind in takers}) > 1:
            raise InputError(
                f"{file}: {key} at the top has several meanings for these jobs "
                f"({'; '.join(sorted(meanings))}). Move it into the tables of the jobs it is for."
            )


def _job(
    file: Location, name: str, kind: type[Job], own: dict[str, Any], shared: dict[str, Any]
) -> Job:
    where = f"{file}: [jobs.{name}]: "
    if own.setdefault("job", name) != name:
        raise InputError(f"{where}the table's name is the job's name. Remove the key job.")
    if "jobs_file" in own:
        raise InputError(f"{where}the key name, at the top, names the file. Remove jobs_file.")
    if "slurm" in own:
        raise InputError(f"{where}the jobs share one allocation. Move slurm to the top.")
    return parse(kind, kind.inherited(shared, own) | own, where, file.parent)


def _in_order(file: Location, jobs: dict[str, Job]) -> tuple[Job, ...]:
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
        elif not job.store.latest(job.depends_on):
            raise InputError(
                f'{file}: [jobs.{name}]: features_from: there is no job "{job.depends_on}" '
                f"here or in the store. This file has {', '.join(jobs)}."
            )
    return tuple(jobs[name] for name in graphlib.TopologicalSorter(needs).static_order())
