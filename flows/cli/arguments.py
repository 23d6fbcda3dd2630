"""The command line. A job's flags are made from its settings model."""

from __future__ import annotations

import argparse
import re
from collections.abc import Sequence
from typing import Any, Literal, NoReturn, get_args, get_origin

import orbitlib
from orbitlib.errors import InputError
from tasks.job import GuardedJob
from tasks.kinds import KINDS
from tasks.lyapunov.settings import ExplainJob
from tasks.settings import Declared

_SHARED = ("device", "workers", "ray_address", "seed", "recompute", "dry_run")
_NUMBER = re.compile(r"[-+]?[\d.]+(e[-+]?\d+)?", re.IGNORECASE)
_PAIR = re.compile(r"(\w[\w-]*=|\{).*", re.DOTALL)
_SLURM = 'get an allocation with these flags of srun, such as "--nodes=2 --time=1:00:00"'


class _Parser(argparse.ArgumentParser):
    """A flag in `lists` takes its next word, and any further ones that match its pattern.

    argparse's own lists would take the command's input too, and it would take the value of
    `--slurm` for a flag.
    """

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.lists: dict[str, re.Pattern[str]] = {}

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        return super().parse_known_args(self._joined(args) if args else args, namespace)

    def _joined(self, words: Sequence[str]) -> list[str]:
        joined: list[str] = []
        for word in words:
            flag, has_value, value = (joined[-1] if joined else "").partition("=")
            is_open = self.lists.get(flag) is _PAIR or "," not in value
            takes_it = flag == "--slurm" or (flag in self.lists and not word.startswith("--"))
            if takes_it and not has_value:
                joined[-1] = f"{flag}={word}"
            elif flag in self.lists and is_open and self.lists[flag].fullmatch(word):
                joined.append(f"{flag}={word}")
            else:
                joined.append(word)
        return joined

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}. See {self.prog} --help.")


def _types_in(annotation: Any) -> list[Any]:
    """The annotation's own type, and all that it is made of."""
    parts = (each for part in get_args(annotation) for each in _types_in(part))
    return [get_origin(annotation) or annotation, *parts]


def _add_flags(parser: _Parser, model: type[Declared], names: list[str]) -> None:
    for name in names:
        field, flag = model.model_fields[name], f"--{name.replace('_', '-')}"
        about, types = (field.description or "").replace("%", "%%"), _types_in(field.annotation)
        if model.declaration(name)["positional"]:
            count = "*" if tuple in types else None
            parser.add_argument(name, metavar=name.upper(), nargs=count, help=about)
        elif field.annotation is bool:
            parser.add_argument(flag, action="store_true", help=about)
        elif field.annotation == bool | None:
            parser.add_argument(flag, action=argparse.BooleanOptionalAction, help=about)
        elif dict in types or (tuple in types and str not in types):
            parser.lists[flag] = _PAIR if dict in types else _NUMBER
            parser.add_argument(flag, action="append", help=about)
        else:
            is_choice = get_origin(field.annotation) is Literal
            if field.default is not None and not field.is_required():
                about += f" (default: {field.default})"
            choices = get_args(field.annotation) if is_choice else None
            parser.add_argument(flag, choices=choices, required=field.is_required(), help=about)


def build_parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="orbit", description="Neural networks and data as dynamical systems.")
    parser.add_argument("--version", action="version", version=f"orbitlib {orbitlib.__version__}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)

    def command(name: str, about: str | None, **positional: str) -> _Parser:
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
    models: dict[str, type[Declared]] = {**KINDS, "explain": ExplainJob}
    for name, model in models.items():
        names = [field for field in model.model_fields if field not in ("kind", "jobs_file")]
        names.sort(key=lambda field: field != "out" and field in GuardedJob.model_fields)
        _add_flags(added := command(name, model.__doc__), model, names)
        if name in KINDS:
            added.set_defaults(command="job", kind=name)
            added.add_argument("--slurm", metavar="FLAGS", help=_SLURM)

    run = command("run", "Run the jobs of a file.", file="JOBS.toml")
    run.add_argument("--job", action="append", help="run only this job; may be repeated")
    _add_flags(
        run, GuardedJob, [*_SHARED, "max_rejected", "max_vanished", "accept_loss", "deadline"]
    )
    run.add_argument("--slurm", metavar="FLAGS", help=_SLURM)
    commands.add_parser("allocated")  # what --slurm runs; without a help, it is not listed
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
    report = command("report", "Write a store's report, or print its verdicts.", dir=store)
    report.add_argument("--output", default=None, help="the file (of HTML: DIR/report.html)")
    report.add_argument("--format", choices=("html", "json", "markdown"), default="html")
    verify = command("verify", "Read every file of a store, and name the damaged ones.", dir=store)
    for reader in (query, runs, report, verify):
        reader.add_argument("--job", default=None, help="look at this job alone")
    accept = command("accept", "Acknowledge the bad news that stands for a job.", dir=store)
    accept.add_argument("--job", required=True, help="its name")
    forget = command("forget", "Remove a job and all its runs from a store.", dir=store)
    forget.add_argument("--job", required=True, help="the job's name")
    forget.add_argument("--yes", action="store_true", default=False, help="do not ask first")
    export = command("export", "Write a fit's points with their errors, or its surface.", dir=store)
    export.add_argument("--job", default=None, help="or a run's id (default: the store's only fit)")
    export.add_argument(
        "--output",
        required=True,
        help="points as .laz, .las, .ply or .csv, heights as .tif, or a mesh",
    )
    export.add_argument(
        "--mesh", action="store_true", default=False, help="the surface, as .ply, .obj or .stl"
    )
    either = "a run's id, or a job for its latest run; add @previous for the one before, or @STEP"
    compare = command(
        "compare",
        "Compare two Lyapunov runs image by image, or the surfaces of two fits.",
        dir=store,
        first=either,
        second=either,
    )
    compare.add_argument(
        "--show",
        choices=("classes", "overall", "new", "moved", "flipped", "volumes", "regions"),
        help="print this table alone",
    )
    compare.add_argument("--check", action="store_true", help="exit with 3 if SECOND is worse")
    compare.add_argument("--output", help="of two fits, write the change to this .tif file")
    for writer in (export, compare):
        about = "of a .tif file, a cell's side in the fit's unit (default: the points' spacing)"
        writer.add_argument("--resolution", type=float, default=None, help=about)
    for reader in (query, compare):
        reader.add_argument(
            "--format", choices=("table", "csv", "json", "parquet"), default="table"
        )
    return parser
