"""One function to a command. Each imports only what it needs, so that reading a store is quick."""

from __future__ import annotations

import contextlib
import logging
import posixpath
import sys
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from dataclasses import asdict
from typing import Any

import pyarrow as pa

from flows import allocation, console, messages, supervisor
from flows.job import describe, require_checks_passed, shared_by_jobs
from flows.jobs_file import JobsFile, read_for_a_night, read_jobs, slurm_flags
from orbitlib.errors import CheckFailed, InputError, OrbitError
from orbitlib.files.locations import Location
from orbitlib.store.layout import Store
from orbitlib.verdict.phrases import many
from tasks.cluster.slurm import is_on_node, lacks_srun
from tasks.job import Job
from tasks.kinds import KINDS
from tasks.lyapunov.settings import ExplainJob
from tasks.settings import parse

is_supervised = ContextVar("is_supervised", default=False)
_log = logging.getLogger("orbitlib")


def job(kind: str, slurm: str = "", **flags: Any) -> None:
    """Each kind of job is a command of its own name."""
    chosen = parse(KINDS[kind], flags)
    if wanted := slurm_flags(slurm, "--slurm"):
        _run_file(JobsFile(name=chosen.name, jobs=(chosen,), slurm=wanted))
        return
    if chosen.dry_run:
        print(describe(chosen))
        return
    with _night([chosen]) as has_prefect, shared_by_jobs():
        if has_prefect:
            from flows.prefect_runs import run_in_flow

            verdict = run_in_flow(chosen)
        else:
            verdict = supervisor.run_job(chosen)
    require_checks_passed([verdict])


def _run_file(file: JobsFile) -> None:
    if all(job.dry_run for job in file.jobs):
        print("\n".join(map(describe, file.jobs)))
        if file.slurm:
            print(allocation.describe(file))
        return
    if file.slurm:
        _run_in_allocation(file)
        return
    with _night(file.jobs) as has_prefect:
        if has_prefect:
            from flows.nightly import jobs_flow

            jobs_flow(file)
        else:
            file.run(supervisor.run_job)


def _run_in_allocation(file: JobsFile) -> None:
    from flows.prefect_server import has_server

    try:
        has_prefect = has_server()
    except OrbitError:
        with supervisor.night(file.jobs):  # which tells of it
            raise
    if has_prefect:
        from flows.nightly import jobs_flow

        jobs_flow(file)
    else:
        allocation.run(file)


def allocated() -> None:
    if not is_on_node():
        raise InputError("This command is what --slurm runs in its allocation. Use that flag.")
    allocation.serve()


@contextlib.contextmanager
def _night(jobs: Sequence[Job]) -> Iterator[bool]:
    """Gives whether there is a Prefect server. Without one nobody would see a flow run, and
    starting one costs ten seconds."""
    _log.info("Starting %s.", ", ".join(job.name for job in jobs))
    if lacks_srun():
        _log.warning("This runs on one machine. Put srun before it to use the job's nodes.")
    is_watched = is_supervised.get() or any(job.deadline for job in jobs)
    watch = supervisor.supervising() if is_watched else contextlib.nullcontext()
    with watch, supervisor.night(jobs):
        from flows.prefect_server import has_server

        yield has_server()


def demo(out: str, **flags: Any) -> None:
    from flows.cli.demo import demo_nights

    for night in demo_nights(Location.of(out), flags):
        _run_file(night)


def run(file: str, job: list[str] | None = None, slurm: str | None = None, **flags: Any) -> None:
    jobs = read_jobs(file) if flags.get("dry_run") else read_for_a_night(file)
    names = [each.name for each in jobs.jobs]
    for name in set(job or ()) - set(names):
        raise InputError(f'{file}: no job "{name}"; it has {", ".join(names)}.')
    chosen = [
        parse(
            type(each),
            each.model_dump() | {k: flags[k] for k in flags.keys() & type(each).model_fields},
        )
        for each in jobs.jobs
        if not job or each.name in job
    ]
    if slurm is not None:
        slurm = slurm_flags(slurm, "--slurm")
    elif not is_on_node():  # or else it has its allocation
        slurm = jobs.slurm
    _run_file(jobs.model_copy(update={"jobs": tuple(chosen), "slurm": slurm}))


def schedule(file: str, work_pool: str | None, port: int | None) -> None:
    jobs = read_jobs(file)
    if jobs.schedule is None:
        raise InputError(
            f'{file}: no schedule. Add schedule = {{ cron = "0 2 * * *" }} at its top.'
        )
    if port is not None and not 0 <= port < 2**16:
        raise InputError(f"--port {port}: a port is from 0 to 65535.")
    messages.recipients()
    from flows import scheduling

    if work_pool:
        scheduling.register(jobs, jobs.schedule, work_pool)
    else:
        if jobs.slurm:  # flags that Slurm refuses should not wait for the night
            allocation.describe(jobs)
        scheduling.serve(jobs, jobs.schedule, port)


def query(dir: str, sql: str, format: str, verbatim: bool, job: str | None) -> None:
    from orbitlib.store.query import run_query

    try:
        console.print_result(run_query(Store.existing(dir), sql, job), format, verbatim)
    except OverflowError:
        raise InputError(
            "The result has a date or a time that is infinite, or nearly. Cast it to TEXT."
        ) from None


