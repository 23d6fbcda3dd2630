"""Look at any job's inputs, so that what is wrong with them shows before Ray or Prefect start."""

from __future__ import annotations

import os
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from flows.jobs.settings import Job
from orbitlib.errors import InputError
from orbitlib.kinds import KINDS
from orbitlib.locations import Location
from orbitlib.store.layout import Run, Store


class Inspected:
    """A job's inputs, and the job's latest run at the time that they were looked at."""

    # Without a __dict__, Prefect records a flow's argument by its type instead of by its content.
    __slots__ = ("inputs", "latest")

    def __init__(self, job: Job) -> None:
        check_destination(job)
        self.latest = Store(Location.of(job.out)).latest(job.name)
        self.inputs = inspect(job)


def inspect(job: Job) -> Any:
    return import_module(KINDS[job.kind].inspection).inspect(job)


def flow_of(job: Job) -> Callable[..., Run]:
    return resolve_name(KINDS[job.kind].flow)


def describe(job: Job) -> str:
    """`--dry-run`: what was found and what would be done, without Ray, Prefect or a write."""
    check_destination(job)
    lines = import_module(KINDS[job.kind].inspection).describe(job)
    return "\n  ".join([f"Job {job.name} ({job.kind}), into {job.out}:", *lines])


def check_destination(job: Job) -> None:
    """The store can be written, the job's name is free for its kind, and the device may exist."""
    out = Location.of(job.out)
    if out.is_local:
        nearest = next(path for path in (Path(out.path), *Path(out.path).parents) if path.exists())
        if not nearest.is_dir() or not os.access(nearest, os.W_OK):
            raise InputError(f"{out}: {nearest} is not a folder that can be written. Change --out.")
    elif out.info().is_file or not out.bucket.exists():
        raise InputError(f"{out}: no such bucket, or the name is a file's. Change --out.")
    last = Store(out).latest(job.name)
    if last and last.kind != job.kind:
        raise InputError(f'"{job.name}" is a {last.kind} job in {out}. Choose another --job.')
    if job.report and Location.of(job.report).is_folder():
        raise InputError(f"{job.report} is a folder. Give --report the name of an HTML file.")
    if job.device == "cuda" and not has_cluster(job):
        import torch

        if not torch.cuda.is_available():
            raise InputError("--device cuda, but torch finds no GPU here. Use --device cpu.")


def has_cluster(job: Job) -> bool:
    return (job.ray_address or os.environ.get("RAY_ADDRESS") or "local") != "local"
