"""The kinds of job, and the way to one's inputs and flow that imports no other's."""

from __future__ import annotations

from collections.abc import Callable
from pkgutil import resolve_name
from typing import Any

from flows.settings import AnyJob
from orbitlib.store.layout import Run

_KINDS = {
    "lyapunov": ("flows.inspection:inspect_images", "flows.lyapunov:lyapunov_flow"),
    "fit": ("flows.cloud_inspection:inspect_cloud", "flows.fit:fit_flow"),
    "ensemble": ("flows.inspection:check_destination", "flows.ensemble:ensemble_flow"),
}


def inspect(job: AnyJob) -> Any:
    return resolve_name(_KINDS[job.kind][0])(job)


def flow_of(job: AnyJob) -> Callable[[Any], Run]:
    return resolve_name(_KINDS[job.kind][1])