def runs(dir: str, job: str | None) -> None:
    from orbitlib.store.publishing import unfinished_runs

    store = Store.existing(dir)
    rows = [vars(run) | {"state": "finished"} for run in store.runs()]
    rows += [asdict(run) for run in unfinished_runs(store)]
    if job and not (rows := [row for row in rows if row["job"] == job]):
        store.find(job)
    names = ["job", "run_id", "kind", "state", "started", "rows", "computed", "reused", "rejected"]
    rows.sort(key=lambda row: row["started"])
    table = pa.table({name: [row.get(name) for row in rows] for name in names})
    console.print_table(table[max(0, len(rows) - console.TABLE_ROWS) :])
    for row in rows:
        if row.get("error"):
            print(f"\n{row['run_id']} {row['state']}: {console.printable(row['error'])}")


def accept(dir: str, job: str) -> None:
    from orbitlib.verdict.night import accept_verdict

    if accepted := accept_verdict(Store.existing(dir), job):
        console.print_findings(f"{job}: Accepted", accepted)
    else:
        print(f"{job}: No bad news stands.")


def forget(dir: str, job: str, yes: bool) -> None:
    from orbitlib.store import jobs

    store = Store.existing(dir)
    if job not in (known := jobs.names(store)):
        raise InputError(f'{store.root}: no job "{job}". Its jobs: {", ".join(known) or "none"}.')
    what = f'job "{job}" and its {many(len(store.runs(job)), "run")} from {store.root}'
    if not yes:
        print(f"Remove {what}, for good? [y/N] ", end="", file=sys.stderr, flush=True)
        if sys.stdin.readline().strip().lower() not in ("y", "yes"):
            raise InputError("Nothing was removed. Answer y, or pass --yes.")
    jobs.forget(store, job)
    print(f"Removed {what}. `orbit report` writes its page anew.")


def verify(dir: str, job: str | None) -> None:
    from orbitlib.store import upkeep

    store = Store.existing(dir)
    count, faults = upkeep.verify(store, job)
    if job and not count:
        store.find(job)
    for fault in faults:
        print(console.printable(str(fault)))
    if faults:
        raise OrbitError(f"{store.root} has {len(faults):,} faults in its {count:,} runs.")
    print(f"All {count:,} runs of {store.root} are whole.")


def report(dir: str, output: str | None, job: str | None, format: str) -> None:
    store = Store.existing(dir)
    file = Location.of(output) if output else store.root / "report.html"
    if file.is_folder():
        raise InputError(f"{file} is a folder. Give --output the name of a file.")
    if format == "html":
        from orbitlib.report import write_report

        write_report(store, file, job)
        print(file)
        return
    from orbitlib.report.verdicts import as_data, as_markdown
    from orbitlib.verdict.night import read_verdicts

    verdicts = read_verdicts(store, job)
    text = console.to_json(as_data(verdicts)) if format == "json" else as_markdown(verdicts)
    text = "\n".join(map(console.printable, text.split("\n")))
    if output:
        file.write(f"{text}\n".encode())
    print(file if output else text)


def export(dir: str, job: str | None, output: str, mesh: bool, resolution: float | None) -> None:
    from orbitlib.store.query import naming_damage
    from orbitlib.writers.export import export_fit

    store, file = Store.existing(dir), Location.of(output)
    with naming_damage(store):
        written = export_fit(store, job, file, mesh, resolution)
    print(f"{console.printable(str(file))}: {written}.")


def compare(
    dir: str,
    first: str,
    second: str,
    format: str = "table",
    show: str | None = None,
    check: bool = False,
    output: str | None = None,
    resolution: float | None = None,
) -> None:
    from flows.cli.comparison import print_comparison
    from flows.cli.volumes import compare_fits
    from orbitlib.store.query import naming_damage
    from orbitlib.verdict.two_runs import compare_runs

    store = Store.existing(dir)
    before, after = store.find(first), store.find(second)
    if resolution is not None and not output:
        raise InputError("--resolution is that of a raster. Name its file with --output.")
    with naming_damage(store):
        if before.kind == after.kind == "fit":
            findings = compare_fits(store, (before, after), format, show, output, resolution)
        elif output or show in ("volumes", "regions"):
            raise InputError("--output, volumes and regions are for the surfaces of two fits.")
        else:
            found = compare_runs(store, before, after)
            if check and not found.findings:
                raise InputError(
                    "--check has nothing to test. Both runs need --classes, --boundary or "
                    "exponents, and two images in common."
                )
            print_comparison(found, before, after, format, show)
            findings = found.findings
    if check and findings[0].level.is_bad:
        raise CheckFailed(findings[0].headline)


def explain(**flags: Any) -> None:
    job = parse(ExplainJob, flags)
    stem = posixpath.splitext(Location.of(job.image).name)[0]
    output = Location.of(job.output or f"{stem}-explained.png")
    from orbitlib.readers.images.decoding import read_image
    from orbitlib.report.explain import explain_image
    from tasks.lyapunov.models import open_model

    image = read_image(job.image)
    model, preprocessing = open_model(job)
    options = job.model_dump(include={"at", "depth", "epsilon", "seed", "logits"})
    result = explain_image(model, image, output, preprocessing=preprocessing, **options)
    print(f"{output}: ln σ₁ = {result.log_growth[0]:.4f}, exponent = {result.exponent[0]:.5f}")
