"""The command line. A job's flags are made from its settings model."""

from __future__ import annotations

import argparse
from typing import Literal, NoReturn, get_args, get_origin

import orbitlib
from flows.jobs.settings import KINDS, ExplainJob, GuardedJob, Settings
from orbitlib.errors import InputError

_POSITIONAL = {"images": None, "image": None, "clouds": "*"}
_LISTS = ("mean", "std", "widths", "variances", "model_args")
_SHARED = ("device", "workers", "ray_address", "seed", "recompute", "dry_run")


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}. See {self.prog} --help.")


def _add_flags(parser: argparse.ArgumentParser, model: type[Settings], names: list[str]) -> None:
    for name in names:
        field, flag = model.model_fields[name], f"--{name.replace('_', '-')}"
        about = (field.description or "").replace("%", "%%")
        if name in _POSITIONAL:
            parser.add_argument(name, metavar=name.upper(), nargs=_POSITIONAL[name], help=about)
        elif field.annotation is bool:
            parser.add_argument(flag, action="store_true", help=about)
        elif field.annotation == bool | None:
            parser.add_argument(flag, action=argparse.BooleanOptionalAction, help=about)
        else:
            choices = (
                get_args(field.annotation) if get_origin(field.annotation) is Literal else None
            )
            if field.default is not None and not field.is_required():
                about += f" (default: {field.default})"
            nargs = "+" if name in _LISTS else None
            action = "extend" if name == "model_args" else "store"
            required = field.is_required()
            parser.add_argument(
                flag, action=action, choices=choices, nargs=nargs, required=required, help=about
            )


def build_parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="orbit", description="Neural networks and data as dynamical systems.")
    parser.add_argument("--version", action="version", version=f"orbitlib {orbitlib.__version__}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)

    def command(name: str, about: str | None, **positional: str) -> argparse.ArgumentParser:
        added = commands.add_parser(
            name,
            help=about,
            description=about,
            argument_default=argparse.SUPPRESS,
            allow_abbrev=False,
        )
        for argument, meaning in positional.items():
            added.add_argument(argument, metavar=argument.upper(), help=meaning)
        return added

    demo = command("demo", "Run both pipelines on sample data, and write the report.")
    demo.add_argument("--out", default="orbit-demo", help="the store (default: orbit-demo)")
    _add_flags(demo, GuardedJob, list(_SHARED))
    models: dict[str, type[Settings]] = {**KINDS, "explain": ExplainJob}
    for name, model in models.items():
        names = [field for field in model.model_fields if field != "kind"]
        names.sort(key=lambda field: field != "out" and field in GuardedJob.model_fields)
        _add_flags(added := command(name, model.__doc__), model, names)
        if name in KINDS:
            added.set_defaults(command="job", kind=name)

    run = command("run", "Run the jobs of a file.", file="JOBS.toml")
    run.add_argument("--job", action="append", help="run only this job; may be repeated")
    _add_flags(run, GuardedJob, [*_SHARED, "max_rejected", "max_vanished"])
    schedule = command("schedule", "Run a jobs file on its schedule, by Prefect.", file="JOBS.toml")
    schedule.add_argument("--work-pool", default=None, help="register for its workers, and exit")
    schedule.add_argument(
        "--port",
        type=int,
        default=None,
        help="of the local Prefect server (default: 4200, or a free one)",
    )

    store = "the store"
    query = command("query", "Run SQL on a store.", dir=store, sql="DuckDB's dialect")
    query.add_argument(
        "--verbatim",
        action="store_true",
        default=False,
        help="in CSV, leave text that looks like a formula as it is",
    )
    runs = command("runs", "List a store's runs, unfinished ones too.", dir=store)
    report = command("report", "Write a store's report as one HTML file.", dir=store)
    report.add_argument("--output", default=None, help="the file (default: DIR/report.html)")
    verify = command("verify", "Read every file of a store, and name the damaged ones.", dir=store)
    for reader in (query, runs, report, verify):
        reader.add_argument("--job", default=None, help="look at this job alone")
    export = command("export", "Write a fit's points with their errors, or its surface.", dir=store)
    export.add_argument("--job", default=None, help="or a run's id (default: the store's only fit)")
    export.add_argument("--output", required=True, help="a .laz, .las, .ply or .csv file")
    export.add_argument(
        "--mesh", action="store_true", default=False, help="the surface, as .ply or .obj"
    )
    either = "a run's id, or a job for its latest run; add @STEP for a checkpoint"
    compare = command(
        "compare",
        "Compare two Lyapunov runs, image by image.",
        dir=store,
        first=either,
        second=either,
    )
    compare.add_argument(
        "--show", choices=("classes", "overall", "moved", "flipped"), help="print this table alone"
    )
    for reader in (query, compare):
        reader.add_argument(
            "--format", choices=("table", "csv", "json", "parquet"), default="table"
        )
    return parser
