"""One function to a command. Each imports only what it needs, so that reading a store is quick."""

from __future__ import annotations

import posixpath
from dataclasses import asdict
from typing import Any

import pyarrow as pa

from flows import console
from flows.jobs_file import read_jobs
from flows.launch import launch_file, launch_job
from flows.settings import EnsembleJob, ExplainJob, FitJob, LyapunovJob, parse
from orbitlib.errors import InputError
from orbitlib.locations import Location
from orbitlib.store.layout import Store


def lyapunov(**flags: Any) -> None:
    launch_job(parse(LyapunovJob, flags))


def fit(**flags: Any) -> None:
    launch_job(parse(FitJob, flags))


def ensemble(**flags: Any) -> None:
    launch_job(parse(EnsembleJob, flags))


def demo(out: str, **flags: Any) -> None:
    from flows.demo import demo_jobs

    launch_file(demo_jobs(Location.of(out), flags))


def run(file: str, job: list[str] | None = None, **flags: Any) -> None:
    jobs = read_jobs(file)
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
    launch_file(jobs.model_copy(update={"jobs": tuple(chosen)}))


def schedule(file: str, work_pool: str | None, port: int | None) -> None:
    jobs = read_jobs(file)
    if jobs.schedule is None:
        raise InputError(
            f'{file}: no schedule. Add schedule = {{ cron = "0 2 * * *" }} at its top.'
        )
    if port is not None and not 0 <= port < 2**16:
        raise InputError(f"--port {port}: a port is from 0 to 65535.")
    from flows import scheduling

    if work_pool:
        scheduling.register(jobs, jobs.schedule, work_pool)
    else:
        scheduling.serve(jobs, jobs.schedule, port)


def query(dir: str, sql: str, format: str, verbatim: bool, job: str | None) -> None:
    from orbitlib.store.query import run_query

    console.print_result(run_query(Store.existing(dir), sql, job), format, verbatim)


def runs(dir: str, job: str | None) -> None:
    from orbitlib.store.publishing import unfinished_runs

    store = Store.existing(dir)
    rows = [asdict(run) | {"state": "finished"} for run in store.runs()]
    rows += [asdict(run) for run in unfinished_runs(store)]
    if job and not (rows := [row for row in rows if row["job"] == job]):
        store.find(job)
    names = ["job", "run_id", "kind", "state", "started", "rows", "computed", "reused", "rejected"]
    rows.sort(key=lambda row: row["started"])
    table = pa.table({name: [row.get(name) for row in rows] for name in names})
    console.print_table(table[max(0, len(rows) - console.TABLE_ROWS) :])
    for row in rows:
        if row.get("error"):
            print(f"\n{row['run_id']} failed: {console.printable(row['error'])}")


def report(dir: str, output: str | None, job: str | None) -> None:
    from orbitlib.report import write_report

    store = Store.existing(dir)
    file = Location.of(output) if output else store.root / "report.html"
    if file.is_folder():
        raise InputError(f"{file} is a folder. Give --output the name of an HTML file.")
    write_report(store, file, job)
    print(file)


def compare(dir: str, first: str, second: str) -> None:
    from orbitlib.store.comparison import compare_runs

    store = Store.existing(dir)
    before, after = store.find(first), store.find(second)
    found = compare_runs(store, before, after)
    console.print_table(found.classes)
    print(f"\nDifferences are relative_log_growth in {after.run_id} less that in {before.run_id}.")
    print(
        f"{sum(found.classes['shifted'].to_pylist()):,} of {len(found.classes):,} classes shifted. "
        f"{found.paired:,} images were paired; {found.only_first:,} are only in the first run and "
        f"{found.only_second:,} only in the second."
    )
    for name, (old, new) in found.settings.items():
        print(console.printable(f"Setting {name}: {old} → {new}"))


def explain(**flags: Any) -> None:
    job = parse(ExplainJob, flags)
    stem = posixpath.splitext(Location.of(job.image).name)[0]
    output = Location.of(job.output or f"{stem}-explained.png")
    from flows.inspection import open_model
    from orbitlib.readers.images import read_image
    from orbitlib.report.explain import explain_image

    image = read_image(job.image)
    model, preprocessing = open_model(job)
    options = job.model_dump(include={"at", "depth", "epsilon", "seed"})
    result = explain_image(model, image, output, preprocessing=preprocessing, **options)
    print(f"{output}: ln σ₁ = {result.log_growth[0]:.4f}, exponent = {result.exponent[0]:.5f}")
