"""The kinds of job. A record names its parts instead of importing them, so that a command loads
only what it uses: reading a store needs neither Prefect nor torch."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Kind:
    """`inspection` names a module with `inspect(job)`, which checks and opens the inputs, and
    `describe(job)`, for a dry run. `summary` is the table that is printed after a run."""

    settings: str
    inspection: str
    flow: str
    summary: str
    needs_torch: bool = True


KINDS = {
    "lyapunov": Kind(
        settings="flows.jobs.settings:LyapunovJob",
        inspection="flows.jobs.images",
        flow="flows.lyapunov:lyapunov_flow",
        summary="lyapunov_classes",
    ),
    "fit": Kind(
        settings="flows.jobs.settings:FitJob",
        inspection="flows.jobs.clouds",
        flow="flows.fit:fit_flow",
        summary="point_classes",
    ),
    "ensemble": Kind(
        settings="flows.jobs.settings:EnsembleJob",
        inspection="flows.jobs.sweeps",
        flow="flows.ensemble:ensemble_flow",
        summary="ensemble",
        needs_torch=False,
    ),
}
